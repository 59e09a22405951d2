"""Optimizers as other packages write them. The fixtures hold state that releases saved for them."""

import torch


class Momentum(torch.optim.Optimizer):
    """It runs `update(parameter, gradient, state)`, and subtracts a tenth of the result."""

    def __init__(self, parameters, lr=0.1):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure and closure()
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is not None:
                    p.sub_(self.update(p, p.grad, self.state[p]), alpha=group["lr"])
        return loss

    def update(self, p, gradient, state):
        return state.setdefault("mean", torch.zeros_like(p)).lerp_(gradient, 0.3)


class Belief(Momentum):
    """Its state gains a constant everywhere, as AdaBelief's does."""

    def update(self, p, gradient, state):
        mean = super().update(p, gradient, state)
        spread = state.setdefault("spread", torch.zeros_like(p))
        spread.mul_(0.9).add_((gradient - mean) ** 2).add_(0.01)
        return mean / spread.sqrt()


class Normalized(Belief):
    """It takes a norm of that state, in which the absent positions count."""

    def update(self, p, gradient, state):
        return super().update(p, gradient, state) / state["spread"].norm()


class Centred(Momentum):
    """Its rows lose their means, which fills in the zeros until the step ends."""

    def update(self, p, gradient, state):
        gradient.data.sub_(gradient.mean(-1, keepdim=True))
        return super().update(p, p.grad, state) / p.grad.view(-1).std()


class Factored(Momentum):
    """It has a number for each column of a matrix, and one for each element of a vector."""

    def update(self, p, gradient, state):
        if gradient.dim() == 1:
            return gradient / (state.setdefault("all", torch.zeros_like(p)).add_(gradient**2) + 1)
        columns = state.setdefault("columns", gradient.new_zeros(gradient.shape[1:]))
        return gradient / (columns.add_((gradient**2).sum(0)) + 1)


class Orthogonal(Momentum):
    """It needs a decomposition, and a product of the gradient with itself."""

    def update(self, p, gradient, state):
        flat = super().update(p, gradient, state).reshape(len(p), -1)
        gram = flat @ flat.T + torch.eye(len(p), dtype=p.dtype)
        return torch.linalg.solve(gram, flat).view_as(p)


class Noisy(Momentum):
    def update(self, p, gradient, state):
        return gradient + torch.randn_like(p) * torch.empty_like(p).uniform_().mean()


class Assigning(Momentum):
    def update(self, p, gradient, state):
        p.grad, p.data = gradient + 1, p.data * 0.9 + 0.01
        return p.grad / (p.grad.norm() + p.norm())


class OnLists(Momentum):
    def update(self, p, gradient, state):
        (root,) = torch._foreach_add(torch._foreach_abs([gradient]), 0.5)
        mean = state.setdefault("mean", torch.zeros_like(p))
        torch._foreach_addcdiv_([mean], [gradient], [root], 0.5)
        return torch.maximum(mean, -root, out=root) * torch._foreach_norm([root])[0]


class Clipping(torch.optim.AdamW):
    """A subclass with a step of its own."""

    def step(self, closure=None):
        with torch.enable_grad():
            closure()
        for p in self.param_groups[0]["params"]:
            p.grad.div_(p.grad.abs().mean(-1, keepdim=True) + 0.1)
        super().step()
