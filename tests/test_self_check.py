"""`python -m sparsemod check`."""

import re

import pytest

from tests.helpers import run_python

WITH_PRELUDE = """
import runpy, sys, torch, sparsemod
{}
sys.argv = ["sparsemod", "check"]
try:
    runpy.run_module("sparsemod", run_name="__main__")
except SystemExit as exit:
    print("exit status", exit.code)
"""
BROKEN = """
from sparsemod._kernels import backends
def off_by_one(*args, gradients=backends.gradients):
    of_values, of_x = gradients(*args)
    return of_values.roll(1), of_x
backends.gradients = off_by_one
del torch.nn.init._no_grad_trunc_normal_
"""


def lines(outcome, output):
    return re.findall(rf"^{outcome} +(.*)", output, re.MULTILINE)


def test_passes_without_any_extra():
    hidden = "sys.modules.update(dict.fromkeys(['scipy', 'matplotlib', 'ninja', 'torch_sparse']))"
    output = run_python("-c", WITH_PRELUDE.format(hidden), CUDA_VISIBLE_DEVICES="")
    assert output.endswith("exit status 0\n") and "CPU backend: " in output, output
    assert "DDP over gloo: 2 rank(s)" in lines("passed", output)
    assert sum("over gloo" in line for line in lines("passed", output)) == 5
    assert "DDP over NCCL: it needs a GPU" in lines("skipped", output)


@pytest.mark.slow
def test_speed_report():
    output = run_python("-m", "sparsemod", "check", "--speed", CUDA_VISIBLE_DEVICES="")
    assert re.search(r"^\| 1 token\(s\), 80% zeros( \| [\d,]+){2}", output, re.MULTILINE)
    assert "differs" not in output


@pytest.mark.slow
def test_broken_kernel_and_missing_wrap_fail_it():
    output = run_python("-c", WITH_PRELUDE.format(BROKEN), CUDA_VISIBLE_DEVICES="")
    assert output.endswith("exit status 1\n")
    wraps, products, *_ = lines("failed", output)
    assert "_no_grad_trunc_normal_" in wraps
    assert re.match(
        r"products and gradients on cpu, \w+: AssertionError: in torch.float32", products
    )


WITHOUT_RPC = """
import sys, torch
# These are PyTorch's own users of RPC, which it will have to free from it.
import torch._dynamo, torch.distributed.checkpoint, torch.distributed.fsdp, torch.distributed.optim
sys.modules.update({name: None for name in sys.modules if name.startswith("torch.distributed.rpc")})
del torch.distributed.rpc, torch.jit.export, torch.jit.ignore
"""


@pytest.mark.slow
def test_passes_once_pytorch_has_removed_rpc():
    output = run_python("-c", WITHOUT_RPC + WITH_PRELUDE.format(""), CUDA_VISIBLE_DEVICES="")
    assert output.endswith("exit status 0\n"), output
