"""Where convolutions and recurrent layers break even with dense ones."""

from __future__ import annotations

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks import report
from benchmarks.jobs import OURS, Job, inference, pruned, timed, training
from benchmarks.models import twins
from sparsemod import SparseParameter

_DENSITIES = (0.02, 0.1, 0.2, 0.3, 0.5, 0.9)

# The shapes of the weight and of x, and whether it is a step of training.
_CONVOLUTIONS = {
    "3 x 3, 256 channels of 14 x 14: training, batch 32": ((256, 256, 3), (32, 256, 14), True),
    "The same: inference, batch 1": ((256, 256, 3), (1, 256, 14), False),
    "3 x 3, 16 channels of 32 x 32: training, batch 32": ((16, 16, 3), (32, 16, 32), True),
    "1 x 1, 256 to 1,024 of 14 x 14: training, batch 16": ((1024, 256, 1), (16, 256, 14), True),
    "Depthwise 3 x 3, 128 of 28 x 28: training, batch 16": ((128, 1, 3), (16, 128, 28), True),
}


def _convolution(
    density: float, weight: tuple[int, int, int], images: tuple[int, int, int], is_training: bool
) -> Job:
    (outputs, inputs, taps), x = weight, torch.randn(*images, images[-1])
    dense = pruned(outputs, inputs * taps**2, density).view(*weight, taps)
    job = {}
    for name, W in {OURS: SparseParameter(dense), "dense": dense.requires_grad_()}.items():
        layer = partial(F.conv2d, weight=W, padding=taps // 2, groups=images[1] // inputs)
        job[name] = training(layer, x, W) if is_training else inference(layer, x)
    return job


def _speedup(job: Job) -> str:
    timings = timed(job, budget=0.5)
    return f"{timings['dense'].seconds / timings[OURS].seconds:.2f}x"


def tables() -> None:
    rows = (
        [name, *(_speedup(_convolution(density, *kind)) for density in _DENSITIES)]
        for name, kind in _CONVOLUTIONS.items()
    )
    report.table(["density", *(f"{density:.0%}" for density in _DENSITIES)], rows)
    sizes = [(width, density) for width in (64, 256, 512) for density in (0.1, 0.5)]
    rows = (
        [
            kind.__name__,
            *(_speedup(twins(kind(n, n), 1 - d, torch.randn(35, 32, n))) for n, d in sizes),
        ]
        for kind in (nn.LSTM, nn.GRU)
    )
    report.table(["width, density", *(f"{n}, {d:.0%}" for n, d in sizes)], rows)
