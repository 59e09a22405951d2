"""What other libraries need in order to take sparse tensors, a library in a file."""

from sparsemod._extensions import (  # noqa: F401
    accelerate,
    peft,
    pyg,
    torch_sparse,
    transformers,
)
