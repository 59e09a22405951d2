"""Loading the build of the C++ kernels that suits this processor, if the install made one."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable
from itertools import product
from pathlib import Path

import torch

from sparsemod.kernels.native import openmp

_BUILDS = ("avx512", "avx2", "generic")  # A processor that runs one runs those after it.

DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)

_FOR_PATTERNS = ("sort", "decode", "transpose", "product_pattern")
_FOR_VALUES = (
    *("matmul", "matvec", "vecmat", "scatter", "scatter_suits", "extremes"),
    *("few_tokens", "to_dense_rows", "from_dense_rows", "sparse_product", "sweep_runs"),
)

#: By name and dtype. Each takes an array of 64-bit words, and returns whether memory sufficed.
Library = dict[tuple[str, torch.dtype | None], Callable[[bytes], bool]]


def runnable() -> tuple[str, ...]:
    """The builds that this processor can run, best first, as PyTorch judges it."""
    capability = torch.backends.cpu.get_cpu_capability().lower()
    return _BUILDS[_BUILDS.index(capability) if capability in _BUILDS else -1 :]


def load(build: str) -> Library | None:
    return open_library(Path(__file__).with_name(f"_{build}.so"))


def open_library(path: Path) -> Library | None:
    if openmp.launch is None:
        return None
    library: Library = {}
    try:
        handle = ctypes.CDLL(str(path))
        for name, dtype in [*product(_FOR_PATTERNS, [None]), *product(_FOR_VALUES, DTYPES)]:
            suffix = str(dtype).replace("torch.", "_") if dtype else ""
            function = library[name, dtype] = getattr(handle, f"sparsemod_{name}{suffix}")
            function.restype = ctypes.c_bool
    except (OSError, AttributeError):  # Not built, or for another system, or from other sources.
        return None
    return library


def load_best() -> tuple[str, Library | None]:
    if os.environ.get("SPARSEMOD_PORTABLE", "") in ("", "0"):
        for build in runnable():
            if library := load(build):
                return build, library
    return "portable", None
