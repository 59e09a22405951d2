"""sparsemod and its peers, each set up at its best: prebuilt operands and warm caches."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import sparsemod
from benchmarks.workloads import Workload
from sparsemod.testing._switch import backends_of, switch_to

_LARGEST_TEMPORARY = 1 << 29  # float32 elements, so 2 GB.


class Unfit(Exception):
    """This system cannot run this workload."""


@dataclass
class System:
    """`multiply` takes x, and returns a contiguous result that depends on `weight`."""

    workload: Workload
    weight: Tensor
    multiply: Callable[[Tensor], Tensor]

    def __post_init__(self) -> None:
        self.weight.requires_grad_()
        self.x = self.workload.x.detach().requires_grad_()

    def forward(self) -> Tensor:
        with torch.no_grad():
            return self.multiply(self.x)

    def step(self) -> tuple[Tensor, Any, Any]:
        result = self.multiply(self.x)
        result.backward(self.workload.grad)
        grads = self.weight.grad, self.x.grad
        self.weight.grad = self.x.grad = None
        return result, *grads


def ours(workload: Workload, backend: str, reduce: str = "sum") -> System:
    weight = sparsemod.SparseParameter(_coo(workload))
    if reduce != "sum":
        from torch_sparse import matmul

    def multiply(x: Tensor) -> Tensor:
        switch_to(backend)  # They take turns in one process, and backward follows at once.
        if reduce != "sum":
            return matmul(weight, x, reduce)
        return F.linear(x, weight) if workload.is_linear else weight @ x

    return System(workload, weight, multiply)


def our_paths(device: str) -> dict[str, Callable[..., System]]:
    return {name: partial(ours, backend=name) for name in backends_of(torch.device(device))[::-1]}


def torch_sparse(workload: Workload, reduce: str = "sum") -> System:
    from torch_sparse import SparseTensor, matmul

    values = workload.values.clone().requires_grad_()
    matrix = SparseTensor(
        workload.rows, workload.pointers, workload.columns, values, workload.shape, is_sorted=True
    ).fill_cache_()
    if workload.dim == -2:
        return System(workload, values, lambda x: matmul(matrix, x, reduce))
    return _on_matrices(workload, values, lambda _, x: matmul(matrix, x, reduce))


def torch_coo(workload: Workload) -> System:
    _check_fits(workload.shape[0] * workload.shape[1])  # Its backward pass goes through dense.
    return _on_matrices(workload, _coo(workload), torch.sparse.mm)


def torch_csr(workload: Workload, index_dtype: torch.dtype, *reduce: str) -> System:
    weight = _csr(workload, index_dtype)
    return _on_matrices(workload, weight, lambda w, x: torch.sparse.mm(w, x, *reduce))


def gradutils(workload: Workload, is_csr: bool) -> System:
    from torchsparsegradutils import sparse_mm

    _check_fits(3 * workload.nnz * workload.width)
    weight = _csr(workload, torch.int32) if is_csr else _coo(workload)
    return _on_matrices(workload, weight, sparse_mm)


def gather_scatter(workload: Workload) -> System:
    _check_fits(3 * workload.nnz * workload.width)
    values = workload.values.clone()

    def multiply(values: Tensor, x: Tensor) -> Tensor:
        terms = x.index_select(0, workload.columns) * (values[:, None] if x.dim() > 1 else values)
        return x.new_zeros(workload.shape[0], *x.shape[1:]).index_add_(0, workload.rows, terms)

    if workload.x.dim() == 1:
        return System(workload, values, partial(multiply, values))
    return _on_matrices(workload, values, multiply)


def dense(workload: Workload) -> System:
    """A dense weight that is not even masked."""
    _check_fits(workload.shape[0] * workload.shape[1])
    weight = _coo(workload).to_dense()
    if workload.is_linear:
        return System(workload, weight, lambda x: F.linear(x, weight))
    if workload.x.dim() == 1:
        return System(workload, weight, weight.mv)
    return _on_matrices(workload, weight, torch.mm)


PEERS: dict[str, Callable[[Workload], System]] = {
    "torch_sparse": torch_sparse,
    "COO": torch_coo,
    "CSR int64": lambda workload: torch_csr(workload, torch.int64),
    "CSR int32": lambda workload: torch_csr(workload, torch.int32),
    "CSR int64, reduce": lambda workload: torch_csr(workload, torch.int64, "sum"),
    "CSR int32, reduce": lambda workload: torch_csr(workload, torch.int32, "sum"),
    "gradutils COO": partial(gradutils, is_csr=False),
    "gradutils CSR": partial(gradutils, is_csr=True),
    "gather and scatter": gather_scatter,
    "dense": dense,
}


def _on_matrices(
    workload: Workload, weight: Tensor, mm: Callable[[Tensor, Tensor], Tensor]
) -> System:
    return System(workload, weight, lambda x: workload.unflatten(mm(weight, workload.flatten(x))))


def _coo(workload: Workload) -> Tensor:
    indices = torch.stack([workload.rows, workload.columns])
    values = workload.values.clone()
    return torch.sparse_coo_tensor(indices, values, workload.shape, is_coalesced=True)


def _csr(workload: Workload, index_dtype: torch.dtype) -> Tensor:
    pointers, columns = workload.pointers.to(index_dtype), workload.columns.to(index_dtype)
    return torch.sparse_csr_tensor(pointers, columns, workload.values.clone(), workload.shape)


def _check_fits(elements: int) -> None:
    if elements > _LARGEST_TEMPORARY:
        raise Unfit(f"needs {4 * elements / 1e9:.1f} GB")
