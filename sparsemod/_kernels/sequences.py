"""All steps of an LSTM as one node of autograd's graph, in float32 on a CPU.

A step is then one product and one native call each way, and the weight's gradient is one product
for all steps. Recorded operator by operator, a step takes several times as long as its products.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._autograd import _top_saved_tensors_default_hooks
from torch.compiler import is_dynamo_compiling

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
    """It does not depend on modes: checkpointing needs the same graph with and without one."""
    if _native.library is None or is_dynamo_compiling() or derivatives.is_transformed():
        return False
    return all(map(_is_readable, operands))


def _is_readable(operand: Tensor) -> bool:
    is_plain = type(operand) in (Tensor, torch.nn.Parameter)
    return is_plain and operand.is_cpu and operand.dtype is torch.float32


def lstm(steps: Steps, *inputs: Tensor) -> Any:
    """The output and the last hidden state and cell, from the weight's values, what the input gives
    for the gates, and the first hidden state and cell. The gates and the output are packed.
    """
    is_recorded = torch.is_grad_enabled() and any(each.requires_grad for each in inputs)
    # Whoever has hooks on saved tensors, as checkpointing has, wants to spare memory.
    keeps = is_recorded and _top_saved_tensors_default_hooks(False) is None
    return _Lstm.apply(steps, keeps, *inputs)  # type: ignore[no-untyped-call]


def _step(name: str, count: int, hidden: Tensor, *others: Tensor) -> None:
    addresses = map(Tensor.data_ptr, (hidden, *others))
    _native.call(name, None, *_native.pool(), count, hidden.shape[1], *addresses)


def _checked(steps: Steps, packed: Tensor, width: int, *states: Tensor) -> list[Tensor]:
    """The kernels read raw memory, and a saved-tensor hook may give anything back."""
    size, tensors = steps.pattern.shape[1], (packed, *states)
    wanted = [(sum(steps.counts), width * size), *[(steps.counts[0], size)] * len(states)]
    fits = [each.shape for each in tensors] == wanted and max(steps.counts) == steps.counts[0]
    if not (fits and steps.pattern.shape[0] == 4 * size and all(map(_is_readable, tensors))):
        came = ", ".join(
            f"{tuple(each.shape)} of {each.dtype} on {each.device}" for each in tensors
        )
        raise RuntimeError(
            f"An LSTM whose hidden weight has {steps.pattern.describe()} needs its steps and "
            f"states in the shapes {wanted}, in float32 on the CPU, but got {came}."
        )
    return [plain(packed), *(plain(each).clone() for each in states)]


def _forward(steps: Steps, inputs: Sequence[Tensor], keeps: bool) -> tuple[Any, Any]:
    """The results, and with `keeps` the gates and the cell and hidden state before each step."""
    from_input, hidden, cell = _checked(steps, inputs[1], 4, *inputs[2:])
    rows, size = len(from_input if keeps else cell), cell.shape[1]
    output = cell.new_empty(len(from_input), size)
    kept = [cell.new_empty(rows, width * size) for width in (4, 1, 1)]
    for given, result, *own in steps.through(from_input, output, *(kept if keeps else ())):
        (gates, cells, hiddens), count = own or kept, given.shape[0]
        active = hidden if count == steps.counts[0] else hidden[:count]
        product = backends.product(steps.pattern, inputs[0], active, -1, False)
        _step("lstm_forward", count, hidden, cell, gates, cells, result, given, product, hiddens)
    return (output, hidden, cell), kept if keeps else None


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
    """It saves its inputs alone. What else it keeps, the backward pass can compute again."""

    @staticmethod
    def forward(ctx: Any, steps: Steps, keeps: bool, *inputs: Tensor) -> Any:
        ctx.steps = steps
        ctx.save_for_backward(*inputs)
        if derivatives.is_any_watching():
            return steps.by_operators(*inputs)
        results, ctx.kept = _forward(steps, inputs, keeps)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        steps, inputs, kept = ctx.steps, ctx.saved_tensors, vars(ctx).pop("kept", None)
        is_unobserved = all(map(derivatives.is_unobserved, grads, grads))
        if torch.is_grad_enabled() or not is_unobserved:
            return None, None, *_by_operators(steps, inputs, grads)
        gates, cells, hiddens = kept or _forward(steps, inputs, keeps=True)[1]
        of_output, of_hidden, of_cell = _checked(steps, grads[0], 1, *grads[1:])
        of_gates = torch.empty_like(gates)
        for own in reversed(steps.through(gates, cells, of_output, of_gates)):
            _step("lstm_backward", count := own[0].shape[0], of_hidden, of_cell, *own)
            before = backends.product(steps.pattern, inputs[0], own[-1], -1, True)
            is_whole = count == steps.counts[0]
            of_hidden = before if is_whole else torch.cat([before, of_hidden[count:]])
        is_trained = ctx.needs_input_grad[2]
        of_values = backends.sampled(steps.pattern, of_gates, hiddens, -1) if is_trained else None
        return None, None, of_values, of_gates, of_hidden, of_cell
