import functools
import gc
import importlib
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from sparsemod import _native

RPC = "torch.distributed.rpc"
SLOWEST = {"test_docs", "test_examples", "test_packaging", "test_self_check", "test_wraps"}

if not torch.cuda.is_available():  # Triton reads this when it is imported.
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@functools.cache
def torch_sparse_problem():
    try:
        importlib.import_module("torch_sparse")
    except (ImportError, OSError) as error:
        return f"torch-sparse is not usable ({error}): `make torch-sparse` builds it"
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("torchscript") and not hasattr(torch.jit, "script"):
        pytest.skip("this PyTorch has no torch.jit.script")
    if item.get_closest_marker("rpc") and not pytest.importorskip(RPC).is_available():
        pytest.skip("this PyTorch has no RPC")
    if item.get_closest_marker("torch_sparse") and torch_sparse_problem():
        required = os.environ.get("SPARSEMOD_REQUIRE_TORCH_SPARSE")
        (pytest.fail if required else pytest.skip)(torch_sparse_problem())


def pytest_collection_modifyitems(items):
    """The slowest files start first, so that no worker is left with one of them at the end."""
    items.sort(key=lambda item: item.path.stem not in SLOWEST)


@pytest.fixture(autouse=True, scope="module")
def small_heap():
    """Accelerate collects garbage after each tensor. Spare it all that has been imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session", params=_native.runnable())
def build(request):
    """Each build of the native kernels that this processor can run."""
    return _native.load(request.param) or pytest.skip(f"no {request.param} build is installed")
