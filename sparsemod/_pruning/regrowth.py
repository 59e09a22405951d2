"""`rewire_`."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from sparsemod import _kernels
from sparsemod._errors import name_of
from sparsemod._pattern.derived import coalesce
from sparsemod._pattern.indices import sort_keys
from sparsemod._precision import HALF_DTYPES, widened
from sparsemod._pruning import rewiring
from sparsemod._pruning.rewiring import change_pattern
from sparsemod._tensor import Sparse
from sparsemod._tensor.handlers import as_values
from sparsemod._tensor.sparse import describe, is_plain, own
from sparsemod.distributed._ddp import find_replicas, replicas_of

M = TypeVar("M", bound=nn.Module)

BLOCK_POSITIONS = 1 << 22
_PRODUCTS = ("matmul", "__matmul__", "mm", "mv", "addmm", "addmv", "_sparse_mm")
_TRANSPOSES = ("t", "T", "mT")
#: Two matrices with a row for each token. The gradient is the first, transposed, times the second.
Factors = tuple[Tensor, Tensor]


def rewire_(
    model: M,
    fraction: float,
    *,
    closure: Callable[[], Tensor] | None = None,
    optimizer: Optimizer | None = None,
) -> M:
    """Drop each weight's smallest entries and grow as many, in place, and return `model`.

    It takes the sparse parameters that train. New entries start at zero, at positions that were
    absent before, so nnz stays. Under DDP every rank must call this, and gets the same patterns.

    Args:
        model: The model to rewire.
        fraction: The share of each weight's entries that moves, as far as there is room.
        closure: Without it, entries grow at random (SET). With it, they grow where the gradient of
            the loss that it returns is largest (RigL), summed over DDP's ranks. It may run more
            than once, and should use the same batch each time.
        optimizer: The optimizer whose state is to follow.
    """
    rewiring.check_call("rewire_", model, "fraction", fraction, optimizer)
    weights: list[Sparse] = [
        W for W in model.parameters() if isinstance(W, Sparse) and W.requires_grad
    ]
    if not weights:
        raise ValueError(
            f"`rewire_` found no sparse parameter that trains in this {type(model).__name__}. Call "
            "`prune_` or `sparsify` first."
        )

    def check() -> None:
        for W in weights:
            rewiring.check_weight("rewire_", W, optimizer)

    find_replicas(model, weights)  # A wrapper that was copied does not observe them yet.
    replicas = [replica for W in weights for replica in replicas_of(W)]
    rewiring.on_all_ranks("rewire_", check, replicas, weights[0].device)
    counts = {
        W: min(round(fraction * W._pattern.nnz), rewiring.positions(W) - W._pattern.nnz)
        for W in weights
    }
    counts = {W: count for W, count in counts.items() if count}
    wanted = _most_wanted(model, closure, counts) if closure is not None and counts else {}
    for W, count in counts.items():
        stays = rewiring.without_smallest(rewiring.magnitudes(W.values()), count)
        grown = wanted[W] if W in wanted else _absent_at_random(W, count)
        indices = torch.cat([W.indices()[:, stays], grown], dim=1)
        change_pattern(W, indices, 0.0, rewiring.trainer_of(W, optimizer), keeps_gradient=True)
    return model


def _absent_at_random(W: Sparse, count: int) -> Tensor:
    sizes, device = W.shape[: W.sparse_dim()], W.device
    if (
        rewiring.positions(W) <= 4 * W._pattern.nnz
    ):  # Drawing would mostly hit entries, and listing is cheap.
        is_absent = torch.ones(sizes, dtype=torch.bool, device=device)
        is_absent[tuple(W.indices())] = False
        found = is_absent.nonzero().t()
    else:
        found = W.indices()[:, :0]
        while found.shape[1] < count:
            drawn = torch.stack(
                [torch.randint(size, (2 * count,), device=device) for size in sizes]
            )
            found = torch.cat([found, drawn[:, W.index_of(drawn) < 0]], dim=1)
            keys, order = sort_keys(found, sizes).sort()
            found = found[:, order[keys.unique_consecutive(return_counts=True)[1].cumsum(0) - 1]]
    return found[:, torch.randperm(found.shape[1], device=device)[:count]]


def _most_wanted(
    model: nn.Module, closure: Callable[[], Tensor], counts: Mapping[Sparse, int]
) -> dict[Sparse, Tensor]:
    """The indices of the best `counts` absent positions, for each weight that the loss depends on.

    For a weight that only multiplies, the gradient is the product of two thin factors, which one
    pass reveals. Any other gets passes with a stand-in, which stores a block of its absent entries
    as zeros.
    """
    replicas = [replica for W in counts for replica in replicas_of(W)]
    names: dict[Tensor, str] = {W: name for name, W in model.named_parameters()}
    device = next(iter(counts)).device

    def run(stand_ins: Mapping[Sparse, Sparse], recorder: Any) -> list[Tensor | None]:
        replaced = {names[W]: each for W, each in stand_ins.items() if each is not W}
        work = functools.partial(
            _gradients, model, closure, replaced, [*stand_ins.values()], recorder
        )
        with contextlib.ExitStack() as stack:
            for replica in dict.fromkeys(replicas):
                stack.enter_context(replica.aside())
            return rewiring.on_all_ranks("rewire_", work, replicas, device)

    recorder = _Recorder(counts)
    gradients = dict(zip(counts, run({W: W for W in counts}, recorder), strict=True))
    best = {W: _Best(W, counts[W]) for W in counts if _on_any_rank(W, gradients[W] is not None)}
    if not best:
        raise ValueError(
            "The loss that `closure()` returns depends on no sparse parameter of the model. It has "
            "to run the model, with gradients on."
        )
    others = []
    for W in best:
        factors = recorder.factors(W)
        if _on_any_rank(W, not _explains(factors, W, gradients[W])):
            others.append(W)
        else:
            _score_panels(best[W], factors)
    for blocks in _passes(others):
        stand_ins = {W: _with_block(W, block) for W, block in blocks.items()}
        for (W, wider), gradient in zip(stand_ins.items(), run(stand_ins, None), strict=True):
            gradient = torch.zeros_like(wider.values()) if gradient is None else gradient
            first = int(torch.searchsorted(best[W].stored, blocks[W].start))
            best[W].offer(blocks[W].start, gradient[first : first + len(blocks[W])])
    return {W: each.indices() for W, each in best.items()}


class _Caller(nn.Module):
    """Lets `functional_call` run a closure."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, closure: Callable[[], Any]) -> Any:
        return closure()


def _gradients(
    model: nn.Module,
    closure: Callable[[], Tensor],
    replaced: Mapping[str, Tensor],
    weights: list[Sparse],
    recorder: Any,
) -> list[Tensor | None]:
    """One pass, which leaves running statistics and random generators as they were."""
    found: dict[int, Tensor] = {}

    def differentiate() -> None:
        # A compiled model would be compiled again for the recorder, and for each stand-in.
        with torch.compiler.set_stance("force_eager"), recorder or contextlib.nullcontext():
            loss = closure()
        if found:  # As an optimizer's closure does, it has called `backward` itself.
            return
        if not is_plain(loss) or loss.numel() != 1:
            raise TypeError(f"`closure()` must return the loss, but gave {describe(loss)}.")
        if loss.requires_grad:
            torch.autograd.grad(loss, weights, allow_unused=True)

    buffers = {name: each.clone() for name, each in model.named_buffers() if is_plain(each)}
    tensors = {f"model.{name}": each for name, each in {**buffers, **replaced}.items()}
    device = weights[0].device
    hooks = [
        W.register_hook(functools.partial(found.__setitem__, at)) for at, W in enumerate(weights)
    ]
    try:
        devices = {} if device.type == "cpu" else {"device_type": device.type}
        with torch.enable_grad(), torch.random.fork_rng([device] * len(devices), **devices):  # type: ignore[arg-type]
            torch.func.functional_call(_Caller(model), tensors, (differentiate,))
    finally:
        for hook in hooks:
            hook.remove()
    return [as_values(found.get(at)) for at in range(len(weights))]


class _Recorder(TorchFunctionMode):
    """Keeps the operand of each product with one of `weights`, and the gradient of its result."""

    def __init__(self, weights: Mapping[Sparse, Any]) -> None:
        super().__init__()
        self._views: dict[Any, tuple[Sparse, bool]] = {W: (W, False) for W in weights}
        self._factors: dict[Sparse, list[Factors]] = {W: [] for W in weights}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), name_of(func)
        if name in _TRANSPOSES and args[0] in self._views:
            W, is_transposed = self._views[args[0]]
            self._views[result] = W, not is_transposed
        elif func is F.linear and len(args) > 1:
            self._note(args[1], args[0], result, -1, False)
        elif name in _PRODUCTS and len(args) > 1 and all(map(torch.is_tensor, args)):
            left, right = args[-2:]
            self._note(left, right, result, -min(2, right.dim()), False)
            self._note(right, left, result, -1, True)
        return result

    def _note(self, matrix: Tensor, x: Tensor, result: Tensor, dim: int, transposed: bool) -> None:
        if matrix not in self._views or not (is_plain(x) and result.requires_grad):
            return
        W, is_transposed = self._views[matrix]

        def keep(gradient: Tensor) -> None:
            pair = (each.detach().movedim(dim, -1) for each in (gradient, x.conj()))
            first, second = (each.reshape(-1, each.shape[-1]) for each in pair)
            self._factors[W].append(
                (second, first) if transposed != is_transposed else (first, second)
            )

        if W._pattern.is_matrix and x.numel():
            result.register_hook(keep)

    def factors(self, W: Sparse) -> list[Factors]:
        return self._factors.pop(W)


def _explains(factors: list[Factors], W: Sparse, gradient: Tensor | None) -> bool:
    """Whether the products that were seen make up the gradient of the stored entries."""
    if gradient is None or not factors:
        return gradient is None and W._pattern.is_matrix
    dtype = widened(gradient).dtype
    parts = (_kernels.sampled(W._pattern, a.t().to(dtype), b.t().to(dtype)) for a, b in factors)
    is_coarse = any(each.dtype in HALF_DTYPES for pair in factors for each in pair)
    error = (sum(parts) - gradient).norm()
    return bool(error <= (0.03 if is_coarse else 1e-4) * widened(gradient).norm())


def _on_any_rank(W: Sparse, holds: bool) -> bool:
    return bool(_summed(W, torch.tensor(int(holds), device=W.device)))


def _summed(W: Sparse, part: Tensor) -> Tensor:
    for replica in replicas_of(W)[:1]:
        dist.all_reduce(part := part.clone(), group=replica.group)
    return part


class _Best:
    """The best absent positions of `W` so far, numbered in row-major order."""

    def __init__(self, W: Sparse, count: int) -> None:
        self.W, self._count, self._sizes = W, count, W.shape[: W.sparse_dim()]
        if math.prod(self._sizes) > 1 << 44:
            raise ValueError(
                f"`rewire_` with a closure looks at every position, but {describe(W)} has too "
                "many. Leave the closure out, or pick candidates yourself for `set_pattern_`."
            )
        self.stored = sort_keys(W.indices(), self._sizes).long()
        self._places, self._scores = self.stored[:0], self.stored.new_empty(0, dtype=torch.float32)

    def offer(self, start: int, gradient: Tensor) -> None:
        """`gradient` is that of the positions from `start` on."""
        scores = rewiring.magnitudes(_summed(self.W, widened(gradient)))
        if not scores.amax().isfinite():
            raise ValueError(
                f"The gradient of {describe(self.W)} holds inf or NaN, so it cannot tell where to "
                "grow. Nothing has changed."
            )
        bounds = torch.searchsorted(
            self.stored, self.stored.new_tensor([start, start + len(scores)])
        )
        scores[self.stored[slice(*bounds.tolist())] - start] = -1
        least = self._scores.amin() if len(self._scores) == self._count else -1
        places = (scores > least).nonzero()[:, 0]
        scores = torch.cat([self._scores, scores[places]])
        self._scores, order = scores.topk(min(self._count, len(scores)), sorted=False)
        self._places = torch.cat([self._places, places + start])[order]

    def indices(self) -> Tensor:
        return torch.stack(torch.unravel_index(self._places, self._sizes))


def _score_panels(best: _Best, factors: list[Factors]) -> None:
    (rows, columns), like = best.W.shape, widened(best.W.values().detach()[:0])
    step = max(1, BLOCK_POSITIONS // columns)
    pairs = [(first.to(like), second.to(like)) for first, second in factors]
    for start in range(0, rows, step):
        panel = like.new_zeros(min(step, rows - start), columns)
        for first, second in pairs:
            panel.addmm_(first[:, start : start + step].t(), second)
        best.offer(start * columns, panel.view(-1))


def _passes(weights: list[Sparse]) -> Iterator[dict[Sparse, range]]:
    """The positions of all `weights`, cut into blocks."""
    ends = list(itertools.accumulate(map(rewiring.positions, weights), initial=0))
    for start in range(0, ends[-1], BLOCK_POSITIONS):
        blocks = {
            W: range(max(start, first) - first, min(start + BLOCK_POSITIONS, end) - first)
            for W, (first, end) in zip(weights, itertools.pairwise(ends), strict=True)
        }
        yield {W: block for W, block in blocks.items() if block}


def _with_block(W: Sparse, block: range) -> Sparse:
    places = torch.arange(block.start, block.stop, device=W.device)
    added = torch.stack(torch.unravel_index(places, W.shape[: W.sparse_dim()]))
    values = W.values().detach()
    values = torch.cat([values, values.new_zeros(len(block), *values.shape[1:])])
    values, pattern = coalesce(torch.cat([W.indices(), added], dim=1), values, W.shape)
    return own(values.requires_grad_(), pattern)
