"""Products through PyTorch's CSR routines: MKL's on most CPUs. Operands are contiguous matrices."""

from __future__ import annotations

import functools
import warnings

import torch
from torch import Tensor

from sparsemod._pattern import Pattern
from sparsemod._pattern.indices import INT32_MAX

_embedding_bag = torch._embedding_bag_forward_only


def covers(pattern: Pattern, x: Tensor, width: int) -> bool:
    """Whether these routines, some of which count in int32, take `width` columns of `x`'s kind."""
    return (x.is_floating_point() or x.is_complex()) and max(
        pattern.nnz, max(pattern.shape) * width
    ) < INT32_MAX


def product(pattern: Pattern, values: Tensor, x: Tensor) -> Tensor:
    if x.dtype is torch.float32 and x.shape[1] > 1:
        columns, pointers = pattern.columns(), pattern.row_pointers()
        return _embedding_bag(x, columns, pointers, False, 0, False, values, True)[0]
    return addmm_product(pattern, values, x)


def addmm_product(
    pattern: Pattern, values: Tensor, x: Tensor, columns: Tensor | None = None
) -> Tensor:
    matrix, result = _matrix(pattern, values, columns), x.new_zeros(pattern.shape[0], x.shape[1])
    if x.shape[1] == 1:
        return torch.addmv(result[:, 0], matrix, x[:, 0], beta=0, out=result[:, 0])[:, None]
    return torch.addmm(result, matrix, x, beta=0, out=result)


def sampled(pattern: Pattern, a: Tensor, b: Tensor, columns: Tensor | None = None) -> Tensor:
    # Zeros, because NaN in there would get through in spite of `beta`.
    out = _matrix(pattern, a.new_zeros(pattern.nnz), columns)
    torch.sparse.sampled_addmm(out, a, b.t(), beta=0, out=out)
    return out.values().detach()


def extremes(pattern: Pattern, values: Tensor, x: Tensor, largest: bool) -> tuple[Tensor, Tensor]:
    """Each row's largest or smallest term, and the entry that gave it. For the CPU only."""
    # The routine reports its winners only if it expects a backward pass.
    with torch.inference_mode(False), torch.enable_grad(), torch._C._AutoDispatchBelowAutograd():
        x = (x.clone() if x.is_inference() else x.detach()).requires_grad_()
        values = values.clone() if values.is_inference() else values
        best, winners = torch.ops.aten._sparse_mm_reduce_impl(
            _matrix(pattern, values), x, "amax" if largest else "amin"
        )
    # It names none where every term is the worst infinity; then the first entry wins.
    pointers = pattern.row_pointers()
    first = pointers[:-1].masked_fill(pointers.diff() == 0, pattern.nnz)
    return best, torch.where(winners == pattern.nnz, first[:, None], winners)


@functools.cache
def _spend_warnings() -> None:
    """PyTorch warns once that CSR is in beta, and 2.11 that nobody checks its indices.

    A user who never asked for CSR can act on neither.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.sparse_csr_tensor([0, 1], [0], [0.0], (1, 1), device="cpu", check_invariants=False)


def _matrix(pattern: Pattern, values: Tensor, columns: Tensor | None = None) -> Tensor:
    _spend_warnings()
    return torch.sparse_csr_tensor(
        pattern.row_pointers(),
        pattern.columns() if columns is None else columns,
        values,
        pattern.shape,
        device=values.device,
        check_invariants=False,
    )
