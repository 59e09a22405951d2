"""The calls about raw memory, which is that of the stored values."""

from __future__ import annotations

import torch
from torch import Tensor

from sparsemod.tensor import Sparse
from sparsemod.tensor.handlers import (
    getter,
    implements_unary,
    on_storage,
    spellings,
)
from sparsemod.tensor.table import HANDLERS

_MEMORY = "data_ptr const_data_ptr untyped_storage storage_offset is_contiguous _use_count".split()

for _func in (*spellings(*_MEMORY), getter("nbytes")):
    HANDLERS[_func] = on_storage(_func)


@implements_unary(Tensor.record_stream)
def record_stream(input: Sparse, stream: torch.Stream) -> None:
    pattern = input._pattern
    for tensor in (input.values(), *(pattern.tensors() if pattern.is_known else ())):
        tensor.record_stream(stream)
