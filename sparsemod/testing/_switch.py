"""Holding the whole process to one backend, so that each can be checked and timed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from sparsemod import _native
from sparsemod._kernels import triton

_LIBRARY, _DTYPES, _DEVICE_TYPES = _native.library, triton.PREFERRED_DTYPES, triton.DEVICE_TYPES


def backends_of(device: torch.device) -> list[str]:
    """Those that work on `device`, our own first."""
    device = torch.empty(0, device=device).device  # With its index.
    if device.type in _DEVICE_TYPES and triton.works(device, torch.float16):
        return ["triton", "portable"]
    return ["native", "portable"] if device.type == "cpu" and _LIBRARY else ["portable"]


def switch_to(backend: str) -> None:
    """Send to `backend` all that it covers. "default" goes back to the usual choice."""
    _native.library = None if backend == "portable" else _LIBRARY
    triton.DEVICE_TYPES = set() if backend == "portable" else _DEVICE_TYPES
    triton.PREFERRED_DTYPES = _native.DTYPES if backend == "triton" else _DTYPES


@contextlib.contextmanager
def using(backend: str) -> Iterator[None]:
    switch_to(backend)
    try:
        yield
    finally:
        switch_to("default")
