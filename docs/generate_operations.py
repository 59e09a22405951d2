"""Prints docs/operations.md from the table of handlers. `make docs` runs this."""

import importlib
import textwrap

import torch

from sparsemod._errors import name_of
from sparsemod._ops import elementwise
from sparsemod._tensor.sparse import HANDLERS
from sparsemod.distributed import _collectives

INTRODUCTION = """\
# Operations

<!-- Generated from the table of handlers by `make docs`. -->

These take a sparse tensor, in whichever of `torch`, `Tensor`, `torch.nn.functional`, `torch.linalg`
and `torch.sparse` has the name. So do their aliases and Python operators. Others raise
`NotImplementedError`. They are differentiable where the dense ones are, and cost O(nnz), or a sort,
unless their result is dense. `abs(_)` stands for `abs` and `abs_`.
"""

# A family without a title continues the section before it.
FAMILIES = {
    "matmul": (
        "Products",
        "Either operand may be a sparse vector, matrix or batch, of floating, complex or integer "
        "values. Half precision accumulates in float32, and gradients of any order work. Sparse "
        "times sparse is sparse, as are `kron` and `outer`. Sparse times dense is dense, except "
        'that `einsum("bij,b->ij", B, c)` mixes a batch and stays sparse. `einsum` takes two '
        "operands. `torch.sparse.mm(W, x, reduce)` reduces over stored entries.",
    ),
    "einsum": ("", ""),
    "decompositions": ("Decompositions", ""),
    "convolution": ("Layers", "With sparse weights; attention with a sparse boolean mask."),
    "recurrent": ("", ""),
    "attention": ("", ""),
    "arithmetic": (
        "Arithmetic",
        "`*` and `/` by a number or a dense row, column or matrix stay sparse. Between sparse "
        "tensors, `+` and `-` take the union of the patterns, and `*` their intersection.",
    ),
    "elementwise": (
        "Elementwise",
        "Clamps, powers and thresholds must keep zero at zero. Comparisons and conditions are "
        "dense if they fill in zeros. Comparisons, extremes, `lerp` and logic are sparse between "
        "sparse tensors, and dense beside a dense matrix. `nonzero` leaves out stored zeros.",
    ),
    "reduce": (
        "Reductions",
        "Absent entries count as zeros, except in `torch.sparse.sum`. The result is dense, unless "
        "it keeps the last two sparse dimensions, or has several dimensions and more elements than "
        "both 2^24 and nnz. That of `topk` is always dense.",
    ),
    "norms": (
        "Norms and losses",
        "One side of a loss may be sparse, and both in `mse_loss`, `l1_loss`, `smooth_l1_loss` and "
        "`huber_loss`.",
    ),
    "softmax": ("Softmax", "As `torch.sparse.*` only, over the stored entries."),
    "indexing": (
        "Indexing",
        "By integers, slices, index tensors and masks. Rows, columns and chosen elements are "
        "dense, and larger results sparse. `W[key] = value` writes to stored entries. A matrix "
        "cannot be iterated or unbound.",
    ),
    "shapes": (
        "Shapes",
        "Results are sparse copies, but `cat` and `stack` with a dense tensor are dense.",
    ),
    "structure": ("Structure", "`pad` pads with zeros."),
    "inplace": (
        "In place only",
        "[Rule 2](guide.md#the-rules) applies. Most of these fill in zeros, and so take only a "
        "parameter, a buffer or a gradient. The `_foreach_*` functions behave like their single "
        "forms.",
    ),
    "movement": (
        "Moves, copies and conversions",
        "`zeros_like` and `empty_like` keep the pattern; the other `*_like` functions are dense.",
    ),
    "metadata": (
        "Attributes and autograd",
        "`is_cuda`, `is_leaf` and the like work too. The calls about raw memory, such as "
        "`data_ptr` and `nbytes`, describe the stored values.",
    ),
    "autograd": ("", ""),
    "collectives": ("Collectives", ""),
}

# Other names for functions that the page lists.
ALIASES = {
    *"absolute arccos arccosh arcsin arcsinh arctan arctanh clip concat concatenate divide".split(),
    *"fix ger greater greater_equal less less_equal moveaxis multiply ndimension negative".split(),
    *"nelement not_equal row_stack subtract swapaxes swapdims true_divide".split(),
}

# Their handlers exist only to explain a refusal.
REFUSED = {
    *({*elementwise.ZERO_FILLING} - {*elementwise.PREDICATES}),
    *(f"_foreach_{name}" for name in elementwise.ZERO_FILLING),
    *_collectives.POINT_TO_POINT,
    *"hardsigmoid log_sigmoid softplus stride".split(),
}


def registered_by(family):
    """Running a module again shows what it registers."""
    HANDLERS.clear()
    module = "distributed._collectives" if family == "collectives" else f"_ops.{family}"
    importlib.reload(importlib.import_module(f"sparsemod.{module}"))
    names = {name_of(func) for func in HANDLERS}
    for prefix in ("special_", "linalg_", "_sparse_", "sparse_sampled_"):
        kept = "sampled_" * ("sampled" in prefix)
        names = {kept + n.removeprefix(prefix) if n.startswith(prefix) else n for n in names}
    return names


def is_listed(name, title):
    is_question = name.startswith("is_") and title.startswith("Attributes")
    return not (name[0] == "_" or name in REFUSED or name.rstrip("_") in ALIASES or is_question)


def sections():
    """The note and the names under each title."""
    found = {}
    for family, (title, note) in FAMILIES.items():
        if title:
            current, found[title] = title, (note, set())
        found[current][1].update(n for n in registered_by(family) if is_listed(n, current))
    return found


def main():
    print(INTRODUCTION)
    found = sections()
    every = {name for _, names in found.values() for name in names}
    for title, (note, names) in found.items():
        listed = ", ".join(
            f"`{name}(_)`" if f"{name}_" in every else f"`{name}`"
            for name in sorted(names, key=lambda name: (name.lower(), name))
            if not (name.endswith("_") and name[:-1] in every)
        )
        for paragraph in filter(None, (f"## {title}", note, listed)):
            print(textwrap.fill(paragraph, 100), end="\n\n")
    print(f"Generated with PyTorch {torch.__version__.partition('+')[0]}.")


if __name__ == "__main__":
    main()
