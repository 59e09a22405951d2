"""Runs tests/devices. Simulating devices is for the life of a process, so each run gets its own."""

import pytest
import torch

from tests.helpers import run_python

SUITE = "-m", "pytest", "tests/devices", "-q", "-p", "no:cacheprovider"


def test_on_simulated_devices():
    assert " passed" in run_python(*SUITE, SPARSEMOD_TEST_DEVICES="sim", CUDA_VISIBLE_DEVICES="")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_on_cuda():
    assert " passed" in run_python(*SUITE, SPARSEMOD_TEST_DEVICES="cuda")
