"""Checks that the ranks of a DDP wrapper still hold the same patterns, at each forward pass.

Parameters cost nothing until one of them changes. Buffers cost one small reduction, since a rank
that is about to receive their values has to learn that another rank has replaced one.
"""

from __future__ import annotations

import contextlib
import gc
import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from sparsemod.errors import PatternMismatchError
from sparsemod.integrations.pytorch.ddp_reducer import rebuild, steps_in_hook
from sparsemod.parameter.adoption import FIND_DENSE_HOLDERS, Holder, hold
from sparsemod.parameter.agreement import fingerprint, require_equal, summary
from sparsemod.parameter.meetings import meet
from sparsemod.pattern import Pattern
from sparsemod.tensor import Sparse
from sparsemod.tensor.changes import LATEST

_WAY_OUT = "Change it on all ranks alike, or use `set_pattern_`, which gives them rank 0's pattern."


class Agreement:
    """What the ranks of one wrapper were last known to share. It is the tensors' `Holder`.

    Args:
        reduced: The parameters whose gradients it averages.
        build: Makes a reducer for them, as the constructor did.
    """

    def __init__(self, ddp: Any, reduced: list[Tensor], build: Callable[[Any], None]) -> None:
        self._ddp: Callable[[], Any] = weakref.ref(ddp)
        self._reduced, self._build = {id(each): each for each in reduced}, build
        self._parameters = trained_sparse(ddp.module, reduced)
        self._summaries, self._latest_change = _summaries(self._parameters), LATEST[0]
        self._is_training = self._is_syncing = ddp._get_active_ddp_module() is ddp
        self._has_unsynced_gradients, self._replaced_by = False, ""
        self.is_joining, self.resized = False, set[int]()
        self.buffers: list[tuple[weakref.ref[Pattern], torch.dtype]] = []
        self.bounds: Tensor  # The buffers' fingerprint and its negative, on their device.
        self.pending: tuple[Tensor, torch.Event, list[str]] | None = None
        agreements[ddp] = self

    @property
    def group(self) -> Any:
        return self._ddp().process_group

    def objection(self, is_resize: bool = True) -> str | None:
        if steps_in_hook(self._ddp()):
            return "while a communication hook steps the optimizer. Load before registering it."
        if not is_resize:
            return None
        if self.is_joining:
            return "inside `Join`, where ranks without inputs could not follow. Change it outside."
        if self._has_unsynced_gradients or not self._ddp().require_backward_grad_sync:
            return (
                "while DistributedDataParallel accumulates gradients under `no_sync`. Change it "
                "after the backward pass that averages them."
            )
        if self._ddp().mixed_precision is not None:
            return "under DDP's `mixed_precision`. Use `torch.autocast` instead."
        return None

    def notice_resize(self) -> None:
        """Lightning's training step runs inside the forward pass, and may go on to backward."""
        ddp = self._ddp()
        if self._is_training and ddp._get_active_ddp_module() is ddp:
            self._catch_up()
            ddp.reducer.prepare_for_forward()

    def include(self, tensors: Sequence[Sparse]) -> None:
        wanted = set(map(id, tensors))
        for name, tensor in self._ddp().module.named_parameters():
            if id(tensor) in wanted:
                hold(tensor, self)  # type: ignore[arg-type]
                if id(tensor) in self._reduced:
                    self._parameters[name] = tensor
        self.resized |= wanted
        self.notice_resize()

    def notice_replacement(self, culprit: str) -> None:
        self._replaced_by = culprit

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """A static graph would take a pass that accumulates nothing for the one to learn from."""
        self._catch_up()
        ddp = self._ddp()
        kept = ddp.static_graph, ddp.require_forward_param_sync, self._has_unsynced_gradients
        flags = self._is_training, self._is_syncing
        ddp.static_graph = False
        try:
            with ddp.no_sync():
                yield
        finally:
            ddp.static_graph, ddp.require_forward_param_sync, self._has_unsynced_gradients = kept
            self._is_training, self._is_syncing = flags

    def before_forward(self) -> None:
        # One rank alone may load other weights to evaluate them, and put the old ones back.
        self._is_training = torch.is_grad_enabled()
        self._is_syncing = self._ddp().require_backward_grad_sync
        if self._is_training:
            if self._replaced_by:
                raise RuntimeError(
                    f"{self._replaced_by} has replaced parameters after DistributedDataParallel "
                    "wrapped the model, so their gradients would not be averaged. Wrap it anew."
                )
            self._catch_up()
            self._has_unsynced_gradients |= not self._is_syncing

    def after_forward(self) -> None:
        _settle(self)
        if self._is_training:
            self._catch_up()
            self._has_unsynced_gradients = not self._is_syncing

    def _catch_up(self) -> None:
        if self._latest_change == (latest := LATEST[0]):
            return
        ddp, summaries = self._ddp(), _summaries(self._parameters)
        is_resized = not self.resized.isdisjoint(map(id, self._parameters.values()))
        if is_resized or summaries != self._summaries:
            change = "another number of entries" if is_resized else "another pattern"
            occasion = f"a sparse parameter under DistributedDataParallel took {change}"
            require_equal(meet(summaries, occasion, self.group, ddp.device), _WAY_OUT)
        if is_resized:
            rebuild(ddp, list(self._reduced.values()), self._build)
        self.resized.clear()
        self._latest_change, self._summaries = latest, summaries


agreements: weakref.WeakKeyDictionary[Any, Agreement] = weakref.WeakKeyDictionary()


def _summaries(tensors: Mapping[str, Sparse]) -> dict[str, str]:
    return {name: summary(tensor) for name, tensor in tensors.items()}


def trained_sparse(module: nn.Module, reduced: list[Tensor]) -> dict[str, Sparse]:
    """The sparse ones among the reducer's parameters, which the ignore list can disagree with."""
    wanted = {id(each) for each in reduced if isinstance(each, Sparse)}
    return {name: each for name, each in module.named_parameters() if id(each) in wanted}  # type: ignore[misc]


def _agreement_of(ddp: Any) -> Agreement:
    """Also of a wrapper whose model was dense when it was built."""
    if ddp in agreements:
        return agreements[ddp]
    reduced, sparse_gradients = ddp._build_params_for_reducer()
    names = ddp._build_debug_param_to_name_mapping(reduced)
    construct = inspect.unwrap(type(ddp)._ddp_init_helper)
    return Agreement(
        ddp, reduced, lambda ddp: construct(ddp, reduced, sparse_gradients, names, ddp.static_graph)
    )


def _find_holders(parameters: Sequence[Tensor]) -> dict[Tensor, Holder]:
    """Nothing leads from a dense parameter to its wrapper, so this looks through all objects."""
    found, wanted = dict[Tensor, Holder](), set(parameters)
    if wanted and dist.is_initialized():
        gc.collect()
        for ddp in gc.get_objects():
            if issubclass(type(ddp), DistributedDataParallel) and "reducer" in vars(ddp):
                for name, parameter in ddp.module.named_parameters():
                    if parameter in wanted and name not in ddp.parameters_to_ignore:
                        found[parameter] = _agreement_of(ddp)
    return found


FIND_DENSE_HOLDERS.append(_find_holders)


def is_watched(arguments: Sequence[Any]) -> bool:
    return arguments[0] in agreements


def check_buffers(ddp: Any, buffers: dict[str, Sparse]) -> None:
    """Raise on every rank if their `buffers` differ.

    Under NCCL, reading the answer would make the host wait for the device. A rank that has
    changed nothing therefore reads it after its forward pass. The rank that did change raises at
    once and sends no values, so none land on the wrong pattern meanwhile.
    """
    agreement, group = _agreement_of(ddp), ddp.process_group
    _settle(agreement)
    device = next(iter(buffers.values())).device
    present = [(weakref.ref(tensor._pattern), tensor.dtype) for tensor in buffers.values()]
    is_unchanged = present == agreement.buffers
    if not is_unchanged:
        number = fingerprint(_summaries(buffers))
        agreement.bounds = torch.tensor([number, -number], device=device)
    bounds = agreement.bounds.clone()
    dist.all_reduce(bounds, dist.ReduceOp.MAX, group)
    if is_unchanged and can_defer(group, device):
        on_host = bounds.to("cpu", non_blocking=True)
        arrival = torch.accelerator.current_stream(device).record_event()
        agreement.pending = on_host, arrival, list(buffers)
        return
    agreement.buffers = []
    _require_one_fingerprint(bounds, list(buffers))
    agreement.buffers = present


def can_defer(group: Any, device: torch.device) -> bool:
    return device.type == "cuda" and "nccl" in dist.get_backend(group)


def _settle(agreement: Agreement) -> None:
    if agreement.pending is not None:
        (bounds, arrival, names), agreement.pending = agreement.pending, None
        arrival.synchronize()
        _require_one_fingerprint(bounds, names)


def _require_one_fingerprint(bounds: Tensor, names: list[str]) -> None:
    highest, lowest_negated = bounds.tolist()
    if highest != -lowest_negated:
        raise PatternMismatchError(
            f"The ranks disagree on {' or '.join(f'`{name}`' for name in names)}. Only values "
            "travel, so give a sparse buffer one pattern everywhere, or keep it local to each rank "
            "with `broadcast_buffers=False` or DDP's ignore list."
        )
