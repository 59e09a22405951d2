"""One workload, several systems: check each against float64, then measure those that pass."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from benchmarks.measure import Timing, peak_bytes, time_in_turns, time_once
from benchmarks.systems import PEERS, System, Unfit
from benchmarks.workloads import Workload
from sparsemod.testing._switch import using

TOLERANCE = 2e-5  # Of the largest element of the answer.
_OUT_OF_THE_RUNNING = 2.5  # A peer this much slower than the fastest is timed only briefly.


@dataclass
class Contest:
    description: str
    step: dict[str, Timing] = field(default_factory=dict)
    forward: dict[str, Timing] = field(default_factory=dict)
    peak: dict[str, float] = field(default_factory=dict)
    absent: dict[str, str] = field(default_factory=dict)  # The reason, by system.


@using("default")  # Our systems switch the backend, and what follows must not inherit that.
def hold(
    workload: Workload, makers: Mapping[str, Callable[[Workload], System]], budget: float = 3.0
) -> Contest:
    contest, systems = Contest(workload.describe()), {}
    for name, make in makers.items():
        try:
            system = make(workload)
            check(system)
        except (Unfit, ImportError, OSError, RuntimeError) as error:
            if name not in PEERS:
                raise
            contest.absent[name] = str(error).splitlines()[0]
        else:
            systems[name] = system
            contest.peak[name] = peak_bytes(system.step, workload.device)

    for mode, share in (("step", 1.0), ("forward", 0.4)):
        calls = {name: getattr(system, mode) for name, system in systems.items()}
        brief = {name: _briefly(call, workload.device) for name, call in calls.items()}
        limit = _OUT_OF_THE_RUNNING * min((brief[n] for n in brief if n in PEERS), default=math.inf)
        finalists = {n: call for n, call in calls.items() if n not in PEERS or brief[n] < limit}
        timings = {name: Timing(seconds, False) for name, seconds in brief.items()}
        setattr(contest, mode, timings | time_in_turns(finalists, workload.device, budget * share))
    return contest


def check(system: System) -> None:
    workload = system.workload
    result, grad_weight, grad_x = system.step()
    if not result.is_contiguous():
        raise RuntimeError("its result is not contiguous")
    got = result, _at_entries(grad_weight, workload), grad_x, system.forward()
    compare(got, (*workload.answers, workload.answers[0]))


def compare(got: tuple[Tensor, ...], answers: tuple[Tensor, ...]) -> None:
    for tensor, answer in zip(got, answers, strict=True):
        if tensor.shape != answer.shape:
            raise RuntimeError(f"wrong shape: {tuple(tensor.shape)}")
        error = torch.dist(tensor.detach().cpu(), answer.float(), math.inf) / answer.abs().max()
        if not error < TOLERANCE:
            raise RuntimeError(f"wrong result: off by {error:.0e} of the largest element")


def _briefly(call: Callable[[], object], device: str) -> float:
    times = [time_once(call, device)]
    while sum(times) < 0.1 and len(times) < 20:
        times.append(time_once(call, device))
    return min(times)


def _at_entries(grad: Tensor, workload: Workload) -> Tensor:
    if grad.layout != torch.strided:
        return (grad.coalesce() if grad.is_sparse else grad).values()
    return grad if grad.dim() == 1 else grad[workload.rows, workload.columns]
