"""PEFT. Its LoRA trains on a sparse base as it is."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from torch import nn

from sparsemod._patches import patch
from sparsemod._state.modules import has_own_sparse

# Without the wrap, the addition itself refuses to write outside the pattern.
feature = patch.Feature("PEFT", "peft.tuners.lora.model")


def _sparse_bases(tuner: nn.Module) -> Iterator[str]:
    for name, module in tuner.named_modules():
        if name.endswith(".base_layer") and has_own_sparse(module):
            yield name.removeprefix("model.").removesuffix(".base_layer")


def _adapts_sparse(arguments: Sequence[Any]) -> bool:
    return any(_sparse_bases(arguments[0]))


@feature.wrap("peft.tuners.lora.model:LoraModel._check_merge_allowed", _adapts_sparse)
def refuse_merging(original: Any, tuner: nn.Module, *args: Any, **kwargs: Any) -> NoReturn:
    """Refuses to merge into a sparse weight before any layer has changed, and names `densify`."""
    raise NotImplementedError(
        f"LoRA's update is dense, so it cannot be merged into the sparse weight of "
        f'"{next(_sparse_bases(tuner))}". Call `sparsemod.densify(model)` first, or keep the '
        "adapter beside the sparse model."
    )
