"""How much of the memory's bandwidth a single token uses, since that is its limit."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from benchmarks import report
from benchmarks.jobs import pruned
from benchmarks.measure import time_in_turns
from sparsemod import Sparse

_SIZE = 2048
_BYTES = 200e6  # Far more than a cache holds.


def _row(density: float, dtype: torch.dtype) -> list[str]:
    first, x = Sparse(pruned(_SIZE, _SIZE, density, dtype)), torch.randn(1, _SIZE, dtype=dtype)
    F.linear(x, first)
    positions = first._pattern._caches.get("with_columns", first._pattern.rows())  # As it is read.
    each = first.values().nbytes + positions.data.nbytes
    layers = [Sparse(first.to_dense()) for _ in range(round(_BYTES / each))]
    plain = torch.ones(len(layers) * each // 4)
    calls = {"token": lambda: [F.linear(x, W) for W in layers], "sum": plain.sum}
    timings = time_in_turns(calls, "cpu", budget=1.0)
    ours, limit = (plain.nbytes / timings[name].seconds / 1e9 for name in calls)
    name = f"{1 - density:.0%} zeros, {str(dtype).removeprefix('torch.')}"
    return [name, f"{ours:.1f}", f"{limit:.1f}", f"{ours / limit:.0%}"]


def table() -> None:
    rows = (_row(d, dtype) for dtype in (torch.float32, torch.bfloat16) for d in (0.5, 0.2))
    report.table(["", "one token, GB/s", "`sum` of as many bytes, GB/s", "share"], rows)
