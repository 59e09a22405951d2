"""``torch.einsum`` of two operands, and the other products that are no matrix product."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsemod._errors import unsupported
from sparsemod._kernels import derivatives, heads
from sparsemod._ops import broadcasting
from sparsemod._ops.broadcasting import blocks, require_room, with_dims
from sparsemod._ops.matmul import contract
from sparsemod._ops.operands import (
    cast_like,
    colocate,
    is_scalar,
    may_have_derivative,
    sample,
    shape_of,
    stored_whole,
    unrounded,
    wrap_dims,
)
from sparsemod._pattern import Pattern, axes
from sparsemod._pattern.axes import with_vectors, without_vectors
from sparsemod._precision import in_one_dtype, summed
from sparsemod._tensor import Sparse
from sparsemod._tensor.handlers import functions_named, implements, implements_unary
from sparsemod._tensor.sparse import describe, wrap

_ENTRY = 51  # The label of the first dimension of values: the last that PyTorch accepts.
_UNIT = -1  # The label of a dimension of size 1, since a sparse tensor needs some dimension.

Labels = list[int]
_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Term(NamedTuple):
    """A sparse operand, with the labels of its sparse and of its dense dimensions."""

    values: Tensor
    pattern: Pattern  # Without the dense dimensions.
    sparse: Labels
    dense: Labels


@implements(*functions_named("einsum"))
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
        values, pattern = broadcasting.all_sparse(values, pattern)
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
    """No sparse dimension is summed, so each entry multiplies its own slice of `x`."""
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
        parts = broadcasting.permuted(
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


def parse(equation: str, shapes: Sequence[Sequence[int]]) -> tuple[list[Labels], Labels]:
    """The labels of each operand's dimensions, and of the result's.

    Equal labels have equal sizes: a dimension of size 1 that broadcasts gets a label of its own,
    and since the result lacks that label, it is summed away like any other.
    """

    def invalid(rule: str) -> RuntimeError:
        came = " and ".join(str(tuple(shape)) for shape in shapes)
        return RuntimeError(f"`einsum` got {equation!r} for the shapes {came}, but {rule}.")

    def expanded(term: str, ndim: int | None, broadcast: int = 0) -> list[str]:
        """The subscripts of a term. Those of an ellipsis are digits, which count from its end."""
        if not (match := _TERM.fullmatch(term)):
            raise invalid("a term holds only letters and at most one ellipsis")
        before, ellipsis, after = match.groups()
        covered = broadcast if ndim is None else ndim - len(before + after)
        if ndim is not None and (covered < 0 or (covered and not ellipsis)):
            raise invalid("each dimension needs one subscript")
        return [*before, *map(str, range(covered if ellipsis else 0, 0, -1)), *after]

    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if inputs.count(",") + 1 != len(shapes):
        raise invalid("each operand needs one term")
    terms = [
        expanded(term, len(shape)) for term, shape in zip(inputs.split(","), shapes, strict=True)
    ]
    if not arrow:
        once = [letter for letter in inputs if letter.isalpha() and inputs.count(letter) == 1]
        output = "..." + "".join(sorted(once))
    result = expanded(output, None, max(sum(map(str.isdigit, term)) for term in terms))

    sizes: dict[str, int] = {}
    for term, shape in zip(terms, shapes, strict=True):
        for name, size in zip(term, shape, strict=True):
            known = sizes.get(name, 1)
            if size != shape[term.index(name)] or (size != known and 1 not in (size, known)):
                raise invalid(f"the sizes of {name if name.isalpha() else '...'!r} do not agree")
            sizes[name] = known if size == 1 else size
    if len(set(result)) < len(result) or not set(result) <= set(sizes):
        raise invalid("each subscript of the result must come from an operand, and only once")

    keys = [
        [(name, size) for name, size in zip(term, shape, strict=True)]
        for term, shape in zip(terms, shapes, strict=True)
    ]
    known_keys = list(dict.fromkeys(key for term in keys for key in term))
    labels = [[known_keys.index(key) for key in term] for term in keys]
    return labels, [known_keys.index((name, sizes[name])) for name in result]


def _require_vectors(name: str, left: Tensor, right: Tensor) -> None:
    if left.dim() != 1 or right.dim() != 1:
        raise unsupported(name, f"takes two vectors, not {describe(left)} and {describe(right)}")


@implements(*functions_named("dot"))
def dot(input: Tensor, tensor: Tensor) -> Tensor:
    _require_vectors("dot", input, tensor)
    return cast_like(torch.dot, torch.matmul, input, tensor)


@implements(*functions_named("vdot"))
def vdot(input: Tensor, other: Tensor) -> Tensor:
    _require_vectors("vdot", input, other)
    return cast_like(torch.vdot, torch.matmul, input.conj(), other)


@implements(*functions_named("inner"))
def inner(input: Tensor, other: Tensor) -> Tensor:
    if is_scalar(input) or is_scalar(other):
        return input * other
    return tensordot(input, other, ([-1], [-1]))


@implements(torch.tensordot)
def tensordot(a: Tensor, b: Tensor, dims: Any = 2) -> Tensor:
    a, b = colocate(a, b)
    if isinstance(dims, Tensor):
        dims = dims.item() if dims.numel() == 1 else dims.tolist()
    if isinstance(dims, int):
        if dims < 0:
            raise RuntimeError(f"`tensordot` cannot contract {dims} dimensions.")
        dims = range(-dims, 0), range(dims)
    ours, theirs = (
        wrap_dims("tensordot", *pair) for pair in zip(dims, (a.ndim, b.ndim), strict=True)
    )
    if [a.shape[dim] for dim in ours] != [b.shape[dim] for dim in theirs]:
        came = f"the dimensions {ours} of {describe(a)} and {theirs} of {describe(b)}"
        raise unsupported("tensordot", f"needs equal sizes in {came}")
    dense = partial(torch.tensordot, dims=(ours, theirs))
    return cast_like(dense, partial(_tensordot, ours, theirs), a, b)


def _tensordot(ours: list[int], theirs: list[int], a: Tensor, b: Tensor) -> Tensor:
    if not ours:
        return kron(a.reshape(*a.shape, *[1] * b.ndim), b) if b.ndim else a * b
    left = list(range(a.ndim))
    right = [ours[theirs.index(dim)] if dim in theirs else a.ndim + dim for dim in range(b.ndim)]
    labels = [label for label in left + right if label not in ours]
    return contract(torch.matmul, a, b, left, right, labels)


@implements(*functions_named("outer", "ger"))
def outer(input: Tensor, vec2: Tensor) -> Tensor:
    _require_vectors("outer", input, vec2)
    return kron(input.unsqueeze(1), vec2)


@implements(*functions_named("kron"))
def kron(input: Tensor, other: Tensor) -> Tensor:
    if is_scalar(input) or is_scalar(other):
        return input * other
    ndim = max(input.dim(), other.dim())
    (values, grid), (others, block) = (
        with_dims(_as_factor(each), ndim) for each in colocate(input, other)
    )
    require_room("kron", grid.nnz * block.nnz, block)
    products = torch.outer(values, others).flatten()
    return wrap(*blocks(grid.coordinates(), grid.shape, products, block))


def _as_factor(tensor: Tensor) -> Sparse:
    """A dense one without its zeros, as in ``kron(eye, W)``, unless they need a derivative."""
    if isinstance(tensor, Sparse):
        return tensor
    return stored_whole(tensor) if may_have_derivative(tensor) else Sparse(tensor)


@implements_unary(*functions_named("matrix_power"), torch.linalg.matrix_power)
def matrix_power(input: Sparse, n: int) -> Tensor:
    if input.dim() < 2 or input.shape[-1] != input.shape[-2]:
        raise RuntimeError(f"`matrix_power` takes square matrices, not {describe(input)}.")
    if n < 1:
        raise unsupported("matrix_power", f"takes a positive power of a sparse tensor, not {n}")
    if n == 1:
        return input.clone()
    half = matrix_power(input, n // 2)
    return half @ half @ input if n % 2 else half @ half
