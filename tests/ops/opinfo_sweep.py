"""Runs PyTorch's own samples for each of its operators, with the first argument made sparse.

It needs a process of its own, since importing the samples changes PyTorch's global settings.
"""

import itertools
import json

import torch
from torch.testing import assert_close
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

from sparsemod import Sparse
from tests.helpers import densify

# Random, uninitialized, or with a free choice of signs.
HAVE_NO_ONE_ANSWER = set(
    """
    cauchy empty_like exponential geometric log_normal new_empty nn.functional.dropout
    nn.functional.rrelu normal pca_lowrank rand_like randint_like randn_like svd_lowrank uniform
    """.split()
)
MOST_SAMPLES = 60


def leaves(result):
    found = tree_leaves(tuple(result) if isinstance(result, tuple) else result)
    return [densify(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in found]


def results(op):
    """Ours and the dense one, for each sample that is not refused."""
    torch.manual_seed(0)
    for sample in itertools.islice(op.sample_inputs("cpu", torch.float64), MOST_SAMPLES):
        x = sample.input
        if not isinstance(x, torch.Tensor) or x.layout != torch.strided or not x.dim():
            continue
        x = x.where(torch.rand(x.shape) < 0.6, 0)
        try:
            actual = leaves(op(Sparse(x), *sample.args, **sample.kwargs))
        except (RuntimeError, ValueError, IndexError) as error:
            if f"`{op.name.rpartition('.')[2]}` does not cover" in str(error):
                return
            continue
        yield x, actual, leaves(op(x, *sample.args, **sample.kwargs))


def is_comparable(op):
    if op.name.startswith(("jiterator", "masked.")):  # For CUDA; with code for sparse layouts.
        return False
    return op.name not in HAVE_NO_ONE_ANSWER and op.supports_dtype(torch.float64, "cpu")


def main():
    dims, wrong = {}, {}
    for op in filter(is_comparable, op_db):
        for x, actual, expected in results(op):
            dims.setdefault(op.full_name, []).append(x.dim())
            try:
                assert_close(actual, expected, equal_nan=True)
            except AssertionError as error:
                wrong[op.full_name] = f"{tuple(x.shape)}: {error}"
    for_matrices = [name for name in dims if 2 in dims[name]]
    print(json.dumps({"answered": [*dims], "for_matrices": for_matrices, "wrong": wrong}))


if __name__ == "__main__":
    main()
