"""The ``_foreach_*`` functions and the fused optimizers, on lists that hold sparse tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsemod.errors import PatternMismatchError, name_of
from sparsemod.tensor import Sparse
from sparsemod.tensor.containers import as_values
from sparsemod.tensor.handlers import on_values
from sparsemod.tensor.lists import ListCall
from sparsemod.tensor.operands import require_same_pattern
from sparsemod.tensor.pointwise import IN_PLACE, ZERO_FILLING, ZERO_PRESERVING
from sparsemod.tensor.read_only import check_writable
from sparsemod.tensor.sparse import describe
from sparsemod.tensor.table import HANDLERS, Handler
from sparsemod.tensor.writes import finish_write, plain_operands

_FUSED_OPTIMIZERS = ("_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_")
_OUT_OF_PLACE = "add sub mul div lerp pow clamp_min clamp_max maximum minimum max clone".split()
_SINGLE = {"maximum": torch.clamp_min, "minimum": torch.clamp_max}


def _in_place(func: Any, name: str) -> Handler:
    def handler(*args: Any, **kwargs: Any) -> Any:
        call = ListCall(func, args, kwargs)
        call.on_rows([plain_operands(name, call.on_row, row) for row in call.rows])
        for row in call.rows:
            finish_write(name, row)
        return args[0]

    return handler


def _out_of_place(func: Any, name: str) -> Handler:
    single: Any = _SINGLE.get(name) or getattr(torch, name)

    def handler(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        return ListCall(func, args, kwargs).map(lambda row: single(*row[: len(args)], **kwargs))

    return handler


def _norm(tensors: Sequence[Tensor], ord: float = 2, dtype: Any = None) -> Any:
    """Gradient clipping calls this on each step. Zeros add nothing to the usual norms."""
    if 0 < ord < math.inf:
        return torch._foreach_norm(as_values(tensors), ord, dtype=dtype)
    return tuple(torch.linalg.vector_norm(each, ord, dtype=dtype) for each in tensors)


def _fused(func: Any) -> Handler:
    def handler(*args: Any, **kwargs: Any) -> Any:
        # These kernels check no sizes: they would read and write out of bounds.
        lists = [each for each in args if isinstance(each, (list, tuple)) and each]
        for parameter, *others in zip(*lists, strict=True):
            _check_fused(func, parameter, [other for other in others if other.dim()])
        return on_values(func)(*args, **kwargs)

    return handler


def _check_fused(func: Any, parameter: Tensor, others: list[Tensor]) -> None:
    for other in others:
        if isinstance(parameter, Sparse) != isinstance(other, Sparse):
            raise PatternMismatchError(
                f"`{name_of(func)}` got {describe(other)} as the gradient or state of "
                f"{describe(parameter)}. Load the optimizer's own state, or make a new one."
            )
        if isinstance(parameter, Sparse):
            check_writable(func, parameter)
            require_same_pattern(func, parameter._pattern, other._pattern)  # type: ignore[attr-defined]


for _name in IN_PLACE:
    if _func := getattr(torch, f"_foreach_{_name}_", None):
        HANDLERS[_func] = _in_place(_func, _name)
for _name in (*ZERO_PRESERVING, *ZERO_FILLING, *_OUT_OF_PLACE):
    if _func := getattr(torch, f"_foreach_{_name}", None):
        HANDLERS[_func] = _out_of_place(_func, _name)
HANDLERS[torch._foreach_norm] = _norm
for _name in _FUSED_OPTIMIZERS:
    HANDLERS[getattr(torch, _name)] = _fused(getattr(torch, _name))
# What `GradScaler` calls. It scales, and looks for what is not finite: zeros matter to neither.
_unscale = torch._amp_foreach_non_finite_check_and_unscale_
HANDLERS[_unscale] = on_values(_unscale)
