"""``torch.export``, whose programs hold tensors and no patterns."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.export import _trace

from sparsemod.integrations import patch
from sparsemod.tracing import refuse_recording


@patch.wrap(_trace, "_export", entry=(torch.export, "export"))
def refuse_export(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if patch.holds_sparse(args, kwargs):
        raise refuse_recording("torch.export")
    return original(*args, **kwargs)
