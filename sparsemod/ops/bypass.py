"""Copies, casts and aliases that C++ makes of a sparse tensor, as ``torch.tensor(W)`` does.

They mean the same for the values as for the matrix, so the tripwire lets them keep the pattern.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from sparsemod.tensor import Sparse
from sparsemod.tensor.handlers import on_storage
from sparsemod.tensor.read_only import as_alias_of
from sparsemod.tensor.sparse import as_leaf
from sparsemod.tensor.table import BYPASS_HANDLERS, Handler
from sparsemod.tensor.tripwire import bypassed, disarmed

aten = torch.ops.aten


def _keeping_the_pattern(func: Any, is_alias: bool) -> Handler:
    def handler(input: Sparse, *args: Any, **kwargs: Any) -> Tensor:
        # Autograd views a tensor in its own shape to give it another place in the graph.
        if func is aten.view.default and tuple(args[0]) != input._pattern.values_shape:
            raise bypassed(func)
        with disarmed():
            values = func(input, *args, **kwargs)
        result = as_leaf(values, input._pattern.to(values.device))
        return as_alias_of(input, result) if is_alias else result

    return handler


for _func in (aten.alias.default, aten.detach.default, aten.view.default):
    BYPASS_HANDLERS[_func] = _keeping_the_pattern(_func, is_alias=True)
for _func in (aten.clone.default, aten._to_copy.default):
    BYPASS_HANDLERS[_func] = _keeping_the_pattern(_func, is_alias=False)


# Autograd answers these, or breaks them down into the ones above. In inference mode they arrive.
BYPASS_HANDLERS[aten.detach_.default] = lambda input: input
for _func in (
    *(getattr(aten.to, name) for name in ("device", "dtype", "dtype_layout", "other")),
    aten.contiguous.default,
):
    BYPASS_HANDLERS[_func] = on_storage(_func.decompose)


def _on_the_storage(func: Any) -> Handler:
    def handler(*args: Any, **kwargs: Any) -> Any:
        with disarmed():
            return func(*args, **kwargs)

    return handler


# Forward mode compares a tangent with its tensor through these, and makes one of zeros. They read
# no values, and to autograd a tangent has one number per entry.
for _packet in (
    aten._has_same_storage_numel,
    aten._new_zeros_with_same_feature_meta,
    aten.is_same_size,
    aten.zeros_like,
):
    BYPASS_HANDLERS[_packet.default] = _on_the_storage(_packet.default)
