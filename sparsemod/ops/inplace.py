"""Elementwise operations in place, and fills."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sparsemod.errors import name_of
from sparsemod.tensor import Sparse
from sparsemod.tensor.containers import by_position
from sparsemod.tensor.handlers import implements_unary, spellings
from sparsemod.tensor.pointwise import IN_PLACE
from sparsemod.tensor.table import HANDLERS, Handler
from sparsemod.tensor.writes import finish_write, plain_operands

_OPERATORS = {
    "__iadd__": "add",
    "__isub__": "sub",
    "__imul__": "mul",
    "__itruediv__": "div",
    "__idiv__": "div",
    "__ipow__": "pow",
}


def _in_place(func: Any, name: str) -> Handler:
    def handler(*args: Any, **kwargs: Any) -> Tensor:
        call, operands = by_position(func, args or (kwargs.pop("input"),), kwargs)
        call(*plain_operands(name, call, operands))
        finish_write(name, operands)
        return operands[0]  # type: ignore[no-any-return]

    return handler


@implements_unary(nn.init.uniform_)
@torch.no_grad()
def uniform_(tensor: Sparse, a: float = 0.0, b: float = 1.0, generator: Any = None) -> Tensor:
    return tensor.uniform_(a, b, generator=generator)


@implements_unary(nn.init.normal_)
@torch.no_grad()
def normal_(tensor: Sparse, mean: float = 0.0, std: float = 1.0, generator: Any = None) -> Tensor:
    return tensor.normal_(mean, std, generator=generator)


@implements_unary(nn.init.constant_)
@torch.no_grad()
def constant_(tensor: Sparse, val: float) -> Tensor:
    return tensor.fill_(val)


@implements_unary(nn.init.kaiming_uniform_)
def kaiming_uniform_(tensor: Sparse, generator: torch.Generator | None, **options: Any) -> Sparse:
    """Draw with the fan of the dense matrix, as the other initializers do by themselves."""
    if 0 not in tensor.shape:
        gain = nn.init.calculate_gain(options["nonlinearity"], options["a"])
        bound = gain * (3 / nn.init._calculate_correct_fan(tensor, options["mode"])) ** 0.5
        nn.init.uniform_(tensor, -bound, bound, generator=generator)
    return tensor


for _name in IN_PLACE:
    for _func in spellings(f"{_name}_"):
        HANDLERS[_func] = _in_place(_func, _name)
for _operator, _name in _OPERATORS.items():
    HANDLERS[getattr(Tensor, _operator)] = _in_place(getattr(Tensor, f"{_name}_"), _name)
for _func in (
    F.leaky_relu_,
    F.elu_,
    F.hardtanh_,
    torch.threshold_,
    F.selu_,
    F.celu_,
    torch.dropout_,
):
    HANDLERS[_func] = _in_place(_func, name_of(_func).rstrip("_"))
