"""A sparse matrix as a first-class PyTorch parameter."""

from importlib import metadata as _metadata

from sparsemod import _extensions, _ops, _patches, distributed  # noqa: F401
from sparsemod._errors import (
    DeviceMismatchWarning,
    PatternMismatchError,
    UnregisteredSparseWarning,
)
from sparsemod._plot import spy
from sparsemod._pruning import (
    compact_state_dict,
    dense_state_dict,
    densify,
    prune_,
    rewire_,
    set_pattern_,
    sparsify,
)
from sparsemod._state import SparseBuffer, SparseParameter
from sparsemod._state.modules import find_unregistered, register_sparse
from sparsemod._tensor import Sparse

__all__ = [
    "DeviceMismatchWarning",
    "PatternMismatchError",
    "Sparse",
    "SparseBuffer",
    "SparseParameter",
    "UnregisteredSparseWarning",
    "compact_state_dict",
    "dense_state_dict",
    "densify",
    "find_unregistered",
    "prune_",
    "register_sparse",
    "rewire_",
    "set_pattern_",
    "sparsify",
    "spy",
]


try:
    __version__ = _metadata.version("sparsemod")
except _metadata.PackageNotFoundError:  # A checkout on the path, which was never installed.
    __version__ = "unknown"
