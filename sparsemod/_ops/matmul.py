"""Matrix products."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass, _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling

from sparsemod import _kernels
from sparsemod._errors import unsupported
from sparsemod._kernels import backends, derivatives
from sparsemod._ops import broadcasting
from sparsemod._ops.operands import (
    as_operand,
    broadcasts_to,
    cast_like,
    colocate,
    densified,
    matrix_parts,
    parts_on,
    shape_of,
    sums_bias_unrounded,
    unrounded,
)
from sparsemod._pattern import axes
from sparsemod._pattern.derived import TracedTranspose, resized
from sparsemod._pattern.encodings import BITMAP, FEWEST_IN_BITMAP
from sparsemod._pattern.products import product_pattern
from sparsemod._precision import (
    as_autocast,
    in_one_dtype,
    is_any_autocast,
    widened,
    without_autocast,
)
from sparsemod._tensor import Sparse
from sparsemod._tensor.handlers import functions_named, implements
from sparsemod._tensor.sparse import describe, is_plain, require_matrix, wrap

_REDUCTIONS = {"mean": "mean", "min": "min", "amin": "min", "max": "max", "amax": "max"}

Labels = list[Any]


def _shape_error(name: str, left: Tensor, right: Tensor) -> RuntimeError:
    return RuntimeError(
        f"`{name}` cannot multiply the shapes {tuple(shape_of(left))} and "
        f"{tuple(shape_of(right))}: the contracted sizes must be equal. If this runs under "
        "DataParallel, mind that it cuts inputs along `dim`, 0 by default: choose one that is not "
        "contracted."
    )


def _with_dense(
    name: str,
    sparse: Sparse,
    x: Tensor,
    dim: int,
    transpose: bool,
    reduce: str = "sum",
    is_unrounded: bool = False,
) -> Tensor:
    """The matrix, or its transpose, applied along `dim` of the dense `x`.

    With `is_unrounded`, half precision gives float32. A dense product is scaled and added to in
    that type, where it neither overflows nor cancels.
    """
    if reduce == "sum" and (result := _again(sparse, x, dim, transpose, is_unrounded)) is not None:
        return result
    values, pattern = sparse.values(), sparse._pattern
    if not pattern.is_matrix:
        require_matrix(pattern, name)
    if not (values.is_cpu and x.is_cpu) and values.device != x.device:
        values, pattern = parts_on(sparse, x.device)
    may_cast = _is_any_autocast_enabled() or x.is_mps  # A quicker `is_any_autocast`.
    if may_cast or values.dtype is not x.dtype or x.dtype is torch.bool:
        values, x = in_one_dtype(name, values, x)
    if is_unrounded:
        x = unrounded(x)
    shape = x.shape
    if len(shape) < -dim or shape[dim] != pattern.shape[not transpose]:
        is_left = dim == -2 or not (transpose or name == "linear")
        raise _shape_error(name, *((sparse, x) if is_left else (x, sparse)))
    if values.is_meta:
        return (
            (values.sum() * x.sum(dim, keepdim=True))
            .expand(resized(shape, dim, pattern.shape[transpose]))
            .clone()
        )
    if reduce != "sum":
        return _kernels.reduce_matmul(pattern, values, x, reduce)
    if isinstance(pattern, TracedTranspose):
        return derivatives.product(
            pattern.origin, values[pattern.order_back], x, dim, not transpose
        )
    return derivatives.product(pattern, values, x, dim, transpose)


def _again(sparse: Sparse, x: Tensor, dim: int, transpose: bool, widens: bool) -> Tensor | None:
    """The short way, for a kind of product that has been checked before and that nothing records.

    A language model makes hundreds for a token, each of which takes less time than the long way.
    If another thread changes the pattern meanwhile, ``__torch_function__`` raises afterwards.
    """
    if is_dynamo_compiling() or type(x) is not Tensor or not (pattern := sparse._pattern).prepared:
        return None
    records = torch.is_grad_enabled()
    if records and (x.requires_grad or sparse._shared_values is not None):
        return None
    with DisableTorchFunctionSubclass():
        if (records and sparse.requires_grad) or not sparse.is_leaf:
            return None
        if derivatives.is_any_watching() or _is_any_autocast_enabled():
            return None
        if sparse._digests or sparse._change:
            sparse._check_current()
        return backends.repeated(pattern, sparse, x, dim, transpose, widens)


def _sparse_sparse(name: str, left: Sparse, right: Sparse, is_unrounded: bool) -> Sparse:
    left, right = colocate(left, right)
    (values, pattern), (other_values, other) = matrix_parts(left, name), matrix_parts(right, name)
    if pattern.shape[1] != other.shape[0]:
        raise _shape_error(name, left, right)
    values, other_values = in_one_dtype(name, values, other_values)
    if is_unrounded:
        values, other_values = widened(values), widened(other_values)
    result = product_pattern(pattern, other, values.itemsize)
    if values.is_meta:
        return wrap((values.sum() * other_values.sum()).repeat(result.nnz), result)
    return wrap(derivatives.contraction((pattern, other, result), values, other_values, 2), result)


def _product(name: str, left: Tensor, right: Tensor, is_unrounded: bool = False) -> Tensor:
    if getattr(right if isinstance(left, Sparse) else left, "layout", None) is not torch.strided:
        left, right = as_operand(left), as_operand(right)
    if not isinstance(left, Sparse):
        assert isinstance(right, Sparse)
        if right._pattern.is_matrix:
            return _with_dense(name, right, left, -1, True, "sum", is_unrounded)
    elif left._pattern.is_matrix:
        if not isinstance(right, Sparse):
            dim = -1 if right.dim() == 1 else -2
            return _with_dense(name, left, right, dim, False, "sum", is_unrounded)
        if right._pattern.is_matrix:
            return _sparse_sparse(name, left, right, is_unrounded)
    elif is_plain(right) and left.dim() > left.sparse_dim() > 1 and right.dim() in (1, 2):
        _matmul_labels(name, left, right)
        # Each entry's vector is multiplied by itself, as when heads are mixed.
        vectors, right = in_one_dtype(name, colocate(left, right)[0].values(), right)
        if is_unrounded:
            vectors, right = unrounded(vectors), unrounded(right)
        with without_autocast(right):
            return left.with_values(torch.matmul(vectors, right))
    labels = _matmul_labels(name, left, right)
    if _goes_by_item(left, right) or _goes_by_item(right, left):
        pairs = zip(_items(left), _items(right), strict=True)
        return torch.stack([_product(name, *pair, is_unrounded) for pair in pairs])
    return contract(partial(_product, name, is_unrounded=is_unrounded), left, right, *labels)


def _goes_by_item(stack: Tensor, x: Tensor) -> bool:
    """Whether `stack` has large, full matrices, as experts are, and `x` an operand for each.

    On the diagonal of one matrix, they would lose their bitmap and the kernels that read it.
    """
    if not (isinstance(stack, Sparse) and is_plain(x) and stack.dim() == x.dim() == 3):
        return False
    pattern, count = stack._pattern, x.shape[0]
    is_bitmap = pattern.compact_form is not None and pattern.compact_form.column_bytes == BITMAP
    return is_bitmap and 0 < pattern.shape[0] == count and pattern.nnz >= count * FEWEST_IN_BITMAP


def _items(batch: Tensor) -> Sequence[Tensor]:
    if not isinstance(batch, Sparse):
        return batch.unbind()
    values, pattern = batch.values(), batch._pattern
    patterns = [axes.item(pattern, index)[0] for index in range(pattern.shape[0])]
    return list(map(wrap, values.split([each.nnz for each in patterns]), patterns))


def _matmul_labels(name: str, left: Tensor, right: Tensor) -> tuple[Labels, Labels, Labels]:
    """The labels of both operands and of the result, for vectors and for batches."""
    ours, theirs = shape_of(left), shape_of(right)
    if not (ours and theirs) or ours[-1] != theirs[-min(2, len(theirs))]:
        raise _shape_error(name, left, right)
    rows, columns = ["row"] * (len(ours) > 1), ["column"] * (len(theirs) > 1)
    *batches, batch = batch_labels(name, ours[:-2], theirs[:-2])
    return [*batches[0], *rows, "inner"], [*batches[1], "inner", *columns], batch + rows + columns


def _require_dims(name: str, left: Tensor, right: Tensor, dims: tuple[int, int]) -> None:
    if (len(shape_of(left)), len(shape_of(right))) != dims:
        raise RuntimeError(
            f"`{name}` takes operands of {dims[0]} and {dims[1]} dimensions, but got "
            f"{describe(left)} and {describe(right)}. `torch.matmul` takes any."
        )


@implements(*functions_named("matmul"), torch.linalg.matmul, Tensor.__matmul__)
def matmul(input: Tensor, other: Tensor) -> Tensor:
    return _product("matmul", input, other)


@implements(Tensor.__rmatmul__)
def matmul_reflected(input: Tensor, other: Any) -> Tensor:
    return _product("matmul", other, input) if isinstance(other, Tensor) else NotImplemented


@implements(*functions_named("mm", "spmm", "dsmm"))
def mm(input: Tensor, mat2: Tensor) -> Tensor:
    _require_dims("mm", input, mat2, (2, 2))
    return _product("mm", input, mat2)


@implements(*functions_named("mv"))
def mv(input: Tensor, vec: Tensor) -> Tensor:
    _require_dims("mv", input, vec, (2, 1))
    return cast_like(torch.mv, partial(_product, "mv"), input, vec)


@implements(*functions_named("bmm"))
def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    _require_batches("bmm", input, mat2)
    return _product("bmm", input, mat2)


def _require_batches(name: str, left: Tensor, right: Tensor) -> None:
    _require_dims(name, left, right, (3, 3))
    if shape_of(left)[0] != shape_of(right)[0]:
        raise RuntimeError(
            f"`{name}` takes two batches of one length, but got {describe(left)} and "
            f"{describe(right)}. `torch.matmul` broadcasts."
        )


@implements(torch.sparse.mm)
def sparse_mm(sparse: Tensor, dense: Tensor, reduce: str = "sum") -> Tensor:
    if isinstance(sparse, Sparse) and len(sparse._pattern.shape) > 2:
        require_matrix(sparse._pattern, "torch.sparse.mm")
    if reduce in ("sum", "add"):
        return _product("torch.sparse.mm", sparse, dense)
    if reduce not in _REDUCTIONS:
        raise ValueError(f"`reduce` must be one of {['sum', *_REDUCTIONS]}, but got {reduce!r}.")
    if not isinstance(sparse, Sparse) or not is_plain(dense):
        raise unsupported("matmul", f"with reduce={reduce!r} takes a sparse and a dense operand")
    if dense.dim() == 1:
        return sparse_mm(sparse, dense[:, None], reduce)[:, 0]
    return _with_dense("matmul", sparse, dense, -2, False, _REDUCTIONS[reduce])


def _scaled_sum(
    name: str, input: Tensor, left: Tensor, right: Tensor, beta: Any, alpha: Any
) -> Tensor:
    """``beta * input + alpha * left @ right``, where each operand means the whole matrix."""
    if is_plain(left) and is_plain(right):
        return getattr(torch, name)(
            colocate(input, left)[0].to_dense(), left, right, beta=beta, alpha=alpha
        )
    product = _product(name, left, right, is_unrounded=True)
    if not broadcasts_to(shape_of(input), shape_of(product)):
        raise RuntimeError(
            f"`{name}` cannot add {describe(input)} to a product of shape "
            f"{tuple(shape_of(product))}: it must broadcast to that shape."
        )
    product, input = colocate(product, input)
    dtype = as_autocast(left).dtype
    if not (isinstance(input, Sparse) and isinstance(product, Sparse)):
        input, product = in_one_dtype(name, densified(input), left)[0], densified(product)
    elif input.dtype != dtype:
        dtype = torch.promote_types(input.dtype, dtype)
    product = product if alpha == 1 else product * alpha
    return (product if beta == 0 else torch.add(product, widened(input), alpha=beta)).to(dtype)


@implements(*functions_named("addmm"), torch.sparse.addmm)
def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    _require_dims("addmm", mat1, mat2, (2, 2))
    if beta == alpha == 1 and is_plain(input) and is_plain(mat1) and isinstance(mat2, Sparse):
        if mat2._pattern.is_matrix and input.shape == mat2._pattern.shape[1:]:  # A layer's bias.
            is_unrounded = sums_bias_unrounded(mat1)
            product = _with_dense("addmm", mat2, mat1, -1, True, is_unrounded=is_unrounded)
            return _with_bias("addmm", product, input, mat1)
    return _scaled_sum("addmm", input, mat1, mat2, beta, alpha)


@implements(*functions_named("addmv"))
def addmv(input: Tensor, mat: Tensor, vec: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    _require_dims("addmv", mat, vec, (2, 1))
    return cast_like(
        torch.addmv, partial(_scaled_sum, "addmv", beta=beta, alpha=alpha), input, mat, vec
    )


@implements(*functions_named("baddbmm"))
def baddbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Any = 1, alpha: Any = 1
) -> Tensor:
    _require_batches("baddbmm", batch1, batch2)
    return _scaled_sum("baddbmm", input, batch1, batch2, beta, alpha)


@implements(F.linear)
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if isinstance(bias, Sparse):
        raise unsupported("linear", "takes no sparse bias", "Pass `bias.to_dense()`.")
    is_unrounded = bias is not None and sums_bias_unrounded(input)
    if is_plain(input) and isinstance(weight, Sparse) and weight._pattern.is_matrix:
        result = _with_dense("linear", weight, input, -1, False, is_unrounded=is_unrounded)
    else:
        result = _product("linear", input, weight.t(), is_unrounded)
    return result if bias is None else _with_bias("linear", densified(result), bias, input)


def _with_bias(name: str, product: Tensor, bias: Tensor, x: Tensor) -> Tensor:
    """`product` is new, and may be written to."""
    if bias.dtype is not x.dtype or is_any_autocast():
        bias, _ = in_one_dtype(name, bias, x)
    fits = bias.dim() == 1 <= product.dim() and derivatives.is_unobserved(product, bias)
    total = product.add_(bias) if fits and bias.shape[0] == product.shape[-1] else product + bias
    return total if total.dtype is bias.dtype else total.to(bias.dtype)


@implements(torch.sparse.sampled_addmm)
def sampled_addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Any = 1, alpha: Any = 1
) -> Sparse:
    name = "sampled_addmm"
    if not (isinstance(input, Sparse) and is_plain(mat1) and is_plain(mat2)):
        raise unsupported(name, "takes a sparse tensor and then two dense matrices")
    _require_dims(name, mat1, mat2, (2, 2))
    values, pattern = matrix_parts(colocate(input, mat1)[0], name)
    if mat1.shape[1] != mat2.shape[0]:
        raise _shape_error(name, mat1, mat2)
    if (mat1.shape[0], mat2.shape[1]) != pattern.shape or mat1.device != mat2.device:
        raise RuntimeError(
            f"`{name}` samples a product in the shape of {describe(input)}, on one device, but "
            f"got {describe(mat1)} on {mat1.device} and {describe(mat2)} on {mat2.device}."
        )
    mat1, mat2 = in_one_dtype(name, mat1, mat2)
    values, _ = in_one_dtype(name, derivatives.converted(values, values.dtype), mat1)
    products = _kernels.sampled(pattern, unrounded(mat1), unrounded(mat2.t()))
    products = products if alpha == 1 else products * alpha
    products = products if beta == 0 else torch.add(products, values, alpha=beta)
    return wrap(products.to(values.dtype), pattern)


def batch_labels(name: str, ours: Sequence[int], theirs: Sequence[int]) -> list[Labels]:
    """The labels of two shapes that broadcast, and of their result."""
    labels = list(range(-max(len(ours), len(theirs)), 0))
    left, right = (cast(Labels, labels[len(labels) - len(shape) :]) for shape in (ours, theirs))
    for at in range(-min(len(ours), len(theirs)), 0):
        if ours[at] != theirs[at]:
            if 1 not in (ours[at], theirs[at]):
                raise RuntimeError(
                    f"`{name}` cannot broadcast the sizes {tuple(ours)} and {tuple(theirs)}: each "
                    "pair must be equal, or have a 1."
                )
            (left if ours[at] == 1 else right)[at] = ("broadcast", at)
    return [left, right, labels]


def contract(
    multiply: Callable[[Tensor, Tensor], Tensor],
    left: Tensor,
    right: Tensor,
    left_labels: Labels,
    right_labels: Labels,
    labels: Labels,
) -> Tensor:
    """What ``einsum`` gives for operands and a result whose dimensions have these labels.

    A label has one size, and occurs once in an operand. One that neither the other operand nor the
    result has is of size 1. The result is sparse if both operands are, unless it is a number.
    """
    shapes = (*shape_of(left), *shape_of(right))
    sizes = dict(zip((*left_labels, *right_labels), shapes, strict=True))
    is_left_sparse = isinstance(left, Sparse)
    # The labels of a batch go to both sides of the sparse matrix, which makes it block diagonal.
    ours, theirs = (left_labels, right_labels) if is_left_sparse else (right_labels, left_labels)
    inner = [label for label in ours if label in theirs]
    outer = [label for label in ours if label in labels]
    others = [label for label in theirs if label in labels and label not in ours]
    rows, columns = (outer, others) if is_left_sparse else (others, outer)
    product = multiply(
        _as_matrix(left, left_labels, rows, inner), _as_matrix(right, right_labels, inner, columns)
    )
    shape = [sizes[label] for label in rows + columns]
    order = [(rows + columns).index(label) for label in labels]
    if not isinstance(product, Sparse):
        return product.reshape(shape).permute(order).contiguous()
    if not shape:
        return product.values().sum(dtype=product.dtype)
    parts = broadcasting.reshaped(product.values(), product._pattern, shape)
    return wrap(*broadcasting.permuted(*parts, order))


def _as_matrix(tensor: Tensor, labels: Labels, rows: Labels, columns: Labels) -> Tensor:
    groups = [[labels.index(label) for label in group] for group in (rows, columns)]
    if isinstance(tensor, Sparse):
        parts = broadcasting.all_sparse(tensor.values(), tensor._pattern)
        return wrap(*broadcasting.regrouped(*parts, groups))
    order = [*groups[0], *groups[1]]
    order += [dim for dim in range(len(labels)) if dim not in order]
    sizes = [math.prod([tensor.shape[dim] for dim in group]) for group in groups]
    return tensor.permute(order).reshape(sizes)
