"""From a pruned dense model to a sparse one, and back."""

from sparsemod.pruning.conversion import densify, sparsify
from sparsemod.pruning.state_dicts import compact_state_dict, dense_state_dict

__all__ = [
    "compact_state_dict",
    "dense_state_dict",
    "densify",
    "sparsify",
]
