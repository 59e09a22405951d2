"""Functions that go element by element. Those that keep zero at zero stay sparse."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from numbers import Number
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsemod.errors import fills_zeros, name_of, unsupported
from sparsemod.tensor import Sparse
from sparsemod.tensor.broadcasting import broadcast_shape, has_dense_peer, on_dense, on_entries
from sparsemod.tensor.containers import by_position
from sparsemod.tensor.handlers import getter, implements_unary, spellings
from sparsemod.tensor.operands import (
    colocate,
    is_scalar,
    matrix_parts,
    may_have_derivative,
    sample,
)
from sparsemod.tensor.pointwise import PREDICATES, ZERO_FILLING, ZERO_PRESERVING
from sparsemod.tensor.read_only import check_writable, mark_read_only
from sparsemod.tensor.sparse import describe, is_plain, is_state, wrap
from sparsemod.tensor.table import HANDLERS, Handler

_ZERO_PRESERVING_ACTIVATIONS = """
    celu dropout elu gelu hardshrink hardswish leaky_relu mish relu relu6 rrelu selu silu softshrink
    softsign tanh tanhshrink
""".split()
_OF_SEVERAL_TENSORS = """
    bitwise_and bitwise_or bitwise_xor clamp clamp_max clamp_min clip eq fmax fmin ge greater
    greater_equal gt heaviside hypot isclose le lerp less less_equal logical_and logical_or
    logical_xor lt maximum minimum ne not_equal __and__ __eq__ __ge__ __gt__ __le__ __lt__ __ne__
    __or__ __rand__ __ror__ __rxor__ __xor__
""".split()
_MAY_ALIAS = ("conj", "conj_physical", "real", "imag", "positive", "__pos__", "dropout")
_ZERO_FILLING_ACTIVATIONS = ["hardsigmoid", "logsigmoid", "sigmoid", "softplus"]


def _clamp_keeps_zero(min: Any = None, max: Any = None) -> bool:
    return bool((min is None or min <= 0) and (max is None or max >= 0))


def _is_nonzero(other: Any) -> bool:
    return bool(other != 0)


def _is_constant(other: Tensor) -> bool:
    """At a tie with an absent zero, a bound that trains would miss its share of the gradient."""
    return not other.requires_grad or bool(other != 0)


def _power_keeps_zero(exponent: Any) -> bool:
    return not isinstance(exponent, complex) and bool(exponent > 0)


def _is_false_at_zero(comparison: Callable[[Any, Any], Any]) -> Callable[[Any], bool]:
    return lambda other: not comparison(0, other)


# Whether these keep zero at zero depends on their other arguments.
_CONDITIONS: list[tuple[list[Any], Callable[..., bool]]] = [
    (spellings("clamp", "clip"), _clamp_keeps_zero),
    (spellings("clamp_min"), lambda min: _clamp_keeps_zero(min=min)),
    (spellings("clamp_max"), lambda max: _clamp_keeps_zero(max=max)),
    ([*spellings("pow", "float_power"), Tensor.__pow__], _power_keeps_zero),
    (spellings("fmod", "remainder", "floor_divide"), _is_nonzero),
    ([Tensor.__mod__, Tensor.__floordiv__], _is_nonzero),
    (spellings("xlogy"), lambda other: other > 0),
    (spellings("maximum", "fmax"), lambda other: other <= 0 and _is_constant(other)),
    (spellings("minimum", "fmin"), lambda other: other >= 0 and _is_constant(other)),
    ([F.hardtanh], lambda min_val=-1.0, max_val=1.0: _clamp_keeps_zero(min_val, max_val)),
    ([F.threshold, torch.threshold], lambda threshold, value: threshold < 0 or value == 0),
    ([*spellings("gt", "greater"), Tensor.__gt__], _is_false_at_zero(operator.gt)),
    ([*spellings("ge", "greater_equal"), Tensor.__ge__], _is_false_at_zero(operator.ge)),
    ([*spellings("lt", "less"), Tensor.__lt__], _is_false_at_zero(operator.lt)),
    ([*spellings("le", "less_equal"), Tensor.__le__], _is_false_at_zero(operator.le)),
    ([*spellings("ne", "not_equal"), Tensor.__ne__], _is_false_at_zero(operator.ne)),
    ([*spellings("eq"), Tensor.__eq__], _is_false_at_zero(operator.eq)),
]


def _aliases(result: Sparse, values: Tensor) -> bool:
    return torch._C._is_alias_of(result.values(), values)  # type: ignore[attr-defined, no-any-return]


def _pointwise(func: Any, keeps_zero: Callable[..., bool] | bool) -> Handler:
    name = name_of(func).strip("_")
    may_alias, is_predicate = name_of(func) in _MAY_ALIAS, name in PREDICATES

    def handler(input: Sparse, *args: Any, **kwargs: Any) -> Tensor:
        if not all(is_scalar(arg) for arg in (*args, *kwargs.values())):
            raise unsupported(func, "takes only scalars beside a sparse tensor")
        values = input.values()
        options = {key: value for key, value in kwargs.items() if key != "inplace"}
        if not (keeps_zero if isinstance(keeps_zero, bool) else keeps_zero(*args, **options)):
            if is_predicate:
                return on_dense(name, lambda dense: func(dense, *args, **kwargs), input)
            if not (kwargs.get("inplace") and is_state(input)):
                raise _refusal(func, args, options)
        if kwargs.get("inplace"):
            check_writable(func, input)
            func(values, *args, **kwargs)
            return input
        result = wrap(func(values, *args, **kwargs), input._pattern)
        is_view_of_copy = may_alias and input._stands_for_view and _aliases(result, values)
        return mark_read_only(result) if is_view_of_copy else result

    return handler


def _refusal(func: Any, args: tuple[Any, ...], options: dict[str, Any]) -> NotImplementedError:
    tensors = [arg for arg in (*args, *options.values()) if isinstance(arg, Tensor)]
    zero = torch.zeros((), device=tensors[0].device if tensors else "cpu")
    becomes = func(zero, *args, **options).item()
    name = name_of(func).strip("_").replace("log_sigmoid", "logsigmoid")
    rest = "..." if args or options else ""
    if hasattr(Tensor, name):
        spelling = f"{{}}.{name}({rest})"
    else:
        spelling = f"F.{name}({{}}{', ...' if rest else ''})"
    return fills_zeros(name, f"{becomes:g}" if isinstance(becomes, float) else becomes, spelling)


def _register(funcs: list[Any], keeps_zero: Callable[..., bool] | bool) -> None:
    for func in funcs:
        implements_unary(func)(_pointwise(func, keeps_zero))


def _of_several_tensors(func: Any, with_scalars: Handler | None) -> Handler:
    """Dense beside a dense tensor of the whole shape; otherwise sparse, if zeros stay zeros."""
    name = name_of(func).strip("_")

    def handler(*args: Any, **kwargs: Any) -> Tensor:
        call, (first, *others) = by_position(func, args, kwargs)
        if with_scalars and isinstance(first, Sparse) and all(map(is_scalar, others)):
            return with_scalars(*args, **kwargs)  # type: ignore[no-any-return]
        operands = colocate(first, *others)
        if not has_dense_peer(math.prod(broadcast_shape(name, *operands)), operands):
            if _keeps_zeros(call, operands):
                return on_entries(name, call, *operands)
            if name not in PREDICATES:
                raise unsupported(name, "would fill in the zeros here, or differentiate them")
        return on_dense(name, call, *operands)

    return handler


def _keeps_zeros(call: Callable[..., Tensor], operands: list[Any]) -> bool:
    zeros = [each.values().new_zeros(1) if isinstance(each, Sparse) else each for each in operands]
    return not (any(map(may_have_derivative, filter(is_plain, operands))) or call(*zeros).any())


def _comparing(handler: Handler) -> Handler:
    """Leave ``W == None`` and the like to Python."""
    return lambda input, other: (
        handler(input, other) if isinstance(other, (Tensor, Number)) else NotImplemented
    )


@implements_unary(*spellings("prelu"))
def prelu(input: Sparse, weight: Tensor) -> Sparse:
    if weight.numel() == 1:
        return wrap(torch.prelu(input.values(), weight), input._pattern)
    values, pattern = matrix_parts(input, "prelu")
    if weight.shape != pattern.shape[1:]:
        raise RuntimeError(
            f"`prelu` takes one slope, or one for each column of {describe(input)}, but got "
            f"{describe(weight)}."
        )
    return wrap(torch.where(values > 0, values, values * sample(weight, pattern)), pattern)


def _in(module: Any, names: list[str]) -> list[Any]:
    return [getattr(module, name) for name in names if hasattr(module, name)]


_register(spellings(*ZERO_PRESERVING, "real", "imag", "copysign"), True)
_register(spellings("dropout", "celu", "selu", "hardshrink", "rrelu"), True)
_register(_in(F, _ZERO_PRESERVING_ACTIVATIONS) + _in(torch.special, ZERO_PRESERVING), True)
_register([Tensor.__abs__, Tensor.__neg__, Tensor.__pos__], True)
_register(
    spellings(*ZERO_FILLING, "bitwise_not", "__invert__") + _in(F, _ZERO_FILLING_ACTIVATIONS), False
)
for _funcs, _condition in _CONDITIONS:
    _register(_funcs, _condition)
for _func in spellings(*_OF_SEVERAL_TENSORS):
    HANDLERS[_func] = _of_several_tensors(_func, HANDLERS.get(_func))
for _func in (Tensor.__eq__, Tensor.__ne__):
    HANDLERS[_func] = _comparing(HANDLERS[_func])
HANDLERS[getter("real")] = HANDLERS[torch.real]
HANDLERS[getter("imag")] = HANDLERS[torch.imag]
