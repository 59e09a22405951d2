"""`ShardedSparse`, the tensor class. What it covers is in `shard_handlers`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass
from torch._dynamo import config as compiler_config
from torch.distributed.tensor import DTensor

from sparsemod.distributed.meshes import as_dtensor, placements
from sparsemod.distributed.shares import ShardedPattern, not_covered
from sparsemod.errors import name_of
from sparsemod.pattern import Pattern
from sparsemod.tensor import Sparse
from sparsemod.tensor.sparse import SPARSE_TYPES, WRAP_SHARDS, describe, wrap
from sparsemod.tensor.table import HANDLERS, IN_STEP, STEPS, Handler, call_handler, normalized
from sparsemod.tensor.tracing import never_compile_alone
from sparsemod.tensor.tripwire import bypassed

aten = torch.ops.aten

#: The names of the functions whose usual handlers serve, since they need only the values.
SHARED: set[str] = set()
#: By name, the handlers that have to communicate. They return NotImplemented to pass a call on.
COMMUNICATING: dict[str, Handler] = {}

# With these, autograd gives a tensor another place in its graph.
_ALIASES = (aten.alias.default, aten.detach.default, aten.view.default)


class ShardedSparse(Sparse, DTensor):  # type: ignore[misc]
    """To C++ and to DTensor, the values, with each rank's share; to Python, the whole matrix."""

    _pattern: ShardedPattern

    @classmethod
    def __torch_function__(
        cls,
        func: Any,
        types: Iterable[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name, kwargs = name_of(func), normalized(kwargs or {})
        if STEPS and (result := HANDLERS[IN_STEP](func, args, kwargs)) is not NotImplemented:
            return result
        if kwargs.pop("out", None) is not None:
            raise not_covered(f"`{name}` with `out`")
        if handler := COMMUNICATING.get(name):
            if (result := handler(*args, **kwargs)) is not NotImplemented:
                return result
        if name not in SHARED:
            raise not_covered(f"`{name}`")
        return call_handler(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is aten.detach_.default:
            return args[0]
        if func in _ALIASES and all(tuple(size) == args[0]._spec.shape for size in args[1:]):
            values = DTensor(aten.alias(args[0]._local_tensor), args[0]._spec, requires_grad=False)
            return relabel(values, args[0]._pattern)
        raise bypassed(func)

    def _unchecked_values(self) -> DTensor:
        values = _alias(self)
        values.__class__ = DTensor
        vars(values).clear()
        return values

    def with_values(self, values: Tensor) -> Sparse:  # type: ignore[override]
        pattern = self._pattern
        if type(values) is not DTensor or values.shape != pattern.values_shape:
            raise ValueError(
                f"`with_values` takes a DTensor of shape {pattern.values_shape} here, such as "
                f"`W.values()`, but got {describe(values)}."
            )
        if values.device_mesh != self.device_mesh:
            raise ValueError(f"The values are on {values.device_mesh}, not {self.device_mesh}.")
        return wrap(values, pattern)

    def indices(self) -> DTensor:
        pattern = self._pattern
        return as_dtensor(
            pattern.local_indices().to(self.device, torch.int64), pattern.mesh, 1, pattern.nnz
        )

    def full_tensor(self, **options: Any) -> Sparse:  # type: ignore[override]
        """The whole tensor on every rank, as a plain `Sparse`. All ranks must call this."""
        pattern = self._pattern.gather()
        values = self._unchecked_values().to(pattern.device)
        return wrap(values.full_tensor(**options), pattern)  # type: ignore[attr-defined]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{Tensor.__repr__(self)[:-1]}, sharded over {self.device_mesh})"


def _refusing(name: str) -> Handler:
    def refuse(*args: Any, **kwargs: Any) -> None:
        raise not_covered(f"`{name}`")

    return refuse


# These would hand out the vector of values, and call no operator on the way.
for _name in ("to_local", "redistribute", "__create_write_items__", "__create_chunk_list__"):
    setattr(ShardedSparse, _name, _refusing(_name))
ShardedSparse.__tensor_flatten__ = _refusing("torch.compile")  # type: ignore[method-assign]
for _member in vars(ShardedSparse).values():
    never_compile_alone(getattr(_member, "__func__", _member), nor_callees=True)


def _alias(tensor: DTensor) -> DTensor:
    """A new object that autograd knows for a view."""
    if torch.is_inference_mode_enabled():  # There, DTensor cannot make a view of a parameter.
        return _detached(tensor)
    with DisableTorchFunctionSubclass():
        # The first has no rule for `alias`, and later ones cannot view an empty DTensor.
        return tensor.view(tensor.shape) if torch.__version__ < "2.9" else aten.alias(tensor)  # type: ignore[return-value]


def _detached(tensor: DTensor) -> DTensor:
    return DTensor(tensor._local_tensor.detach(), tensor._spec, requires_grad=False)


def relabel(values: DTensor, pattern: Pattern) -> Sparse:
    """Turn the DTensor `values` itself into a sharded tensor."""
    values.__class__ = ShardedSparse
    values._pattern = pattern  # type: ignore[attr-defined]
    return values  # type: ignore[return-value]


def _wrap(values: Any, pattern: Any) -> Sparse:
    wanted = placements(pattern.mesh, 0)
    if values.device_mesh == pattern.mesh and tuple(values.placements) != wanted:
        values = values.redistribute(placements=wanted)
    return relabel(_alias(values) if values.requires_grad else _detached(values), pattern)


def as_leaf(values: Tensor, pattern: Pattern) -> Sparse:
    """A sharded tensor with the memory of the DTensor `values`, and without their history."""
    return _wrap(values.detach(), pattern).requires_grad_(values.requires_grad)  # type: ignore[return-value]


SPARSE_TYPES.add(ShardedSparse)
# The compiler then breaks its graph at such a tensor. It would trace the DTensor of the values.
compiler_config.nontraceable_tensor_subclasses.add(ShardedSparse)
WRAP_SHARDS.append(_wrap)
