"""Sparse tensors as the state of a model: parameters and buffers, and what trains them."""

from sparsemod._state import change, steps  # noqa: F401
from sparsemod._state.parameter import SparseBuffer, SparseParameter

__all__ = ["SparseBuffer", "SparseParameter"]
