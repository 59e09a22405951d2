"""Functions that go element by element, and conditions. Those that keep zeros stay sparse."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from numbers import Number
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsemod._errors import fills_zeros, name_of, unsupported
from sparsemod._ops.broadcasting import (
    alike,
    broadcast_shape,
    expanded,
    has_dense_peer,
    on_dense,
    on_entries,
)
from sparsemod._ops.operands import (
    colocate,
    is_scalar,
    matrix_parts,
    may_have_derivative,
    on_union,
    sample,
    shape_of,
)
from sparsemod._ops.read_only import check_writable, mark_read_only
from sparsemod._pattern import formats
from sparsemod._tensor import Sparse
from sparsemod._tensor.handlers import (
    by_position,
    functions_named,
    getter,
    implements,
    implements_unary,
)
from sparsemod._tensor.sparse import HANDLERS, Handler, describe, is_plain, is_state, wrap

ZERO_PRESERVING = """
    abs absolute angle arcsin arcsinh arctan arctanh asin asinh atan atanh ceil conj conj_physical
    deg2rad erf erfinv expm1 fix floor frac isinf isnan isneginf isposinf log1p nan_to_num neg
    negative positive rad2deg relu round sgn sign signbit sin sinh sqrt square tan tanh trunc
""".split()
ZERO_FILLING = """
    acos acosh arccos arccosh cos cosh digamma erfc exp exp2 i0 isfinite lgamma log log10 log2
    logical_not logit reciprocal rsqrt sigmoid sinc
""".split()

SCALING = ["mul", "multiply", "div", "divide", "true_divide"]
_ARITHMETIC = """
    add sub subtract addcmul addcdiv lerp pow clamp clip clamp_min clamp_max maximum minimum copy
    masked_fill
""".split()
RANDOM_FILLS = "bernoulli cauchy exponential geometric log_normal normal random uniform".split()
IN_PLACE = [*ZERO_PRESERVING, *ZERO_FILLING, *SCALING, *_ARITHMETIC, "zero", "fill", *RANDOM_FILLS]

#: Their results are masks, which are dense where an absent entry makes them true.
PREDICATES = """
    eq ne lt le gt ge not_equal less less_equal greater greater_equal isclose isfinite logical_not
    logical_and logical_or logical_xor bitwise_not invert
""".split()

#: These two kinds read no element.
QUESTIONS = """
    shape size ndim dim ndimension __len__ layout sparse_dim dense_dim _nnz numel nelement nbytes
    device dtype itemsize element_size get_device name names has_names data_ptr untyped_storage
    _use_count _cdata _is_view _has_compatible_shallow_copy_type __dir__ __repr__ __format__
""".split()
AUTOGRAD = """
    grad _grad grad_fn _grad_fn grad_dtype requires_grad requires_grad_ retains_grad retain_grad
    output_nr _version _base _backward_hooks _post_accumulate_grad_hooks register_hook backward
    register_post_accumulate_grad_hook _has_grad_dtype_override
""".split()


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
    (functions_named("clamp", "clip"), _clamp_keeps_zero),
    (functions_named("clamp_min"), lambda min: _clamp_keeps_zero(min=min)),
    (functions_named("clamp_max"), lambda max: _clamp_keeps_zero(max=max)),
    ([*functions_named("pow", "float_power"), Tensor.__pow__], _power_keeps_zero),
    (functions_named("fmod", "remainder", "floor_divide"), _is_nonzero),
    ([Tensor.__mod__, Tensor.__floordiv__], _is_nonzero),
    (functions_named("xlogy"), lambda other: other > 0),
    (functions_named("maximum", "fmax"), lambda other: other <= 0 and _is_constant(other)),
    (functions_named("minimum", "fmin"), lambda other: other >= 0 and _is_constant(other)),
    ([F.hardtanh], lambda min_val=-1.0, max_val=1.0: _clamp_keeps_zero(min_val, max_val)),
    ([F.threshold, torch.threshold], lambda threshold, value: threshold < 0 or value == 0),
    ([*functions_named("gt", "greater"), Tensor.__gt__], _is_false_at_zero(operator.gt)),
    ([*functions_named("ge", "greater_equal"), Tensor.__ge__], _is_false_at_zero(operator.ge)),
    ([*functions_named("lt", "less"), Tensor.__lt__], _is_false_at_zero(operator.lt)),
    ([*functions_named("le", "less_equal"), Tensor.__le__], _is_false_at_zero(operator.le)),
    ([*functions_named("ne", "not_equal"), Tensor.__ne__], _is_false_at_zero(operator.ne)),
    ([*functions_named("eq"), Tensor.__eq__], _is_false_at_zero(operator.eq)),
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
        call = f"{{}}.{name}({rest})"
    else:
        call = f"F.{name}({{}}{', ...' if rest else ''})"
    return fills_zeros(name, f"{becomes:g}" if isinstance(becomes, float) else becomes, call)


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


@implements_unary(*functions_named("prelu"))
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


_register(functions_named(*ZERO_PRESERVING, "real", "imag", "copysign"), True)
_register(functions_named("dropout", "celu", "selu", "hardshrink", "rrelu"), True)
_register(_in(F, _ZERO_PRESERVING_ACTIVATIONS) + _in(torch.special, ZERO_PRESERVING), True)
_register([Tensor.__abs__, Tensor.__neg__, Tensor.__pos__], True)
_register(
    functions_named(*ZERO_FILLING, "bitwise_not", "__invert__") + _in(F, _ZERO_FILLING_ACTIVATIONS),
    False,
)
for _funcs, _condition in _CONDITIONS:
    _register(_funcs, _condition)
for _func in functions_named(*_OF_SEVERAL_TENSORS):
    HANDLERS[_func] = _of_several_tensors(_func, HANDLERS.get(_func))
for _func in (Tensor.__eq__, Tensor.__ne__):
    HANDLERS[_func] = _comparing(HANDLERS[_func])
HANDLERS[getter("real")] = HANDLERS[torch.real]
HANDLERS[getter("imag")] = HANDLERS[torch.imag]


def _is_mostly_zero(operand: Any) -> bool:
    if isinstance(operand, Sparse):
        return True
    is_trained = isinstance(operand, Tensor) and may_have_derivative(operand)
    return is_scalar(operand) and not is_trained and bool(operand == 0)


def _chosen(name: str, func: Any, condition: Tensor, chosen: Any, other: Any) -> Tensor:
    """Sparse if the result is zero wherever no operand has an entry, and else dense."""
    condition, chosen, other = colocate(condition, chosen, other)
    is_rarely_chosen = isinstance(condition, Sparse)
    is_sparse = _is_mostly_zero(other) and (is_rarely_chosen or _is_mostly_zero(chosen))
    return (on_entries if is_sparse else on_dense)(name, func, condition, chosen, other)


@implements(torch.where)
def where(condition: Tensor, input: Any = None, other: Any = None, **named: Any) -> Any:
    input = named.pop("self", input)  # PyTorch's name for it, if it is a number.
    if input is None and other is None:
        return condition.nonzero(as_tuple=True)
    return _chosen("where", torch.where, condition, input, other)


@implements(Tensor.where)
def where_method(input: Tensor, condition: Tensor, other: Any) -> Tensor:
    return _chosen("where", torch.where, condition, input, other)


@implements(*functions_named("masked_fill"))
def masked_fill(input: Tensor, mask: Tensor, value: Any) -> Tensor:
    if not is_scalar(value):
        raise RuntimeError(f"`masked_fill` takes one value, not {describe(value)}. Use `where`.")
    return _chosen("masked_fill", lambda m, v, x: x.masked_fill(m, v), mask, value, input)


@implements(*functions_named("masked_select"))
def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    if mask.dtype != torch.bool:
        raise RuntimeError(f"`masked_select` needs a mask of torch.bool, not {mask.dtype}.")
    shape = broadcast_shape("masked_select", input, mask)
    input, mask = (
        expanded("masked_select", each, shape) if isinstance(each, Sparse) else each.expand(shape)
        for each in colocate(input, mask)
    )
    return input[mask.nonzero(as_tuple=True)]


@implements_unary(*functions_named("nonzero", "argwhere"))
def nonzero(input: Sparse, *, as_tuple: bool = False) -> Any:
    found = input.values().nonzero()
    indices = input._pattern.coordinates().t().index_select(0, found[:, 0])
    indices = torch.cat([indices.long(), found[:, 1:]], dim=1)
    return indices.unbind(1) if as_tuple else indices


def _comparable(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """Two plain tensors that agree exactly where two tensors of one shape do."""
    if not (isinstance(left, Sparse) and isinstance(right, Sparse)):
        left, right = (
            formats.to_dense(side.values(), side._pattern) if isinstance(side, Sparse) else side
            for side in (left, right)
        )
        return left, right
    left, right = on_union(*alike([left, right]))
    return left.values(), right.values()


@implements(*functions_named("equal"))
def equal(input: Tensor, other: Tensor) -> bool:
    if shape_of(input) != shape_of(other):
        return False
    return torch.equal(*_comparable(*colocate(input, other)))


@implements(*functions_named("allclose"))
def allclose(input: Tensor, other: Tensor, *tolerances: Any, **options: Any) -> bool:
    if shape_of(input) != shape_of(other):
        problem = f"does not broadcast, but got {describe(input)} and {describe(other)}"
        raise unsupported("allclose", problem)
    return torch.allclose(*_comparable(*colocate(input, other)), *tolerances, **options)
