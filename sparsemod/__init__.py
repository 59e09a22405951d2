"""A sparse matrix as a first-class PyTorch parameter."""

from sparsemod import integrations as _integrations  # noqa: F401
from sparsemod import ops as _ops  # noqa: F401
from sparsemod.errors import DeviceMismatchWarning, PatternMismatchError, UnregisteredSparseWarning
from sparsemod.modules import find_unregistered, register_sparse
from sparsemod.parameter import SparseBuffer, SparseParameter
from sparsemod.tensor import Sparse

__all__ = [
    "DeviceMismatchWarning",
    "PatternMismatchError",
    "Sparse",
    "SparseBuffer",
    "SparseParameter",
    "UnregisteredSparseWarning",
    "find_unregistered",
    "register_sparse",
]
