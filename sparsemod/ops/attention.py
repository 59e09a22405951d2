"""``nn.MultiheadAttention`` with sparse projections."""

from __future__ import annotations

import types

import torch.nn.functional as F

from sparsemod.tensor import HANDLERS

# PyTorch's own code only multiplies by these weights and splits them, which we cover. But it hands
# the whole call to __torch_function__ first, so run it in a namespace where that check says no.
_attention = F.multi_head_attention_forward
HANDLERS[_attention] = types.FunctionType(
    _attention.__code__,
    {**_attention.__globals__, "has_torch_function": lambda arguments: False},
    _attention.__name__,
    _attention.__defaults__,
    _attention.__closure__,
)
