"""The keys of a checkpoint of transformers, on any version of it."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from sparsemod.serialization import format1


def sparse_keys(keys: Collection[str]) -> set[str]:
    """The weights of which a checkpoint with these `keys` holds a pattern."""
    return {
        key
        for key, _, suffix in (key.rpartition(".") for key in keys)
        if suffix in format1.ALL_SUFFIXES
        and (key in keys or suffix == "digest" or f"{key}.shape" in keys)
    }


def spellings(key: str, model: Any) -> set[str]:
    """What the key is called by a model with a head, and by one without."""
    base = f"{model.base_model_prefix}."
    return {key, base + key, key.removeprefix(base)}
