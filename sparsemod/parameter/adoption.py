"""How a tensor that a module holds takes another pattern, and keeps its identity."""

from __future__ import annotations

import functools
import gc
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor

from sparsemod.errors import (
    PER_ENTRY_HINT,
    STATE_DICT_HINT,
    PatternMismatchError,
    refuse_stale_gradient,
    unsupported,
)
from sparsemod.pattern import Pattern
from sparsemod.pattern.caches import lasting
from sparsemod.pattern.core import is_same_pattern
from sparsemod.tensor import Sparse
from sparsemod.tensor.accumulators import mark_accumulator, redirect_hooks
from sparsemod.tensor.backward import for_autograd, with_matrices, without_matrices
from sparsemod.tensor.changes import LATEST, new_change, note_replacement
from sparsemod.tensor.handlers import implements
from sparsemod.tensor.operands import as_operand, refuse_window, values_within
from sparsemod.tensor.read_only import check_writable
from sparsemod.tensor.sparse import describe, is_dtensor, own, stored_gradient

#: Marks a storage that another process has too. On CUDA, `is_shared` says yes to any tensor.
SENT = "_sparsemod_sent"

#: One step of a change: a call that stays in C, where no signal or other thread can come between.
Step = functools.partial[Any]

_set_data = Tensor.data.__set__  # type: ignore[attr-defined]
_set_grad = Tensor.grad.__set__  # type: ignore[union-attr]


class Holder(Protocol):
    """A DDP wrapper, as the sparse tensors know it that it keeps equal across ranks."""

    is_joining: bool  # Whether some ranks may have run out of inputs, and no longer listen.
    resized: set[int]  # The ids of the tensors that have changed nnz since it last looked.

    @property
    def group(self) -> Any: ...

    def objection(self, is_resize: bool = True) -> str | None:
        """Why the pattern, and with it nnz, cannot change just now, and the way out."""

    def notice_resize(self) -> None: ...

    def include(self, tensors: Sequence[Sparse]) -> None:
        """Hold these parameters too, which were dense until now."""

    def notice_replacement(self, culprit: str) -> None:
        """Refuse to train on, since the model now has parameters that the wrapper does not know."""

    def aside(self) -> AbstractContextManager[None]:
        """A pass in this context is no training step, and leaves the wrapper as it was."""


#: Finds the holder of each of some dense parameters that has one. DDP's integration fills it in.
FIND_DENSE_HOLDERS: list[Callable[[Sequence[Tensor]], dict[Tensor, Holder]]] = []


def hold(tensor: Sparse, holder: Holder) -> None:
    """Note that `holder` has `tensor`, for as long as it lives."""
    vars(tensor).setdefault("_holders", weakref.WeakSet()).add(holder)


def holders(tensor: Sparse) -> list[Holder]:
    """The live DDP wrappers that hold `tensor`, while there are ranks to agree with."""
    return list(tensor._holders) if tensor._holders and torch.distributed.is_initialized() else []


def dense_holders(parameters: Sequence[Tensor]) -> dict[Tensor, Holder]:
    """The holder of each of these dense parameters that has one. This is slow."""
    return {each: held for find in FIND_DENSE_HOLDERS for each, held in find(parameters).items()}


def note_replaced(culprit: str, parameters: Sequence[Tensor]) -> None:
    """Tell DDP that others take the place of these, whose gradients it would never average."""
    trained = [each for each in parameters if each.requires_grad]
    found = [holder for each in trained if isinstance(each, Sparse) for holder in holders(each)]
    found += dense_holders([each for each in trained if not isinstance(each, Sparse)]).values()
    for holder in found:
        holder.notice_replacement(culprit)


def check_can_adopt(tensor: Sparse, pattern: Pattern) -> None:
    """Raise if `tensor` cannot take `pattern`, which differs from its own."""
    change = f"A sparse tensor of {tensor._pattern.describe()} cannot take another pattern"
    if tensor._pattern.is_gathered:
        raise PatternMismatchError(
            f"{change} while it is FSDP's gathered copy of a sharded parameter. Load the pattern "
            "with `load_state_dict`."
        )
    if tensor.is_shared() if tensor.is_cpu else hasattr(tensor.untyped_storage(), SENT):
        raise PatternMismatchError(
            f"{change} ({pattern.describe()}) while it is in shared memory: other processes would "
            "keep the old one. Change the pattern before `share_memory()`, or on a `clone()`."
        )
    if "_in_backward_optimizers" in vars(tensor):
        raise PatternMismatchError(
            f"{change} while an optimizer steps it inside the backward pass: that optimizer could "
            "not follow. Load or rewire before applying it."
        )
    is_resize = pattern.values_shape != tensor._pattern.values_shape
    if _objection(tensor, is_resize):
        gc.collect()  # A wrapper that was dropped may linger in a reference cycle.
        if objection := _objection(tensor, is_resize):
            raise PatternMismatchError(f"{change} with {pattern.nnz} entries {objection}")


def _objection(tensor: Sparse, is_resize: bool) -> str | None:
    return next(filter(None, (holder.objection(is_resize) for holder in holders(tensor))), None)


def adopt(tensor: Sparse, values: Tensor, pattern: Pattern, also: Sequence[Step] = ()) -> None:
    """Give `tensor` these plain values and this pattern, on their device. It keeps its identity.

    This is the one place where a pattern changes. Values, pattern, gradient and whatever `also`
    changes do so together or not at all, even under Ctrl-C.
    """
    pattern, old_values = pattern.to(values.device), tensor._unchecked_values()
    is_change = not is_same_pattern(tensor._pattern, pattern)
    followers = holders(tensor) if pattern.values_shape != tensor._pattern.values_shape else []
    # On the meta device, PyTorch takes as `data` only a tensor that has a tripwire as well.
    data = own(values.detach(), pattern) if values.is_meta else values
    steps, attributes = replacing_data(tensor, data), dict[str, Any](_pattern=pattern)
    if is_change or values.data_ptr() != old_values.data_ptr():
        attributes |= {"_lent_values": None, "_digests": None}
    if (values.dtype, values.device) != (old_values.dtype, old_values.device) and _can_train(
        tensor
    ):
        mark_accumulator(tensor)  # Autograd is about to drop it, so a later change would miss it.
    if is_change:
        _check_change(tensor, values, pattern)
        steps = [*_cut_off_old_graphs(tensor, followers), *steps, Step(_set_grad, tensor, None)]
        steps += [Step(holder.resized.add, id(tensor)) for holder in followers]
        if tensor._origin is not None:
            attributes["_origin"] = {**tensor._origin, "has_duplicates": False}
        attributes["_gradient"] = None
        attributes["_change"] = change = new_change()
        steps.append(Step(LATEST.__setitem__, 0, change.number))
    steps += [Step(vars(tensor).update, attributes), *also]
    take_at_once(steps, keeping=(old_values, stored_gradient(tensor), dict(vars(tensor))))
    if is_change:
        redirect_hooks(tensor)
    for holder in followers:
        holder.notice_resize()


def become(old: Tensor, new: Tensor, also: Sequence[Step] = ()) -> None:
    """Turn the parameter `old` itself into `new`, so that whoever holds it has that now.

    One of them is dense, and the other sparse. Hooks stay, and so does the gradient at the entries.
    The object `new` gets what `old` was, and is to be dropped.
    """
    if old.requires_grad and not old.is_inference():
        with lasting():
            node = torch.autograd.graph.get_gradient_edge(old).node
        node.register_prehook(lambda gradients: refuse_stale_gradient())
    if old.grad is not None and old.grad.dtype == new.dtype:
        with lasting():
            whole = old.grad.detach().to_dense()
            new.grad = whole.sparse_mask(new) if isinstance(new, Sparse) else whole
    steps = [Step(torch._C._swap_tensor_impl, old, new)]  # type: ignore[attr-defined]
    for name in ("__class__", "__dict__"):
        steps.append(Step(object.__setattr__, old, name, getattr(new, name)))
        steps.append(Step(object.__setattr__, new, name, getattr(old, name)))
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(old, name)) is not None:  # Setting them tells the new tensor.
            steps.append(Step(object.__setattr__, old, name, hooks))
    on_gradients = old._backward_hooks or {}
    for key, hook in on_gradients.items():
        hook = with_matrices(hook, new) if isinstance(new, Sparse) else without_matrices(hook)
        steps.append(Step(on_gradients.__setitem__, key, hook))
    change = new_change()
    if isinstance(new, Sparse):
        new._change = change
    take_at_once([*steps, Step(LATEST.__setitem__, 0, change.number), *also], keeping=None)
    redirect_hooks(old)  # type: ignore[arg-type]


def replacing_data(tensor: Tensor, data: Tensor) -> list[Step]:
    """The steps of ``tensor.data = data``, also for a DTensor, which keeps its shard in slots."""
    slots = ("_local_tensor", "_spec") if is_dtensor(data) else ()
    kept = [Step(setattr, tensor, slot, getattr(data, slot)) for slot in slots]
    return [Step(_set_data, tensor, data), *kept]


def _can_train(tensor: Sparse) -> bool:
    if tensor._accumulated is not None:  # It only shows a gradient.
        return False
    is_continuous = tensor.is_floating_point() or tensor.is_complex()
    return is_continuous and tensor.is_leaf and not (tensor.is_inference() or tensor.is_meta)


def _cut_off_old_graphs(tensor: Sparse, followers: list[Holder]) -> list[Step]:
    """Steps that keep gradients which were computed for the old pattern from reaching the new."""
    if not _can_train(tensor):
        return []
    # DDP's hook sits on the gradient accumulator, which must stay unless DDP is about to follow.
    if holders(tensor) and not followers:
        torch.autograd.graph.increment_version(tensor)
        return []
    mark_accumulator(tensor)
    # A change of dtype is what makes autograd drop an accumulator, and the size it remembers.
    other = torch.float16 if tensor.dtype == torch.float32 else torch.float32
    return [Step(_set_data, tensor, torch.empty(0, dtype=other, device=tensor.device))]


def take_at_once(steps: list[Step], keeping: object) -> None:
    """`keeping` holds what the steps replace: freeing a tensor would let other threads run."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        list(map(functools.partial.__call__, steps))


def _check_change(tensor: Sparse, values: Tensor, pattern: Pattern) -> None:
    check_can_adopt(tensor, pattern)
    if not tensor.is_leaf:
        raise PatternMismatchError(
            f"Only a leaf can take another pattern, but {describe(tensor)} is the result of an "
            "operation that autograd recorded. Call `detach()` first."
        )
    # A stand-in meets PyTorch's own objections, so that none comes halfway through the steps.
    if not pattern.is_sharded:
        tensor.new_empty(0).requires_grad_(tensor.requires_grad).data = values


@implements(Tensor.data.__set__)  # type: ignore[attr-defined]
def set_data(tensor: Sparse, data: Tensor) -> None:
    data = as_operand(data)
    refuse_window("W.data", data, tensor._pattern)
    if tensor._accumulated is not None:  # It has to reach the gradient that autograd keeps.
        values = for_autograd("W.grad.data = x", data, tensor._pattern, may_drop=False).detach()
        take_at_once(replacing_data(tensor._accumulated, values), keeping=None)
    if isinstance(data, Tensor) and is_dtensor(data) != is_dtensor(tensor):
        raise ValueError(
            f"The `data` of {describe(tensor)} cannot be set to {describe(data)}: only one of them "
            "is sharded. Replace the parameter, or go through `load_state_dict`."
        )
    if isinstance(data, Sparse):
        adopt(tensor, data.values().detach(), data._pattern)
    elif isinstance(data, Tensor) and data.shape == tensor._pattern.shape:
        adopt(tensor, values_within(data.detach(), tensor._pattern), tensor._pattern)
    else:
        raise ValueError(
            f"The `data` of {describe(tensor)} can be set to a sparse tensor, or to a dense one of "
            f"that shape, but got {describe(data)}. {STATE_DICT_HINT} {PER_ENTRY_HINT}"
        )


@implements(Tensor.set_)
def set_(tensor: Sparse, source: Any = None, *layout: Any, **named_layout: Any) -> Sparse:
    check_writable("set_", tensor)
    if layout or named_layout or not isinstance(source, Tensor):
        raise unsupported("set_", "gives a sparse tensor only another tensor, not raw storage")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise RuntimeError("`set_` cannot record gradients. Call it under `torch.no_grad()`.")
    set_data(tensor, source)
    return tensor


@implements(Tensor.module_load)
def module_load(tensor: Tensor, other: Tensor, assign: bool = False) -> Tensor:
    """What `load_state_dict` swaps in, under the swap-tensors flag."""
    source = other if assign or tensor is other else tensor.copy_(other)
    if not isinstance(source, Sparse):
        return source.detach()
    result = own(source.values().detach(), source._pattern)
    result._change = source._change
    note_replacement(tensor, result)
    return result
