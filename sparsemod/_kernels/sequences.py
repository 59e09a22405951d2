"""All steps of an LSTM as one node of autograd's graph, in float32 on a CPU.

A step is then one product and one native call each way, and the weight's gradient is one product
for all steps. Recorded operator by operator, a step takes several times as long as its products.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsemod import _native
from sparsemod._kernels import backends, derivatives
from sparsemod._kernels.backends import plain
from sparsemod._pattern import Pattern


class Steps(NamedTuple):
    pattern: Pattern  # Of the weight for the hidden state.
    counts: list[int]  # How many sequences take each step. They are the first of the batch.
    reverse: bool
    by_operators: Callable[..., Sequence[Tensor]]  # What `lstm` gives, for higher derivatives.

    def through(self, *packed: Tensor) -> list[tuple[Tensor, ...]]:
        """The rows of each of these tensors for each step, in the order of the steps."""
        steps = list(zip(*(each.split_with_sizes(self.counts) for each in packed), strict=True))
        return steps[::-1] if self.reverse else steps


def covers(*operands: Tensor) -> bool:
    return _native.library is not None and all(
        derivatives.is_unobserved(each, each) and each.is_cpu and each.dtype is torch.float32
        for each in operands
    )


def lstm(steps: Steps, values: Tensor, from_input: Tensor, hidden: Tensor, cell: Tensor) -> Any:
    """The output and the last hidden state and cell. `from_input` and the output are packed."""
    return _Lstm.apply(steps, values, from_input, hidden, cell)  # type: ignore[no-untyped-call]


def _step(name: str, hidden: Tensor, cell: Tensor, gates: Tensor, *others: Tensor) -> None:
    addresses = map(Tensor.data_ptr, (hidden, cell, gates, *others))
    _native.call(name, None, *_native.pool(), gates.shape[0], cell.shape[1], *addresses)


def _check(steps: Steps, states: Sequence[Tensor], gates: Tensor, *packed: Tensor) -> None:
    """The kernels read raw memory, and a saved-tensor hook may give anything back."""
    size, tokens = steps.pattern.shape[1], sum(steps.counts)
    shapes = [tuple(each.shape) for each in (*states, gates, *packed)]
    batch = max(len(states[0]), *steps.counts)
    wanted = [(batch, size)] * 2 + [(tokens, 4 * size)] + [(tokens, size)] * len(packed)
    if shapes != wanted or steps.pattern.shape[0] != 4 * size or not covers(gates, *packed):
        raise RuntimeError(
            f"An LSTM whose hidden weight has {steps.pattern.describe()} needs states and gates of "
            f"the shapes {wanted} in float32 on the CPU, but got {shapes}."
        )


def _by_operators(
    steps: Steps, inputs: Sequence[Tensor], grads: Sequence[Tensor]
) -> list[Tensor | None]:
    """The gradients of `lstm`, in a way that can itself be differentiated, batched or watched."""
    with torch.enable_grad():
        own = [each.view_as(each) for each in inputs]  # One may depend on another.
        outputs = steps.by_operators(*own)
    wanted = [each for each in own if each.requires_grad]
    found = iter(torch.autograd.grad(outputs, wanted, grads, create_graph=torch.is_grad_enabled()))
    return [next(found) if each.requires_grad else None for each in own]


class _Lstm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, steps: Steps, *inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        values, from_input, *first = map(plain, inputs)
        _check(steps, first, from_input)
        (hidden, cell), gates = map(Tensor.clone, first), torch.empty_like(from_input)
        cells, output, hiddens = (cell.new_empty(len(gates), cell.shape[1]) for _ in range(3))
        for *own, hidden_before in steps.through(gates, cells, output, from_input, hiddens):
            active = hidden if len(hidden) == len(hidden_before) else hidden[: len(hidden_before)]
            from_hidden = backends.product(steps.pattern, values, active, -1, False)
            _step("lstm_forward", hidden, cell, *own, from_hidden, hidden_before)
        ctx.steps = steps
        ctx.save_for_backward(*inputs, gates, cells, hiddens)
        return output, hidden, cell

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        steps, (*inputs, gates, cells, hiddens) = ctx.steps, ctx.saved_tensors
        if torch.is_grad_enabled() or not covers(*grads):
            return None, *_by_operators(steps, inputs, grads)
        values, gates, cells, of_output, *last = map(plain, (inputs[0], gates, cells, *grads))
        _check(steps, last, gates, cells, of_output)
        (of_hidden, of_cell), of_gates = map(Tensor.clone, last), torch.empty_like(gates)
        for own in reversed(steps.through(gates, cells, of_output, of_gates)):
            _step("lstm_backward", of_hidden, of_cell, *own)
            before = backends.product(steps.pattern, values, own[-1], -1, True)
            ended = of_hidden[len(before) :] if len(before) < len(of_hidden) else None
            of_hidden = before if ended is None else torch.cat([before, ended])
        is_trained = ctx.needs_input_grad[1]
        of_values = backends.sampled(steps.pattern, of_gates, hiddens, -1) if is_trained else None
        return None, of_values, of_gates, of_hidden, of_cell
