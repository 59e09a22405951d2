"""What each way to a product costs on a CPU. ``python -m benchmarks.costs`` measures a set."""

from __future__ import annotations

from typing import NamedTuple

from sparsemod import _native


class Cost(NamedTuple):
    """In nanoseconds, with two threads in float32. Only the ratios within one set matter."""

    position: float = 0
    entry: float = 0
    position_and_token: float = 0
    entry_and_token: float = 0

    def of(self, density: float, tokens: int) -> float:
        """For each position of the matrix."""
        once = self.position + density * self.entry
        return once + tokens * (self.position_and_token + density * self.entry_and_token)


class Costs(NamedTuple):
    dense: Cost
    one_token: Cost  # From a bitmap.
    matvec: Cost  # The same from its columns.
    few_tokens: Cost
    few_tokens_transposed: Cost
    tiles: Cost
    tiles_transposed: Cost
    sweep: Cost
    sweep_transposed: Cost  # With any transposed pattern kept.
    sweep_for_gradients: Cost
    decoding: Cost  # Of a bitmap that keeps no columns, before a sweep.
    transposing: Cost  # Likewise.


# On an AMD EPYC (Zen 3).
_AVX2 = Costs(
    dense=Cost(0.38, 0.2, 0.012, 0.0029),
    one_token=Cost(0.089, 0.049),
    matvec=Cost(0.00072, 0.31),
    few_tokens=Cost(0.017, 0.0, 0.021, 0.0071),
    few_tokens_transposed=Cost(0.017, 0.0, 0.021, 0.0071),  # Taken to be the same.
    tiles=Cost(0.049, 0.65, 0.00026, 0.011),
    tiles_transposed=Cost(0.058, 0.57, 0.00024, 0.024),
    sweep=Cost(0.0, 0.55, 0.0, 0.027),
    sweep_transposed=Cost(0.0077, 0.74, 0.0, 0.035),
    sweep_for_gradients=Cost(0.0, 1.0, 0.0, 0.054),
    decoding=Cost(0.06, 0.51, 0, 0),
    transposing=Cost(0.0, 6.8, 0, 0),
)

# On an AMD EPYC (Zen 5). There MKL takes 0.01 for each position and token of `dense`. The figure
# here is oneDNN's, which convolutions get, and which stands for MKL on Intel's processors too.
_AVX512 = Costs(
    dense=Cost(0.46, 0.011, 0.0043),
    one_token=Cost(0.02, 0.0062),
    matvec=Cost(0.0033, 0.11),
    few_tokens=Cost(0.0094, 0.0022, 0.006, 0.0013),
    few_tokens_transposed=Cost(0.0063, 0.021, 0.012, 0.00016),
    tiles=Cost(0.03, 0.35, 0.00035, 0.0023),
    tiles_transposed=Cost(0.048, 0.23, 0.00026, 0.0075),
    sweep=Cost(0.00074, 0.42, 0.0, 0.011),
    sweep_transposed=Cost(0.022, 0.28, 0.0, 0.013),
    sweep_for_gradients=Cost(0.042, 1.2, 0.0, 0.018),
    decoding=Cost(0.033, 0.27),
    transposing=Cost(0.22, 0.93),
)


def _expanding_slower(factor: int) -> Costs:
    ways = {name: cost for name, cost in _AVX2._asdict().items() if "token" in name}
    return _AVX2._replace(**{name: Cost(*(factor * term for term in ways[name])) for name in ways})


# Estimates: NEON's vectors are half as wide, and "generic" expands a bitmap lane by lane.
_BY_BUILD = {"avx512": _AVX512, "neon": _expanding_slower(2), "generic": _expanding_slower(6)}


def current() -> Costs:
    return _BY_BUILD.get(_native.build, _AVX2)
