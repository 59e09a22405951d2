"""PyTorch's machinery, a piece in a file."""

import importlib

import torch

from sparsemod.integrations.pytorch import (  # noqa: F401
    collation,
    compiled_handlers,
    compiler,
    custom_functions,
    data_parallel,
    dynamic_nnz,
    exporting,
    func_transforms,
    gradcheck,
    initializers,
    multiprocessing,
    optimizers,
    registration,
    saved_tensors,
    state_dict,
    torchscript,
)

if torch.distributed.is_available():
    from sparsemod.integrations.pytorch import (  # noqa: F401
        collectives,
        ddp,
        distributed_checkpoint,
        dtensor,
        fsdp,
    )


def _has_rpc() -> bool:
    """Some builds lack it, and PyTorch is going to remove it."""
    try:
        return bool(importlib.import_module("torch.distributed.rpc").is_available())
    except ImportError:
        return False


if torch.distributed.is_available() and _has_rpc():
    from sparsemod.integrations.pytorch import distributed_optimizer, rpc  # noqa: F401
