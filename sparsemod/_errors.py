"""The warnings and errors that sparsemod defines, and the wording that they share."""

from __future__ import annotations

import sys
import warnings
from types import FrameType
from typing import Any

_LIBRARIES = {"sparsemod", "contextlib", "torch", "torch_sparse", "torch_geometric"}


#: The way out wherever a plain vector may have been meant as one number per entry.
PER_ENTRY_HINT = "For one number per entry, pass `W.with_values(v)`, or work on `W.values()`."
#: For a write, whose vector may well be the values of another pattern.
STATE_DICT_HINT = "A state dict goes in through `load_state_dict`, which brings its pattern along."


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


def refuse_stale_gradient() -> None:
    raise PatternMismatchError(
        "This backward pass belongs to a forward pass from before a sparse tensor changed its "
        "pattern, so its gradient fits the old one. Run the forward pass again."
    )


def name_of(func: Any) -> str:
    if isinstance(func, str):
        return func
    name = getattr(func, "__name__", str(func))
    if name in ("__get__", "__set__", "__delete__"):
        descriptor = getattr(func.__self__, "fget", func.__self__)
        return str(descriptor.__name__)
    return str(name)


def unsupported(
    func: Any, problem: str = "does not cover sparse tensors", way_out: str | None = None
) -> NotImplementedError:
    way_out = way_out or (
        "For the stored entries, use `W.values()` and `W.with_values(...)`; for the whole "
        "matrix, `W.to_dense()`. If the call is in code that is not yours, give that a dense "
        "model with `sparsemod.densify(model)`."
    )
    return NotImplementedError(f"`{name_of(func)}` {problem}. {way_out}")


def refuse_recording(recorder: str) -> NotImplementedError:
    return NotImplementedError(
        f"{recorder} cannot record a sparse tensor: the program would keep its values without "
        "their indices. Use torch.compile, or load `sparsemod.dense_state_dict(model)` into the "
        "dense model and record that."
    )


def fills_zeros(name: str, becomes: str, call: str) -> NotImplementedError:
    """The error of an operation whose result would be dense. `call` has {} for its operand."""
    return unsupported(
        name,
        f"turns zeros into {becomes}, so the result would be dense",
        f"For the stored entries alone, use `W.with_values({call.format('W.values()')})`; for "
        f"the whole matrix, `{call.format('W.to_dense()')}`.",
    )
