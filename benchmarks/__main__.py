"""Time sparsemod against its peers, after checking every result, and print Markdown."""

from __future__ import annotations

import argparse
import collections
import itertools
import platform
import re
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from benchmarks import (
    bandwidth,
    distributed,
    jobs,
    layers,
    libraries,
    memory,
    models,
    overhead,
    report,
    sharded,
    systems,
    workloads,
)
from benchmarks.contest import Contest, compare, hold
from benchmarks.measure import time_in_turns
from sparsemod import _native
from sparsemod.testing import _speed
from sparsemod.testing._switch import using

_CPU_ONLY = (
    "models libraries jobs layers bandwidth memory overhead distributed sharded fsdp".split()
)
_ANYWHERE = "backends main shapes real scale density reductions".split()
SECTIONS = [*_CPU_ONLY[:6], *_ANYWHERE, *_CPU_ONLY[6:]]
_JOBS = {"models": models.JOBS, "libraries": libraries.JOBS, "jobs": jobs.JOBS}
_DENSITIES = (0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)


def contests(builders: workloads.Builders, device: str) -> dict[str, Contest]:
    makers = systems.PEERS | systems.our_paths(device)
    return {name: hold(build(device=device), makers) for name, build in builders.items()}


def density(device: str) -> None:
    """Where ``F.linear`` breaks even with a dense weight."""
    paths = systems.our_paths(device)
    ratios: dict[str, list[float]] = collections.defaultdict(list)
    for share in _DENSITIES:
        contest = hold(workloads.layer(share, device=device), {"dense": systems.dense} | paths, 0.7)
        for path in paths:
            ratios[f"{path}, training"].append(report.speedup(contest.step, path))
            ratios[f"{path}, inference"].append(report.speedup(contest.forward, path))
        if device == "cpu":
            timings = jobs.timed(jobs.decode(share), ("dense", jobs.OURS))
            ratios["one token"].append(timings["dense"].seconds / timings[jobs.OURS].seconds)
    rows = ([name, *(f"{ratio:.2f}x" for ratio in row)] for name, row in ratios.items())
    report.table(["density", *(f"{share:.0%}" for share in _DENSITIES)], rows)
    for name, row in ratios.items():
        ahead = _DENSITIES[: len(list(itertools.takewhile(lambda ratio: ratio >= 1, row)))]
        print(f"- {name}: ahead of dense up to a density of {max(ahead, default=0):.0%}")
    print()


def whole_jobs(builders: Mapping[str, Callable[[], jobs.Job]]) -> None:
    def row(name: str) -> list[str]:
        torch.manual_seed(0)
        timings = jobs.timed(builders[name]())
        ours = timings.pop(jobs.OURS)
        peers = sorted(timings, key=lambda peer: timings[peer].seconds)
        ratio = f"**{timings[peers[0]].seconds / ours.seconds:.2f}x**" if peers else "-"
        listed = ", ".join(f"{report.milliseconds(timings[peer])} ({peer})" for peer in peers)
        return [name, ratio, report.milliseconds(ours), listed or "none is installed"]

    report.table(["", "speed-up", "sparsemod, ms", "peers, ms"], map(row, builders))


def memory_figures() -> None:
    shares = (0.02, 0.1, 0.2, 0.5)
    rows = [
        [f"{name}, share of dense", *(f"{memory.share_of_dense(d, dtype):.2f}" for d in shares)]
        for name, dtype in {"bfloat16": torch.bfloat16, "float32": torch.float32}.items()
    ]
    trained = (f"{memory.trained_bytes_per_entry(share):.1f}" for share in shares)
    rows.append(["pattern in training, bytes an entry", *trained])
    report.table(["density", *(f"{share:.0%}" for share in shares)], rows)
    print(f"`W.T @ W`, 2,048 x 512 at 20%: a peak of {memory.gram_peak_bytes() / 1e6:.0f} MB\n")


@using("default")
def reductions(device: str) -> None:
    """``torch_sparse.matmul`` on our parameter, checked against it on a `SparseTensor`."""
    paths = systems.our_paths(device)

    def row(name: str, reduce: str) -> list[str]:
        workload = workloads.MAIN[name](device=device)
        makers = {"torch_sparse": systems.torch_sparse} | paths
        steps = {system: make(workload, reduce=reduce).step for system, make in makers.items()}
        for path in paths:
            compare(steps[path](), tuple(t.detach().cpu() for t in steps["torch_sparse"]()))
        timings = time_in_turns(steps, device)
        ratios = (f"{report.speedup(timings, path):.2f}x" for path in paths)
        return [f"{name}, {reduce}", report.milliseconds(timings["torch_sparse"]), *ratios]

    names = ("uniform", "graph", "cora")
    rows = (row(name, reduce) for name in names for reduce in ("mean", "min", "max"))
    try:
        report.table(["", "torch_sparse, ms", *paths], rows)
    except ImportError as error:
        print(f"\nLeft out: {error}. `make torch-sparse` builds it.\n")


def against_plain(results: dict[str, tuple[float, float]], unit: str) -> None:
    rows = ([name, f"{a:,.1f}", f"{b:,.1f}", f"{a / b:.2f}x"] for name, (a, b) in results.items())
    report.table(["", f"sparse, {unit}", f"plain, {unit}", "cost"], rows)


def hardware(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    name = names[0] if names else platform.machine()
    return f"{name}, {torch.get_num_threads()} threads, {_native.build} kernels"


_TABLES = {"layers": layers.tables, "bandwidth": bandwidth.table, "memory": memory_figures}


def run(section: str, device: str, chart: Path | None) -> None:
    if section == "main":
        results = contests(workloads.MAIN, device)
        report.summary(results)
        report.details(results)
        if chart:
            report.chart(results, hardware(device), chart.with_stem(f"{chart.stem}-{device}"))
    elif section == "backends":
        print(f"{_speed.report(torch.device(device))}\n")
    elif section == "overhead":
        against_plain(overhead.microseconds(), "µs")
    elif section in _JOBS:
        whole_jobs(_JOBS[section])
    elif section in _TABLES:
        _TABLES[section]()
    elif section == "distributed":
        against_plain(distributed.milliseconds((1_000_000, 10_000_000)), "ms")
    elif section in ("sharded", "fsdp"):
        (sharded.one_matrix if section == "sharded" else sharded.fsdp)()
    elif section in ("density", "reductions"):
        (density if section == "density" else reductions)(device)
    else:
        sets = {"shapes": workloads.OTHER_SHAPES, "real": workloads.REAL, "scale": workloads.SCALED}
        if sets[section]:
            report.summary(contests(sets[section], device))
        else:
            print(f"There are no Matrix Market files in {workloads.REAL_MATRICES}.\n")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"some of: {' '.join(SECTIONS)} (default: all)")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="(default: each that there is)")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--chart", type=Path, help="where to draw `main`; the device is appended")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"there is no section {unknown.pop()!r}; choose from {', '.join(SECTIONS)}")
    warnings.filterwarnings("ignore", "Sparse .* (beta|implicitly)")
    torch.set_num_threads(options.threads)
    present = ["cpu", *["cuda"] * torch.cuda.is_available()]
    for device in [options.device] if options.device else present:
        print(f"# {hardware(device)}; PyTorch {torch.__version__}\n")
        for section in options.sections or SECTIONS:
            if device == "cpu" or section not in _CPU_ONLY:
                print(f"## {section}\n", flush=True)
                run(section, device, options.chart)


if __name__ == "__main__":
    main()
