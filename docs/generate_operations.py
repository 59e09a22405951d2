"""Prints docs/operations.md from the table of handlers. `make docs` runs this."""

import importlib
import textwrap

import torch

from sparsemod.errors import name_of
from sparsemod.integrations.pytorch import collectives
from sparsemod.tensor import pointwise
from sparsemod.tensor.table import HANDLERS

INTRODUCTION = """\
# Operations

<!-- Generated from the table of handlers by `make docs`. -->

These are the functions, methods and attributes that take a sparse tensor, under whichever of
`torch`, `Tensor`, `torch.nn.functional`, `torch.linalg` and `torch.sparse` has the name. Any other
raises `NotImplementedError`. They follow [the rules](guide.md#the-rules), are differentiable where
the dense ones are, and cost O(nnz), or a sort of the entries, unless their result is dense.
[The reference](reference.md) has the methods that `Sparse` adds.
"""

FAMILIES = {
    "matmul": (
        "Products",
        "Either operand, or both, may be a sparse vector, matrix or batch. Sparse times sparse is "
        "sparse, unless it is a number. `torch.sparse.mm(W, x, reduce)` takes sum, mean, amin and "
        "amax over the stored entries of a matrix.",
    ),
    "tensor_products": (
        "Other products",
        "`kron` and `outer` are sparse, and leave out the zeros of a dense factor that needs no "
        "gradient.",
    ),
    "einsum": ("Einsum", "Of two operands, where it amounts to a product."),
    "decompositions": ("Decompositions", "They only multiply by the matrix. Results are dense."),
    "convolution": ("Convolutions", "With a sparse weight."),
    "recurrent": ("Recurrent layers", "With sparse weights."),
    "attention": ("Attention", "With sparse projection weights."),
    "arithmetic": (
        "Arithmetic",
        "`*` and `/` by a number, a row, a column or a dense matrix stay sparse. `+` and `-` with "
        "a sparse tensor take the union of the patterns, and `*` their intersection. `+` and `-` "
        "with a dense matrix are dense.",
    ),
    "elementwise": (
        "Elementwise",
        "Clamps, powers and thresholds take the arguments that keep zero at zero. Comparisons and "
        "other masks are dense if they are true at a zero. Comparisons, extremes, clamps, `lerp` "
        "and logic also take tensors: they are sparse between sparse ones, and dense beside a "
        "dense one of the whole shape.",
    ),
    "masking": (
        "Conditions",
        "The condition may be sparse too. The result is sparse if it is zero wherever no operand "
        "has an entry, as in `where(W > 0, x, 0)`, and else dense. `nonzero` leaves out stored "
        "zeros.",
    ),
    "reduce": (
        "Reductions",
        "Along any dimensions. Absent entries count as zeros, except in `torch.sparse.sum`. The "
        "result is dense, unless it keeps the last two sparse dimensions, as a sum over a batch "
        "does, or has several dimensions and more elements than both 2^24 and nnz.",
    ),
    "ranking": (
        "Extremes",
        "Absent zeros take part. Results are as for reductions; those of `topk` are always dense. "
        "As for dense tensors, it is open which of several equal elements `topk` picks.",
    ),
    "losses": (
        "Losses",
        "A sparse target, or prediction, beside a dense tensor that is as large. `mse_loss`, "
        "`l1_loss`, `smooth_l1_loss` and `huber_loss` also compare two sparse tensors, in O(nnz).",
    ),
    "norms": ("Norms", ""),
    "softmax": ("Softmax", "As `torch.sparse.*` only, over the stored entries of a row or column."),
    "index": (
        "Indexing",
        "By integers, slices, index tensors and masks, which may be sparse. A row, a column or "
        "chosen elements are dense, and all that is larger is sparse. Results are copies. `unbind` "
        "takes a batch apart, but not a matrix.",
    ),
    "assignment": (
        "Assignment",
        "`W[key] = value` writes to stored entries. Elsewhere, the value must be zero.",
    ),
    "shapes": (
        "Shapes",
        "For any number of dimensions. Results are read-only.",
    ),
    "joining": (
        "Joining and repeating",
        "All are sparse, except `cat` and `stack` with a dense tensor. A `DataLoader` stacks "
        "sparse samples by default.",
    ),
    "structure": ("Structure", "`pad` pads with zeros."),
    "compare": ("Comparison", "`torch.testing.assert_close` works too."),
    "inplace": (
        "In place",
        "On a parameter, a buffer or a gradient, these act as under a mask, and `nn.init` does so "
        "through them. On any other tensor they raise if they would fill in zeros.",
    ),
    "foreach": ("Lists and fused optimizers", ""),
    "movement": (
        "Moves, copies and conversions",
        "Indices follow the values, and are never cast. `zeros_like` and `empty_like` keep the "
        "pattern; the `*_like` functions that fill in zeros are dense.",
    ),
    "metadata": ("Attributes", "These describe the matrix."),
    "storage": ("Raw memory", "These are about the memory of the stored values."),
    "gradients": ("Autograd", "A gradient is a sparse tensor with the pattern of its tensor."),
    "collectives": ("Collectives", "They move the values, after comparing the ranks' patterns."),
}

# Their handlers exist only to explain a refusal.
REFUSED = {
    *({*pointwise.ZERO_FILLING} - {*pointwise.PREDICATES}),
    *(f"_foreach_{name}" for name in pointwise.ZERO_FILLING),
    *collectives.POINT_TO_POINT,
    *"hardsigmoid log_sigmoid softplus stride".split(),
}


def registered_by(family):
    """Running a module again shows what it registers."""
    HANDLERS.clear()
    package = "integrations.pytorch" if family == "collectives" else "ops"
    importlib.reload(importlib.import_module(f"sparsemod.{package}.{family}"))
    names = {name_of(func) for func in HANDLERS}
    for prefix in ("special_", "linalg_", "_sparse_", "sparse_sampled_"):
        kept = "sampled_" * ("sampled" in prefix)
        names = {kept + n.removeprefix(prefix) if n.startswith(prefix) else n for n in names}
    return names


def section(title, note, names):
    listed = ", ".join(f"`{name}`" for name in sorted(names, key=lambda n: (n.strip("_"), n)))
    for paragraph in filter(None, (f"## {title}", note, listed)):
        print(textwrap.fill(paragraph, 100), end="\n\n")


def main():
    print(INTRODUCTION)
    refused = set()
    for family, (title, note) in FAMILIES.items():
        names = registered_by(family)
        refused |= names & REFUSED
        section(title, note, names - REFUSED)
    note = "Most of these would fill in the zeros. Write `W.with_values(W.values().exp())`."
    section("Refused, with a way out", note, {n for n in refused if not n.startswith("_foreach")})
    print(f"Generated with PyTorch {torch.__version__.partition('+')[0]}.")


if __name__ == "__main__":
    main()
