"""``torch.distributed.checkpoint``, which lists a model's keys without asking its `state_dict`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from torch.distributed.checkpoint import state_dict

from sparsemod.integrations import patch
from sparsemod.state_dict import SUFFIXES
from sparsemod.tensor import Sparse


@patch.wrap(state_dict, "_iterate_valid_model_state")
def with_suffixes(
    original: Callable[..., Iterator[tuple[str, Any]]], *args: Any, **kwargs: Any
) -> Iterator[tuple[str, Any]]:
    """Only listed keys get the prefix of a wrapper such as DDP back when they are loaded."""
    for key, value in original(*args, **kwargs):
        yield key, value
        for suffix in SUFFIXES if isinstance(value, Sparse) else ():
            # Not the live part, which would silently stand in for one that a checkpoint lacks.
            yield f"{key}.{suffix}", object()
