"""What a sparse tensor is while an optimizer steps.

Note [Inside an optimizer's step]
An optimizer is to compute what it would for the masked dense model, and that model is masked only
after the step. Until then `sqrt(v) + eps` has eps where nothing is stored, and a norm would notice.

So here a sparse tensor also has `_absent`: what the dense one would hold at the absent positions,
in the smallest shape that broadcasts. An elementwise function runs once on the entries and once on
that, which is mostly a single number, so it stays O(nnz). Any other function uses its handler if
`_absent` is zero and there is one, and else gets the dense matrix. When the step ends, parameters
and gradients drop their `_absent`, which is the mask. The optimizer's state keeps it, and
a call on such state goes by these rules between steps too.
"""

from __future__ import annotations

import contextlib
import functools
import math
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from sparsemod._errors import name_of, unsupported
from sparsemod._ops.broadcasting import broadcast_shape, has_dense_peer, require_dense_room
from sparsemod._ops.elementwise import AUTOGRAD, IN_PLACE, PREDICATES, QUESTIONS, RANDOM_FILLS
from sparsemod._ops.inplace import ListCall, at_absent
from sparsemod._ops.operands import broadcasts_to, sample
from sparsemod._ops.read_only import VIEWS, check_writable, mark_read_only
from sparsemod._pattern import Pattern
from sparsemod._tensor import Sparse
from sparsemod._tensor.handlers import as_values, by_position, instances, writes
from sparsemod._tensor.sparse import (
    ANY_ABSENT,
    HANDLERS,
    IN_STEP,
    STEPS,
    is_dtensor,
    is_plain,
    is_state,
    normalized,
    own,
)
from sparsemod._tensor.tracing import compiler_is_inspecting

_MORE_ELEMENTWISE = """
    radd rsub rmul rdiv rtruediv truediv iadd isub imul idiv itruediv ipow rpow and or xor iand ior
    bitwise_and bitwise_or bitwise_xor where atan2 arctan2 softplus copysign hypot fmax fmin fmod
    remainder float_power heaviside xlogy ones_like full_like
""".split()
_ELEMENTWISE = {*IN_PLACE, *PREDICATES, *_MORE_ELEMENTWISE} - {*RANDOM_FILLS}
_COPIES = "clone contiguous to type type_as cpu cuda bfloat16 half float double bool".split()
_ALIASES = """
    data detach view view_as reshape reshape_as flatten ravel squeeze unsqueeze view_as_real
    view_as_complex
""".split()
_WITHOUT_ELEMENTS = {*QUESTIONS, *AUTOGRAD, "zeros_like", "empty_like", "detach_"}
# Between sparse matrices these fill in, and are far slower than the dense product.
_MATRIX_PRODUCTS = ("matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "tensordot")
_SETTERS = (Tensor.data.__set__, Tensor.grad.__set__)  # type: ignore[attr-defined, union-attr]


@dataclass
class Step:
    optimizer: Any
    frame: FrameType | None = None  # Of a step that was entered late, whose end may go unseen.
    is_suspended: bool = False  # While it serves a call through the usual handlers.
    unmasked: list[Sparse] = field(default_factory=list)

    def mask(self) -> None:
        while self.unmasked:
            self.unmasked.pop()._absent = None


def current() -> Step | None:
    """The innermost step of this thread."""
    steps = STEPS.get(threading.get_ident())
    if not steps:
        return None
    frame = steps[-1].frame
    if frame is not None and all(each is not frame for each, _ in traceback.walk_stack(None)):
        leave()
        return current()
    return steps[-1]  # type: ignore[no-any-return]


def enter(optimizer: Any, frame: FrameType | None = None) -> None:
    STEPS.setdefault(threading.get_ident(), []).append(Step(optimizer, frame))


def leave() -> Step:
    steps = STEPS[threading.get_ident()]
    step = steps.pop()
    if steps:  # As after `super().step()`. The model is masked when the outermost ends.
        steps[-1].unmasked += step.unmasked
    else:
        step.mask()
        del STEPS[threading.get_ident()]
    return step  # type: ignore[no-any-return]


@contextlib.contextmanager
def entered(optimizer: Any) -> Iterator[None]:
    enter(optimizer)
    try:
        yield
    finally:
        leave()


@contextlib.contextmanager
def outside(*, is_masked: bool = True) -> Iterator[None]:
    """The usual rules, for a check. A closure gets the masked model too."""
    steps = STEPS.pop(threading.get_ident(), [])
    for step in steps if is_masked else ():
        step.mask()
    try:
        yield
    finally:
        if steps:
            STEPS[threading.get_ident()] = steps


def _in_step(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if compiler_is_inspecting():
        return NotImplemented
    step = current()
    if step is None and any(map(has_absent, instances(Sparse, (args, kwargs)))):
        with entered(None):  # Between steps, someone looks at the state of an optimizer.
            return _in_step(func, args, kwargs)
    if step is None or step.is_suspended:
        return NotImplemented
    step.is_suspended = True
    try:
        return _call(func, name_of(func), args, normalized(kwargs))
    finally:
        step.is_suspended = False


HANDLERS[IN_STEP] = _in_step


def _call(func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if func in _SETTERS:
        return _assign(func, *args)
    if name == "is_sparse":  # Optimizers refuse such a tensor, or take it for uncoalesced COO.
        return False
    if name == "data_ptr":
        problem = "would give an optimizer's own kernel fewer numbers than `numel()` promises"
        raise unsupported(name, problem, "Choose a form of it that calls PyTorch's functions.")
    if name in _WITHOUT_ELEMENTS or name.startswith(("is_", "new_")):
        return func(*args, **kwargs)
    if (out := kwargs.pop("out", None)) is not None:
        return _write(Tensor.copy_, "copy", [out, _call(func, name, args, kwargs)])
    is_write = writes(func, kwargs)
    if name.startswith("_foreach_"):
        lists, name = ListCall(func, args, kwargs), name.removeprefix("_foreach_").rstrip("_")
        results = lists.map(lambda row: _apply(lists.on_row, name, row, is_write))
        return args[0] if is_write else results
    if name in _ALIASES and isinstance(args[0], Sparse):
        return _alias(args[0], func(*args, **kwargs))
    if name in _COPIES and isinstance(args[0], Sparse):
        return _copy(func, args, kwargs)
    if name in ("max", "min") and len(args) == 2 and isinstance(args[1], Tensor):
        name = "maximum"
    if not _is_plain_function(func):
        if any(map(has_absent, instances(Sparse, (args, kwargs)))):
            raise unsupported(func, "would miss the nonzeros that the step has between the entries")
        return func(*args, **kwargs)
    call, operands = by_position(func, args, kwargs)
    return _apply(call, name.strip("_"), operands, is_write)


def _is_plain_function(func: Any) -> bool:
    """Whether it is known to write to its first argument at most, so that it can get copies."""
    is_foreign = isinstance(func, (torch._ops.OpOverload, torch._ops.OpOverloadPacket))
    is_collective = (getattr(func, "__module__", None) or "").startswith("torch.distributed")
    return not (is_foreign or is_collective or name_of(func).startswith(("_fused_", "_amp_")))


def _apply(call: Callable[..., Any], name: str, operands: Sequence[Any], is_write: bool) -> Any:
    if is_write:
        return _write(call, name, operands)
    sparse = instances(Sparse, operands)
    if not sparse:
        return call(*operands)
    pattern = sparse[0]._pattern
    if name in _ELEMENTWISE and len(operands) > (name == "where") and _line_up(pattern, operands):
        if not has_dense_peer(max(2, math.prod(pattern.shape)), operands):
            values = call(*(_entries(each, pattern) for each in operands))
            result = own(values, pattern.to(values.device))
            _set_absent(result, call(*_all_absent(name, operands)))
            return result
    is_filling = name in _MATRIX_PRODUCTS and sum(each.dim() > 1 for each in sparse) > 1
    if not (is_filling or name in _ELEMENTWISE or any(map(has_absent, sparse))):
        with contextlib.suppress(NotImplementedError):
            return call(*operands)
    result = call(*_all_whole(name, operands))
    is_view = name in VIEWS or name == "getitem"
    return tree_map_only(Tensor, mark_read_only, result) if is_view else result


def _write(call: Callable[..., Any], name: str, operands: Sequence[Any]) -> Any:
    target, *others = operands
    if not isinstance(target, Sparse):
        call(target, *_all_whole(name, others))
        return target
    check_writable(f"{name}_", target)
    pattern = target._pattern
    if name in _ELEMENTWISE and _line_up(pattern, others):
        absent = at_absent(call, _all_absent(name, operands))
        call(target.values(), *(_entries(each, pattern) for each in others))
    else:
        absent, *others = _all_whole(name, operands)
        call(absent, *others)
        if absent.shape != pattern.shape:
            raise unsupported(f"{name}_", "cannot change the shape of a sparse tensor")
        target.values().copy_(sample(absent, pattern))
    _set_absent(target, absent)
    return target


def _line_up(pattern: Pattern, operands: Sequence[Any]) -> bool:
    """Whether each tensor has this pattern, or is dense and broadcasts to its shape."""
    return all(
        pattern.matches(each._pattern)
        if isinstance(each, Sparse)
        else each.layout == torch.strided and broadcasts_to(each.shape, pattern.shape)
        for each in operands
        if isinstance(each, Tensor)
    )


def _entries(operand: Any, pattern: Pattern) -> Any:
    if not is_plain(operand) or not operand.dim():
        return as_values(operand)
    return operand.reshape(1) if operand.numel() == 1 else sample(operand, pattern)


def _all_absent(name: str, operands: Sequence[Any]) -> list[Any]:
    def absent(operand: Any) -> Any:
        if isinstance(operand, Sparse):
            return absent_of(operand)
        return operand.full_tensor() if is_dtensor(operand) else operand

    found = [*map(absent, operands)]
    if sum(isinstance(each, Tensor) and each.numel() > 1 for each in found) > 1:
        require_dense_step(name, math.prod(broadcast_shape(name, *found)), [*operands, *found])
    return found


def absent_of(tensor: Sparse) -> Tensor:
    """What the dense tensor would have where `tensor` stores nothing."""
    source, shape = tensor._alias_of, tensor._pattern.shape
    if source is not None and source._absent is not None:
        return _seen_as(tensor, source, source._absent)
    if tensor._absent is not None:
        return tensor._absent
    return torch.zeros([1] * len(shape), dtype=tensor.dtype, device=tensor.device)


def _seen_as(alias: Sparse, source: Sparse, absent: Tensor) -> Tensor:
    """What is `absent` in `source`, for another view of the same numbers."""
    shape = source.shape
    if source.is_complex() and not alias.is_complex():
        absent, shape = torch.view_as_real(absent), torch.Size((*shape, 2))
    elif alias.is_complex() and not source.is_complex():
        pairs = absent.expand(*absent.shape[:-1], 2).contiguous()
        absent, shape = torch.view_as_complex(pairs), shape[:-1]
    if shape == alias.shape:
        return absent
    if absent.numel() == 1:
        return absent.reshape([1] * alias.dim())
    require_dense_step("reshape", alias.numel(), [alias])
    return absent.expand(shape).reshape(alias.shape)


def _set_absent(tensor: Sparse, absent: Tensor | None) -> None:
    """`absent` is fresh, and may be written to."""
    pattern = tensor._pattern
    if absent is not None and absent.numel() > 1:  # Keeping it small is worth a look.
        if absent.shape == pattern.shape and not absent.requires_grad:
            absent[tuple(pattern.coordinates())] = 0
        absent = absent if absent.any() else None
    if (source := tensor._alias_of) is not None:
        tensor, absent = source, None if absent is None else _seen_as(source, tensor, absent)
    if tensor._absent is None and is_state(tensor) and (step := current()):
        step.unmasked.append(tensor)
    keep_absent(tensor, absent)


def keep_absent(tensor: Sparse, absent: Tensor | None) -> None:
    tensor._absent = absent
    if absent is not None:
        ANY_ABSENT[id(absent)] = weakref.ref(absent, functools.partial(ANY_ABSENT.pop, id(absent)))


def has_absent(tensor: Sparse) -> bool:
    absent = (tensor if tensor._alias_of is None else tensor._alias_of)._absent
    return absent is not None and bool(absent.any())


def require_dense_step(name: str, positions: int, operands: Sequence[Any]) -> None:
    way_out = "Train a matrix of this size with an elementwise optimizer, such as Adam."
    require_dense_room(name, positions, operands, way_out)


def whole(tensor: Sparse) -> Tensor:
    """The dense tensor that `tensor` stands for in a step."""
    pattern = tensor._pattern
    dense = absent_of(tensor).expand(pattern.shape).clone(memory_format=torch.contiguous_format)
    return dense.index_put_(tuple(pattern.coordinates()), tensor.values())


def _all_whole(name: str, operands: Sequence[Any]) -> list[Any]:
    if sparse := instances(Sparse, operands):
        require_dense_step(name, max(each.numel() for each in sparse), [*operands, *sparse])
    return tree_map_only(Sparse, whole, list(operands))  # type: ignore[no-any-return]


def _alias(source: Sparse, result: Any) -> Any:
    """A reshape shares the values in their order, so here it can be written to."""
    if result is source:
        return result
    if not isinstance(result, Sparse):
        return mark_read_only(whole(source).reshape(result.shape))
    shares_values = source._pattern.is_sharded or torch._C._is_alias_of(  # type: ignore[attr-defined]
        result.values(), source.values()
    )
    if shares_values:
        result._stands_for_view = source._stands_for_view
    result._alias_of = source if source._alias_of is None else source._alias_of
    return result


def _copy(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    source, result = args[0], func(*args, **kwargs)
    if isinstance(result, Sparse) and result is not source:
        _set_absent(result, absent_of(source).to(result.device, result.dtype, copy=True))
    return result


def _assign(setter: Any, target: Sparse, value: Any) -> None:
    """``target.data = value`` or ``target.grad = value``, which keep the pattern here."""
    pattern, absent = target._pattern, None
    if isinstance(value, Sparse) and pattern.matches(value._pattern):
        absent = absent_of(value).clone()
    elif isinstance(value, Tensor) and value.shape == pattern.shape:
        absent = _all_whole("data", [value])[0].clone()
        value = own(sample(absent, pattern), pattern)
    setter(target, value)
    if isinstance(written := target if setter == _SETTERS[0] else target.grad, Sparse):
        _set_absent(written, absent)
