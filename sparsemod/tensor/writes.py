"""What an elementwise write may do where nothing is stored. All is checked before any is written.

State acts as under a mask, as long as no other tensor loses a nonzero by that. Any other sparse
tensor has to end up as the dense one would.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsemod.errors import PER_ENTRY_HINT, STATE_DICT_HINT, unsupported
from sparsemod.pattern import Pattern
from sparsemod.tensor import formats
from sparsemod.tensor.operands import (
    as_operand,
    broadcasts_to,
    is_scalar,
    may_have_derivative,
    nonzeros_outside,
    require_same_pattern,
    sample,
    would_drop,
)
from sparsemod.tensor.pointwise import RANDOM_FILLS, SCALING, ZERO_PRESERVING
from sparsemod.tensor.read_only import check_writable
from sparsemod.tensor.sparse import Sparse, describe, is_plain, is_state, note_in_graph

_PRODUCTS = ("mul", "multiply")
_ALWAYS_ZERO = {*ZERO_PRESERVING, *_PRODUCTS, "zero", "dropout"}
_ZERO_FROM_ZEROS = {"add", "sub", "subtract", "lerp", "addcmul", "copy"}


def plain_operands(name: str, call: Callable[..., Any], operands: Sequence[Any]) -> list[Any]:
    """What `call`, which writes to the first of `operands`, has to get in their place."""
    target, *others = operands
    if not isinstance(target, Sparse):
        return [target, *(_for_dense(name, target, other) for other in others)]
    check_writable(f"{name}_", target)
    others = [as_operand(other) for other in others]
    entries = [_at_entries(name, other, target._pattern) for other in others]
    if name in RANDOM_FILLS:
        check_random_fill(name, target)
    elif not _keeps_zeros(name, others):
        _check_absent(name, call, target, others)
    return [target._unchecked_values(), *entries]


def finish_write(name: str, operands: Sequence[Any]) -> None:
    """After the call with `plain_operands`."""
    target, *others = operands
    if isinstance(target, Sparse):
        target._absent = None
        if target._lent_values is not None:
            target._share_history()
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            note_in_graph(target)
    elif name in _PRODUCTS:  # An absent entry stays zero against inf and NaN.
        for pattern in (other._pattern for other in others if isinstance(other, Sparse)):
            stored = torch.ones(pattern.values_shape, dtype=torch.bool, device=pattern.device)
            target.masked_fill_(~formats.to_dense(stored, pattern), 0)


def check_random_fill(name: str, target: Sparse) -> None:
    check_writable(f"{name}_", target)
    pattern = target._pattern
    if not is_state(target) and math.prod(pattern.values_shape) < math.prod(pattern.shape):
        raise _fills_zeros(name)


def at_absent(call: Callable[..., Any], operands: Sequence[Any]) -> Tensor:
    """What a write makes of absent entries, which `operands` hold in a shape that broadcasts."""
    target, *others = operands
    shapes = {each.shape for each in operands if isinstance(each, Tensor) and each.numel() != 1}
    target = target.expand(
        torch.broadcast_shapes(target.shape, *shapes) if shapes else target.shape
    )
    call(target := target.clone(), *others)
    return target  # type: ignore[no-any-return]


def _keeps_zeros(name: str, others: Sequence[Any]) -> bool:
    """The usual cases, told without looking at a number."""
    if name in _ALWAYS_ZERO:
        return True
    are_sparse = [isinstance(other, Sparse) for other in others]
    if name in SCALING:
        return not any(are_sparse)
    if name not in _ZERO_FROM_ZEROS or not any(are_sparse[:1]):
        return False
    return all(isinstance(other, Sparse) or is_scalar(other) for other in others)


def _check_absent(name: str, call: Callable[..., Any], target: Sparse, others: list[Any]) -> None:
    dense, pattern = [*filter(is_plain, others)], target._pattern
    if is_masked := is_state(target):
        # A mask may drop a constant, but not what another tensor holds.
        brings_numbers = (each.dim() if name == "copy" else each.numel() != 1 for each in dense)
        if name == "masked_fill" or not any(brings_numbers):
            return
    elif torch.is_grad_enabled() and any(map(may_have_derivative, dense)):
        raise _fills_zeros(name)
    device = next((each.device for each in dense if not each.is_cpu), "cpu")

    def zeros(operand: Any) -> Any:
        if not isinstance(operand, Sparse):
            return operand
        return torch.zeros([1] * len(pattern.shape), dtype=operand.dtype, device=device)

    with torch.no_grad():
        outside = nonzeros_outside(at_absent(call, [*map(zeros, (target, *others))]), pattern)
    if outside:
        raise would_drop(outside, pattern) if is_masked or name == "copy" else _fills_zeros(name)


def _fills_zeros(name: str) -> NotImplementedError:
    return unsupported(
        f"{name}_",
        "would fill in the zeros of a sparse tensor, and only parameters, buffers and gradients "
        "act as under a mask",
        f"For the stored entries alone, use `W.values().{name}_(...)`; for the whole matrix, "
        "`W.to_dense()`.",
    )


def _at_entries(name: str, operand: Any, pattern: Pattern) -> Any:
    """An operand as a scalar, or as one number per stored value of `pattern`."""
    if is_scalar(operand):
        return operand
    if isinstance(operand, Sparse):
        require_same_pattern(f"{name}_", pattern, operand._pattern)
        return operand.values()
    if not broadcasts_to(operand.shape, pattern.shape):
        raise RuntimeError(
            f"`{name}_` on a sparse tensor of {pattern.describe()} got {describe(operand)}, which "
            f"does not broadcast to that shape. {STATE_DICT_HINT} {PER_ENTRY_HINT}"
        )
    return sample(operand, pattern)


def _for_dense(name: str, target: Tensor, operand: Any) -> Any:
    """A dense target gets what it would get from the dense matrix."""
    if not isinstance(operand, Sparse):
        return operand
    if target.layout != torch.strided:
        problem = f"cannot write {describe(operand)} into {describe(target)}"
        raise unsupported(f"{name}_", problem, "Convert it with `to_sparse_coo()` first.")
    if not broadcasts_to(operand._pattern.shape, target.shape):
        raise RuntimeError(
            f"`{name}_` cannot write {describe(operand)} into {describe(target)}: it must "
            "broadcast to that shape. For its stored numbers, pass `W.values()`."
        )
    return formats.to_dense(operand.values(), operand._pattern)
