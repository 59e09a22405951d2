"""One sparse tensor over many ranks, and all that keeps ranks in agreement about patterns."""

import importlib
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from sparsemod.distributed._building import distribute, from_local

__all__ = ["distribute", "from_local"]


def __getattr__(name: str) -> object:
    if name in __all__:  # They need DTensor, which takes a second to import.
        return getattr(importlib.import_module("sparsemod.distributed._building"), name)
    raise AttributeError(f"module 'sparsemod.distributed' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *__all__]


def _has_rpc() -> bool:
    """Some builds lack it, and PyTorch is going to remove it."""
    try:
        return bool(importlib.import_module("torch.distributed.rpc").is_available())
    except ImportError:
        return False


if torch.distributed.is_available():
    from sparsemod.distributed import _checkpoint, _collectives, _ddp, _dtensor, _fsdp, _zero  # noqa: F401

    if _has_rpc():
        from sparsemod.distributed import _rpc, _rpc_optimizer  # noqa: F401
