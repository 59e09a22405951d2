"""Inference beside the native libraries: MKL's inspector-executor, and SuiteSparse:GraphBLAS."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import scipy.sparse
import torch
from torch import Tensor

from benchmarks.jobs import OURS, Job, if_installed, inference
from benchmarks.workloads import Matrix, power_law, uniform
from sparsemod import Sparse

# MKL's enumerations.
_AS_IT_IS, _GENERAL, _BY_ROWS = 10, 20, 101
_MANY_CALLS = 10_000


class _Description(ctypes.Structure):
    _fields_ = (("kind", ctypes.c_int), ("triangle", ctypes.c_int), ("diagonal", ctypes.c_int))


class Inspected:
    """A matrix that MKL has analysed for operands like `x`. Call it with one."""

    def __init__(self, csr: Tensor, x: Tensor) -> None:
        os.environ.setdefault("MKL_THREADING_LAYER", "GNU")  # PyTorch's threads, not rivals.
        found = Path(sys.prefix, "lib").glob("libmkl_rt.so*")
        self._library = ctypes.CDLL(str(next(found, "libmkl_rt.so")))
        self._library.MKL_Set_Num_Threads(torch.get_num_threads())
        self._csr, handle, general = csr, ctypes.c_void_p(), _Description(_GENERAL)
        pointers, width = csr.crow_indices(), x[0].numel()
        arrays = pointers, pointers[1:], csr.col_indices(), csr.values()
        self._call("s_create_csr", ctypes.byref(handle), 0, *csr.shape, *map(_address, arrays))
        wide = (_BY_ROWS, width) if x.dim() == 2 else ()
        hint = "set_mm_hint" if wide else "set_mv_hint"
        self._call(hint, handle, _AS_IT_IS, general, *wide, _MANY_CALLS)
        self._call("optimize", handle)
        self._head = _AS_IT_IS, ctypes.c_float(1), handle, general
        self._shape, self._zero = (len(pointers) - 1, *x.shape[1:]), ctypes.c_float(0)

    def __call__(self, x: Tensor) -> Tensor:
        y = x.new_empty(*self._shape)
        if x.dim() == 1:
            self._call("s_mv", *self._head, _address(x), self._zero, _address(y))
        else:
            width = self._shape[1]
            operands = _address(x), width, width, self._zero, _address(y), width
            self._call("s_mm", *self._head, _BY_ROWS, *operands)
        return y

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, f"mkl_sparse_{name}")(*arguments):
            raise RuntimeError(f"MKL's {name} has failed with status {status}.")


def _address(tensor: Tensor) -> ctypes.c_void_p:
    return ctypes.c_void_p(tensor.data_ptr())


def forward(build: Callable[[], Matrix], *width: int) -> Job:
    W = Sparse(build().astype("float32"))
    x, indices = torch.randn(W.shape[1], *width), (W.crow_indices().int(), W.col_indices().int())
    csr = torch.sparse_csr_tensor(*indices, W.values(), W.shape)
    job = {OURS: inference(W.matmul, x), "CSR": inference(csr.matmul, x)}
    with if_installed():
        job["MKL"] = inference(Inspected(csr, x), x)
    return job


def stencil(side: int) -> Matrix:
    """Seven diagonals, as the nearest neighbours in a cube give them."""
    offsets = sorted([0, *(sign * side**power for sign in (-1, 1) for power in range(3))])
    numbers = torch.rand(len(offsets), side**3).numpy()
    return scipy.sparse.dia_array((numbers, offsets), shape=(side**3, side**3)).tocsr()


def square() -> Job:
    A = Sparse(matrix := power_law(20_000, 100_000, 2.5))
    job = {OURS: lambda: [(A @ A).values()]}
    with if_installed():
        import graphblas

        graphblas.ss.config["nthreads"] = torch.get_num_threads()
        B = graphblas.io.from_scipy_sparse(matrix)
        job["GraphBLAS"] = lambda: [torch.from_numpy((B @ B).new().to_csr()[2])]
    return job


JOBS: dict[str, Callable[[], Job]] = {
    "forward_graph": partial(forward, partial(power_law, 170_000, 1_200_000, 2.5), 128),
    "forward_uniform": partial(forward, partial(uniform, 10_000, 20_000, 0.01), 30),
    "forward_layer": partial(forward, partial(uniform, 3072, 768, 0.1), 512),
    "forward_cora": partial(forward, partial(power_law, 2708, 13_264, 2.5), 16),
    "forward_matvec": partial(forward, partial(uniform, 10_000, 20_000, 0.01)),
    "forward_stencil": partial(forward, partial(stencil, 64)),
    "square": square,
}
