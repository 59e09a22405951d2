"""How a tensor takes another pattern, and stays the object that modules and optimizers hold.

Note [Changing a pattern]

All is checked and built first. `_commit` then puts in values, pattern, gradient and optimizer
state, with assignments that can be repeated: after an interrupt it repeats them, and so finishes.
Readers take no lock. They look at a clock before and after a call, and raise if one of their
tensors has changed meanwhile, or is in the middle of it.

A graph from before the change would deliver gradients for the old pattern. So the leaf gets a new
gradient accumulator, and the old one refuses them. An `Observer` may have hooks on the accumulator,
which therefore stays as long as nnz does; each use of an observed tensor checks for itself.
"""

from __future__ import annotations

import functools
import gc
import inspect
import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import Node

from sparsemod._errors import (
    PER_ENTRY_HINT,
    STATE_DICT_HINT,
    PatternMismatchError,
    refuse_stale_gradient,
    unsupported,
)
from sparsemod._ops.autograd import (
    ACCUMULATOR_CHECK,
    accumulator_checks,
    for_autograd,
    with_matrices,
    without_matrices,
)
from sparsemod._ops.operands import as_operand, refuse_window, values_within
from sparsemod._ops.read_only import check_writable
from sparsemod._pattern import Pattern
from sparsemod._pattern.caches import lasting
from sparsemod._pattern.core import is_same_pattern
from sparsemod._tensor import Sparse
from sparsemod._tensor.changes import UNDER_WAY, clock, note_replacement
from sparsemod._tensor.fields import FOR_NEW_VALUES
from sparsemod._tensor.handlers import implements
from sparsemod._tensor.sparse import check_unchanged, describe, is_dtensor, own

#: Marks a storage that another process has too. On CUDA, `is_shared` says yes to any tensor.
SENT = "_sparsemod_sent"


#: A further part of a change. It only assigns, so that it can run twice.
Assignments = Callable[[], object]


class Observer(Protocol):
    """Something that depends on the pattern of a tensor, and has to hear of a change."""

    def objection(self, is_resize: bool) -> str | None:
        """Why the pattern, or with `is_resize` also nnz, cannot change now, and the way out."""

    def after_change(self) -> None: ...


def observe(tensor: Sparse, observer: Observer) -> None:
    """Have `observer` hear of changes, for as long as it lives."""
    vars(tensor).setdefault("_observers", weakref.WeakSet()).add(observer)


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
    _check_no_graph_reads(tensor)
    is_resize = pattern.values_shape != tensor._pattern.values_shape
    if _objection(tensor, is_resize):
        gc.collect()  # An observer that was dropped may linger in a reference cycle.
        if objection := _objection(tensor, is_resize):
            raise PatternMismatchError(f"{change} with {pattern.nnz} entries {objection}")


def _check_no_graph_reads(tensor: Sparse) -> None:
    if tensor._cuda_graphs:
        gc.collect()
    if tensor._cuda_graphs:
        raise PatternMismatchError(
            f"A sparse tensor of {tensor._pattern.describe()} cannot take another pattern, since a "
            "CUDA graph was captured with it, and would go on to read freed memory. Delete that "
            "graph first, and capture again afterwards. Older versions of PyTorch do not show when "
            "a graph is gone: there, change a `copy.deepcopy` of the model."
        )


def _objection(tensor: Sparse, is_resize: bool) -> str | None:
    objections = (observer.objection(is_resize) for observer in tensor._observers or ())
    return next(filter(None, objections), None)


def adopt(tensor: Sparse, values: Tensor, pattern: Pattern, also: Assignments = tuple) -> None:
    """Give `tensor` these plain values and this pattern, on their device."""
    pattern, old = pattern.to(values.device), tensor._unchecked_values()
    is_change = not is_same_pattern(tensor._pattern, pattern)
    # On the meta device, PyTorch takes as `data` only a tensor that has a tripwire as well.
    data = [own(values.detach(), pattern) if values.is_meta else values]
    fields: dict[str, Any] = {"_pattern": pattern}
    if is_change or values.data_ptr() != old.data_ptr():
        fields |= FOR_NEW_VALUES
    if is_change:
        _check_change(tensor, values, pattern)
        if tensor._source is not None:
            fields["_source"] = tensor._source.for_other_entries()
    if _can_train(tensor):
        if (values.dtype, values.device) != (old.dtype, old.device):
            _guard_accumulator(tensor)  # Autograd drops it, so a later change would miss it.
        if is_change and tensor._observers and values.shape == old.shape:
            torch.autograd.graph.increment_version(tensor)
        elif is_change:
            _guard_accumulator(tensor)
            # A change of dtype is what makes autograd drop an accumulator.
            other = torch.float16 if tensor.dtype == torch.float32 else torch.float32
            data.insert(0, torch.empty(0, dtype=other, device=tensor.device))

    def assign() -> None:
        for each in data:
            set_raw_data(tensor, each)
        vars(tensor).update(fields)
        if is_change:
            tensor.grad = tensor._gradient = None
        also()

    _commit(tensor, assign, vars(tensor) if is_change else None)
    for observer in list(tensor._observers or ()) if is_change else ():
        observer.after_change()


def become(old: Tensor, new: Tensor, also: Assignments = tuple) -> None:
    """Turn the parameter `old` itself into `new`, so that whoever holds it has that now.

    One of them is dense, and the other sparse. Hooks stay, and so does the gradient at the entries.
    The object `new` gets what `old` was, and is to be dropped.
    """
    if isinstance(old, Sparse):
        _check_no_graph_reads(old)
    # PyTorch's objection to weak references, such as autocast's, has to come now and not halfway.
    torch.clear_autocast_cache()
    torch._C._swap_tensor_impl(old, old)  # type: ignore[attr-defined]
    with lasting():
        if old.requires_grad and not old.is_inference():
            accumulator(old).register_prehook(lambda gradients: refuse_stale_gradient())
        if old.grad is not None and old.grad.dtype == new.dtype:
            whole = old.grad.detach().to_dense()
            new.grad = whole.sparse_mask(new) if isinstance(new, Sparse) else whole
    before, after = (type(old), vars(old)), (type(new), vars(new))
    sparse, storage = (after if isinstance(new, Sparse) else before), new._cdata
    on_gradients, on_accumulation = old._backward_hooks, old._post_accumulate_grad_hooks
    hooks = {
        key: with_matrices(hook, new) if isinstance(new, Sparse) else without_matrices(hook)
        for key, hook in (on_gradients or {}).items()
    }

    def assign() -> None:
        old.__class__, old.__dict__ = sparse  # Meanwhile, readers have to come to our check.
        if old._cdata != storage:
            torch._C._swap_tensor_impl(old, new)  # type: ignore[attr-defined]
        old.__class__, old.__dict__ = after
        new.__class__, new.__dict__ = before
        if on_gradients is not None:  # Setting the hooks tells the new tensor of them.
            on_gradients.update(hooks)
            old._backward_hooks = on_gradients
        if on_accumulation is not None:
            old._post_accumulate_grad_hooks = on_accumulation
        also()

    _commit(old, assign, sparse[1])


def _commit(tensor: Tensor, assign: Assignments, changed: dict[str, Any] | None) -> None:
    """Run `assign` to its end. `changed` has the fields of the tensor, if its pattern changes."""
    thread = threading.get_ident()

    def run() -> None:
        if changed is not None:
            clock.under_way.add(thread)
            changed["_change"] = UNDER_WAY
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            assign()
        if changed is not None:
            changed["_change"] = clock.tick()
            clock.under_way.discard(thread)
            _redirect_hooks(tensor)

    try:
        run()
    except BaseException:
        run()
        raise


def set_raw_data(tensor: Tensor, data: Tensor) -> None:
    """``tensor.data = data`` past all handlers, also for a DTensor, whose shard is in slots."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        tensor.data = data
        for slot in ("_local_tensor", "_spec") if is_dtensor(data) else ():
            setattr(tensor, slot, getattr(data, slot))


def _check_change(tensor: Sparse, values: Tensor, pattern: Pattern) -> None:
    check_can_adopt(tensor, pattern)
    if not tensor.is_leaf:
        raise PatternMismatchError(
            f"Only a leaf can take another pattern, but {describe(tensor)} is the result of an "
            "operation that autograd recorded. Call `detach()` first."
        )
    # PyTorch's own objections have to come now, and not halfway.
    if not pattern.is_sharded:
        tensor.new_empty(0).requires_grad_(tensor.requires_grad).data = values


def _can_train(tensor: Sparse) -> bool:
    if tensor._accumulated is not None:  # It only shows a gradient.
        return False
    is_continuous = tensor.is_floating_point() or tensor.is_complex()
    return is_continuous and tensor.is_leaf and not (tensor.is_inference() or tensor.is_meta)


def accumulator(leaf: Tensor) -> Node:
    """Also of a tensor that is frozen now, since it may have trained in an earlier pass."""
    was_training = leaf.requires_grad
    with lasting():
        try:
            return torch.autograd.graph.get_gradient_edge(leaf.requires_grad_()).node
        finally:
            leaf.requires_grad_(was_training)


def _guard_accumulator(tensor: Sparse) -> None:
    """Have the present accumulator refuse gradients, as soon as the tensor has changed."""
    node = accumulator(tensor)
    check = functools.partial(check_unchanged, weakref.ref(tensor), tensor._change)
    node.register_prehook(check)
    node.metadata[ACCUMULATOR_CHECK] = check  # type: ignore[index]
    accumulator_checks.add(check)


def _redirect_hooks(tensor: Tensor) -> None:
    """Tell the hooks of ``register_multi_grad_hook`` of the new accumulator.

    Each keeps a list of the nodes that it waits for, and PyTorch has no way to update that.
    """
    for hook in map(inspect.unwrap, (tensor._backward_hooks or {}).values()):
        if getattr(hook, "__module__", None) == "torch.autograd.graph" and inspect.isfunction(hook):
            nodes = inspect.getclosurevars(hook).nonlocals.get("grad_fns", [])
            for at, node in enumerate(nodes):
                if getattr(node, "variable", None) is tensor:
                    nodes[at] = accumulator(tensor)


@implements(Tensor.data.__set__)  # type: ignore[attr-defined]
def set_data(tensor: Sparse, data: Tensor) -> None:
    data = as_operand(data)
    refuse_window("W.data", data, tensor._pattern)
    if tensor._accumulated is not None:  # It has to reach the gradient that autograd keeps.
        values = for_autograd("W.grad.data = x", data, tensor._pattern, may_drop=False).detach()
        set_raw_data(tensor._accumulated, values)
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
    result._change, result._source = source._change, source._source
    note_replacement(tensor, result)
    return result
