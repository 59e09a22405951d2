"""``torch.einsum`` of two operands, as a product.

Subscripts are sorted into rows, columns and batch. A batch of sparse dimensions becomes a block
diagonal, and the dimensions of the vector in each entry become heads. The result is sparse if both
operands are, or if it keeps every sparse dimension, as in ``"ij,j->ij"``, or if it mixes whole
matrices.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsemod.errors import unsupported
from sparsemod.kernels import derivatives, heads
from sparsemod.pattern import Pattern, axes
from sparsemod.pattern.vectors import with_vectors, without_vectors
from sparsemod.precision import summed
from sparsemod.tensor import Sparse, dimensions
from sparsemod.tensor.contraction import contract
from sparsemod.tensor.factors import cast_like, in_one_dtype, unrounded
from sparsemod.tensor.handlers import implements, spellings
from sparsemod.tensor.operands import colocate, sample, shape_of
from sparsemod.tensor.sparse import wrap
from sparsemod.tensor.subscripts import Labels, parse

_ENTRY = 51  # The label of the first dimension of values: the last that PyTorch accepts.
_UNIT = -1  # The label of a dimension of size 1, since a sparse tensor needs some dimension.


class _Term(NamedTuple):
    """A sparse operand, with the labels of its sparse and of its dense dimensions."""

    values: Tensor
    pattern: Pattern  # Without the dense dimensions.
    sparse: Labels
    dense: Labels


@implements(*spellings("einsum"))
def einsum(equation: str, *operands: Any, path: Any = None) -> Tensor:
    if len(operands) == 1 and isinstance(operands[0], (list, tuple)):
        operands = tuple(operands[0])
    if len(operands) != 2:
        raise unsupported(
            "einsum",
            f"covers a sparse tensor in a product of two operands, but got {len(operands)}",
            "Contract two at a time. For a product that is sampled at the entries, use "
            "`W.sddmm(q, k)`; for one operand, `W.sum(dim)`, `W.t()` or `W.diagonal()`.",
        )
    if not all(isinstance(operand, Tensor) for operand in operands):
        raise TypeError(f"`einsum` takes tensors, but got {[type(o).__name__ for o in operands]}.")
    return cast_like(
        partial(torch.einsum, equation), partial(_einsum, equation), *colocate(*operands)
    )


def _einsum(equation: str, first: Any, second: Any) -> Tensor:
    shapes = shape_of(first), shape_of(second)
    (ours, theirs), result = parse(equation, shapes)
    sizes = dict(zip(ours + theirs, (*shapes[0], *shapes[1]), strict=True))
    if not isinstance(first, Sparse):
        first, second, ours, theirs = second, first, theirs, ours
    if isinstance(second, Sparse):
        left = _projected(_term(first, ours, flat=True), theirs + result)
        right = _projected(_term(second, theirs, flat=True), ours + result)
        factors = wrap(left.values, left.pattern), wrap(right.values, right.pattern)
        return contract(torch.matmul, *factors, left.sparse, right.sparse, result)
    term = _term(first, ours)
    theirs, x = _dense_term(second, theirs, wanted=ours + result)
    if set(term.sparse) <= set(result):
        return _entrywise(term, x, theirs, result, sizes)
    if len(term.sparse) > 2 and set(term.sparse[-2:]) <= set(result) and set(theirs) <= set(ours):
        # A weighted sum of matrices, as in ``"bij,b->ij"``, is as sparse as they are.
        kept = term.sparse + [label for label in term.dense if label in result]
        dtype = torch.result_type(term.values, x)
        term, x = term._replace(values=unrounded(term.values)), unrounded(x)
        term = _projected(_term(_entrywise(term, x, theirs, kept, sizes), kept), result)
        return _entrywise(term, term.values.new_ones(()), [], result, sizes).to(dtype)
    return _dense_product(_projected(term, theirs + result), x, theirs, result, sizes)


def _term(operand: Sparse, labels: Labels, flat: bool = False) -> _Term:
    """The operand without repeated labels, which take a diagonal; with `flat`, all sparse."""
    values, pattern = operand.values(), operand._pattern
    repeats = len(set(labels)) < len(labels)
    if (flat or repeats) and values.dim() > 1:
        values, pattern = dimensions.all_sparse(values, pattern)
    if not repeats:
        split = pattern.sparse_dim
        return _Term(values, without_vectors(pattern), labels[:split], labels[split:])
    indices, firsts = pattern.coordinates(), [labels.index(label) for label in labels]
    is_diagonal, dims = (indices == indices[firsts]).all(0), sorted(set(firsts))
    diagonal = Pattern(indices[dims][:, is_diagonal], [pattern.shape[dim] for dim in dims])
    return _Term(values[is_diagonal], diagonal, [labels[dim] for dim in dims], [])


def _projected(term: _Term, wanted: Labels) -> _Term:
    """Summed over the sparse dimensions that are not `wanted`."""
    kept = [label for label in term.sparse if label in wanted]
    if kept == term.sparse:
        return term
    groups = tuple((term.sparse.index(label),) for label in kept)
    pattern, slots = axes.projected(term.pattern, groups or ((),))
    return _Term(summed(term.values, slots, pattern.nnz), pattern, kept or [_UNIT], term.dense)


def _dense_term(x: Tensor, labels: Labels, wanted: Labels) -> tuple[Labels, Tensor]:
    """`x` with its diagonals taken, and summed over the labels that are not `wanted`."""
    distinct = list(dict.fromkeys(labels))
    if distinct != labels:
        x = torch.einsum(x, labels, distinct)
    kept = [label for label in distinct if label in wanted]
    return kept, _arranged(x, distinct, kept)


def _arranged(x: Tensor, labels: Labels, wanted: Labels) -> Tensor:
    """`x` with the dimensions `wanted`: others are summed, and those that it lacks have size 1."""
    if labels == wanted:
        return x
    if extra := [dim for dim, label in enumerate(labels) if label not in wanted]:
        x, labels = x.sum(extra, dtype=x.dtype), [label for label in labels if label in wanted]
    x = x.permute([labels.index(label) for label in wanted if label in labels])
    return x[tuple([slice(None) if label in labels else None for label in wanted])]


def _entrywise(
    term: _Term, x: Tensor, labels: Labels, result: Labels, sizes: dict[int, int]
) -> Sparse:
    """No sparse dimension is summed, so each entry meets its own slice of `x`."""
    rest = [label for label in labels if label not in term.sparse]
    if rest != labels:  # Else there is one slice for all, and no need to repeat it.
        x = sample(
            _arranged(x, labels, term.sparse + rest),
            with_vectors(term.pattern, [sizes[label] for label in rest]),
        )
        rest = [_ENTRY, *rest]
    dense = [label for label in result if label not in term.sparse]
    values = torch.einsum(term.values, [_ENTRY, *term.dense], x, rest, [_ENTRY, *dense])
    parts = values.contiguous(), with_vectors(term.pattern, values.shape[1:])
    if result != term.sparse + dense:
        parts = dimensions.permuted(
            *parts, [(term.sparse + dense).index(label) for label in result]
        )
    return wrap(*parts)


def _dense_product(
    term: _Term, x: Tensor, labels: Labels, result: Labels, sizes: dict[int, int]
) -> Tensor:
    def count(labels: Labels) -> int:
        return math.prod([sizes[label] for label in labels])

    values, x = in_one_dtype("einsum", term.values, x)
    rows = [label for label in term.sparse if label in result]
    columns = [label for label in term.sparse if label in labels]
    head = [label for label in term.dense if label in labels + result]
    free = [label for label in labels if label not in columns + head]
    dtype = x.dtype
    if not set(head) <= set(result):  # The products of the heads will be added up.
        values, x = unrounded(values), unrounded(x)
    values = _arranged(values, [_ENTRY, *term.dense], [_ENTRY, *head])
    groups = tuple([tuple(map(term.sparse.index, side)) for side in (rows, columns)])
    transpose = groups == ((1,), (0,))
    pattern, entries = axes.regrouped(term.pattern, groups[::-1] if transpose else groups)
    values = values if entries is None else values.index_select(0, entries)

    # The kernels take a batch in front of the columns, which saves a copy of `x`.
    leading = labels.index(columns[0]) if columns and not head else 0
    before = [label for label in free if label in labels[:leading]]
    after = [label for label in free if label not in before]
    order = before + columns + head + after
    x = _arranged(x, labels, order).expand([sizes[label] for label in order])
    if head:
        x = x.reshape(count(columns), count(head), count(after))
        product = heads.product(pattern, values.flatten(1), x, transpose)
    else:
        x = x.reshape(count(before), count(columns), count(after))
        product = derivatives.product(pattern, values, x, -2, transpose)
    order = before + rows + head + after
    return _arranged(product.view([sizes[label] for label in order]), order, result).to(dtype)
