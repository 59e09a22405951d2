"""``nn.MultiheadAttention`` with sparse projections."""

import torch.nn.functional as F

from sparsemod.tensor import HANDLERS, without_dispatch

# PyTorch's own code only multiplies by these weights and splits them, which we cover.
HANDLERS[F.multi_head_attention_forward] = without_dispatch(F.multi_head_attention_forward)
