"""The handlers of `Sparse`: a family of operations in a file, which registers them on import."""

from sparsemod._ops import (  # noqa: F401
    arithmetic,
    attention,
    autograd,
    convolution,
    decompositions,
    einsum,
    elementwise,
    graphs,
    indexing,
    inplace,
    matmul,
    metadata,
    movement,
    norms,
    recurrent,
    reduce,
    shapes,
    softmax,
    structure,
)
