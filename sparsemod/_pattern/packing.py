"""How a pattern passes through compiled and exported graphs.

Note [Patterns in graphs]

An operator cannot take a `Pattern`, so it takes a vector of bytes from `to_bytes`, and the shape
followed by nnz. Every encoding gives that kind of tensor, so one compiled graph serves them all.
Plain indices and the shape do as well; vectors and patterns with dense dimensions go that way.

The operator finds the live pattern, with its caches, by the tensor's address. A tensor that belongs
to none, as an exported program's does, is checked and gets one.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from sparsemod._pattern.caches import UNCAPTURABLE, lasting, refuse_capture
from sparsemod._pattern.core import Pattern, compact, from_rows, from_stored
from sparsemod._pattern.encodings import Rows
from sparsemod._pattern.indices import index_dtype
from sparsemod._pattern.layouts import from_bytes

_checked = WeakTensorKeyDictionary()  # type: ignore[no-untyped-call]


def shape_and_nnz(packed: Tensor, sizes: Sequence[int]) -> tuple[Sequence[int], int]:
    """What the arguments of an operator tell of a pattern without being read."""
    return (sizes[:-1], sizes[-1]) if packed.dim() == 1 else (sizes, packed.shape[1])


def pattern_of(packed: Tensor, sizes: Sequence[int]) -> Pattern:
    """Their own pattern, or else one with a copy of them, kept until they are freed or written."""
    if (own := Pattern.owning(packed, sizes)) is not None:
        return own
    # An inference tensor counts no writes, so it is compared with a copy.
    version = None if packed.is_inference() else packed._version
    state = tuple(sizes), packed.data_ptr(), packed.shape, packed.stride(), version
    known = _checked.get(packed)
    if known and known[0] == state and (version is not None or torch.equal(packed, known[2])):
        return known[1]  # type: ignore[no-any-return]
    refuse_capture(packed.device)
    with lasting():
        pattern, copy = _unpacked(packed, sizes), None
        if version is None:
            copy = pattern.packed if torch.equal(pattern.packed, packed) else packed.clone()
    _checked[packed] = state, pattern, copy
    return pattern


def _unpacked(packed: Tensor, sizes: Sequence[int]) -> Pattern:
    if packed.dim() != 1 or packed.dtype != torch.uint8 or len(sizes) < 3:
        return compact(Pattern.checked(packed, sizes).indices, sizes)
    shape, nnz = shape_and_nnz(packed, sizes)
    positions = from_bytes(packed, shape, nnz)
    if isinstance(positions, Rows):
        return from_rows(positions, shape, nnz).to(packed.device)
    return from_stored(positions, shape, copy=False).to(packed.device)


@torch.library.custom_op("sparsemod::coordinates", mutates_args=(), tags=UNCAPTURABLE)
def _coordinates(packed: Tensor, sizes: Sequence[int], dims: Sequence[int]) -> Tensor:
    pattern = pattern_of(packed, sizes)
    if len(dims) > 1:
        return pattern.copy_of_indices()
    return pattern.along(dims[0])[None].clone()


@_coordinates.register_fake
def _fake_coordinates(packed: Tensor, sizes: Sequence[int], dims: Sequence[int]) -> Tensor:
    return packed.new_empty(len(dims), sizes[-1], dtype=index_dtype(*sizes[:-1]))
