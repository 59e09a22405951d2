"""Making a model sparse and dense again, and changing its patterns while it trains."""

from sparsemod._pruning.conversion import densify, sparsify
from sparsemod._pruning.prune import prune_
from sparsemod._pruning.regrowth import rewire_
from sparsemod._pruning.rewiring import set_pattern_
from sparsemod._pruning.state_dicts import compact_state_dict, dense_state_dict

__all__ = [
    "compact_state_dict",
    "dense_state_dict",
    "densify",
    "prune_",
    "rewire_",
    "set_pattern_",
    "sparsify",
]
