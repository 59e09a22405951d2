"""The handlers of `Sparse`, one family per module. Importing a module registers its handlers."""

from sparsemod.ops import (
    arithmetic,
    attention,
    autograd,
    compare,
    elementwise,
    foreach,
    index,
    inplace,
    matmul,
    metadata,
    movement,
    norms,
    reduce,
    softmax,
    storage,
    structure,
)

__all__ = [
    "arithmetic",
    "attention",
    "autograd",
    "compare",
    "elementwise",
    "foreach",
    "index",
    "inplace",
    "matmul",
    "metadata",
    "movement",
    "norms",
    "reduce",
    "softmax",
    "storage",
    "structure",
]
