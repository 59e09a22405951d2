"""`Pattern`: immutable indices, their digest and their caches."""

from __future__ import annotations

import functools
import hashlib
import itertools
import struct
import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import cast

import torch
from torch import Tensor

from sparsemod import _native
from sparsemod._pattern import search
from sparsemod._pattern.caches import (
    Caches,
    Fence,
    has_streams,
    is_capturing,
    lasting,
    lock,
    refuse_capture,
    tensors_in,
)
from sparsemod._pattern.encodings import (
    BITMAP,
    Rows,
    column_bytes,
    decode,
    encode,
    in_matrix,
    is_countable,
    new_columns,
    new_indices,
)
from sparsemod._pattern.first_use import note_pattern
from sparsemod._pattern.indices import (
    are_ordered,
    check_coordinates,
    find_sorted,
    index_dtype,
    row_starts,
)
from sparsemod._pattern.layouts import to_bytes

#: What a checkpoint holds for a tensor that was built on the meta device.
UNKNOWN_DIGEST = [0] * 96
#: The part of a stored digest that has a number for each bit.
DIGEST_BITS = slice(32, None)

#: Two attributes of `packed`, for the compiler. Under mode="reduce-overhead" it copies an input
#: without the second to a buffer of its own, by whose address we could not find the pattern again.
OF_A_PATTERN = "_sparsemod_indices"
STATIC_ADDRESS = "_dynamo_static_input_type"

_by_address: weakref.WeakValueDictionary[Hashable, Pattern] = weakref.WeakValueDictionary()
_serials = itertools.count()


class Family:
    """What the copies of one pattern on different devices share."""

    def __init__(self) -> None:
        self.serial = next(_serials)
        self.digest: bytes | None = None
        self.copies: weakref.WeakValueDictionary[torch.device, Pattern]
        self.copies = weakref.WeakValueDictionary()


class Pattern(Caches):
    """The sorted, unique positions of a sparse tensor's entries, on one device.

    Kernels trust `indices` and the caches, so none of them is ever handed to a user or written
    to. The constructor trusts its arguments and takes ownership of `indices`; anything from
    outside comes through `checked`, or is checked and then goes through `coalesce`.

    Attributes:
        shape: The whole shape, trailing dense dimensions included.
        compact_form: What stands in for `indices`, if `compact` has chosen anything.
    """

    is_known = True
    is_gathered = False  # Whether FSDP has put it together for a pass.
    is_sharded = False  # Whether each rank holds only a share; see `distributed`.
    compact_form: Rows | None = None

    def __init__(self, indices: Tensor, shape: Sequence[int], family: Family | None = None):
        self._start(shape, *map(int, indices.shape), device=indices.device, family=family)
        with lasting():
            indices = unwrapped(indices)
            indices = indices.to(index_dtype(*shape), copy=indices.is_inference()).contiguous()
            self.indices, self.packed = indices, self._pack(indices)

    def _start(
        self,
        shape: Sequence[int],
        sparse_dim: int,
        nnz: int,
        *,
        device: torch.device,
        family: Family | None = None,
    ) -> None:
        note_pattern()
        super().__init__(device)
        self.shape, self.sparse_dim, self.nnz = torch.Size(shape), sparse_dim, nnz
        self.is_matrix = sparse_dim == len(shape) == 2
        self._family = family or Family()
        self._family.copies[device] = self

    @property
    def encoding(self) -> Rows | None:
        """`compact_form`, if this is a matrix."""
        return self.compact_form if self.is_matrix else None

    @functools.cached_property
    def indices(self) -> Tensor:
        """``(sparse_dim, nnz)``, contiguous; int32 where every size fits, else int64.

        They stay once they have been read, at 8 bytes an entry or more. Ask for `coordinates`.
        """
        return self.coordinates()

    @functools.cached_property
    def packed(self) -> Tensor:
        """The positions in one tensor, by whose address an operator finds this pattern again."""
        return self.cached("packed", lambda: self._pack(self._positions()))

    def _pack(self, positions: Rows | Tensor) -> Tensor:
        is_bytes = isinstance(positions, Rows) or self.sparse_dim == len(self.shape) > 1
        packed = to_bytes(positions, self.shape) if is_bytes else cast(Tensor, positions)
        vars(packed).update({OF_A_PATTERN: True, STATIC_ADDRESS: "unguarded"})
        vars(packed)["_dynamo_weak_dynamic_indices"] = {packed.dim() - 1}  # Its length may change.
        _by_address[_address(packed, self._sizes_for(packed))] = self
        return packed

    def as_arguments(self) -> tuple[Tensor, Sequence[int]]:
        """This pattern for an operator; see Note [Patterns in graphs]."""
        return self.packed, self._sizes_for(self.packed)

    def _sizes_for(self, packed: Tensor) -> Sequence[int]:
        return [*self.shape, self.nnz] if packed.dim() == 1 else self.shape

    def coordinates(self) -> Tensor:
        """`indices`, without keeping them. They may be the pattern's own."""
        if _is_building_graph():
            return self._decoded_in_graph(list(range(self.sparse_dim)))
        return (
            self._decoded(list(range(self.sparse_dim))) if self._is_only_encoded() else self.indices
        )

    def along(self, dim: int) -> Tensor:
        """``coordinates()[dim]``."""
        if _is_building_graph():
            return self._decoded_in_graph([dim])[0]
        return self._decoded([dim])[0] if self._is_only_encoded() else self.indices[dim]

    def _is_only_encoded(self) -> bool:
        return self.compact_form is not None and "indices" not in vars(self)

    def _decoded_in_graph(self, dims: list[int]) -> Tensor:
        if self.packed.dim() == 1:
            indices: Tensor = torch.ops.sparsemod.coordinates(*self.as_arguments(), dims)
        else:
            indices = self.packed[dims[0] : dims[-1] + 1]
        return indices.long() if torch.compiler.is_exporting() else indices  # ONNX needs int64.

    def _decoded(self, dims: list[int]) -> Tensor:
        assert self.compact_form is not None
        with lasting():
            return decode(self.compact_form, self.shape, self.nnz, dims)

    @classmethod
    def checked(cls, indices: Tensor, shape: Sequence[int], *, copy: bool = True) -> Pattern:
        """The pattern with these indices, which must be in range, sorted and unique."""
        check_stored(indices, shape)
        return cls(indices.to(index_dtype(*shape), copy=copy), shape)

    @staticmethod
    def owning(packed: Tensor, sizes: Sequence[int]) -> Pattern | None:
        """The live pattern that gave these from `as_arguments`, if there is one."""
        address = _address(packed, sizes)
        found = _by_address.get(address)
        own = None if found is None else vars(found).get("packed")
        return found if own is not None and _address(own, sizes) == address else None

    @property
    def values_shape(self) -> tuple[int, ...]:
        if self.sparse_dim == len(self.shape):  # Slicing a `Size` is slow.
            return (self.nnz,)
        return (self.nnz, *self.shape[self.sparse_dim :])

    def describe(self) -> str:
        return f"shape {tuple(self.shape)} with {self.nnz} entries"

    def copy_of_indices(self) -> Tensor:
        """The indices to store or send. Their receiver may move them or write into them."""
        return self.coordinates() if self._is_only_encoded() else self.indices.clone()

    def digest(self) -> bytes:
        """SHA-256 of the dimension counts, the shape and the indices, all little-endian."""
        if self._family.digest is None:
            with lasting():
                self._family.digest = digest_of([self.coordinates()], self.shape, self.sparse_dim)
        return self._family.digest

    def stored_digest(self) -> list[int]:
        """The digest as a checkpoint holds it: its 32 bytes, and then 64 of its bits.

        The bits are for averaged state dicts. Averaging keeps a zero exactly zero, unless some
        share of another pattern is mixed in.
        """
        digest = self.digest()
        return [*digest, *(byte >> bit & 1 for byte in digest[:8] for bit in range(8))]

    def digest_tensor(self, device: torch.device) -> Tensor:
        """`stored_digest` in floats, which an average of a state dict's floating entries takes in.

        Both kinds of half precision hold each of its numbers exactly.
        """
        return torch.tensor(self.stored_digest(), dtype=torch.float32, device=device)

    def has_digest(self, stored: Tensor) -> bool:
        """Whether `stored` is this pattern's digest, or a weighted sum of copies of it.

        In half precision an average drifts far from its terms, so of floats only the zeros count.
        """
        own = self.stored_digest()
        if stored.shape != (len(own),):
            return False
        if not stored.is_floating_point():
            return stored.tolist() == own
        return [bit != 0 for bit in stored.tolist()[DIGEST_BITS]] == own[DIGEST_BITS]

    def matches(self, other: Pattern) -> bool:
        """Whether both hold the same positions, on whatever devices."""
        if self is other:
            return True
        if self.shape != other.shape or self.values_shape != other.values_shape:
            return False
        return self._family is other._family or self.digest() == other.digest()

    def to(self, device: torch.device, non_blocking: bool = False) -> Pattern:
        """This pattern for values on `device`. Meta values keep real indices, on the CPU."""
        if device.type == "meta":
            device = torch.device("cpu")
        if device == self.device:
            return self
        with lock, lasting():
            copy = self._family.copies.get(device)
            if copy is None:
                refuse_capture(device)
                # Nothing would make the CPU wait for indices, and kernels trust them.
                non_blocking = non_blocking and has_streams(device)
                source = self._caches.get("pinned", self._positions())
                move = functools.partial(Tensor.to, device=device, non_blocking=non_blocking)
                if isinstance(source, Rows):
                    copy = from_rows(source.map(move), self.shape, self.nnz, self._family)
                else:
                    copy = compact(move(source), self.shape, self._family)
                if has_streams(device):
                    copy._fences["positions"] = Fence(device)
        if "positions" in copy._fences:
            copy._fences["positions"].let_pass(lambda: tensors_in(copy._positions()))
        return copy

    def _positions(self) -> Rows | Tensor:
        return self.compact_form or self.indices

    def pin_memory(self) -> None:
        """Keep the positions in pinned memory too, from which they can move without blocking."""
        rows, pin = self.compact_form, Tensor.pin_memory
        self.cached("pinned", lambda: rows.map(pin) if rows else pin(self.indices))

    def tensors(self) -> list[Tensor]:
        """The indices, and all that has been derived from them on this device."""
        own = vars(self).get("indices"), vars(self).get("packed"), self.compact_form
        found = [*tensors_in(own), *super().tensors()]
        return [tensor for tensor in found if tensor.device == self.device]

    def replica(self, device: torch.device) -> Pattern:
        """Like `to`, but a new copy lives as long as this pattern, so it is made only once."""
        with lock:
            # Holding on to a copy that exists already could close a reference cycle.
            is_new = device not in self._family.copies
            copy = self.to(device)
            if is_new and copy.device == device:
                self._caches["replica", device] = copy
            return copy

    def columns(self) -> Tensor:
        """``indices[1]``, kept for the routines of PyTorch, which read no narrower form."""
        if self.encoding is not None and self.encoding.column_bytes == 4:
            return self.encoding.data
        return self.cached("columns", lambda: self.along(1))

    @property
    def is_bitmap(self) -> bool:
        return self.encoding is not None and self.encoding.column_bytes == BITMAP

    def rows(self) -> Rows:
        """The form that our own kernels read."""
        return self.encoding or self.cached(
            "rows", lambda: Rows(self.row_pointers(), self.columns(), 4)
        )

    def words(self) -> tuple[int, ...]:
        """This matrix as arguments for one call of the native library."""
        return *self.shape, *self.rows().words()

    def long_columns(self) -> Tensor:
        """The columns in int64."""
        return self.along(1).long()

    def row_pointers(self) -> Tensor:
        """Where each row starts; as narrow as `indices`, unless nnz needs int64."""
        if self.encoding is not None:
            return self.encoding.pointers
        return self.cached("row_pointers", self._find_row_starts)

    def _find_row_starts(self) -> Tensor:
        return row_starts(self.along(0), self.shape[0]).to(index_dtype(self.nnz, *self.shape))

    def transposed(self) -> tuple[Pattern, Tensor]:
        """The pattern of the transpose, and the `order` that makes ``values[order]`` its values."""
        origin = self._caches.get("transpose_of", lambda: None)()
        if origin is not None:
            if is_capturing(self.device):  # The graph may outlive the origin, and reads these.
                self._captured = origin.tensors()
            return origin, self.cached("order_back", lambda: _inverse(origin.transposed()[1]))

        def build() -> tuple[Pattern, Tensor]:
            transpose, order = new_transpose(self)
            transpose._caches["transpose_of"], transpose._depth = weakref.ref(self), self._depth
            return transpose, order

        return self.cached("transposed", build)

    def find(self, indices: Tensor) -> Tensor:
        """The position of each column of `indices`, which are in range; -1 where it is absent."""
        if not search.is_quicker(self.nnz, self.compact_form, indices):
            return find_sorted(self.coordinates(), indices, self.shape)
        if self.compact_form is None:
            return search.in_coordinates(self.indices, indices.long())
        return search.in_rows(self.compact_form, in_matrix(indices, self.shape).long(), self)


class UnknownPattern(Pattern):
    """The pattern of a tensor that was built on the meta device: a shape, and no indices."""

    is_known = False

    def __init__(self, shape: Sequence[int], sparse_dim: int, nnz: int) -> None:
        self._start(shape, sparse_dim, nnz, device=torch.device("meta"))

    @property
    def indices(self) -> Tensor:  # type: ignore[override]
        raise RuntimeError(
            f"This sparse tensor of shape {tuple(self.shape)} was built on the meta device, so "
            "its indices are unknown. Load a checkpoint into it, or build it from real indices."
        )

    def to(self, device: torch.device, non_blocking: bool = False) -> Pattern:
        return self

    def stored_digest(self) -> list[int]:
        return list(UNKNOWN_DIGEST)

    def copy_of_indices(self) -> Tensor:
        shape = self.sparse_dim, self.nnz
        return torch.empty(shape, dtype=index_dtype(*self.shape), device="meta")


def digest_of(blocks: Iterable[Tensor], shape: Sequence[int], sparse_dim: int) -> bytes:
    """`Pattern.digest`, of indices that come dimension after dimension in `blocks`."""
    header = (sparse_dim, len(shape), *shape)
    digest = hashlib.sha256(struct.pack(f"<{len(header)}q", *header))
    for block in blocks:
        array = block.cpu().numpy()
        digest.update(array.astype(array.dtype.newbyteorder("<"), copy=False).reshape(-1).data)
    return digest.digest()


def compact(indices: Tensor, shape: Sequence[int], family: Family | None = None) -> Pattern:
    """Like the constructor, but in the form that needs the least memory."""
    if len(indices) == len(shape) >= 2 and not indices.is_meta:
        with lasting():
            if rows := encode(unwrapped(indices), shape):
                return from_rows(rows, shape, indices.shape[1], family)
    return Pattern(indices, shape, family)


def from_rows(rows: Rows, shape: Sequence[int], nnz: int, family: Family | None = None) -> Pattern:
    pattern = Pattern.__new__(Pattern)
    pattern.compact_form = rows
    pattern._start(shape, len(shape), nnz, device=rows.pointers.device, family=family)
    return pattern


def with_plain_columns(pattern: Pattern) -> Pattern:
    """A twin of an encoded matrix with its columns in int32. Nothing keeps it, or its caches."""
    rows = Rows(pattern.row_pointers(), pattern.along(1), 4)
    return from_rows(rows, pattern.shape, pattern.nnz)


def check_stored(indices: Tensor, shape: Sequence[int]) -> None:
    """Raise unless `indices` are in range, sorted and unique."""
    check_coordinates(indices, shape)
    if not are_ordered(indices, shape):
        raise ValueError(
            "Stored indices must be sorted by row and hold each position once, but these do "
            "not. Build a torch.sparse_coo_tensor from them to have them sorted and merged."
        )


def from_stored(indices: Tensor, shape: Sequence[int], *, copy: bool = True) -> Pattern:
    """`Pattern.checked`, in its compact form."""
    check_stored(indices, shape)
    return compact(indices.to(index_dtype(*shape), copy=copy), shape)


def new_transpose(pattern: Pattern) -> tuple[Pattern, Tensor]:
    """`Pattern.transposed`, which nothing keeps."""
    if pattern.nnz and counts_cheaply(pattern):
        return _native_transpose(pattern)
    (rows, columns), shape = pattern.coordinates(), pattern.shape
    columns, order = columns.sort(stable=True)
    transpose = compact(torch.stack([columns, rows[order]]), (shape[1], shape[0], *shape[2:]))
    return transpose, order.to(index_dtype(pattern.nnz))


def _native_transpose(pattern: Pattern) -> tuple[Pattern, Tensor]:
    (rows, columns), nnz = pattern.shape, pattern.nnz
    size = column_bytes(rows)
    pointers, data, order = new_indices(columns + 1), new_columns(nnz, size), new_indices(nnz)
    targets = pointers.data_ptr(), data.data_ptr(), size, order.data_ptr()
    _native.call("transpose", None, *pattern.words(), *targets, *_native.pool())
    return from_rows(Rows(pointers, data, size), (columns, rows), nnz), order


def counts_cheaply(*patterns: Pattern) -> bool:
    """Whether the native library can index these: matrices on the CPU that are not hypersparse."""
    return _native.library is not None and all(
        each.is_matrix and each.device.type == "cpu" and is_countable(each.nnz, *each.shape)
        for each in patterns
    )


def unwrapped(indices: Tensor) -> Tensor:
    """Without the wrappers that ``torch.func`` puts around every new tensor."""
    if torch._is_functional_tensor(indices):
        torch._sync(indices)  # type: ignore[no-untyped-call]
        return unwrapped(torch._from_functional_tensor(indices))
    if torch._C._functorch.is_gradtrackingtensor(indices):
        return unwrapped(torch._C._functorch.get_unwrapped(indices))
    return indices


def _is_building_graph() -> bool:
    """Whether the compiler or ``torch.export`` records this. Neither does within `lasting`."""
    if torch.compiler.is_dynamo_compiling():
        return True
    fake = torch._C._TorchDispatchModeKey.FAKE
    return torch.compiler.is_exporting() and torch._C._get_dispatch_mode(fake) is not None


def _inverse(order: Tensor) -> Tensor:
    inverse = torch.empty_like(order)
    inverse[order] = torch.arange(len(order), dtype=order.dtype, device=order.device)
    return inverse


def _address(indices: Tensor, shape: Sequence[int]) -> Hashable:
    layout = indices.shape, indices.stride(), indices.dtype
    return indices.data_ptr(), indices.device, layout, tuple(shape)


def exported(index: Tensor) -> Tensor:
    """An int64 copy, which its receiver may change without harm to a kernel."""
    return index.to(torch.int64, copy=True)


def is_same_pattern(old: Pattern, new: Pattern) -> bool:
    """Like `Pattern.matches`, but a pattern of unknown indices equals only itself."""
    return old is new or (old.is_known and new.is_known and old.matches(new))
