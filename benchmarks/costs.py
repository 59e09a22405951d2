"""Measure the costs by which a product picks its way, for `sparsemod/_kernels/costs.py`.

Each way is timed on pruned layers of several densities and batches, and a `Cost` is fitted to it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from scipy.optimize import nnls

from benchmarks.jobs import pruned
from benchmarks.measure import time_in_turns
from sparsemod import Sparse, _native
from sparsemod._kernels.costs import Cost, Costs
from sparsemod._kernels.native import sweeps
from sparsemod._kernels.portable import dense
from sparsemod._pattern.core import new_transpose

SIZE = 1536
DENSITIES = (0.08, 0.2, 0.4, 0.7)
BATCHES = (1, 2, 4, 8, 16, 64, 256)
MOST_FEW_TOKENS = 16


def ways(matrix: Sparse, trained: Sparse, tokens: int) -> dict[str, Callable[[], object]]:
    """For each field of `Costs`, the call that it stands for."""
    pattern, kept, values = matrix._pattern, trained._pattern, matrix.values()
    x, extent, shape = torch.randn(tokens, SIZE), (tokens, 1), [tokens, SIZE]

    def on_bitmap(name: str, transpose: bool) -> Callable[[], object]:
        kind = pattern, (x.dtype, x.dtype), extent, transpose, shape
        return partial(sweeps.prepared_on_bitmap(name, *kind), values, x)

    if tokens == 1:
        return {
            "one_token": on_bitmap("few_tokens", False),
            "matvec": partial(
                sweeps.prepared_product(kept, x.dtype, extent, False, shape), values, x
            ),
            "decoding": partial(sweeps.columns_of_bitmap, pattern),
            "transposing": partial(new_transpose, pattern),
        }
    calls = {
        "dense": partial(dense.product, pattern, values, x, extent, False, shape),
        "tiles": on_bitmap("tiles", False),
        "tiles_transposed": on_bitmap("tiles", True),
        "sweep": partial(sweeps.product, kept, values, x, extent, False, shape),
        "sweep_transposed": partial(sweeps.product, kept, values, x, extent, True, shape),
        "sweep_for_gradients": partial(sweeps.gradients, kept, values, x, x, extent, False),
    }
    if tokens <= MOST_FEW_TOKENS:
        calls["few_tokens"] = on_bitmap("few_tokens", False)
        calls["few_tokens_transposed"] = on_bitmap("few_tokens", True)
    return calls


def fitted(samples: list[tuple[float, int, float]]) -> Cost:
    """The cost with the least relative error. Without several batches, it has two terms."""
    density, tokens, nanoseconds = np.array(samples).T
    factors = np.stack([density**0, density, tokens, density * tokens], 1)[
        :, : 4 if tokens.max() > 1 else 2
    ]
    solution, _ = nnls(factors / nanoseconds[:, None], np.ones(len(samples)))
    return Cost(*(float(f"{each:.2g}") for each in solution))


def main() -> None:
    torch.set_num_threads(2)
    samples: dict[str, list[tuple[float, int, float]]] = {name: [] for name in Costs._fields}
    for density, tokens in itertools.product(DENSITIES, BATCHES):
        weight = pruned(SIZE, SIZE, density)
        matrix, trained = Sparse(weight), Sparse(weight)
        sweeps.with_columns(trained._pattern, is_training=True)
        for name, timing in time_in_turns(ways(matrix, trained, tokens), "cpu", budget=0.1).items():
            samples[name].append((density, tokens, timing.seconds * 1e9 / SIZE**2))
    print(f"_{_native.build.upper()} = Costs(")
    for name, found in samples.items():
        print(f"    {name}=Cost{tuple(fitted(found))},")
    print(")")


if __name__ == "__main__":
    main()
