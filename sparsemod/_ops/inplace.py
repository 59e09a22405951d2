"""Writes: elementwise operations in place, the ``_foreach_*`` functions, and ``out=``.

Note [State keeps its pattern]

A parameter, a buffer or a gradient acts as under a mask, as long as no other tensor loses a nonzero
by that. Any other sparse tensor has to end up as the dense one would. All is checked before
anything is written.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sparsemod._errors import (
    PER_ENTRY_HINT,
    STATE_DICT_HINT,
    PatternMismatchError,
    name_of,
    unsupported,
)
from sparsemod._ops.elementwise import (
    IN_PLACE,
    RANDOM_FILLS,
    SCALING,
    ZERO_FILLING,
    ZERO_PRESERVING,
)
from sparsemod._ops.operands import (
    as_operand,
    broadcasts_to,
    is_scalar,
    may_have_derivative,
    nonzeros_outside,
    require_same_pattern,
    sample,
    would_drop,
)
from sparsemod._ops.read_only import check_writable
from sparsemod._pattern import Pattern, formats
from sparsemod._tensor import Sparse
from sparsemod._tensor.handlers import (
    as_values,
    by_position,
    contains_sparse,
    functions_named,
    implements,
    implements_unary,
    on_values,
)
from sparsemod._tensor.sparse import (
    HANDLERS,
    WITH_OUT,
    Handler,
    describe,
    is_plain,
    is_state,
    note_in_graph,
)

_PRODUCTS = ("mul", "multiply")
_ALWAYS_ZERO = {*ZERO_PRESERVING, *_PRODUCTS, "zero", "dropout"}
_ZERO_FROM_ZEROS = {"add", "sub", "subtract", "lerp", "addcmul", "copy"}

Row = Sequence[Any]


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
        if target._shared_values is not None:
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
    for _func in functions_named(f"{_name}_"):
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


class ListCall:
    """Its `rows` hold the arguments for one position each, as a single-tensor function has them."""

    def __init__(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._call, arguments = by_position(func, args, kwargs)
        if any(isinstance(each, Sparse) for each in arguments):
            raise unsupported(func, "takes sparse tensors only inside its lists")
        if "_addc" in name_of(func) and len(arguments) > 3 and isinstance(arguments[3], Tensor):
            arguments[3] = arguments[3].tolist()  # A factor for each position.
        self._are_lists = [isinstance(each, (list, tuple)) for each in arguments]
        lengths = {len(each) for each in arguments if isinstance(each, (list, tuple))}
        if len(lengths) > 1:
            raise RuntimeError(f"`{name_of(func)}` needs lists of one length, but got {lengths}.")
        self.rows: list[Row] = [
            [each[at] if isinstance(each, (list, tuple)) else each for each in arguments]
            for at in range(lengths.pop())
        ]

    def on_rows(self, rows: Sequence[Row]) -> Any:
        """The function on these rows, in one call, which on CUDA is one launch."""
        columns = zip(zip(*rows, strict=True), self._are_lists, strict=True)
        return self._call(*(list(column) if is_list else column[0] for column, is_list in columns))

    def on_row(self, *row: Any) -> Any:
        results = self.on_rows([row])
        return results[0] if results else row[0]  # In place, some versions return nothing.

    def map(self, for_sparse: Callable[[Row], Any]) -> tuple[Any, ...]:
        """The result for each row. Those without a sparse tensor still share one call."""
        dense = {at: row for at, row in enumerate(self.rows) if not contains_sparse(row)}
        found = dict(zip(dense, dense and (self.on_rows([*dense.values()]) or ()), strict=False))
        return tuple(
            found.get(at) if at in dense else for_sparse(row) for at, row in enumerate(self.rows)
        )


_FUSED_OPTIMIZERS = ("_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_")
_OUT_OF_PLACE = "add sub mul div lerp pow clamp_min clamp_max maximum minimum max clone".split()
_SINGLE = {"maximum": torch.clamp_min, "minimum": torch.clamp_max}


def _lists_in_place(func: Any, name: str) -> Handler:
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
        HANDLERS[_func] = _lists_in_place(_func, _name)
for _name in (*ZERO_PRESERVING, *ZERO_FILLING, *_OUT_OF_PLACE):
    if _func := getattr(torch, f"_foreach_{_name}", None):
        HANDLERS[_func] = _out_of_place(_func, _name)
HANDLERS[torch._foreach_norm] = _norm
for _name in _FUSED_OPTIMIZERS:
    HANDLERS[getattr(torch, _name)] = _fused(getattr(torch, _name))
# What `GradScaler` calls. It scales, and looks for what is not finite: zeros matter to neither.
_unscale = torch._amp_foreach_non_finite_check_and_unscale_
HANDLERS[_unscale] = on_values(_unscale)


@implements(WITH_OUT)
def with_out(func: Any, args: Sequence[Any], kwargs: dict[str, Any], out: Any) -> Any:
    if not contains_sparse([*args, *kwargs.values()]):
        raise unsupported(func, "cannot write a dense result into a sparse `out`")
    result = HANDLERS[func](*args, **kwargs)
    if not isinstance(result, Tensor) or not isinstance(out, Tensor):
        raise unsupported(func, "takes no `out` with a sparse tensor", "Use its result instead.")
    if isinstance(out, Sparse) and not isinstance(result, Sparse):
        raise unsupported(func, "cannot write a dense result into a sparse `out`")
    if result.requires_grad:
        raise RuntimeError(f"`{name_of(func)}` cannot record gradients with `out`. Leave it out.")
    if not torch.can_cast(result.dtype, out.dtype):
        raise RuntimeError(f"A result of {result.dtype} cannot be cast to `out` of {out.dtype}.")
    if is_plain(out) and out.shape != result.shape:
        if out.numel():
            raise unsupported(
                func,
                f"gives the shape {tuple(result.shape)}, but `out` has {tuple(out.shape)}",
                "Pass an `out` of the result's shape, or apply the function to `W.values()`.",
            )
        out.resize_(result.shape)
    return out.copy_(result)
