"""The one way in which sparsemod changes other libraries. docs/wraps.md lists all that it does.

Note [Wraps]

Where no handler and no public hook reaches, a wrap replaces a name. It sees only the calls that its
predicate picks; all others go straight to the original, whatever its signature has become. Where
one object needs several methods changed, a single wrap finds it, and `specialize` gives it a
subclass, as ``fully_shard`` does with a module. Other objects of its class stay as they are.

Nothing goes in before its module is imported, and little before the process makes its first
pattern. If a version lacks a name that a feature relies on, the feature refuses sparse tensors.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import os
import pkgutil
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import ClassMethodDescriptorType, FunctionType, ModuleType
from typing import Any, TypeVar

import torch
import wrapt
from torch import nn

from sparsemod._pattern.first_use import on_first_pattern
from sparsemod._tensor import Sparse
from sparsemod._tensor.handlers import contains_sparse, instances
from sparsemod._tensor.tracing import never_compile_alone

W = TypeVar("W", bound=Callable[..., Any])

#: Given the values of a call's arguments, whether a wrap has to see the call. They come in the
#: order of the signature, however they were passed; with keywords, None stands for one left out.
Predicate = Callable[[Sequence[Any]], bool]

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
    when: Predicate


class Feature:
    """A piece of machinery, and the wraps that it needs. They go in together or not at all.

    Args:
        name: What users call it.
        module: Its wraps go in once this module is imported. With None, they never do.
        entries: Its ways in. If a name is missing, these refuse sparse tensors instead.
        refuses: Which of their calls those are.
    """

    def __init__(
        self,
        name: str,
        module: str | None,
        entries: Sequence[str] = (),
        refuses: Predicate = holds_sparse,
    ) -> None:
        self.name, self.module, self.entries, self.refuses = name, module, entries, refuses
        self.wraps: list[Wrap] = []
        self.overrides: list[str] = []
        self.missing: list[str] | None = None  # None until it is installed.
        self._setup: Callable[[], object] = tuple
        FEATURES.append(self)

    def wrap(self, target: str, when: Predicate = contains_sparse) -> Callable[[W], W]:
        """Declare that the decorated function takes the calls of `target` that `when` picks."""

        def declare(wrapper: W) -> W:
            never_compile_alone(wrapper, nor_callees=False)
            self.wraps.append(Wrap(target, wrapper, when))
            return wrapper

        return declare

    def override(self, owner: str, *methods: str) -> None:
        """Declare methods of the class `owner` that act otherwise where sparse tensors come."""
        self.overrides += [f"{owner}.{method}" for method in methods]

    def setup(self, function: Callable[[], object]) -> None:
        """Declare a function that runs when the wraps go in."""
        self._setup = function

    def install(self) -> bool:
        """Put the wraps in, once. Return whether this version has all that they rely on."""
        if self.missing is None:
            # Resolving imports modules, and must not wait for one with the lock held.
            missing = self._find_missing()
            wraps = [each for each in self._refusals() if _exists(each.target)] if missing else None
            with _lock:
                if self.missing is None:
                    for wrap in self.wraps if wraps is None else wraps:
                        _replace(wrap, self)
                    if not missing:
                        self._setup()
                    self.missing = missing
        return not self.missing

    def refusal(self, cause: str | None = None) -> NotImplementedError:
        cause = cause or f"`{(self.missing or [''])[0]}` is missing"
        return NotImplementedError(
            f"{self.name} cannot take sparse tensors with PyTorch {torch.__version__}, since "
            f"{cause}. Upgrade sparsemod, or use versions that it supports."
        )

    def targets(self) -> list[str]:
        """All the names that it relies on."""
        return [*(wrap.target for wrap in self.wraps), *self.overrides]

    def _find_missing(self) -> list[str]:
        return [target for target in self.targets() if not _exists(target)]

    def _refusals(self) -> list[Wrap]:
        return [Wrap(entry, self._refuse, self.refuses) for entry in self.entries]

    def _refuse(self, /, *args: Any, **kwargs: Any) -> None:
        raise self.refusal()


def hook(register: Callable[[], object]) -> None:
    """Declare a function that registers with a public hook. Its docstring is the reason."""
    HOOKS.append(functools.cache(register))  # type: ignore[arg-type]


def install() -> None:
    """Register the hooks, and wrap each feature's names now or as soon as it is imported."""
    for register in HOOKS:
        register()
    for feature in FEATURES:
        if feature.module is not None:
            after_import(feature.module, feature.install)


on_first_pattern(install)


def after_import(name: str, callback: Callable[[], object]) -> None:
    """Call `callback` once the module `name` has been imported, which may be now."""
    if sys.modules.get(name) is not None:
        importlib.import_module(name)  # Waits if another thread is still importing it.
    wrapt.register_post_import_hook(lambda module: callback(), name)


def specialize(instance: object, mixin: type) -> None:
    """Give this one object the methods of `mixin`, in a subclass under the name of its class."""
    if isinstance(instance, mixin):
        return
    base: Any = type(instance)
    # Unlike a cache, this list keeps no class alive.
    subclass = next(
        (each for each in base.__subclasses__() if each.__bases__ == (mixin, base)), None
    )
    if subclass is None:
        for member in vars(mixin).values():
            never_compile_alone(getattr(member, "fget", member), nor_callees=False)
        attributes = {"__module__": base.__module__, "__qualname__": base.__qualname__}
        subclass = type(base)(base.__name__, (mixin, base), attributes)
    instance.__class__ = subclass


def is_unwrapped(member: object) -> bool:
    return isinstance(member, FunctionType) and not hasattr(member, "_sparsemod_wrap")


def wrap_method(owner: type, name: str, wrap: Wrap, feature: Feature) -> None:
    """Put `wrap` around a method of `owner`, for a wrap that serves a family of classes."""
    setattr(owner, name, _wrapped(wrap, feature, vars(owner)[name]))


def wrap_functions(wraps: Mapping[Callable[..., Any], Wrap], feature: Feature) -> None:
    """Put a wrap around each of a family of functions, in every module that has it."""
    _rebind({id(each): _wrapped(wrap, feature, each) for each, wrap in wraps.items()})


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
        found = getattr(*locate(target))
        return callable(found) or isinstance(found, property)
    except (ImportError, AttributeError):
        return False


def _replace(wrap: Wrap, feature: Feature) -> None:
    owner, name = locate(wrap.target)
    original, declared = getattr(owner, name), inspect.getattr_static(owner, name)
    if getattr(original, "_sparsemod_wrap", None) is wrap:  # An interrupted install got this far.
        return
    if isinstance(declared, property):
        if getattr(declared.fget, "_sparsemod_wrap", None) is not wrap:
            setattr(owner, name, declared.getter(_wrapped(wrap, feature, declared.fget)))
        return
    if isinstance(declared, (classmethod, ClassMethodDescriptorType)):
        # It has to get the class that it was called on, which may be a subclass.
        function = getattr(declared, "__func__", declared)
        setattr(owner, name, classmethod(_wrapped(wrap, feature, function)))
        return
    wrapped = _wrapped(wrap, feature, original)
    setattr(owner, name, staticmethod(wrapped) if isinstance(declared, staticmethod) else wrapped)
    if isinstance(owner, ModuleType):
        wrapped.__module__ = owner.__name__  # Where pickle will look for it.
        if not name.startswith("_"):
            _rebind({id(original): wrapped})


def _rebind(by_id: Mapping[int, object]) -> None:
    """Reach the modules that have run ``from library import function``, the user's own too."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")  # Leaves a lazy module asleep.
            if not by_id.keys().isdisjoint(map(id, names.values())):
                found = names.copy().items()
                names.update({key: by_id[id(old)] for key, old in found if id(old) in by_id})


def _wrapped(wrap: Wrap, feature: Feature, original: Any) -> Any:
    names, wrapper, when = _positional_names(original), wrap.wrapper, wrap.when

    def applies(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        try:
            return when(_in_order(names, args, kwargs) if kwargs else args)
        except (AttributeError, LookupError, TypeError, ValueError):
            if _accepts(original, *args, **kwargs):
                raise
            return False  # An argument is missing, and the original says which.

    def call_wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return wrapper(original, *args, **kwargs)
        except TypeError as error:
            if _accepts(wrapper, original, *args, **kwargs):
                raise
            raise feature.refusal(f"`{wrap.target}` takes other arguments") from error

    def choose(*args: Any, **kwargs: Any) -> Any:
        return (call_wrapper if applies(args, kwargs) else original)(*args, **kwargs)

    for function in (choose, call_wrapper):
        never_compile_alone(function, nor_callees=False)
    never_compile_alone(applies, nor_callees=True)
    # TorchScript compiles overloads from the original's source, with the globals that it finds.
    scope = getattr(original, "__globals__", globals())
    wrapped = FunctionType(choose.__code__, scope, closure=choose.__closure__)
    functools.update_wrapper(wrapped, original)
    vars(wrapped).update(_sparsemod_wrap=wrap, __prepare_scriptable__=lambda: original)
    _keep_scriptable(original, wrapped)
    return wrapped


def _keep_scriptable(original: Any, wrapped: Any) -> None:
    """TorchScript finds its builtins, and overloads that it has compiled, by identity."""
    if (table := sys.modules.get("torch.jit._builtins")) and table._find_builtin(original):
        table._register_builtin(wrapped, table._find_builtin(original))
    overloads = getattr(sys.modules.get("torch.jit._state"), "_jit_function_overload_caching", {})
    if isinstance(original, FunctionType) and original in overloads:
        overloads[wrapped] = overloads[original]


def _positional_names(function: Callable[..., Any]) -> tuple[str, ...]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # A builtin may have no signature.
        return ()
    return tuple(each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD)


def _in_order(names: Sequence[str], args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Any]:
    others = dict(kwargs)
    return (*args, *[others.pop(name, None) for name in names[len(args) :]], *others.values())


def _accepts(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    except ValueError:  # It has no signature to go by.
        pass
    return True
