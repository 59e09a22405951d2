"""Optimizers step as on the masked dense model, and never with the state of another pattern.

PyTorch's elementwise ones step a stand-in whose parameters are the plain values. For all others,
see Note [Inside an optimizer's step].
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.eval_frame import set_eval_frame
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from sparsemod._errors import PatternMismatchError
from sparsemod._patches import patch
from sparsemod._pattern import Pattern
from sparsemod._state import optimizer_state, saved_state, steps
from sparsemod._state.optimizer_state import (
    HOOK,
    check_and_claim,
    sparse_parameters,
    stateful,
    steps_on_values,
)
from sparsemod._tensor import Sparse
from sparsemod._tensor.sparse import STEPS, own, stored_gradient
from sparsemod._tensor.tracing import never_compile_alone, uncompiled

feature = patch.Feature(
    "Optimizers",
    "torch.optim",
    ["torch.optim:Optimizer.load_state_dict", "torch.optim:Optimizer.zero_grad"],
)
_paused_compiler: ContextVar[Any] = ContextVar("paused_compiler", default=None)


class _PerEntry(MutableMapping[str, Any]):
    """The state of one sparse parameter, with plain values in place of its matrices."""

    def __init__(self, state: dict[str, Any], pattern: Pattern) -> None:
        self._state, self._pattern, self._shown = state, pattern, dict[str, Any]()

    def __getitem__(self, key: str) -> Any:
        value = self._state[key]
        if isinstance(value, Sparse):
            value = self._shown[key] = value._unchecked_values()
        return value

    def __setitem__(self, key: str, value: Any) -> None:
        if not (isinstance(value, Tensor) and value.dim()):
            self._state[key] = value
        elif value is not self._shown.get(key):
            self._state[key] = own(value, self._pattern.to(value.device))

    def __delitem__(self, key: str) -> None:
        del self._state[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._state)

    def __len__(self) -> int:
        return len(self._state)


class _SharedState(dict[Tensor, Any]):
    """The state of an optimizer, under the parameters of its stand-in."""

    def __init__(self, optimizer: Optimizer, values: dict[Tensor, Tensor]) -> None:
        self._optimizer, self._parameters = optimizer, {new: old for old, new in values.items()}

    def __missing__(self, key: Tensor) -> Any:
        parameter = self._parameters.get(key, key)
        state = self._optimizer.state[parameter]
        if isinstance(parameter, Sparse) and not isinstance(self._optimizer, torch.optim.LBFGS):
            state = _PerEntry(state, parameter._pattern)
        return self.setdefault(key, state)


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
        vars(optimizer), param_groups=groups, state=_SharedState(optimizer, values)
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


def _begin(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    compiler = set_eval_frame(None)  # It can trace neither a stand-in nor the rules of a step.
    if not steps.current():
        _paused_compiler.set(compiler)
    # An outer step, as of a wrapper, may have written between the entries.
    is_masked = not (STEPS and (outer := steps.current()) and outer.unmasked)
    on_values = steps_on_values(optimizer) and (
        is_masked or isinstance(optimizer, torch.optim.LBFGS)
    )
    stepped = object.__new__(type(optimizer)) if on_values else optimizer

    def prepare() -> None:
        # A closure may have pruned: Lightning's is the whole training step.
        present = sparse_parameters(optimizer)
        with steps.outside(is_masked=False):
            check_and_claim(optimizer, present)
            if stepped is not optimizer:
                _show_values(stepped, optimizer, present)

    def evaluate(*args: Any, **kwargs: Any) -> Any:
        with steps.outside():
            loss = closure(*args, **kwargs)
        prepare()
        return loss

    if isinstance(optimizer, torch.optim.Adafactor):  # It multiplies its two dense factors.
        for W in sparse_parameters(optimizer):
            steps.require_dense_step("Adafactor", W.numel(), [W])
    prepare()
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if callable(closure) and len(args) > 1:
        args = args[0], evaluate, *args[2:]
    elif callable(closure):
        kwargs = kwargs | {"closure": evaluate}
    # ZeRO steps through an inner optimizer, which has the state and runs these hooks too.
    if stepped is optimizer and not hasattr(optimizer, "parameters_as_bucket_view"):
        steps.enter(optimizer)
    return (stepped, *args[1:]), kwargs


def _end(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if STEPS and (step := steps.current()) and step.optimizer is optimizer:
        steps.leave()
        optimizer_state.check_resumed(optimizer)
    if not steps.current():
        set_eval_frame(_paused_compiler.get())


never_compile_alone(_begin, nor_callees=False)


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
    if isinstance(exception[1], Exception) and not isinstance(exception[1], PatternMismatchError):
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
