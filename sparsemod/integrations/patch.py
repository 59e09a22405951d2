"""The one place where sparsemod replaces another library's names. docs/wraps.md lists them.

A wrap sees only the calls that concern sparse tensors. All others go straight to the original,
whatever its signature has become.
"""

from __future__ import annotations

import functools
import inspect
import os
import pkgutil
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ClassMethodDescriptorType, ModuleType
from typing import Any, TypeVar

import torch
from torch import nn

from sparsemod.errors import UNCOUNTED
from sparsemod.tensor import Sparse
from sparsemod.tensor.containers import contains_sparse, instances
from sparsemod.tensor.tracing import never_compile_alone

W = TypeVar("W", bound=Callable[..., Any])

#: Given the values of a call's arguments, whether a wrap has to see the call. They come in the
#: order of the signature, however they were passed; with keywords, None stands for one left out.
Concern = Callable[[Sequence[Any]], bool]

FEATURES: list[Feature] = []
HOOKS: list[Callable[[], None]] = []

_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


def always(arguments: Sequence[Any]) -> bool:
    """For a wrap that cannot tell beforehand. It has to pass on any arguments."""
    return True


def has_sparse_leaves(arguments: Sequence[Any]) -> bool:
    """Whether a sparse tensor is among `arguments`, or in their lists, tuples and dicts."""
    return bool(instances(Sparse, arguments))


def holds_sparse(arguments: Sequence[Any]) -> bool:
    """Like `has_sparse_leaves`, but it looks into modules and optimizers too."""
    for found in instances(Sparse | nn.Module | torch.optim.Optimizer, arguments):  # type: ignore[arg-type]
        state = vars(found)  # Its constructor may be the call at hand.
        if isinstance(found, nn.Module) and "_modules" in state:
            state = {name: vars(each) for name, each in found.named_modules()}
        if has_sparse_leaves([found, state]):
            return True
    return False


@dataclass(frozen=True)
class Wrap:
    target: str  # As "module:Class.name".
    wrapper: Callable[..., Any]  # Gets the original first. Its docstring is the reason.
    concerns: Concern


class Feature:
    """A piece of machinery, and the wraps that it needs. They go in together or not at all.

    Args:
        name: What users call it.
        module: Its wraps go in once this module is imported. With None, `install` is called when
            a sparse tensor first meets the feature.
        entries: Its ways in. If a target is missing, these refuse sparse tensors instead.
        refuses: Which of their calls those are.
    """

    def __init__(
        self,
        name: str,
        module: str | None,
        entries: Sequence[str] = (),
        refuses: Concern = holds_sparse,
    ) -> None:
        self.name, self.module, self.entries, self.refuses = name, module, entries, refuses
        self.wraps: list[Wrap] = []
        self.missing: list[str] | None = None  # None until it is installed.
        FEATURES.append(self)

    def wrap(self, target: str, concerns: Concern = contains_sparse) -> Callable[[W], W]:
        """Declare that the decorated function takes the calls of `target` that `concerns` picks."""

        def declare(wrapper: W) -> W:
            never_compile_alone(_hidden_from_warnings(wrapper), nor_callees=False)
            self.wraps.append(Wrap(target, wrapper, concerns))
            return wrapper

        return declare

    def install(self) -> bool:
        """Put the wraps in, once. Return whether this PyTorch has all their targets."""
        if self.missing is None:
            # Resolving imports modules, and must not wait for one with the lock held.
            missing = [wrap.target for wrap in self.wraps if not _exists(wrap.target)]
            entries = [entry for entry in self.entries if missing and _exists(entry)]
            with _lock:
                if self.missing is None:
                    refusals = [Wrap(entry, self._refuse, self.refuses) for entry in entries]
                    for wrap in refusals if missing else self.wraps:
                        _replace(wrap, self)
                    self.missing = missing
        return not self.missing

    def refusal(self, cause: str | None = None) -> NotImplementedError:
        cause = cause or f"`{(self.missing or [''])[0]}` is missing"
        return NotImplementedError(
            f"{self.name} cannot take sparse tensors with PyTorch {torch.__version__}, since "
            f"{cause}. Upgrade sparsemod, or use versions that it supports."
        )

    def _refuse(self, /, *args: Any, **kwargs: Any) -> None:
        raise self.refusal()


def hook(register: Callable[[], object]) -> None:
    """Declare a function that registers with a public hook. Its docstring is the reason."""
    HOOKS.append(functools.cache(register))  # type: ignore[arg-type]


def supply(owner: Any, name: str, value: Any) -> None:
    """Add a name that its owner lacks, such as a primitive of the simulated devices."""
    setattr(owner, name, value)


def locate(target: str) -> tuple[Any, str]:
    """The module or class that has the name `target`, and that name."""
    module, _, path = target.partition(":")
    owner, _, name = path.rpartition(".")
    return pkgutil.resolve_name(f"{module}:{owner}"), name


def _exists(target: str) -> bool:
    try:
        return callable(getattr(*locate(target)))
    except (ImportError, AttributeError):
        return False


def _replace(wrap: Wrap, feature: Feature) -> None:
    owner, name = locate(wrap.target)
    original, wrapper, concerns = getattr(owner, name), wrap.wrapper, wrap.concerns
    if getattr(original, "_sparsemod_wrap", None) is wrap:  # An interrupted install got this far.
        return
    # A class method has to get the class that it was called on, which may be a subclass.
    declared = inspect.getattr_static(owner, name)
    is_class_method = isinstance(declared, (classmethod, ClassMethodDescriptorType))
    if is_class_method:
        original = getattr(declared, "__func__", declared)

    names = _positional_names(original)

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        try:
            is_concerned = concerns(_in_order(names, args, kwargs) if kwargs else args)
        except (AttributeError, LookupError, TypeError, ValueError):
            if _accepts(original, *args, **kwargs):
                raise
            is_concerned = False  # An argument is missing, and the original says which.
        if not is_concerned:
            return original(*args, **kwargs)
        try:
            return wrapper(original, *args, **kwargs)
        except TypeError as error:
            if _accepts(wrapper, original, *args, **kwargs):
                raise
            raise feature.refusal(f"`{wrap.target}` takes other arguments") from error

    never_compile_alone(_hidden_from_warnings(wrapped), nor_callees=False)
    never_compile_alone(concerns, nor_callees=True)
    functools.update_wrapper(wrapped, original)
    vars(wrapped).update(_sparsemod_wrap=wrap, __prepare_scriptable__=lambda: original)
    # TorchScript knows its builtins by identity.
    if (table := sys.modules.get("torch.jit._builtins")) and table._find_builtin(original):
        table._register_builtin(wrapped, table._find_builtin(original))
    if isinstance(owner, ModuleType):
        wrapped.__module__ = owner.__name__  # Where pickle will look for it.
    kind = (
        classmethod
        if is_class_method
        else staticmethod
        if isinstance(declared, staticmethod)
        else None
    )
    setattr(owner, name, kind(wrapped) if kind else wrapped)


def _positional_names(function: Callable[..., Any]) -> tuple[str, ...]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # A builtin may have no signature.
        return ()
    return tuple(each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD)


def _in_order(names: Sequence[str], args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Any]:
    others = dict(kwargs)
    return (*args, *[others.pop(name, None) for name in names[len(args) :]], *others.values())


never_compile_alone(_in_order, nor_callees=True)


def _accepts(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    except ValueError:  # It has no signature to go by.
        pass
    return True


def _hidden_from_warnings(function: W) -> W:
    """Keep a warning of the original pointing at its caller, and not at our frame in between."""
    code = function.__code__
    if UNCOUNTED not in code.co_filename:
        function.__code__ = code.replace(co_filename=code.co_filename + UNCOUNTED)
    return function
