"""What a weight is multiplied by, in the terms of a matrix product."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from sparsemod._precision import widened, without_autocast
from sparsemod._tensor.handlers import functions_named
from sparsemod._tensor.sparse import is_plain

#: A stack of matrices, (groups, outputs, inputs), and a way to what it multiplies, in chunks of
#: (groups, rows, inputs).
Factors = tuple[Tensor, Callable[[], Iterator[Tensor]]]

# In elements. The inputs of a layer that is too wide for one Gram matrix are taken in stretches.
MOST_STATISTICS, _MOST_PATCHES = 1 << 28, 1 << 24


def _rows(matrix: Tensor, x: Tensor) -> Factors:
    """For ``x @ matrix.mT``."""
    groups = matrix.shape[:-2].numel()
    stack = matrix if matrix.dim() == 3 else matrix.unsqueeze(0)

    def chunks() -> Iterator[Tensor]:
        if x.is_nested:
            yield from (each.reshape(1, -1, stack.shape[2]) for each in x.unbind())
            return
        rows = x.to_dense()
        if groups > 1:
            rows = rows.expand(*rows.shape[:-3], groups, -1, -1).movedim(-3, 0)
        yield rows.reshape(groups, -1, stack.shape[2])

    return stack, chunks


def _linear(input: Tensor, weight: Tensor, bias: Any = None) -> Iterator[Factors]:
    if is_plain(weight) and weight.dim() == 2:
        yield _rows(weight, input)


def _matmul(input: Tensor, other: Any = None, *, mat2: Any = None, **_: Any) -> Iterator[Factors]:
    left, right = input, mat2 if other is None else other
    if is_plain(right) and (right.dim() == 2 or right.dim() == 3 <= left.dim()):
        yield _rows(right.mT, left)
    if is_plain(left) and (left.dim() == 2 or left.dim() == 3 <= right.dim()):
        yield _rows(left, right.mT if right.dim() > 1 else right)


def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor, **_: Any) -> Iterator[Factors]:
    return _matmul(mat1, mat2)


def _convolution(
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Iterator[Factors]:
    dims, stack = weight.dim() - 2, weight.reshape(groups, len(weight) // groups, -1)

    def for_each_dim(option: Any) -> Sequence[int]:
        given = [*option] if isinstance(option, Sequence) else [option]
        return given * (dims // len(given))

    def chunks() -> Iterator[Tensor]:
        strides, gaps = for_each_dim(stride), for_each_dim(dilation)
        spans = [gap * (size - 1) + 1 for gap, size in zip(gaps, weight.shape[2:], strict=True)]
        if padding == "same":
            margins = [((span - 1) // 2, span // 2) for span in spans]
        else:
            margins = [(each, each) for each in for_each_dim(0 if padding == "valid" else padding)]
        x = input.to_dense().reshape(-1, *input.shape[-dims - 1 :])
        x = F.pad(x, [side for margin in reversed(margins) for side in margin])
        for dim in range(dims):
            x = x.unfold(2 + dim, spans[dim], strides[dim])[..., :: gaps[dim]]
        # From (samples, channels, *places, *kernel) to (groups, samples, *places, ...).
        patches = x.unflatten(1, (groups, -1)).movedim(2, 2 + dims).transpose(0, 1)
        for chunk in patches.split(max(1, _MOST_PATCHES // max(1, x.shape[1:].numel())), 1):
            yield chunk.reshape(groups, -1, stack.shape[2])

    yield stack, chunks


#: For each product, the ways to read its arguments as a matrix and that matrix's inputs.
PRODUCTS: dict[Any, Any] = {
    F.linear: _linear,
    **dict.fromkeys(functions_named("matmul", "__matmul__", "mm", "bmm"), _matmul),
    **dict.fromkeys(functions_named("addmm"), _addmm),
    **dict.fromkeys((F.conv1d, F.conv2d), _convolution),
}


class Statistics:
    """The Gram matrix of the inputs, for each part of one weight that has been multiplied.

    A part is a view of the weight: all of it, or such as the rows for the queries, or one expert.
    """

    def __init__(self) -> None:
        self._grams: dict[tuple[Any, ...], Tensor] = {}

    def add(self, stack: Tensor, rows: Tensor) -> None:
        width = max(1, MOST_STATISTICS // (len(stack) * stack.shape[2]))
        rows = rows.to(widened(stack[:0]).dtype)
        for part, x in zip(stack.split(width, 2), rows.split(width, 2), strict=True):
            # The stride of a single group says nothing, and differs between equal views.
            strides = (part.stride(0) * (len(part) > 1), *part.stride()[1:])
            place = part.shape, strides, part.storage_offset()
            if place not in self._grams:
                self._grams[place] = x.new_zeros(len(x), x.shape[2], x.shape[2])
            with without_autocast(x):
                self._grams[place].baddbmm_(x.mT, x)

    def __bool__(self) -> bool:
        return bool(self._grams)

    def are_finite(self) -> bool:
        return all(gram.diagonal(0, 1, 2).isfinite().all() for gram in self._grams.values())

    def take(self) -> Iterator[tuple[tuple[Any, ...], Tensor]]:
        """Hands over each part as the arguments of `as_strided`, the largest first."""
        for place in sorted(self._grams, key=lambda place: -place[0].numel()):
            yield place, self._grams.pop(place)
