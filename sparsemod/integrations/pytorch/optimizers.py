"""Optimizers step as on the masked dense model, and never with the state of another pattern.

PyTorch's elementwise ones step a stand-in whose parameters are the plain values. For all others,
see Note [Inside an optimizer's step].
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from sparsemod.integrations import patch
from sparsemod.integrations.pytorch import zero
from sparsemod.parameter import optimizer_state, saved_state
from sparsemod.parameter.optimizer_state import (
    check_and_claim,
    sparse_parameters,
    stateful,
    steps_on_values,
)
from sparsemod.parameter.running_steps import HOOK
from sparsemod.tensor import Sparse, steps
from sparsemod.tensor.sparse import stored_gradient
from sparsemod.tensor.table import STEPS
from sparsemod.tensor.tracing import uncompiled

feature = patch.Feature(
    "Optimizers",
    "torch.optim",
    ["torch.optim:Optimizer.load_state_dict", "torch.optim:Optimizer.zero_grad"],
)


class _SharedState(dict[Tensor, Any]):
    """The state of an optimizer, under the parameters of its stand-in."""

    def __init__(self, state: Any, values: dict[Tensor, Tensor]) -> None:
        super().__init__({values.get(key, key): each for key, each in state.items()})
        self._state, self._parameters = state, {new: old for old, new in values.items()}

    def __missing__(self, key: Tensor) -> Any:
        return self.setdefault(key, self._state[self._parameters.get(key, key)])


def _show_values(stand_in: Any, optimizer: Optimizer, parameters: list[Sparse]) -> None:
    """Make `stand_in` a view of `optimizer` with plain values for its sparse `parameters`."""
    values: dict[Tensor, Tensor] = {}
    with torch.set_grad_enabled(bool(optimizer.defaults.get("differentiable"))):
        for W in parameters:
            values[W] = plain = W._unchecked_values()
            if (gradient := stored_gradient(W)) is not None and gradient.dtype != plain.dtype:
                values[W] = plain = plain.detach()
                plain.grad_dtype = None
            plain.grad = gradient
    groups = [
        group | {"params": [values.get(each, each) for each in group["params"]]}
        for group in optimizer.param_groups
    ]
    vars(stand_in).update(
        vars(optimizer), param_groups=groups, state=_SharedState(optimizer.state, values)
    )
    if isinstance(optimizer, torch.optim.LBFGS):
        stand_in._params = groups[0]["params"]


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    before, after = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    if sparse_parameters(optimizer):
        if torch.compiler.is_dynamo_compiling():
            torch._dynamo.graph_break()
        _attach(before, after)
    elif HOOK in before:
        del before[HOOK], after[HOOK]


@uncompiled
def _attach(before: Any, after: Any) -> None:
    """Next to the step itself, so that the user's hooks run outside it, and may prune."""
    before[HOOK], after[HOOK] = _begin, _end
    before.move_to_end(HOOK)
    after.move_to_end(HOOK, last=False)


@uncompiled
def _begin(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        torch._dynamo.graph_break()
    is_zero = zero.is_zero_redundancy(optimizer)
    stepped = object.__new__(type(optimizer)) if steps_on_values(optimizer) else optimizer

    def prepare() -> None:
        # A closure may have pruned: Lightning's is the whole training step.
        present = sparse_parameters(optimizer)
        with steps.outside():
            (zero.check if is_zero else check_and_claim)(optimizer, present)
            if stepped is not optimizer:
                _show_values(stepped, optimizer, present)

    def evaluate(*args: Any, **kwargs: Any) -> Any:
        with steps.outside():
            loss = closure(*args, **kwargs)
        prepare()
        return loss

    if isinstance(optimizer, torch.optim.Adafactor):  # It multiplies its two dense factors.
        for W in sparse_parameters(optimizer):
            steps.require_room("Adafactor", W.numel(), [W])
    prepare()
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if callable(closure) and len(args) > 1:
        args = args[0], evaluate, *args[2:]
    elif callable(closure):
        kwargs = kwargs | {"closure": evaluate}
    if stepped is optimizer and not is_zero:
        steps.enter(optimizer)
    return (stepped, *args[1:]), kwargs


@uncompiled
def _end(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if STEPS and (step := steps.current()) and step.optimizer is optimizer:
        steps.leave()
        optimizer_state.check_resumed(optimizer)


@patch.hook
def register_step_hook() -> None:
    """The global step hook of optimizers: has those with sparse parameters check that the state
    belongs to the pattern, and begin and end the step."""
    register_optimizer_step_pre_hook(_before_step)


def _is_failed_step(arguments: Sequence[Any]) -> bool:
    if not STEPS or arguments[1] is None or not (step := steps.current()):
        return False
    return bool(arguments[0].name == f"Optimizer.step#{type(step.optimizer).__name__}.step")


@feature.wrap("torch.autograd.profiler:record_function.__exit__", _is_failed_step)
def end_failed_step(original: Callable[..., Any], scope: Any, *exception: Any) -> None:
    """Ends a step that has raised. PyTorch runs no hook then, but leaves this scope."""
    step = steps.leave()
    original(scope, *exception)
    if isinstance(exception[1], (LookupError, RuntimeError)):
        optimizer_state.check_resumed(step.optimizer, exception[1])


@patch.hook
def allow_foreach() -> None:
    """The lists of the types that `_foreach_*` supports: without an entry there, one sparse
    parameter would put a whole CUDA model on the slow, single-tensor path."""
    for name in ("torch.optim.optimizer", "torch.utils._foreach_utils"):
        getattr(importlib.import_module(name), "_foreach_supported_types", []).append(Sparse)


@feature.wrap("torch.optim:Adagrad.__init__", patch.always)
def start_sums(original: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
    """Keeps its sums at nnz numbers. It makes them with `full_like`, outside a step."""
    with steps.entered(optimizer):
        original(optimizer, *args, **kwargs)
    if parameters := sparse_parameters(optimizer):
        optimizer_state.note_new_state(optimizer, parameters)


@feature.wrap("torch.optim:Optimizer.__getstate__", lambda args: bool(sparse_parameters(args[0])))
def name_patterns(original: Callable[..., Any], optimizer: Optimizer) -> dict[str, Any]:
    """Gives a pickle or a copy the state as a state dict has it."""
    pickled = original(optimizer)
    pickled["state"] = pickled["state"].copy()
    pickled["state"].update(optimizer_state.packed_state(optimizer))
    return pickled  # type: ignore[no-any-return]


@feature.wrap("torch.optim:Optimizer.__setstate__", patch.always)
def take_up_state(
    original: Callable[..., None], optimizer: Optimizer, *args: Any, **kwargs: Any
) -> None:
    """Puts state that was loaded or copied on its pattern. The public hook is per optimizer, and
    would have to be registered before the load."""
    original(optimizer, *args, **kwargs)
    for each in {optimizer, stateful(optimizer)}:
        if parameters := sparse_parameters(each):
            optimizer_state.note_new_state(each, parameters)
        states = getattr(each, "state", {}).values()
        if any(isinstance(state, dict) and saved_state.DIGEST in state for state in states):
            optimizer_state.refuse_leftovers(each)
