"""In-place operations: an allowlist of elementwise and fill operations on the stored values."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sparsemod import formats
from sparsemod.errors import PatternMismatchError
from sparsemod.ops.copies import check_writable
from sparsemod.ops.elementwise import ZERO_FILLING, ZERO_PRESERVING
from sparsemod.ops.operands import (
    as_operand,
    broadcasts_to,
    is_scalar,
    require_same_pattern,
    sample,
)
from sparsemod.pattern import Pattern
from sparsemod.tensor import (
    HANDLERS,
    Handler,
    Sparse,
    describe,
    implements_unary,
    name_of,
    on_storage,
    spellings,
    unsupported,
)

_SCALING = ["mul", "multiply", "div", "divide", "true_divide"]
_ARITHMETIC = """
    add sub subtract addcmul addcdiv lerp pow clamp clip clamp_min clamp_max maximum minimum copy
    masked_fill
""".split()
_FILLS = "zero fill bernoulli cauchy exponential geometric log_normal normal random uniform".split()
IN_PLACE = [*ZERO_PRESERVING, *ZERO_FILLING, *_SCALING, *_ARITHMETIC, *_FILLS]

_OPERATORS = {
    "__iadd__": "add",
    "__isub__": "sub",
    "__imul__": "mul",
    "__itruediv__": "div",
    "__idiv__": "div",
    "__ipow__": "pow",
}


def _in_place(func: Any, name: str) -> Handler:
    on_values = on_storage(func)

    def handler(*args: Any, **kwargs: Any) -> Tensor:
        target, *operands = args or (kwargs.pop("input"),)
        if isinstance(target, Sparse):
            check_writable(func, target)
            pattern = target._pattern
        else:
            sparse = [arg for arg in (*operands, *kwargs.values()) if isinstance(arg, Sparse)]
            pattern = sparse[0]._pattern
            if target.layout != torch.strided or target.shape != pattern.values_shape:
                return _into_dense(func, name, target, operands, kwargs)
        operands = [_aligned(name, operand, pattern) for operand in operands]
        kwargs = {key: _aligned(name, value, pattern) for key, value in kwargs.items()}
        on_values(target, *operands, **kwargs)
        return target  # type: ignore[no-any-return]

    return handler


def _aligned(name: str, operand: Any, pattern: Pattern) -> Any:
    """An operand as a scalar, or as one number per stored value of `pattern`."""
    if is_scalar(operand):
        return operand
    operand = as_operand(operand)
    if isinstance(operand, Sparse):
        require_same_pattern(f"{name}_", pattern, operand._pattern)
        return operand.values()
    if operand.shape == pattern.values_shape:
        return operand
    if not broadcasts_to(operand.shape, pattern.shape):
        raise RuntimeError(
            f"`{name}_` on a sparse tensor of {pattern.describe()} got {describe(operand)}. An "
            f"operand must have the shape of `values()`, {pattern.values_shape}, or broadcast."
        )
    if name == "copy":
        return values_within(operand.expand(pattern.shape), pattern)
    if name in (*_SCALING, "masked_fill") or operand.numel() == 1:
        return sample(operand, pattern)
    raise unsupported(
        f"{name}_",
        f"changes only stored values, so it would drop most of {describe(operand)}",
        "To use just its elements at the stored positions, pass `dense.sparse_mask(W)`.",
    )


def values_within(dense: Tensor, pattern: Pattern) -> Tensor:
    """The values of a dense matrix that has no nonzeros outside `pattern`."""
    values = sample(dense, pattern.to(dense.device))
    outside = int(dense.count_nonzero()) - int(values.count_nonzero())
    if outside:
        raise PatternMismatchError(
            f"A dense tensor has {outside} nonzeros outside the sparsity pattern "
            f"({pattern.describe()}), which would be lost. To drop them, pass "
            "`dense.sparse_mask(W)`; to adopt their pattern, set `W.data = Sparse(dense)`."
        )
    return values


def _into_dense(
    func: Any, name: str, target: Tensor, operands: list[Any], options: dict[str, Any]
) -> Tensor:
    """A dense matrix as the target gets what it would get from the dense matrix."""

    def densified(operand: Any) -> Any:
        if not isinstance(operand, Sparse):
            return operand
        pattern = operand._pattern
        if target.layout != torch.strided:
            problem = f"cannot write {describe(operand)} into {describe(target)}"
            raise unsupported(func, problem, "Convert it with `to_sparse_coo()` first.")
        if not broadcasts_to(pattern.shape, target.shape):
            raise RuntimeError(
                f"`{name}_` cannot write {describe(operand)} into {describe(target)}. The target "
                "must have the shape of the matrix, or that of its `values()`."
            )
        if name in ("mul", "multiply"):  # An absent entry stays zero against inf and NaN.
            stored = torch.ones(pattern.values_shape, dtype=torch.bool, device=pattern.device)
            target.masked_fill_(~formats.to_dense(stored, pattern), 0)
        return formats.to_dense(operand.values(), pattern)

    func(target, *map(densified, operands), **{k: densified(v) for k, v in options.items()})
    return target


def _initializer(func: Any) -> Handler:
    def handler(tensor: Sparse, *args: Any, **kwargs: Any) -> Sparse:
        check_writable(func, tensor)
        with torch.no_grad():
            func(tensor.values(), *args, **kwargs)
        return tensor

    return handler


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
for _func in (nn.init.uniform_, nn.init.normal_, nn.init.constant_):
    implements_unary(_func)(_initializer(_func))
