"""Other processes: those of ``torch.multiprocessing``, which share the values, and a loader's."""

from __future__ import annotations

from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor
from torch.utils.data._utils.collate import default_collate_fn_map

from sparsemod import _native
from sparsemod._patches import patch
from sparsemod._state.change import SENT
from sparsemod._tensor import Sparse
from sparsemod._tensor.fields import portable
from sparsemod.serialization._pickling import rebuild


def _reduce(tensor: Sparse) -> tuple[Any, ...]:
    if not tensor.is_leaf:
        raise RuntimeError(
            "Autograd does not cross processes, but this sparse tensor is the result of an "
            "operation that it recorded. Send `W.detach()`."
        )
    pattern = tensor._pattern

    def indices_to_send() -> Any:
        indices = pattern.copy_of_indices()
        return indices.cpu() if pattern.is_known else indices

    # A new process inherits file descriptors, which close with their tensor, only after pickling.
    is_spawning = get_spawning_popen() is not None
    indices = pattern.cached("inherited", indices_to_send) if is_spawning else indices_to_send()
    parts = tensor.values().detach(), indices, tuple(pattern.shape)
    state = portable(vars(tensor))
    return _receive, (*parts, None, _note_sharing(tensor).requires_grad, state)


def _receive(*arguments: Any) -> Sparse:
    return _note_sharing(rebuild(*arguments))


def _note_sharing(tensor: Sparse) -> Sparse:
    """On an accelerator, nothing else tells that another process has the same memory."""
    setattr(tensor.untyped_storage(), SENT, True)
    return tensor


@patch.hook
def register_reducer() -> None:
    """`ForkingPickler.register`: shares the values between processes."""
    ForkingPickler.register(Sparse, _reduce)


def refuse_history_in_worker(values: Tensor, way_out: str) -> None:
    """Sending them would fail in a thread of the queue, and the loader would wait for ever."""
    if values.requires_grad and torch.utils.data.get_worker_info() is not None:
        raise RuntimeError(
            "A loader's worker got a sparse tensor that requires gradients, but autograd does not "
            f"cross processes. Give it `W.detach()`, or, to train the values, pass {way_out}."
        )


def _collate(batch: list[Tensor], *, collate_fn_map: Any = None) -> Tensor:
    stacked = torch.stack(batch)
    refuse_history_in_worker(stacked, "`num_workers=0`")
    return stacked


@patch.hook
def register_collation() -> None:
    """`default_collate_fn_map`: a DataLoader stacks sparse samples into a sparse batch."""
    default_collate_fn_map.setdefault(Sparse, _collate)


@patch.hook
def guard_forks() -> None:
    """`os.register_at_fork`: lets OpenMP's idle threads go, so that a child does not wait for
    them."""
    _native.guard_forks()
