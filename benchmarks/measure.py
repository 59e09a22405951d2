"""A timer that is fair on a shared machine, and a gauge of peak memory."""

from __future__ import annotations

import ctypes
import gc
import math
import random
import re
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

Call = Callable[[], object]

_TURN_SECONDS = 0.03
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 15


@dataclass
class Timing:
    seconds: float
    is_disturbed: bool


def time_in_turns(calls: Mapping[str, Call], device: str, budget: float = 3.0) -> dict[str, Timing]:
    """The median time of each call, within about `budget` seconds.

    Calls take short turns in shuffled order, so that drift hits all alike. A turn during which
    another process held a core does not count, unless a call never gets a better one.
    """
    clean: dict[str, list[float]] = {name: [] for name in calls}
    every: dict[str, list[float]] = {name: [] for name in calls}
    order, start = random.Random(0), time.perf_counter()
    gc.collect()
    gc.disable()
    try:
        for done in range(3 * _MOST_ROUNDS):
            spent = (time.perf_counter() - start) / budget
            enough = _MOST_ROUNDS if spent < 1 else _FEWEST_ROUNDS
            waiting = [name for name in calls if len(clean[name]) < enough]
            if not waiting or (spent > 3 and done >= _FEWEST_ROUNDS):
                break
            for name in order.sample(waiting, len(waiting)):
                seconds, is_disturbed = _turn(calls[name], device)
                every[name].append(seconds)
                if not is_disturbed:
                    clean[name].append(seconds)
    finally:
        gc.enable()
    return {n: Timing(statistics.median(clean[n] or every[n]), not clean[n]) for n in calls}


def time_once(call: Call, device: str) -> float:
    start = time.perf_counter()
    call()
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def peak_bytes(call: Call, device: str) -> float:
    """How far memory rises during `call`. On the CPU that takes Linux and glibc; else it is NaN."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    try:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # Lowers the high-water mark to the present.
    except (AttributeError, OSError, TypeError):
        return math.nan
    before = _status_bytes("VmRSS")
    held = call()
    peak = _status_bytes("VmHWM")
    del held
    return peak - before


def _turn(call: Call, device: str) -> tuple[float, bool]:
    time_once(call, device)  # Training repeats a step, so caches and the allocator are warm.
    waited, times = _seconds_without_a_core(), []
    while sum(times) < _TURN_SECONDS and len(times) < 200:
        times.append(time_once(call, device))
    return statistics.median(times), _seconds_without_a_core() - waited > sum(times) / 20


def _seconds_without_a_core() -> float:
    """How long this process's threads have been ready to run but kept waiting; 0 if unknown."""
    try:
        files = Path("/proc/self/task").glob("*/schedstat")
        return 1e-9 * sum(int(file.read_text().split()[1]) for file in files)
    except OSError:
        return 0.0


def _status_bytes(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", status)[0])
