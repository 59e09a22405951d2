"""The C++ library in ``csrc``: which build is loaded, and how to call it.

Arguments are the 64-bit words of its structures, with 0 for a null pointer. It runs on the threads
of the OpenMP runtime that PyTorch has loaded, whichever that is, or on one if none is found.
"""

from __future__ import annotations

import ctypes
import os
import platform
import struct
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any

import torch

_BUILDS = ("avx512", "avx2", "generic")  # A processor that runs one runs those after it.

DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)

_WITHOUT_DTYPE = (
    "sort",
    "decode",
    "transpose",
    "product_pattern",
    "draw",
    "walk",
    "lstm_forward",
    "lstm_backward",
)
_FOR_EACH_DTYPE = (
    *("matmul", "matvec", "vecmat", "scatter", "scatter_suits", "extremes"),
    *("few_tokens", "tiles", "to_dense_rows", "from_dense_rows", "sparse_product"),
    *("convolve", "convolve_back"),
)

#: For the name and the dtype of each kernel, its name in the library.
SYMBOLS: dict[tuple[str, torch.dtype | None], str] = {
    (name, dtype): f"sparsemod_{name}" + str(dtype or "").replace("torch.", "_")
    for name, dtype in [*product(_WITHOUT_DTYPE, [None]), *product(_FOR_EACH_DTYPE, DTYPES)]
}

#: By name and dtype. Each takes an array of 64-bit words, and returns whether memory sufficed.
Library = dict[tuple[str, torch.dtype | None], Callable[[bytes], bool]]

_SOFT_PAUSE = 1


def runnable() -> tuple[str, ...]:
    """The builds that this processor can run, best first, as PyTorch judges it."""
    if platform.machine().lower() in ("aarch64", "arm64"):
        return ("neon",)
    capability = torch.backends.cpu.get_cpu_capability().lower()
    return _BUILDS[_BUILDS.index(capability) if capability in _BUILDS else -1 :]


def load(build: str) -> Library | None:
    return open_library(Path(__file__).with_name(f"_{build}.so"))


def open_library(path: Path) -> Library | None:
    library: Library = {}
    try:
        handle = ctypes.CDLL(str(path))
        for kernel, symbol in SYMBOLS.items():
            function = library[kernel] = getattr(handle, symbol)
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


def _find(name: str) -> Any:
    """A function of the runtime, or None. A library's handle reaches its dependencies too."""
    try:
        return getattr(ctypes.CDLL(torch._C.__file__), name, None)
    except OSError:
        return None


def _retire_idle_threads() -> None:
    """Keep a forked child from waiting for threads that only its parent has.

    GNU's runtime hangs in that way, and PyTorch's sparse routines go parallel at sizes where dense
    ones would not. Both processes start new threads when they next need them.
    """
    if torch.get_num_threads() > 1:
        _pause(_SOFT_PAUSE)


#: The address of the function that starts a parallel region, or None.
_launch = ctypes.cast(_find("GOMP_parallel"), ctypes.c_void_p).value

_pause = _find("omp_pause_resource_all")


def guard_forks() -> None:
    if _pause is not None and hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_retire_idle_threads)


#: "avx512", "avx2", "neon" or "generic"; "portable" if there is no library, or it is turned off.
build, library = load_best()

#: For each number of words, the function that makes an argument of them.
PACKERS = [struct.Struct(f"{count}q").pack for count in range(40)]


def pool() -> tuple[int, int]:
    """How the kernels start their threads, and how many."""
    return (_launch, torch.get_num_threads()) if _launch else (0, 1)


def call(name: str, dtype: torch.dtype | None, *words: int) -> None:
    assert library is not None
    if not library[name, dtype](PACKERS[len(words)](*words)):
        raise out_of_memory(name)


def out_of_memory(name: str) -> MemoryError:
    return MemoryError(
        f"The sparse kernel `{name}` ran out of working memory. Try a smaller batch or matrix."
    )
