import contextlib

import pytest

from sparsemod import _native
from tests.kernels.triton_setup import triton_on_cpu_tensors


def _backend(request, monkeypatch):
    if request.param == "portable":
        monkeypatch.setattr(_native, "library", None)
    elif request.param == "native" and _native.library is None:
        pytest.skip("the native kernels are not built, or are turned off")
    with triton_on_cpu_tensors() if request.param == "triton" else contextlib.nullcontext():
        yield request.param


ON_CPU = ["portable", "native"]


@pytest.fixture(params=[*ON_CPU, pytest.param("triton", marks=pytest.mark.triton)])
def backend(request, monkeypatch):
    yield from _backend(request, monkeypatch)


@pytest.fixture(params=ON_CPU)
def cpu_backend(request, monkeypatch):
    """For sizes that Triton's interpreter would take minutes over."""
    yield from _backend(request, monkeypatch)
