"""The warnings and errors that sparsemod defines."""

from __future__ import annotations

import sys
import warnings
from types import FrameType

_LIBRARIES = {"sparsemod", "torch", "torch_sparse", "torch_geometric"}


class DeviceMismatchWarning(UserWarning):
    """A sparse operand had to be copied to the device of another operand."""


class UnregisteredSparseWarning(UserWarning):
    """A module that is being replicated holds a sparse tensor that PyTorch cannot manage."""


class PatternMismatchError(RuntimeError):
    """Values were about to land on another sparsity pattern than their own."""


def warn_caller(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the innermost line that is the user's, however deep the libraries went."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and _is_library(frame):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def _is_library(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES


def refuse_stale_gradient(gradients: object) -> None:
    raise PatternMismatchError(
        "This backward pass belongs to a forward pass from before a sparse parameter changed its "
        "pattern, so its gradient fits the old one. Run the forward pass again."
    )
