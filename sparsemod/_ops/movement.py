"""Moves, casts, copies and factories. The indices follow the values, and are never cast."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from sparsemod._errors import name_of, unsupported
from sparsemod._ops.broadcasting import require_dense_room
from sparsemod._ops.read_only import as_alias_of
from sparsemod._pattern import formats
from sparsemod._tensor import Sparse
from sparsemod._tensor.handlers import (
    functions_named,
    getter,
    implements,
    implements_unary,
    on_storage,
    on_values,
)
from sparsemod._tensor.sparse import HANDLERS, Handler, as_leaf, is_plain, own
from sparsemod._tensor.tripwire import BYPASS_HANDLERS, bypassed, disarmed

_CONVERSIONS = """
    cpu cuda xpu mtia pin_memory bfloat16 bool byte cdouble cfloat char double float half int long
    short clone contiguous resolve_conj resolve_neg empty_like zeros_like
""".split()

aten = torch.ops.aten


def _converting(func: Any, is_alias: bool = False) -> Handler:
    def convert(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        # A sparse tensor may also come as the example of a dtype and a device.
        args = tuple(_example(arg) for arg in args)
        kwargs = {name: _example(value) for name, value in kwargs.items()}
        if not isinstance(input, Sparse):
            return func(input, *args, **kwargs)
        if kwargs.get("layout") not in (None, input.layout):
            raise unsupported(func, f"cannot change a sparse tensor to {kwargs['layout']}")
        kwargs.pop("layout", None)
        if kwargs.get("memory_format") in (torch.channels_last, torch.channels_last_3d):
            del kwargs["memory_format"]  # For a weight, from `Module.to`. Entries have one order.
        values = input.values()
        result = func(values, *args, **kwargs)
        if result is values:
            return input
        if not isinstance(result, Tensor):  # `type()` without arguments gives a name.
            return result
        if not is_plain(result):
            raise unsupported(func, f"cannot change a sparse tensor to {result.layout}")
        if func is Tensor.pin_memory and input._pattern.is_known:
            input._pattern.pin_memory()
        # Positionally, it is the first flag of `to` and of `cuda`.
        flags = [arg for arg in args if isinstance(arg, bool)]
        non_blocking = kwargs.get("non_blocking", flags[0] if flags else False)
        result = own(result, input._pattern.to(result.device, non_blocking))
        return as_alias_of(input, result) if is_alias else result

    return convert


def _example(value: Any) -> Any:
    return value.values() if isinstance(value, Sparse) else value


for _func in functions_named(*_CONVERSIONS):
    implements_unary(_func)(_converting(_func))
for _func in functions_named("detach"):
    implements_unary(_func)(_converting(_func, is_alias=True))
for _func in (Tensor.to, Tensor.type, Tensor.type_as):
    HANDLERS[_func] = _converting(_func)
_untracked = _converting(lambda values: values.data, is_alias=True)


@implements(getter("data"))
def data(input: Sparse) -> Sparse:
    if input._source is not None and not torch.compiler.is_compiling():
        input._has_silent_alias = True
    return _untracked(input)  # type: ignore[no-any-return]


def _filling(func: Any) -> Handler:
    def fill(input: Sparse, *args: Any, **kwargs: Any) -> Tensor:
        if name_of(func) == "full_like" and (args[0] if args else kwargs.get("fill_value")) == 0:
            kwargs.pop("fill_value", None)
            return torch.zeros_like(input, **kwargs)
        shape = input._pattern.shape
        require_dense_room(name_of(func), math.prod(shape), [input])
        return func(input.new_empty(shape), *args, **kwargs)  # type: ignore[no-any-return]

    return fill


for _func in functions_named("full_like", "ones_like", "rand_like", "randn_like", "randint_like"):
    implements_unary(_func)(_filling(_func))
for _func in functions_named("new", "new_empty", "new_full", "new_ones", "new_tensor", "new_zeros"):
    implements_unary(_func)(on_values(_func))
HANDLERS[Tensor.share_memory_] = on_storage(Tensor.share_memory_)
HANDLERS[Tensor._indices] = Sparse.indices
for _name in ("values", "indices", "crow_indices", "col_indices"):  # As in `Tensor.values(W)`.
    HANDLERS[getattr(Tensor, _name)] = getattr(Sparse, _name)


@implements_unary(Tensor.to_dense)
def to_dense(
    input: Sparse, dtype: torch.dtype | None = None, *, masked_grad: bool | None = None
) -> Tensor:
    values = input.values()
    return formats.to_dense(values if dtype is None else values.to(dtype), input._pattern)


@implements_unary(Tensor.to_sparse)
def to_sparse(input: Sparse, sparse_dim: int | None = None, **options: Any) -> Tensor:
    if sparse_dim not in (None, input.sparse_dim()):
        raise unsupported(
            "to_sparse", f"cannot change {input.sparse_dim()} sparse dimensions to {sparse_dim}"
        )
    return input.to_sparse_coo().to_sparse(**options)


@implements_unary(Tensor.to_sparse_csc)
def to_sparse_csc(input: Sparse) -> Tensor:
    return input.to_sparse_coo().to_sparse_csc()


@implements_unary(Tensor.coalesce)
def coalesce(input: Sparse) -> Sparse:
    return input


@implements_unary(Tensor._coalesced_)
def mark_coalesced(input: Sparse, coalesced: bool) -> Sparse:
    return input


@implements(Tensor._values)
def raw_values(input: Sparse) -> Tensor:
    return input.values().detach()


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
