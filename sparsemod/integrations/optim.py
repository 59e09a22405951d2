"""Optimizers never step with state that belongs to another pattern."""

from __future__ import annotations

import importlib
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from sparsemod.errors import PatternMismatchError
from sparsemod.integrations import patch
from sparsemod.ops.arithmetic import KNOWN_PER_VALUE, is_row_sized
from sparsemod.pattern import Pattern
from sparsemod.tensor import Sparse, describe

_FACTORED_STATE = ("row_var", "col_var")  # Adafactor's, for vector values.


class _Owner(NamedTuple):
    """Which pattern an optimizer's state for one parameter belongs to."""

    digest: bytes | None  # None after loading: the model's own checkpoint may still follow.
    rewirings: int


# In memory only, so that an optimizer's state dict stays what PyTorch makes it.
_owners: weakref.WeakKeyDictionary[Optimizer, dict[Tensor, _Owner]] = weakref.WeakKeyDictionary()


def _sparse_parameters(optimizer: Optimizer) -> list[Sparse]:
    groups = getattr(optimizer, "param_groups", ())
    return [each for group in groups for each in group["params"] if isinstance(each, Sparse)]


def claim(optimizer: Optimizer, parameter: Sparse) -> None:
    """Note that the state which `optimizer` has for `parameter` fits its present pattern."""
    owner = _Owner(parameter._pattern.digest(), parameter._rewirings)
    _owners.setdefault(optimizer, {})[parameter] = owner


def state_tensors(optimizer: Optimizer, parameter: Sparse) -> dict[str, Tensor]:
    """The state that an optimizer has for a parameter, without its step count and the like."""
    state = optimizer.state.get(parameter) or {}
    return {key: value for key, value in state.items() if isinstance(value, Tensor) and value.dim()}


def check_state(optimizer: Optimizer, parameter: Sparse) -> None:
    """Raise if `optimizer` has state for `parameter` from another pattern."""
    if isinstance(optimizer, torch.optim.LBFGS):  # Its one history spans all parameters.
        has_state, sizes_fit = any(optimizer.state.values()), True
    else:
        state = state_tensors(optimizer, parameter)
        has_state = bool(state)
        sizes_fit = not _is_stock(type(optimizer)) or all(
            value.shape == parameter._pattern.values_shape or key in _FACTORED_STATE
            for key, value in state.items()
        )
    if has_state and not (sizes_fit and _pattern_fits(optimizer, parameter)):
        raise PatternMismatchError(
            f"{type(optimizer).__name__} has state from another sparsity pattern for "
            f"{describe(parameter)}. After loading a checkpoint, load the optimizer's own state "
            "too; when rewiring, pass `optimizer=` to `set_pattern_`; or make a new optimizer."
        )


def _is_stock(kind: type) -> bool:
    """Whether we know that its state has the parameter's shape: others may quantize theirs."""
    bases = kind.__mro__[: kind.__mro__.index(Optimizer)]
    return any(base.__module__.startswith("torch.optim") for base in bases)


def _pattern_fits(optimizer: Optimizer, parameter: Sparse) -> bool:
    owner = _owners.get(optimizer, {}).get(parameter)
    if owner is None:
        return True
    if owner.digest is None:
        return owner.rewirings == parameter._rewirings
    return owner.digest == parameter._pattern.digest()


def _inner(optimizer: Optimizer) -> Optimizer | None:
    """The optimizer that steps for a wrapper such as ZeRO, whose own state is only a copy."""
    inner = getattr(optimizer, "optim", None)
    return inner if isinstance(inner, Optimizer) else None


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    parameters = _sparse_parameters(optimizer)
    if not parameters:
        return None
    if _inner(optimizer) is not None:
        return _mend_buckets(optimizer, parameters)
    _check_and_claim(optimizer, parameters)
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        return None

    def checked(*args: Any, **kwargs: Any) -> Any:
        """Lightning's whole training step is a closure, and may rewire."""
        loss = closure(*args, **kwargs)
        _check_and_claim(optimizer, parameters)
        return loss

    if len(args) > 1:
        return (args[0], checked, *args[2:]), kwargs
    return args, kwargs | {"closure": checked}


def _mend_buckets(zero: Any, parameters: list[Sparse]) -> None:
    """ZeRO broadcasts buckets that parameters are views of. A new pattern has left its bucket."""
    if getattr(zero, "parameters_as_bucket_view", False):
        storages = {each.untyped_storage().data_ptr() for row in zero._buckets for each in row}
        if any(each.untyped_storage().data_ptr() not in storages for each in parameters):
            zero._build_param_buckets()


def _check_and_claim(optimizer: Optimizer, parameters: list[Sparse]) -> None:
    owners = _owners.get(optimizer, {})
    for parameter in parameters:
        pattern = parameter._pattern
        if not pattern.is_known:
            continue
        is_claimed = owners.get(parameter) == (pattern.digest(), parameter._rewirings)
        if not (is_claimed and _is_per_value(optimizer.state.get(parameter) or {}, pattern)):
            check_state(optimizer, parameter)
            claim(optimizer, parameter)
        if is_row_sized(pattern):  # ASGD subtracts its state from the parameter, out of place.
            for value in state_tensors(optimizer, parameter).values():
                KNOWN_PER_VALUE[value] = True


def _is_per_value(state: dict[str, Any], pattern: Pattern) -> bool:
    """The usual case, told quickly: each state is a scalar or has the shape of the values."""
    shapes = pattern.values_shape, ()
    return all(getattr(value, "shape", ()) in shapes for value in state.values())


register_optimizer_step_pre_hook(_before_step)


@patch.wrap(Optimizer, "__setstate__")
def forget_on_load(original: Callable[..., None], optimizer: Optimizer, state: Any) -> None:
    """Loading and copying both end here. The public load hook needs an optimizer that we met."""
    original(optimizer, state)
    loaded = {tensor: _Owner(None, tensor._rewirings) for tensor in _sparse_parameters(optimizer)}
    if loaded:
        _owners[_inner(optimizer) or optimizer] = loaded  # type: ignore[assignment]


@patch.wrap(nn.init, "_no_grad_trunc_normal_", entry=(nn.init, "trunc_normal_"))
def trunc_normal_(
    original: Callable[..., Tensor], tensor: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Its rejection sampling compares and selects, which on the matrix would include the zeros."""
    original(tensor.values() if isinstance(tensor, Sparse) else tensor, *args, **kwargs)
    return tensor


# Without this, one sparse parameter would put a whole CUDA model on the slow, single-tensor path.
for _module in ("torch.optim.optimizer", "torch.utils._foreach_utils"):
    patch.extend(importlib.import_module(_module), "_foreach_supported_types", Sparse)
