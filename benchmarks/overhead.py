"""What the Python around the kernels costs, and the memory of a pattern."""

from __future__ import annotations

import torch
from torch import nn

from benchmarks.measure import Call, time_in_turns
from sparsemod import SparseParameter

_REPEATS = 100  # Single calls are too short for the clock.
_UNRECORDED = "The same without gradients"


def microseconds() -> dict[str, tuple[float, float]]:
    """The time of each call with a sparse parameter, and with a dense one."""
    dense = nn.Parameter(torch.eye(8))
    W, x = SparseParameter(dense), torch.randn(8, 4)

    def each(call: Call) -> Call:
        return lambda: sum(call() is None for _ in range(_REPEATS))

    calls = {
        "`W.grad`": lambda W: W.grad,
        "`W.shape`": lambda W: W.shape,
        "`W @ x`, 8 x 8, recorded by autograd": lambda W: W @ x,
        _UNRECORDED: lambda W: W @ x,
    }
    results = {}
    for name, call in calls.items():
        with torch.inference_mode(name == _UNRECORDED):
            pair = _in_turns(each(lambda call=call: call(W)), each(lambda call=call: call(dense)))
        results[name] = tuple(1e6 * seconds / _REPEATS for seconds in pair)
    for size in (100, 10_000):
        matrices = [SparseParameter(torch.ones(size // 10, 10)) for _ in range(100)]
        vectors = [nn.Parameter(torch.ones(size)) for _ in range(100)]
        pair = _in_turns(_adam_step(matrices), _adam_step(vectors))
        name = f"foreach Adam, 100 parameters of {size:,} entries"
        results[name] = tuple(1e6 * seconds for seconds in pair)
    return results


def _adam_step(parameters: list[nn.Parameter]) -> Call:
    for parameter in parameters:
        parameter.grad = torch.randn(parameter.shape)
    return torch.optim.Adam(parameters, foreach=True).step


def _in_turns(sparse: Call, dense: Call) -> tuple[float, float]:
    timings = time_in_turns({"sparse": sparse, "dense": dense}, "cpu", budget=1.0)
    return timings["sparse"].seconds, timings["dense"].seconds
