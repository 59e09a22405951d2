"""``DistributedDataParallel``. Its reducer sees the values; here ranks agree on the patterns.

The constructor gives all ranks the patterns of rank 0. From then on, parameters cost nothing until
one changes: the next forward pass compares the ranks, and makes new buckets if it has to. Buffers
are compared whenever their values are synced, in `_collectives`.

What `register_sparse` has converted was each rank's own before, and never gives way to rank 0's.

Nothing leads from a dense parameter to its wrapper, so a hook notes each wrapper as it is built.
One that it has missed, such as a copy, notices at its next forward pass what has changed.
"""

from __future__ import annotations

import contextlib
import gc
import inspect
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_module_registration_hook,
)
from torch.nn.parallel import DistributedDataParallel

from sparsemod._errors import UnregisteredSparseWarning, unsupported, warn_caller
from sparsemod._patches import patch
from sparsemod._pattern.caches import lasting
from sparsemod._state.change import accumulator, observe
from sparsemod._state.modules import converted_names, find_unregistered, has_sparse, is_converted
from sparsemod._tensor import Sparse
from sparsemod._tensor.changes import clock
from sparsemod._tensor.handlers import instances
from sparsemod._tensor.tracing import uncompiled
from sparsemod._tensor.tripwire import disarmed
from sparsemod.distributed._ranks import (
    adopt_from_rank_zero,
    others_arrive,
    rendezvous,
    require_agreement,
    require_equal,
    require_identical,
    require_sparse_everywhere,
    summary,
)

_MODULE = "torch.nn.parallel.distributed"
_DDP = f"{_MODULE}:DistributedDataParallel"
_JOIN = "torch.distributed.algorithms.join:Join"
_HOOKS = "torch.distributed.algorithms.ddp_comm_hooks"
_OPTIMIZER_HOOKS = f"{_HOOKS}.optimizer_overlap_hooks"
_STEPPING_HOOKS = (f"{_HOOKS}.ddp_zero_hook", _OPTIMIZER_HOOKS)
_IGNORED = "_ddp_params_and_buffers_to_ignore"
_WAY_OUT = "Change it on all ranks alike, or use `set_pattern_`, which gives them rank 0's pattern."
_FOR_CONVERTED = (
    "`register_sparse` made it a parameter, so DistributedDataParallel would replace it with rank "
    "0's. If that is meant, wrap it in `SparseParameter` yourself, before that call. To train one "
    "for each rank, put it on DDP's ignore list."
)

feature = patch.Feature("DistributedDataParallel", _MODULE, [f"{_DDP}.__init__"])
feature.override(_JOIN, "__enter__", "__exit__")

_replicas: weakref.WeakKeyDictionary[Any, Replica] = weakref.WeakKeyDictionary()
_inside_join: weakref.WeakSet[Any] = weakref.WeakSet()

# For each wrapper that the hook saw, the parameters that trained then. Its reducer has those.
_trained: weakref.WeakKeyDictionary[Any, list[Tensor]] = weakref.WeakKeyDictionary()

# The modules in which a parameter has become sparse or dense, and the wrappers in which a forward
# pass has found nothing sparse since then.
_found_dense: weakref.WeakSet[Any] = weakref.WeakSet()
_converted: weakref.WeakSet[nn.Module] = weakref.WeakSet()

# The wrappers whose ignore lists have all the buffers that `register_sparse` has made so far.
_ignoring_converted: weakref.WeakSet[Any] = weakref.WeakSet()


def _note_wrapper(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name == "module" and child is not None and isinstance(parent, DistributedDataParallel):
        _trained.setdefault(parent, [each for each in child.parameters() if each.requires_grad])


register_module_module_registration_hook(_note_wrapper)


def _converted_buffers(model: nn.Module) -> set[str]:
    return converted_names(model).difference(dict(model.named_parameters(remove_duplicate=False)))


def _note_buffer(module: nn.Module, name: str, buffer: Tensor | None) -> None:
    if is_converted(buffer):
        _ignoring_converted.clear()
        _found_dense.clear()


@patch.hook
def watch_buffers() -> None:
    """The registration hook of buffers: a DDP wrapper leaves alone what `register_sparse` converts
    after wrapping too."""
    register_module_buffer_registration_hook(_note_buffer)


class Replica:
    """This rank's model under one DDP wrapper. It is an `Observer` of its sparse tensors."""

    def __init__(self, ddp: Any) -> None:
        self._ddp: Callable[[], Any] = weakref.ref(ddp)
        self._reduced, self._has_sparse_gradient, self._names = _reducer_arguments(ddp)
        self._is_training, self.replaced_by = self._is_in_forward(), ""
        self._is_syncing = self._was_syncing = True  # In the latest pass, and before it.
        parameters = self.observe()
        self._moment, self._summaries = clock.now, _summaries(parameters)
        self._accumulators = _accumulators(parameters)  # The reducer has hooks on them.
        self._is_behind = _has_changed_unseen(ddp)
        _replicas[ddp] = self

    @property
    def group(self) -> Any:
        return self._ddp().process_group

    @property
    def is_joining(self) -> bool:
        """Whether some ranks may have run out of inputs, and no longer listen."""
        return self._ddp() in _inside_join

    def synced(self) -> dict[str, Tensor]:
        """The tensors whose values DDP keeps equal, dense ones too."""
        ddp = self._ddp()
        return _synced(ddp.module, ddp.parameters_to_ignore, ddp.broadcast_buffers)

    def observe(self) -> dict[str, Sparse]:
        """Observe the model's sparse tensors, and return those whose gradients DDP averages."""
        reduced = set(map(id, self._reduced))
        named = _sparse(dict(self._ddp().module.named_parameters()))
        parameters = {name: W for name, W in named.items() if id(W) in reduced}
        for tensor in (_sparse(self.synced()) | parameters).values():
            observe(tensor, self)
        return parameters

    def objection(self, is_resize: bool) -> str | None:
        ddp = self._ddp()
        if not dist.is_initialized():
            return None
        if _steps_in_hook(ddp):
            return "while a communication hook steps the optimizer. Load before registering it."
        if not is_resize:
            return None
        if self.is_joining:
            return "inside `Join`, where ranks without inputs could not follow. Change it outside."
        is_synced = self._was_syncing if self._is_in_forward() else self._is_syncing
        if not (is_synced and ddp.require_backward_grad_sync):
            return (
                "while DistributedDataParallel accumulates gradients under `no_sync`. Change it "
                "after the backward pass that averages them."
            )
        if ddp.mixed_precision is not None:
            return "under DDP's `mixed_precision`. Use `torch.autocast` instead."
        return None

    def after_change(self) -> None:
        """Lightning's training step runs inside the forward pass, and may go on to backward."""
        if self._is_training and self._is_in_forward() and self._catch_up():
            self._ddp().reducer.prepare_for_forward()

    def before_forward(self) -> None:
        # One rank alone may load other weights to evaluate them, and put the old ones back.
        self._is_training, self._was_syncing = torch.is_grad_enabled(), self._is_syncing
        if self._is_training:
            self._catch_up()
            self._is_syncing = self._ddp().require_backward_grad_sync
            for hook, _ in self._ddp()._comm_hooks:
                if getattr(hook, "__module__", "") == _OPTIMIZER_HOOKS:
                    state = inspect.getclosurevars(hook).nonlocals["optimizer_state"]
                    patch.specialize(state.functional_optimizer, _StepsValues)

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """A pass in this context is no training step, and leaves the wrapper as it was."""
        self._catch_up()
        ddp = self._ddp()
        kept = ddp.static_graph, ddp.require_forward_param_sync
        flags = self._is_training, self._is_syncing, self._was_syncing
        ddp.static_graph = False  # Or it would learn from a pass that accumulates nothing.
        try:
            with ddp.no_sync():
                yield
        finally:
            ddp.static_graph, ddp.require_forward_param_sync = kept
            self._is_training, self._is_syncing, self._was_syncing = flags

    def _is_in_forward(self) -> bool:
        return DistributedDataParallel._get_active_ddp_module() is self._ddp()

    def _catch_up(self) -> bool:
        """Compare the ranks if a pattern has changed. Return whether the reducer is a new one."""
        ddp, now = self._ddp(), clock.now
        if self.replaced_by or (self._is_behind and not self._can_rebuild_late()):
            raise RuntimeError(
                f"{self.replaced_by or 'A change of pattern'} has replaced parameters after "
                "DistributedDataParallel wrapped the model, so their gradients would not be "
                "averaged. Wrap it anew."
            )
        if self._moment == now and not self._is_behind:
            return False
        parameters = self.observe()
        summaries, accumulators = _summaries(parameters), _accumulators(parameters)
        is_stale = self._is_behind or accumulators != self._accumulators
        if is_stale or summaries != self._summaries:
            change = "another number of entries" if is_stale else "another pattern"
            occasion = f"a sparse parameter under DistributedDataParallel took {change}"
            compared = summaries | _summaries(_sparse(self.synced()) if self._is_behind else {})
            require_equal(rendezvous(compared, occasion, self.group, ddp.device), _WAY_OUT)
        if is_stale:
            self._rebuild_reducer()
        self._moment, self._is_behind = now, False
        self._summaries, self._accumulators = summaries, accumulators
        return is_stale

    def _can_rebuild_late(self) -> bool:
        """Whether `objection` would have had none, as far as the wrapper still shows."""
        ddp = self._ddp()
        if ddp.find_unused_parameters and not ddp.require_forward_param_sync:
            if any(each.grad is not None for each in self._reduced):  # They may be unsynced.
                return False
        is_known = len(self._reduced) == _reducer_size(ddp)
        return is_known and ddp.mixed_precision is None and not _steps_in_hook(ddp)

    def _rebuild_reducer(self) -> None:
        ddp = self._ddp()
        ddp._check_reducer_finalized()
        hook_name = ddp._get_ddp_logging_data().get("comm_hook")
        ddp._remove_autograd_hooks()
        with lasting(), _unfrozen(self._reduced):
            ddp._ddp_init_helper(
                self._reduced, self._has_sparse_gradient, self._names, ddp.static_graph
            )
        ddp._has_rebuilt_buckets = False
        if ddp.static_graph:
            ddp.static_graph = False
            ddp._set_static_graph()
        hooks, ddp._comm_hooks = ddp._comm_hooks, []
        for hook, state in hooks:
            _restart_power_sgd(state)
            ddp.register_comm_hook(state, hook)
        for kind in dist.BuiltinCommHookType.__members__.values():
            if str(kind) == hook_name:
                ddp._register_builtin_comm_hook(kind)


def _restart_power_sgd(state: Any) -> None:
    """It keeps tensors for each bucket, and must let the reducer settle on its buckets first."""
    if hasattr(state, "start_powerSGD_iter"):
        state.error_dict, state.p_memory_dict, state.q_memory_dict = {}, {}, {}
        state.start_powerSGD_iter = max(state.start_powerSGD_iter, state.iter + 2)


def _sparse(tensors: Mapping[str, Tensor]) -> dict[str, Sparse]:
    return {name: each for name, each in tensors.items() if isinstance(each, Sparse)}


def _synced(module: nn.Module, ignored: Container[str], with_buffers: bool) -> dict[str, Tensor]:
    named = *module.named_parameters(), *(module.named_buffers() if with_buffers else ())
    return {name: each for name, each in named if name not in ignored}


def _summaries(tensors: Mapping[str, Sparse]) -> dict[str, str]:
    return {name: summary(tensor) for name, tensor in tensors.items()}


def _accumulators(parameters: Mapping[str, Sparse]) -> dict[str, object]:
    return {name: accumulator(W) for name, W in parameters.items()}


@contextlib.contextmanager
def _unfrozen(parameters: Iterable[Tensor]) -> Iterator[None]:
    """One that is frozen for the moment, as in a GAN, has to be reduced again when it trains."""
    frozen = [each for each in parameters if not each.requires_grad]
    try:
        for parameter in frozen:
            parameter.requires_grad_(True)
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)


def _reducer_size(ddp: Any) -> int:
    return int(ddp._get_ddp_logging_data()["num_parameter_tensors"])


def _reducer_arguments(ddp: Any) -> tuple[list[Tensor], list[bool], dict[int, str]]:
    """The parameters of its reducer, which of them have native sparse gradients, and names."""
    trained = _trained.get(ddp)
    if trained is None:  # Those that train now, unless the reducer shows that there were more.
        has_all = len(ddp._build_params_for_reducer()[0]) >= _reducer_size(ddp)
        inexact = (p for p in ddp.parameters() if p.is_floating_point() or p.is_complex())
        trained = [each for each in inexact if each.requires_grad or not has_all]
    with _unfrozen(trained):
        parameters, are_sparse = ddp._build_params_for_reducer()
        names = ddp._build_debug_param_to_name_mapping(parameters)
    wanted = set(map(id, trained))
    kept = [at for at, each in enumerate(parameters) if id(each) in wanted]
    names = {new: names[old] for new, old in enumerate(kept) if old in names}
    return [parameters[at] for at in kept], [are_sparse[at] for at in kept], names


def _steps_in_hook(ddp: Any) -> bool:
    """Whether a communication hook runs an optimizer, whose state we cannot reach."""
    return any(getattr(hook, "__module__", "") in _STEPPING_HOOKS for hook, _ in ddp._comm_hooks)


def _has_changed_unseen(ddp: Any) -> bool:
    """A copy starts without the history of its original, so any that it has came later."""
    if ddp in _trained:
        return False
    changes = (W._change for W in instances(Sparse, [*ddp.parameters()]))
    return any(changes) or not _converted.isdisjoint(ddp.modules())


def note_conversion(modules: Iterable[nn.Module]) -> None:
    """A parameter of each is about to become sparse, or dense."""
    _converted.update(modules)
    _found_dense.clear()


def note_replaced(culprit: str, model: nn.Module, parameters: Iterable[Tensor]) -> None:
    """Have their wrappers refuse to train on."""
    trained = [each for each in parameters if each.requires_grad]
    for replica in find_replicas(model, trained).values():
        replica.replaced_by = f"`{culprit}`"


def replicas_of(tensor: Sparse) -> list[Replica]:
    """Those that keep `tensor` equal across ranks, while there are ranks to agree with."""
    return list(tensor._observers) if tensor._observers and dist.is_initialized() else []


def find_replicas(model: nn.Module, parameters: Iterable[Tensor]) -> dict[Tensor, Replica]:
    """For those of the `parameters` of `model` that have one, dense ones too."""
    if not (dist.is_available() and dist.is_initialized()):
        return {}
    wanted = set(parameters)
    groups = [ddp.process_group for ddp, _ in _wrappers(model, wanted) if ddp not in _replicas]
    if not all(map(others_arrive, groups)):
        gc.collect()  # This rank may be alone, with a dropped wrapper in a reference cycle.
    return {
        parameter: _replicas.get(ddp) or Replica(ddp)
        for ddp, held in _wrappers(model, wanted)
        for parameter in held
    }


def _wrappers(model: nn.Module, wanted: set[Tensor]) -> Iterator[tuple[Any, set[Tensor]]]:
    active = DistributedDataParallel._get_active_ddp_module()
    for ddp in dict.fromkeys([*_trained, *_replicas, *model.modules(), active]):
        if isinstance(ddp, DistributedDataParallel) and "reducer" in vars(ddp):
            synced = _synced(ddp.module, ddp.parameters_to_ignore, with_buffers=False)
            if held := wanted.intersection(synced.values()):
                yield ddp, held


def name_under_ddp(tensor: Sparse) -> str | None:
    """For an error message."""
    named = (item for ddp in [*_replicas, *_found_dense] for item in ddp.module.named_buffers())
    return next((name for name, each in named if each is tensor), None)


def _wraps_any_kind_of_sparse(arguments: Sequence[Any]) -> bool:
    modules = [each for each in arguments[1:] if isinstance(each, nn.Module)]
    return any(has_sparse(module) or find_unregistered(module) for module in modules)


@feature.wrap(f"{_DDP}.__init__", _wraps_any_kind_of_sparse)
def construct(
    original: Callable[..., None], ddp: Any, module: nn.Module, *args: Any, **kwargs: Any
) -> None:
    """Gives every rank the patterns of rank 0 first, and warns of unregistered tensors. DDP
    compares only the numbers of values, so it would refuse another nnz and pass another shape."""
    _warn_of_unregistered(module)
    names = list(inspect.signature(original).parameters)[2:]
    options = dict(zip(names, args, strict=False)) | kwargs
    if instances(Sparse, options.get("delay_all_reduce_named_params")):
        way_out = "Leave it out of that list: DDP then reduces it with the other parameters."
        raise unsupported("delay_all_reduce_named_params", "takes no sparse parameter", way_out)
    ignored = {*getattr(module, _IGNORED, ()), *_converted_buffers(module)}
    _refuse_mixed_precision(
        options.get("mixed_precision"), _sparse(_synced(module, ignored, False))
    )

    buffers, mesh = options.get("broadcast_buffers"), options.get("device_mesh")
    with_buffers = options.get("forward_sync_buffers") is not None or buffers is None or buffers
    synced = _sparse(_synced(module, ignored, with_buffers))
    if options.get("init_sync", True) and synced:
        group = options.get("process_group") if mesh is None else mesh.get_group(0)
        name, first = next(iter(synced.items()))
        require_sparse_everywhere(name, group, first.device)
        converted = {name: synced[name] for name in sorted(converted_names(module) & {*synced})}
        require_identical(converted, group, first.device, _FOR_CONVERTED)
        adopt_from_rank_zero(synced, group)
    with _ignoring(module, ignored):
        original(ddp, module, *args, **kwargs)
    if "reducer" in vars(ddp) and has_sparse(module):
        reduced = Replica(ddp).observe()
        if options.get("init_sync", True):
            require_agreement(
                {name: W for name, W in reduced.items() if name not in synced},
                ddp.process_group,
                "DDP averages its gradient although it is on the ignore list: list a tied "
                "parameter under each of its names, and one of the outermost module as both 'W' "
                "and '.W'.",
            )


@contextlib.contextmanager
def _ignoring(module: nn.Module, names: set[str]) -> Iterator[None]:
    """The constructor copies this list. The model's own stays as its user set it."""
    own = vars(module).get(_IGNORED)
    vars(module)[_IGNORED] = names
    try:
        yield
    finally:
        del vars(module)[_IGNORED]
        if own is not None:
            vars(module)[_IGNORED] = own


def _refuse_mixed_precision(setting: object, parameters: Mapping[str, Sparse]) -> None:
    if parameters and setting is not None:
        problem = f"cannot serve the sparse parameter `{next(iter(parameters))}`"
        raise unsupported("mixed_precision", problem, "Use `torch.autocast` instead.")


def _warn_of_unregistered(module: nn.Module) -> None:
    ignored = getattr(module, _IGNORED, ())
    names = [name for name in find_unregistered(module) if name not in ignored]
    if names:
        warn_caller(
            f"{type(module).__name__} holds sparse tensors that DistributedDataParallel cannot "
            f"keep equal across ranks: {', '.join(names)}. To give all ranks those of rank 0, "
            "wrap each in `SparseParameter` or `SparseBuffer`. To leave each rank its own, call "
            "`sparsemod.register_sparse(model, persistent=False)` before wrapping.",
            UnregisteredSparseWarning,
        )


@uncompiled
@feature.wrap(
    f"{_DDP}._pre_forward", lambda args: args[0] in _replicas or args[0] not in _found_dense
)
def follow_patterns(original: Callable[..., Any], ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Compares the ranks if a pattern has changed, and makes new buckets for another nnz. A forward
    hook would miss a direct call of `forward`."""
    if ddp not in _ignoring_converted and "reducer" in vars(ddp):
        ddp.parameters_to_ignore.update(_converted_buffers(ddp.module))
        _ignoring_converted.add(ddp)
    if ddp in _replicas or (
        "reducer" in vars(ddp) and (has_sparse(ddp) or _has_changed_unseen(ddp))
    ):
        (_replicas.get(ddp) or Replica(ddp)).before_forward()
    else:
        _found_dense.add(ddp)
    return original(ddp, *args, **kwargs)


@feature.wrap(f"{_JOIN}.__init__", patch.always)
def watch_join(original: Callable[..., None], join: Any, *args: Any, **kwargs: Any) -> None:
    """Notes when nnz has to stay. A DDP wrapper shows no sign that its `Join` has ended."""
    original(join, *args, **kwargs)
    patch.specialize(join, _WatchedJoin)


class _WatchedJoin:
    def __enter__(self: Any, **options: Any) -> Any:
        _inside_join.update(instances(DistributedDataParallel, self._enable and self._joinables))
        return super().__enter__(**options)  # type: ignore[misc]

    def __exit__(self: Any, *exception: Any, **options: Any) -> Any:
        _inside_join.difference_update(instances(DistributedDataParallel, self._joinables))
        return super().__exit__(*exception, **options)  # type: ignore[misc]


class _StepsValues:
    """For a functional optimizer inside a hook. A bucket has gradients for the values."""

    def step_param(self, parameter: Tensor, gradient: Tensor | None) -> None:
        with disarmed() if isinstance(parameter, Sparse) else contextlib.nullcontext():
            super().step_param(parameter, gradient)  # type: ignore[misc]
