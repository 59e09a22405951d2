"""Where sparse tensors meet PyTorch's machinery. Importing a module installs its hooks."""

from sparsemod.integrations import checkpoints, data_parallel, optim, torch_sparse

__all__ = ["checkpoints", "data_parallel", "optim", "torch_sparse"]
