"""Where sparse tensors meet PyTorch's machinery. Importing a module installs its hooks."""

from sparsemod.integrations import autograd, compile, functional, guards, checkpoints, data_parallel, optim, torch_sparse

__all__ = ["autograd", "checkpoints", "compile", "functional", "guards", "data_parallel", "optim", "torch_sparse"]
