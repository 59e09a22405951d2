"""The backend of our own GPU kernels, for real floating types.

Triton comes with PyTorch's CUDA builds. It is imported, and `segments` and `bitmaps` with it, when
they are first wanted on a GPU. Nothing is timed at run time: tiles follow from the sizes.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Collection
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from sparsemod import _native
from sparsemod._pattern import Pattern
from sparsemod._pattern.caches import is_capturing, lasting, lock
from sparsemod._precision import HALF_DTYPES

if TYPE_CHECKING:
    from sparsemod._kernels.triton import bitmaps as bitmaps
    from sparsemod._kernels.triton import segments as segments

DEVICE_TYPES = {"cuda"} if os.environ.get("SPARSEMOD_PORTABLE", "") in ("", "0") else set()

#: These come here by default, and the others as a bitmap or in deterministic mode: cuSPARSE takes
#: none of the three as it is. Elsewhere, the two have not been timed side by side.
PREFERRED_DTYPES: Collection[torch.dtype] = HALF_DTYPES

_verdicts: dict[tuple[torch.device, torch.dtype], bool] = {}
_warned: set[torch.device] = set()


def covers(pattern: Pattern, x: Tensor) -> bool:
    """Whether the kernels are to take this product."""
    if x.device.type not in DEVICE_TYPES:
        return False
    is_preferred = x.dtype in PREFERRED_DTYPES or pattern.is_bitmap
    is_wanted = is_preferred or torch.are_deterministic_algorithms_enabled()
    return is_wanted and x.dtype in _native.DTYPES and works(x.device, x.dtype)


def works(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the kernels have passed their trial there, which the first call runs."""
    kind = device, dtype
    if kind not in _verdicts:
        if is_capturing(device):  # A trial reads its results.
            return False
        with lock:
            if kind not in _verdicts:
                _verdicts[kind] = _passes_trial(device, dtype)
    return _verdicts[kind]


def _passes_trial(device: torch.device, dtype: torch.dtype) -> bool:
    try:
        from sparsemod._kernels.triton import trial

        with lasting():
            trial.run(device, dtype)
    except torch.OutOfMemoryError:  # That says nothing of the kernels.
        raise
    except Exception as error:
        if device not in _warned:
            _warned.add(device)
            reason = f"{type(error).__name__}: {' '.join(str(error).split())[-300:]}"
            warnings.warn(
                f"sparsemod's Triton kernels do not work on {device} in {dtype} ({reason}). "
                "Products use PyTorch's own routines, with the same results and less speed. "
                "Install the Triton that this PyTorch asks for and a C compiler, or set "
                "SPARSEMOD_PORTABLE=1 to go without.",
                RuntimeWarning,
                stacklevel=1,
            )
        return False
    return True
