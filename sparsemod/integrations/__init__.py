"""Where sparse tensors meet PyTorch's machinery. Importing a module installs its hooks."""

from sparsemod.integrations import (  # noqa: F401
    autograd,
    checkpoints,
    compile,
    data_parallel,
    distributed,
    functional,
    functions,
    guards,
    optim,
    processes,
    torch_sparse,
)
