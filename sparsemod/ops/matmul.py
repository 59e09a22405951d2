"""Matrix products."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsemod import formats, kernels
from sparsemod.coordinates import join
from sparsemod.kernels import shortcut
from sparsemod.ops.arithmetic import add, multiply
from sparsemod.ops.operands import as_operand, broadcasts_to, colocate, parts_on, shape_of, widened
from sparsemod.pattern import Pattern, coalesce
from sparsemod.tensor import (
    Sparse,
    describe,
    implements,
    is_plain,
    matrix_parts,
    spellings,
    unsupported,
    wrap,
)
from sparsemod.tracing import TracedTranspose

_REDUCTIONS = {"mean": "mean", "min": "min", "amin": "min", "max": "max", "amax": "max"}


def _autocast(tensor: Tensor) -> Tensor:
    """The operand of a product as autocast would cast it."""
    if not torch._C._is_any_autocast_enabled():
        return tensor
    kind = tensor.device.type
    if not (torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)):
        return tensor
    if tensor.is_floating_point() and tensor.dtype != torch.float64:
        return tensor.to(torch.get_autocast_dtype(kind))
    return tensor


def _same_dtype(name: str, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    first, second = _autocast(first), _autocast(second)
    if first.dtype != second.dtype:
        raise RuntimeError(
            f"`{name}` needs operands of the same dtype, but got {first.dtype} and {second.dtype}. "
            "Convert one of them with `.to(dtype)`."
        )
    if first.dtype == torch.bool:
        raise unsupported(name, "does not cover torch.bool", "Convert it with `.float()` first.")
    return first, second


def _shape_error(name: str, left: Tensor, right: Tensor) -> RuntimeError:
    return RuntimeError(
        f"`{name}` cannot multiply the shapes {tuple(shape_of(left))} and "
        f"{tuple(shape_of(right))}: the contracted sizes must be equal. If this runs under "
        "DataParallel, mind that it cuts inputs along `dim`, 0 by default: choose one that is not "
        "contracted."
    )


def _operands(name: str, sparse: Sparse, dense: Tensor) -> tuple[Tensor, Pattern, Tensor]:
    if not sparse._pattern.is_matrix:
        matrix_parts(sparse, name)
    values, pattern = parts_on(sparse, dense.device)
    values, dense = _same_dtype(name, values, dense)
    return values, pattern, dense


def _sparse_dense(name: str, sparse: Sparse, dense: Tensor, reduce: str = "sum") -> Tensor:
    values, pattern, x = _operands(name, sparse, dense)
    shape = x.shape
    if not shape or shape[0 if len(shape) == 1 else -2] != pattern.shape[1]:
        raise _shape_error(name, sparse, dense)
    if values.is_meta:
        return values.sum().expand(pattern.shape) @ x
    if reduce != "sum":
        return kernels.reduce_matmul(pattern, values, x, reduce)
    if isinstance(pattern, TracedTranspose):
        return kernels.matmul(pattern.origin, values[pattern.order_back], x, True)
    return kernels.matmul(pattern, values, x)


def _dense_sparse(name: str, dense: Tensor, sparse: Sparse, as_weight: bool = False) -> Tensor:
    """``dense @ sparse``, or ``dense @ sparse.T`` for the weight of a linear layer."""
    values, pattern, x = _operands(name, sparse, dense)
    if not x.dim() or x.shape[-1] != pattern.shape[1 if as_weight else 0]:
        raise _shape_error(name, dense, sparse)
    if values.is_meta:
        return x @ values.sum().expand(pattern.shape[::-1] if as_weight else pattern.shape)
    if isinstance(pattern, TracedTranspose):
        return kernels.linear(pattern.origin, values[pattern.order_back], x, as_weight)
    return kernels.linear(pattern, values, x, not as_weight)


def _sparse_sparse(name: str, left: Sparse, right: Sparse) -> Sparse:
    """Form every product of two entries that meet, then sum those that share a position."""
    left, right = colocate(left, right)
    (values, pattern), (other_values, other) = matrix_parts(left, name), matrix_parts(right, name)
    if pattern.shape[1] != other.shape[0]:
        raise _shape_error(name, left, right)
    values, other_values = _same_dtype(name, values, other_values)
    ours, theirs = join(pattern.indices[1].long(), other.indices[0].long())
    indices = torch.stack([pattern.indices[0][ours].long(), other.indices[1][theirs].long()])
    products = widened(values)[ours] * widened(other_values)[theirs]
    sums, result = coalesce(indices, products, (pattern.shape[0], other.shape[1]))
    return wrap(sums.to(values.dtype), result)


def _product(name: str, left: Tensor, right: Tensor) -> Tensor:
    if not torch.compiler.is_dynamo_compiling() and type(left) is Sparse:
        result = shortcut.matmul(left._pattern, left.values(), right)
        if result is not None:
            return result
    left, right = as_operand(left), as_operand(right)
    if not isinstance(left, Sparse):
        assert isinstance(right, Sparse)
        return _dense_sparse(name, left, right)
    if isinstance(right, Sparse):
        return _sparse_sparse(name, left, right)
    return _sparse_dense(name, left, right)


def _require_dims(name: str, left: Tensor, right: Tensor, dims: tuple[int, int]) -> None:
    if (len(shape_of(left)), len(shape_of(right))) != dims:
        raise RuntimeError(
            f"`{name}` takes operands of {dims[0]} and {dims[1]} dimensions, but got "
            f"{describe(left)} and {describe(right)}. `torch.matmul` takes any."
        )


@implements(*spellings("matmul"), torch.linalg.matmul, Tensor.__matmul__)
def matmul(input: Tensor, other: Tensor) -> Tensor:
    return _product("matmul", input, other)


@implements(Tensor.__rmatmul__)
def matmul_reflected(input: Tensor, other: Any) -> Tensor:
    return _product("matmul", other, input) if isinstance(other, Tensor) else NotImplemented


@implements(*spellings("mm", "spmm", "dsmm"))
def mm(input: Tensor, mat2: Tensor) -> Tensor:
    _require_dims("mm", input, mat2, (2, 2))
    return _product("mm", input, mat2)


@implements(*spellings("mv"))
def mv(input: Tensor, vec: Tensor) -> Tensor:
    _require_dims("mv", input, vec, (2, 1))
    return _product("mv", input, vec)


@implements(torch.sparse.mm)
def sparse_mm(sparse: Tensor, dense: Tensor, reduce: str = "sum") -> Tensor:
    if reduce in ("sum", "add"):
        return _product("torch.sparse.mm", sparse, dense)
    if reduce not in _REDUCTIONS:
        raise ValueError(f"`reduce` must be one of {['sum', *_REDUCTIONS]}, but got {reduce!r}.")
    if not isinstance(sparse, Sparse) or not is_plain(dense):
        raise unsupported("matmul", f"with reduce={reduce!r} takes a sparse and a dense operand")
    if dense.dim() == 1:
        return sparse_mm(sparse, dense[:, None], reduce)[:, 0]
    return _sparse_dense("matmul", sparse, dense, _REDUCTIONS[reduce])


def _accumulate(name: str, input: Tensor, product: Tensor, beta: Any, alpha: Any) -> Tensor:
    """``beta * input + alpha * product``, where each operand means the whole matrix."""
    if not broadcasts_to(shape_of(input), shape_of(product)):
        raise RuntimeError(
            f"`{name}` cannot add {describe(input)} to a product of shape "
            f"{tuple(shape_of(product))}: it must broadcast to that shape."
        )
    input = as_operand(input)
    if isinstance(input, Sparse) and isinstance(product, Sparse):
        product = multiply(product, alpha)
        return product if beta == 0 else add(multiply(input, beta), product)
    input, product = (
        formats.to_dense(side.values(), side._pattern) if isinstance(side, Sparse) else side
        for side in colocate(product, input)[::-1]
    )
    input, product = _same_dtype(name, input, product)
    if alpha != 1:
        product = product * alpha
    return product if beta == 0 else torch.add(product, input, alpha=beta)


def _maybe_dense_product(name: str, left: Tensor, right: Tensor) -> Tensor:
    if is_plain(left) and is_plain(right):
        return left @ right
    return _product(name, left, right)


@implements(*spellings("addmm"), torch.sparse.addmm)
def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    _require_dims("addmm", mat1, mat2, (2, 2))
    return _accumulate("addmm", input, _maybe_dense_product("addmm", mat1, mat2), beta, alpha)


@implements(*spellings("addmv"))
def addmv(input: Tensor, mat: Tensor, vec: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    _require_dims("addmv", mat, vec, (2, 1))
    return _accumulate("addmv", input, _maybe_dense_product("addmv", mat, vec), beta, alpha)


@implements(F.linear)
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if isinstance(bias, Sparse):
        raise unsupported("linear", "takes no sparse bias", "Pass `bias.to_dense()`.")
    if is_plain(input) and isinstance(weight, Sparse):
        result = _dense_sparse("linear", input, weight, as_weight=True)
    else:
        result = _product("linear", input, weight.t())
    if bias is None:
        return result
    if isinstance(result, Sparse):
        result = formats.to_dense(result.values(), result._pattern)
    result, bias = _same_dtype("linear", result, bias)
    return result + bias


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
    mat1, mat2 = _same_dtype(name, mat1, mat2)
    values, products = _same_dtype(name, values, kernels.sampled(pattern, mat1, mat2.t()))
    products = products if alpha == 1 else products * alpha
    return wrap(products if beta == 0 else torch.add(products, values, alpha=beta), pattern)
