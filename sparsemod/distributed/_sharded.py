"""`ShardedSparse`: a `Sparse` whose values are a DTensor. Each rank has an even share of entries.

It takes only the handlers that `_sharded_ops` lists.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass
from torch._dynamo import config as compiler_config
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from sparsemod._errors import PatternMismatchError, name_of
from sparsemod._ops.graphs import with_source
from sparsemod._pattern import Pattern, pieces
from sparsemod._pattern.caches import Caches, lasting
from sparsemod._pattern.core import UNKNOWN_DIGEST, Family, check_stored, digest_of
from sparsemod._pattern.indices import index_dtype
from sparsemod._tensor import Sparse
from sparsemod._tensor.sparse import (
    HANDLERS,
    IN_STEP,
    STEPS,
    Handler,
    call_handler,
    describe,
    normalized,
    wrap,
)
from sparsemod._tensor.tracing import never_compile_alone
from sparsemod._tensor.tripwire import bypassed
from sparsemod._torch_sparse import sources
from sparsemod.distributed._meshes import (
    as_dtensor,
    device_of,
    distinct,
    exchanges,
    my_part,
    placements,
    shard_group,
    share,
)
from sparsemod.distributed._ranks import jointly, with_notes

_HASHED_AT_ONCE = 1 << 18
_ALIGNMENT = 16

aten = torch.ops.aten
#: The names of the functions whose usual handlers serve, since they need only the values.
SHARED: set[str] = set()
#: By name, the handlers that have to communicate. They return NotImplemented to pass a call on.
COMMUNICATING: dict[str, Handler] = {}
# With these, autograd gives a tensor another place in its graph.
_ALIASES = (aten.alias.default, aten.detach.default, aten.view.default)


class ShardedPattern(Pattern):
    """Whatever asks for all its positions gets an error, and so never gathers them by accident.

    Args:
        piece: This rank's share, or None for a tensor that was built on the meta device.
        headers: Those of all pieces, along the last dimension of `mesh`.
    """

    is_sharded = True

    def __init__(
        self,
        shape: Sequence[int],
        sparse_dim: int,
        nnz: int,
        mesh: DeviceMesh,
        piece: pieces.Piece | None = None,
        headers: Sequence[Sequence[int]] = (),
        digest: bytes | None = None,
    ) -> None:
        self.mesh, self._piece, self.is_known = mesh, piece, piece is not None
        self._headers = [pieces.Header(*header) for header in headers]
        family = Family()
        family.digest = digest
        device = torch.device("meta") if piece is None else piece.data.device
        self._start(shape, sparse_dim, nnz, device=device, family=family)

    @property
    def indices(self) -> Tensor:  # type: ignore[override]
        raise not_covered("This operation")

    def describe(self) -> str:
        return f"{super().describe()}, in shards"

    def stored_digest(self) -> list[int]:
        return super().stored_digest() if self.is_known else list(UNKNOWN_DIGEST)

    def matches(self, other: Pattern) -> bool:
        is_alike = isinstance(other, ShardedPattern) and other.mesh == self.mesh
        return self is other or (is_alike and self.is_known and super().matches(other))

    def to(self, device: torch.device, non_blocking: bool = False) -> Pattern:
        """The piece stays on the mesh's device, where it is used, even if the values leave."""
        return self

    def tensors(self) -> list[Tensor]:
        return [*([self._piece.data] if self._piece else []), *Caches.tensors(self)]

    def wrap(self, values: Any) -> Sparse:
        """`wrap`, for the DTensor `values`."""
        wanted = placements(self.mesh, 0)
        if values.device_mesh == self.mesh and tuple(values.placements) != wanted:
            values = values.redistribute(placements=wanted)
        return relabel(_alias(values) if values.requires_grad else _detached(values), self)

    def _known_piece(self) -> pieces.Piece:
        if self._piece is None:
            raise RuntimeError(
                f"This sparse tensor of shape {tuple(self.shape)} was built on the meta device, so "
                "its indices are unknown. Load a checkpoint into it, or build it from real indices."
            )
        return self._piece

    def local_indices(self) -> Tensor:
        """A copy of this rank's indices."""
        with lasting():
            return pieces.indices_of(self._known_piece(), self.shape, self.sparse_dim)

    def gather(self) -> Pattern:
        """The whole pattern, on this rank's device. All ranks must call this."""
        data = self._known_piece().data
        size = (max(each.nbytes for each in self._headers) // _ALIGNMENT + 1) * _ALIGNMENT
        with lasting():
            parts = data.new_empty(len(self._headers), size)
            dist.all_gather(list(parts), F.pad(data, (0, size - len(data))), shard_group(self.mesh))
            found = zip(self._headers, parts, strict=True)
            whole = [pieces.Piece(header, part[: header.nbytes]) for header, part in found]
            return pieces.joined(whole, self.shape, self.sparse_dim)


def not_covered(name: str) -> NotImplementedError:
    return NotImplementedError(
        f"{name} does not cover a sparse tensor that is sharded over ranks. For its entries, use "
        "`W.values()`, which is a DTensor, and `W.with_values(...)`; for the whole tensor on every "
        "rank, `W.full_tensor()`."
    )


def from_whole(pattern: Pattern, mesh: DeviceMesh) -> ShardedPattern:
    """Keep this rank's share of a pattern that all ranks hold."""
    if not pattern.is_known:
        return ShardedPattern(pattern.shape, pattern.sparse_dim, pattern.nnz, mesh)
    with lasting():
        mine = my_part(pattern.coordinates(), mesh, 1)
        return _kept(mine, pattern.shape, pattern.nnz, mesh, pattern.digest())


def _kept(
    indices: Tensor, shape: Sequence[int], nnz: int, mesh: DeviceMesh, digest: bytes
) -> ShardedPattern:
    if len(distinct(digest.hex(), mesh)) > 1:
        raise PatternMismatchError(
            "The ranks hold different patterns for one sharded sparse tensor. Load the same "
            "checkpoint on all of them."
        )
    piece = pieces.cut(indices, shape, device_of(mesh))
    headers = exchanges(mesh)[-1](piece.header)
    return ShardedPattern(shape, len(indices), nnz, mesh, piece, headers, digest)


def from_shares(
    indices: Tensor, shape: Sequence[int], nnz: int, mesh: DeviceMesh
) -> ShardedPattern:
    """Check and hash the share of `nnz` entries that each rank has brought."""

    def check() -> tuple[None, Any]:
        check_stored(indices, shape)
        return None, indices[:, [0, -1]].t().tolist() if indices.shape[1] else []

    def check_borders() -> None:
        for (_, last), (first, _) in itertools.pairwise(filter(None, ends)):
            if not last < first:
                raise ValueError(
                    f"Stored indices must be sorted by row and hold each position once, but "
                    f"{first} follows {last}."
                )

    with lasting():
        _, ends = with_notes("Checking the indices", check, *exchanges(mesh))
        jointly("Checking the indices", check_borders, *exchanges(mesh))
        indices = indices.to(device_of(mesh), index_dtype(*shape))
        digest = digest_of(_passing(indices, nnz, mesh), shape, len(indices))
        return _kept(indices, shape, nnz, mesh, digest)


def _passing(indices: Tensor, nnz: int, mesh: DeviceMesh) -> Iterator[Tensor]:
    """All indices in the digest's order, a block at a time. SHA-256 cannot be taken in parts."""
    group = shard_group(mesh)
    for index, rank in itertools.product(indices, range(group.size())):
        count = len(share(nnz, mesh, rank))
        for start in range(0, count, _HASHED_AT_ONCE):
            size = min(_HASHED_AT_ONCE, count - start)
            block = (
                index[start : start + size].clone()
                if rank == group.rank()
                else index.new_empty(size)
            )
            dist.broadcast(block, group=group, group_src=rank)
            yield block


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
        result = call_handler(func, args, kwargs)
        return result if STEPS else with_source(func, args, kwargs, result)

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
        return sources.inherit(wrap(values, pattern), self, has_value=True, is_copy=True)

    def indices(self) -> DTensor:
        pattern = self._pattern
        return as_dtensor(
            pattern.local_indices().to(self.device, torch.int64), pattern.mesh, 1, pattern.nnz
        )

    def full_tensor(self, **options: Any) -> Sparse:  # type: ignore[override]
        """The whole tensor on every rank, as a plain `Sparse`. All ranks must call this."""
        pattern = self._pattern.gather()
        values = self._unchecked_values().to(pattern.device)
        whole = wrap(values.full_tensor(**options), pattern)  # type: ignore[attr-defined]
        return sources.inherit(whole, self, is_copy=True)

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


def as_leaf(values: Tensor, pattern: Pattern) -> Sparse:
    """A sharded tensor with the memory of the DTensor `values`, and without their history."""
    return wrap(values.detach(), pattern).requires_grad_(values.requires_grad)  # type: ignore[return-value]


# The compiler then breaks its graph at such a tensor. It would trace the DTensor of the values.
compiler_config.nontraceable_tensor_subclasses.add(ShardedSparse)
