"""An optimizer's state for a sparse parameter: which pattern it belongs to, and how it follows.

An optimizer holds what it would for the dense matrix, with sparse tensors for whatever it made like
the parameter. Only the history of L-BFGS, which spans all parameters, is over the stored values.
"""

from __future__ import annotations

import contextlib
import functools
import traceback
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map_only

from sparsemod._errors import PatternMismatchError
from sparsemod._ops.operands import sample
from sparsemod._pattern import Pattern
from sparsemod._pattern.caches import lasting
from sparsemod._state import saved_state, steps
from sparsemod._state.change import Assignments
from sparsemod._tensor import Sparse
from sparsemod._tensor.sparse import describe, is_plain, own

# L-BFGS is not elementwise, but it takes only sums over all elements, to which zeros add nothing.
_ON_VALUES = "Adadelta Adagrad Adam AdamW Adamax ASGD LBFGS NAdam RAdam RMSprop Rprop SGD".split()
# State whose start is not zero. With a step size of zero, Rprop would never move a new entry.
_STARTS = {
    (torch.optim.Rprop, "step_size"): "lr",
    (torch.optim.Adagrad, "sum"): "initial_accumulator_value",
}

#: Our key among the step hooks of an optimizer that had sparse parameters when its step began.
HOOK = -1  # PyTorch counts up from zero.
_STEP = Optimizer.profile_hook_step(print).__code__


@dataclass
class _Owner:
    """Which pattern an optimizer's state for one parameter belongs to."""

    digest: bytes | None  # None for state that came without: the model's checkpoint may follow.
    rewirings: int
    vector_keys: set[Any] | None = None  # All keys of state that was made for the bare values.


_owners: weakref.WeakKeyDictionary[Optimizer, dict[Tensor, _Owner]] = weakref.WeakKeyDictionary()


def steps_on_values(optimizer: Any) -> bool:
    """Whether this optimizer is known to do to the values what it would do to the matrix."""
    return _has_stock_step(optimizer.__class__)


@functools.cache
def _has_stock_step(kind: Any) -> bool:
    return any(
        all(_origin(kind, name) == _origin(stock, name) for name in ("step", "_init_group"))
        for stock in (getattr(torch.optim, name) for name in _ON_VALUES)
    )


def _origin(kind: type, name: str) -> tuple[Any, Any]:
    """PyTorch wraps `step` anew in each class, so the functions themselves differ."""
    method = getattr(kind, name, None)
    return getattr(method, "__module__", None), getattr(method, "__qualname__", None)


def stateful(optimizer: Any) -> Optimizer:
    """The optimizer that has the state, inside ZeRO's, Lightning's or Accelerate's wrapper."""
    for name in ("optim", "optimizer"):
        if isinstance(inner := getattr(optimizer, name, None), Optimizer):
            return stateful(inner)
    return optimizer  # type: ignore[no-any-return]


def sparse_parameters(optimizer: Optimizer) -> list[Sparse]:
    groups = [group["params"] for group in getattr(optimizer, "param_groups", ())]
    # Looking into an iterator would use it up. Those of its parameters that have state are there.
    known = [each if isinstance(each, Collection) else optimizer.state for each in groups]
    return [each for parameters in known for each in parameters if isinstance(each, Sparse)]


def group_of(optimizer: Optimizer, W: Tensor) -> dict[str, Any] | None:
    groups = (group for group in optimizer.param_groups if any(p is W for p in group["params"]))
    return next(groups, None)


def state_tensors(optimizer: Optimizer, parameter: Tensor) -> dict[str, Tensor]:
    """The state that an optimizer has for a parameter, without its step count and the like."""
    state = optimizer.state.get(parameter) or {}
    return {key: value for key, value in state.items() if isinstance(value, Tensor) and value.dim()}


def _owners_of(optimizer: Optimizer) -> dict[Tensor, _Owner]:
    if optimizer not in _owners and hasattr(optimizer, "_optimizer_state_dict_post_hooks"):
        optimizer.register_state_dict_post_hook(_name_patterns, prepend=True)
    return _owners.setdefault(optimizer, {})


def claim(optimizer: Optimizer, parameter: Sparse) -> None:
    """Note that the state which `optimizer` has for `parameter` fits its present pattern."""
    digest = parameter._pattern.digest() if parameter._pattern.is_known else None
    owner = _owners_of(optimizer).setdefault(parameter, _Owner(None, 0))
    owner.digest, owner.rewirings = digest, parameter._rewirings


def is_claimed(optimizer: Optimizer, parameter: Sparse, if_new: bool = False) -> bool:
    """Whether nothing has changed since `claim`; `if_new` if there never was one."""
    owner = _owners.get(optimizer, {}).get(parameter)
    if owner is None:
        return if_new
    return (owner.digest, owner.rewirings) == (parameter._pattern.digest(), parameter._rewirings)


def _has_state(optimizer: Optimizer, parameter: Tensor) -> bool:
    if isinstance(optimizer, torch.optim.LBFGS):  # Its one history spans all parameters.
        return any(optimizer.state.values())
    leaves = tree_leaves(optimizer.state.get(parameter))
    return any(isinstance(each, Tensor) and each.dim() for each in leaves)


@functools.singledispatch
def check_and_claim(optimizer: Optimizer, parameters: list[Sparse]) -> None:
    """Before a step."""
    for parameter in parameters:
        if not parameter._pattern.is_known:
            claim(optimizer, parameter)
        elif not (is_claimed(optimizer, parameter) and _is_ready(optimizer, parameter)):
            check_state(optimizer, parameter)
            claim(optimizer, parameter)


def check_state(optimizer: Optimizer, parameter: Sparse) -> None:
    """Bring the state into the form that a step needs. Raise if it is from another pattern."""
    if not _has_state(optimizer, parameter):
        return
    _take_up(optimizer, parameter, is_final=True)
    state = optimizer.state.get(parameter) or {}
    if _pattern_fits(optimizer, parameter):
        if not steps_on_values(optimizer):
            saved_state.migrate(optimizer, state, parameter)
        elif not parameter._rewirings:  # It is from before `sparsify`, which takes no optimizer.
            state.update(_at_entries(optimizer, parameter, parameter._pattern))
        if _is_ready(optimizer, parameter):
            return
    raise PatternMismatchError(
        f"{type(optimizer).__name__} has state from another sparsity pattern for "
        f"{describe(parameter)}. After loading a checkpoint, load the optimizer's own state "
        "too; when pruning or rewiring, pass `optimizer=`; or make a new optimizer."
    )


def _is_ready(optimizer: Optimizer, parameter: Sparse) -> bool:
    """Whether the state is unpacked, and all in it that is like the parameter has its pattern."""
    state, pattern = optimizer.state.get(parameter) or {}, parameter._pattern
    is_per_entry = steps_on_values(optimizer) and not isinstance(optimizer, torch.optim.LBFGS)
    for value in state.values():
        if isinstance(value, Sparse):
            if value._pattern.shape == pattern.shape and not pattern.matches(value._pattern):
                return False
        elif is_per_entry and isinstance(value, Tensor) and value.dim():
            return False
    return saved_state.DIGEST not in state


def _pattern_fits(optimizer: Optimizer, parameter: Sparse) -> bool:
    owner = _owners.get(optimizer, {}).get(parameter)
    if owner is None:
        return True
    if owner.digest is None:
        return owner.rewirings == parameter._rewirings
    return owner.digest == parameter._pattern.digest()


def note_new_state(optimizer: Optimizer, parameters: list[Sparse]) -> None:
    """After a load, or a constructor. The checkpoint of the model may come before or after."""
    owners = _owners_of(optimizer)
    owners.clear()
    # Another `load_state_dict` may go on to look up each saved key, or to copy its tensor again.
    is_final = type(optimizer).load_state_dict is Optimizer.load_state_dict
    for parameter in parameters:
        owners[parameter] = _Owner(None, parameter._rewirings)
        if stateful(optimizer) is optimizer:  # ZeRO's own copy differs from rank to rank.
            _take_up(optimizer, parameter, is_final)


def _take_up(optimizer: Optimizer, parameter: Sparse, is_final: bool) -> None:
    """Put saved state on the parameter's pattern, unless it names another."""
    state, pattern = optimizer.state.get(parameter), parameter._pattern
    owner = _owners.get(optimizer, {}).get(parameter)
    if not state or not pattern.is_known:
        return
    if saved_state.DIGEST in state:
        if not saved_state.is_of(state, pattern):
            return
        claim(optimizer, parameter)
    elif owner is None or (owner.digest, owner.rewirings) != (None, parameter._rewirings):
        return
    with lasting():
        is_history = isinstance(optimizer, torch.optim.LBFGS)
        had_vectors = not is_history and saved_state.unpack(state, pattern)
    if is_final:
        saved_state.drop_marks(state)
    is_known = steps_on_values(optimizer) or isinstance(optimizer, torch.optim.Adafactor)
    if had_vectors and not is_known:
        _owners[optimizer][parameter].vector_keys = set(state)


def packed_state(optimizer: Optimizer) -> dict[Tensor, dict[str, Any]]:
    """The state of the sparse parameters, as it is saved."""
    has_matrices = not steps_on_values(optimizer)
    return {
        parameter: saved_state.pack(
            optimizer.state.get(parameter) or {},
            owner.digest,
            has_matrices and owner.digest is not None and owner.vector_keys is None,
        )
        for parameter, owner in _owners.get(optimizer, {}).items()
        if _has_state(optimizer, parameter)
    }


def _name_patterns(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    packed = packed_state(optimizer)
    for group, saved in zip(optimizer.param_groups, state_dict["param_groups"], strict=True):
        for parameter, number in zip(group["params"], saved["params"], strict=True):
            if parameter in packed:
                state_dict["state"][number] = packed[parameter]


def check_resumed(optimizer: Optimizer, error: BaseException | None = None) -> None:
    """After a step: raise if state that was made for a vector has not served for the matrix."""
    for parameter, owner in _owners.get(optimizer, {}).items():
        if owner.vector_keys is None:
            continue
        if error is not None or state_tensors(optimizer, parameter).keys() - owner.vector_keys:
            raise PatternMismatchError(
                f"The state that {type(optimizer).__name__} loaded for {describe(parameter)} was "
                "made for the vector of its values, and it needs other state for a matrix. Load "
                "the model's checkpoint again, and make a new optimizer."
            ) from error
        if parameter.grad is not None:
            owner.vector_keys = None


def check_can_follow(optimizer: Optimizer, parameter: Tensor) -> None:
    if isinstance(optimizer, torch.optim.LBFGS) and state_tensors(optimizer, parameter):
        raise NotImplementedError(
            "The state of LBFGS is not one number per entry, so it cannot follow a new pattern. "
            "Leave `optimizer` out, and make a new one."
        )


def _at_entries(optimizer: Optimizer, parameter: Tensor, pattern: Pattern) -> dict[str, Tensor]:
    """The dense state in the shape of the matrix, as the optimizer holds it for `pattern`."""
    found: dict[str, Tensor] = {}
    for key, state in state_tensors(optimizer, parameter).items():
        is_history = isinstance(optimizer, torch.optim.LBFGS) or saved_state.is_mark(key)
        if is_plain(state) and state.shape == pattern.shape and not is_history:
            with lasting():
                here = pattern.to(state.device)
                found[key] = own(sample(state, here), here)
    return found


def _start(optimizer: Optimizer, parameter: Tensor, key: str, state: Tensor) -> complex:
    options = (o for (kind, k), o in _STARTS.items() if isinstance(optimizer, kind) and k == key)
    group = group_of(optimizer, parameter) or {}
    start = next((float(group[option]) for option in options), 0.0)
    return start * (1 + 1j) if state.is_complex() else start


def following_to_sparse(optimizer: Optimizer, dense: Tensor, pattern: Pattern) -> Assignments:
    """How the state follows, as the parameter `dense` takes `pattern` in its first pruning."""
    return _following(optimizer, dense, _at_entries(optimizer, dense, pattern), pattern, 1)


def following_to_pattern(
    optimizer: Optimizer, W: Sparse, pattern: Pattern, carried: Callable[[Tensor, complex], Tensor]
) -> Assignments:
    """The same as `W` is rewired. `carried` moves values, and gives new entries a start."""
    new = {}
    for key, state in state_tensors(optimizer, W).items():
        start = _start(optimizer, W, key, state)
        if isinstance(state, Sparse) and state._pattern.matches(W._pattern):
            new[key] = matrix = own(carried(state.values(), start), pattern.to(state.device))
            matrix._absent = state._absent
    return _following(optimizer, W, new, pattern, W._rewirings + 1)


def _following(
    optimizer: Optimizer, W: Tensor, new: Mapping[str, Tensor], pattern: Pattern, rewirings: int
) -> Assignments:
    owner, digest = _owners_of(optimizer).get(W) or _Owner(None, 0), pattern.digest()

    def assign() -> None:
        (optimizer.state.get(W) or {}).update(new)
        owner.digest, owner.rewirings, _owners[optimizer][W] = digest, rewirings, owner

    return assign


def following_to_dense(W: Sparse) -> Assignments:
    """The same for every optimizer that has state for `W`, as that becomes dense."""
    new = {
        optimizer: _as_dense(optimizer, W) if _has_state(optimizer, W) else {}
        for optimizer, owners in list(_owners.items())
        if W in owners
    }

    def assign() -> None:
        for optimizer, state in new.items():
            if state:
                optimizer.state[W].update(state)
            _owners[optimizer].pop(W, None)

    return assign


def _as_dense(optimizer: Optimizer, W: Sparse) -> dict[str, Any]:
    """The state for the dense matrix; or a mark, at which the next step raises."""
    try:
        check_state(optimizer, W)
        can_follow = not isinstance(optimizer, torch.optim.LBFGS)
    except PatternMismatchError:
        can_follow = False
    if not can_follow:
        refuse_leftovers(optimizer)
        return {saved_state.DIGEST: optimizer.state[W].get(saved_state.DIGEST, torch.zeros(32))}
    new: dict[str, Any] = tree_map_only(Sparse, steps.whole, optimizer.state[W])
    for key, state in state_tensors(optimizer, W).items():
        if steps_on_values(optimizer) and (start := _start(optimizer, W, key, state)):
            values = state.values()
            new[key] = values.new_full(W.shape, start).index_put_(tuple(W.indices()), values)
    return new


def refuse_leftovers(optimizer: Optimizer) -> None:
    """Have `optimizer` raise while a dense parameter has the state of a sparse one."""
    if _check_leftovers not in optimizer._optimizer_step_pre_hooks.values():
        optimizer.register_step_pre_hook(_check_leftovers)


def _check_leftovers(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    for parameter, state in optimizer.state.items():
        if is_plain(parameter) and saved_state.DIGEST in (state or ()):
            raise PatternMismatchError(
                f"{type(optimizer).__name__} has the state of a sparse tensor for "
                f"{describe(parameter)}. Load it while the model is sparse and call `densify` "
                "afterwards, or make a new optimizer."
            )


@contextlib.contextmanager
def converting() -> Iterator[None]:
    """Around whatever makes dense parameters sparse, which may be the closure of a step.

    No hook saw such a step begin, since the model was dense, and none runs after the closure. So
    the rest of it goes by Note [Inside an optimizer's step], whatever the optimizer.
    """
    with steps.outside():
        yield
    frames = [frame for frame, _ in traceback.walk_stack(None) if frame.f_code is _STEP]
    for frame in frames[:1]:
        optimizer = frame.f_locals["self"]
        parameters = sparse_parameters(optimizer)
        if parameters and HOOK not in optimizer._optimizer_step_pre_hooks:
            with steps.outside():
                check_and_claim(optimizer, parameters)
            if steps.current() is None:
                steps.enter(optimizer, frame)
