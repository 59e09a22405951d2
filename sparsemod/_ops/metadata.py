"""Shape, layout and the other attributes; and raw memory, which is that of the stored values."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsemod._errors import unsupported
from sparsemod._ops.operands import shape_of, wrap_dim
from sparsemod._pattern import Pattern
from sparsemod._tensor import Sparse
from sparsemod._tensor.handlers import (
    functions_named,
    getter,
    implements,
    implements_unary,
    on_storage,
    on_values,
)
from sparsemod._tensor.sparse import HANDLERS, Handler
from sparsemod._tensor.tracing import compiler_is_inspecting

# True of the matrix exactly when true of its values.
_SHARED_ATTRIBUTES = """
    device dtype itemsize name is_cpu is_cuda is_ipu is_maia is_meta is_mkldnn is_mps is_mtia
    is_nested is_quantized is_vulkan is_xla is_xpu _cdata
""".split()
_SHARED_QUERIES = """
    element_size get_device has_names is_complex is_conj is_floating_point is_inference is_neg
    is_shared is_signed _is_view _is_zerotensor
""".split()
_OPERATOR_QUERIES = "is_pinned is_distributed result_type _has_compatible_shallow_copy_type".split()


def _describes_matrix(func: Any, answer: Callable[..., Any]) -> Handler:
    physical = on_storage(func)

    def handler(input: Sparse, *args: Any, **kwargs: Any) -> Any:
        if compiler_is_inspecting():
            return physical(input, *args, **kwargs)
        return answer(input._pattern, *args, **kwargs)

    return handler


def _size(pattern: Pattern, dim: int | None = None) -> torch.Size | int:
    return pattern.shape if dim is None else pattern.shape[wrap_dim(dim, len(pattern.shape))]


def _stride(pattern: Pattern, dim: int | None = None) -> None:
    raise unsupported("stride", "has no meaning for a sparse tensor", "Use `W.values().stride()`.")


_MATRIX_ANSWERS: dict[Any, Callable[..., Any]] = {
    getter("shape"): lambda pattern: pattern.shape,
    getter("ndim"): lambda pattern: len(pattern.shape),
    getter("layout"): lambda pattern: torch.sparse_csr if pattern.is_matrix else torch.sparse_coo,
    getter("is_sparse"): lambda pattern: not pattern.is_matrix,
    getter("is_sparse_csr"): lambda pattern: pattern.is_matrix,
    Tensor.size: _size,
    Tensor.stride: _stride,
    Tensor.dim: lambda pattern: len(pattern.shape),
    Tensor.ndimension: lambda pattern: len(pattern.shape),
    **dict.fromkeys(functions_named("numel", "nelement"), lambda pattern: math.prod(pattern.shape)),
    Tensor.__len__: lambda pattern: pattern.shape[0],
    Tensor.sparse_dim: lambda pattern: pattern.sparse_dim,
    Tensor.dense_dim: lambda pattern: len(pattern.shape) - pattern.sparse_dim,
    Tensor._nnz: lambda pattern: pattern.nnz,
    Tensor.is_coalesced: lambda pattern: True,
}
if hasattr(Tensor, "names"):
    _MATRIX_ANSWERS[getter("names")] = lambda pattern: (None,) * len(pattern.shape)

for _func, _answer in _MATRIX_ANSWERS.items():
    HANDLERS[_func] = _describes_matrix(_func, _answer)
for _func in (
    *(getter(name) for name in _SHARED_ATTRIBUTES if hasattr(Tensor, name)),
    *functions_named(*_SHARED_QUERIES),
    Tensor.__dir__,
):
    HANDLERS[_func] = on_storage(_func)
for _func in functions_named(*_OPERATOR_QUERIES):
    HANDLERS[_func] = on_values(_func)


@implements(*functions_named("is_same_size"))
def is_same_size(input: Tensor, other: Tensor) -> bool:
    return shape_of(input) == shape_of(other)


@implements_unary(Tensor.__repr__)
def represent(input: Sparse, *, tensor_contents: str | None = None) -> str:
    pattern, values = input._pattern, input.values()
    fields = f"shape={tuple(pattern.shape)}, nnz={pattern.nnz}, dtype={values.dtype}"
    fields += f", device='{values.device}'" + (", requires_grad=True" * input.requires_grad)
    if isinstance(input, torch.nn.Parameter):
        return f"SparseParameter({fields})"
    return f"Sparse{'Buffer' * isinstance(input, torch.nn.Buffer)}({fields})"


@implements_unary(Tensor.__format__)
def format_(input: Sparse, format_spec: str) -> str:
    return object.__format__(input, format_spec)


_MEMORY = "data_ptr const_data_ptr untyped_storage storage_offset is_contiguous _use_count".split()

for _func in (*functions_named(*_MEMORY), getter("nbytes")):
    HANDLERS[_func] = on_storage(_func)


@implements_unary(Tensor.record_stream)
def record_stream(input: Sparse, stream: torch.Stream) -> None:
    pattern = input._pattern
    for tensor in (input.values(), *(pattern.tensors() if pattern.is_known else ())):
        tensor.record_stream(stream)
