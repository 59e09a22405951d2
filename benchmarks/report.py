"""Contests as Markdown tables and as a chart."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path

from benchmarks.contest import Contest
from benchmarks.measure import Timing
from benchmarks.systems import PEERS

PATHS = ("portable", "native", "triton")
_COLOURS = {"portable": "#8fb8de", "native": "#1f5fa8", "triton": "#1f5fa8"}


def table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    header = list(header)
    print(f"| {' | '.join(header)} |\n|---|{'--:|' * (len(header) - 1)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    print()


def fastest_peer(timings: Mapping[str, Timing]) -> str:
    return min((name for name in timings if name in PEERS), key=lambda name: timings[name].seconds)


def speedup(timings: Mapping[str, Timing], path: str) -> float:
    return timings[fastest_peer(timings)].seconds / timings[path].seconds


def milliseconds(timing: Timing) -> str:
    """A star marks a time during which another process held a core."""
    time = 1e3 * timing.seconds
    return (f"{time:.3g}" if time < 100 else f"{time:,.0f}") + "*" * timing.is_disturbed


def paths_in(contests: Mapping[str, Contest]) -> list[str]:
    return [path for path in PATHS if all(path in each.step for each in contests.values())]


def summary(contests: Mapping[str, Contest]) -> None:
    """One line for each contest: the step, the forward pass alone, and memory."""
    paths = paths_in(contests)

    def row(name: str, contest: Contest) -> list[str]:
        step, peer = contest.step, fastest_peer(contest.step)
        leanest = min(peak for system, peak in contest.peak.items() if system in PEERS)
        return [
            name,
            f"{milliseconds(step[peer])} ({peer})",
            *(f"{milliseconds(step[path])} (**{speedup(step, path):.2f}x**)" for path in paths),
            " / ".join(f"{speedup(contest.forward, path):.2f}x" for path in paths),
            " / ".join(f"{peak / 1e6:.1f}" for peak in (leanest, *map(contest.peak.get, paths))),
        ]

    both = " / ".join(paths)
    header = ["", "fastest peer, ms", *(f"{path}, ms" for path in paths), f"forward: {both}"]
    table([*header, f"peak MB: leanest peer / {both}"], (row(*each) for each in contests.items()))


def details(contests: Mapping[str, Contest]) -> None:
    """The step of every system, and why a peer is missing."""
    rows = (
        [name, *(milliseconds(c.step[name]) if name in c.step else "-" for c in contests.values())]
        for name in (*PEERS, *paths_in(contests))
    )
    table(["step, ms", *contests], rows)
    for name, contest in contests.items():
        print(f"- {name}: {contest.description}")
        for peer, reason in contest.absent.items():
            print(f"  - without {peer}: {reason}")
    print()


def chart(contests: Mapping[str, Contest], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.6), layout="constrained")
    ax, paths = figure.subplots(), paths_in(contests)
    for at, name in enumerate(paths):
        places = [place + 0.4 * (at - (len(paths) - 1) / 2) for place in range(len(contests))]
        ratios = [speedup(contest.step, name) for contest in contests.values()]
        bars = ax.bar(places, ratios, 0.38, label=name, color=_COLOURS[name])
        ax.bar_label(bars, fmt="%.1fx", fontsize=9)
    ax.axhline(1, color="black", linewidth=1, linestyle="--", label="fastest peer")
    ax.set_xticks(range(len(contests)), contests)
    ax.set(ylabel="speed-up of a training step", title=title)
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(frameon=False)
    figure.savefig(path, dpi=110)
