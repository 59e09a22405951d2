"""Compiles what some products launch for the GPU architecture given, and prints a line for each."""

import itertools
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from sparsemod import _kernels
from sparsemod._kernels import backends
from sparsemod._pattern.core import compact
from tests.kernels.triton_setup import triton_on_cpu_tensors

CUOBJDUMP = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "cuobjdump"
seen = set()


def compile_only(kernel, grid, like, *arguments, warps):
    signature, constants, attributes = {}, {}, {}
    for at, (parameter, value) in enumerate(zip(kernel.params, arguments, strict=True)):
        is_number = type(value) is int
        if parameter.is_constexpr or value is None or (is_number and value == 1):
            signature[parameter.name], constants[parameter.name] = "constexpr", value
            continue
        signature[parameter.name] = mangle_type(value)
        if isinstance(value, torch.Tensor) or (is_number and value % 16 == 0):
            attributes[at,] = [["tt.divisibility", 16]]
    if (key := repr((kernel.__name__, signature, constants, attributes, warps))) in seen:
        return
    seen.add(key)
    source, target = ASTSource(kernel, signature, constants, attributes), int(sys.argv[1])
    options = {"num_warps": warps, "enable_fp_fusion": True}
    compiled = triton.compile(source, GPUTarget("cuda", target, 32), options)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([CUOBJDUMP, "-res-usage", file.name], text=True)
    atomics = len(re.findall(r"\b(?:atom|red)\.", compiled.asm["ptx"]))
    about = f"{like.dtype}{constants}".replace(" ", "")
    print(kernel.__name__, about, *re.findall(r"(?:REG|STACK):\d+", usage), f"atomics:{atomics}")


def launch_everything(dtype, width, tokens):
    mask = torch.rand(64, 4096) < 0.5
    bitmap = compact(mask.nonzero().t(), mask.shape)
    mask[1:] &= torch.rand(63, 4096) < 0.002
    graph = compact(mask.nonzero().t(), mask.shape)
    values, x, grad = (torch.ones(s, dtype=dtype) for s in (graph.nnz, (4096, width), (64, width)))
    for reduce in ("mean", "max"):
        _kernels.reduce_matmul(graph, values, x, reduce)
    backends.product(graph, values, x, -2, False)
    backends.sampled(graph, grad, x, -2)
    backends.gradients(graph, values, x, grad, -2, False)
    values = torch.ones(bitmap.nnz, dtype=dtype)
    for transpose, size in ((False, 4096), (True, 64)):
        backends.product(bitmap, values, torch.ones(tokens, size, dtype=dtype), -1, transpose)
    x, grad = (torch.ones(16, size, dtype=dtype) for size in (4096, 64))
    backends.product(bitmap, values, x, -1, False)
    backends.gradients(bitmap, values, x, grad, -1, False)


def launch_odd_sizes():
    """Triton makes a constant of a size of 1, and huge sizes bring indices in int64."""
    row = compact(torch.ones(1, 40_000).nonzero().t(), (1, 40_000))
    for tokens, (transpose, size) in itertools.product((1, 5), [(False, 40_000), (True, 1)]):
        backends.product(row, torch.ones(row.nnz), torch.ones(tokens, size), -1, transpose)
    huge = compact(torch.tensor([[0], [1 << 31]]), (1, (1 << 31) + 1))
    values, x = torch.ones(1).half(), torch.empty((1 << 31) + 1, 1, dtype=torch.float16)
    for reduce in ("mean", "max"):
        _kernels.reduce_matmul(huge, values, x, reduce)
    backends.sampled(huge, values[None], x, -2)


if __name__ == "__main__":
    with triton_on_cpu_tensors(compile_only):
        launch_everything(torch.bfloat16, 128, 1)
        launch_everything(torch.float32, 30, 4)
        launch_everything(torch.float16, 1, 3)
        launch_everything(torch.float64, 128, 4)
        launch_odd_sizes()
