"""These tests need several devices, so tests/test_devices.py runs them in a process of their own.

To run them directly, set SPARSEMOD_TEST_DEVICES to `sim` or to `cuda`.
"""

import os

import pytest
import torch

from sparsemod.testing import simulate_devices
from sparsemod.testing._switch import using

KIND = os.environ.get("SPARSEMOD_TEST_DEVICES")
collect_ignore_glob = [] if KIND else ["test_*.py"]

if KIND == "sim":
    simulate_devices()


@pytest.fixture
def devices():
    """Four devices. Where there are fewer, they repeat."""
    count = torch.accelerator.device_count()
    return [torch.device(KIND, index % count) for index in range(4)]


@pytest.fixture
def device(devices):
    return devices[0]


@pytest.fixture
def cuda(device):
    if device.type != "cuda":
        pytest.skip("it needs a GPU")
    return device


@pytest.fixture(params=["triton", "portable"] if KIND == "cuda" else ["portable"])
def route(request):
    with using(request.param):
        yield request.param


@pytest.fixture
def ids(devices):
    """The `device_ids` for DataParallel."""
    if KIND == "sim" and torch.__version__ < "2.13":
        pytest.skip("DataParallel of this PyTorch needs CUDA")
    return list(dict.fromkeys(d.index for d in devices)) if len(set(devices)) > 1 else [0, 0]


@pytest.fixture
def simulated():
    if KIND != "sim":
        pytest.skip("only simulated devices count transfers")
