"""Running a model with other weights than its own, and seeing what those are multiplied by.

Hooks on the layers would miss a weight that its parent applies, as ``nn.MultiheadAttention`` does,
and one that is applied in parts, as stacked experts are. A function mode sees each product.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sparsemod._ops.broadcasting import require_dense_room
from sparsemod._pruning.layer_inputs import PRODUCTS, Statistics
from sparsemod._pruning.replay import Replay, overridden
from sparsemod._pruning.uses import Use
from sparsemod._state import stock_layers
from sparsemod._tensor import Sparse
from sparsemod._tensor.handlers import functions_named, getter, without_dispatch

# What may happen to a weight on its way to a product.
_VIEWS = {
    *functions_named(*"t transpose permute __getitem__ narrow select chunk split unbind".split()),
    *functions_named(*"view reshape flatten squeeze unsqueeze contiguous to float type_as".split()),
    *map(getter, ("T", "mT")),
}
_MASKING = set(functions_named("mul", "__mul__", "__rmul__"))
_WATCHED = {*PRODUCTS, *_VIEWS, *_MASKING}


class StandIns(TorchFunctionMode):
    """In this mode, the products with `weights` use what is in `pruned` so far."""

    def __init__(self, weights: Mapping[Tensor, list[Use]], replay: Replay) -> None:
        super().__init__()
        self._weights, self._replay = weights, replay
        self.pruned: dict[Tensor, Sparse] = {}
        #: For each weight that was used, in that order: the call of a block that ends its use.
        self.last_uses: dict[Tensor, int] = {}
        self._matrices: dict[Tensor, Tensor] = {}
        self._statistics: dict[Any, Statistics] = {}  # By the storage of a stand-in.

    @contextlib.contextmanager
    def watching(self, group: Collection[Tensor] = ()) -> Iterator[dict[Tensor, Statistics]]:
        """Enters the mode, and gathers the statistics of the weights in `group`."""
        self._matrices = {each: as_matrix(each, self._weights[each][0]) for each in group}
        statistics = {weight: Statistics() for weight in group}
        self._statistics = {self._matrices[w].untyped_storage(): statistics[w] for w in group}
        with contextlib.ExitStack() as stack:
            for use in (use for uses in self._weights.values() for use in uses):
                stack.enter_context(stock_layers.with_plain_products(use.module))
                if use.name in vars(use.module):  # There a mask's hook would leave a stand-in.
                    stack.enter_context(
                        overridden(use.module, use.name, vars(use.module)[use.name])
                    )
            try:
                with self:
                    yield statistics
            finally:
                self._matrices, self._statistics = {}, {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.multi_head_attention_forward:
            with self:
                return without_dispatch(func)(*args, **kwargs)
        if func not in _WATCHED:
            return func(*args, **kwargs)
        for weight in filter(self._is_weight, args) if func in _MASKING else ():
            if self._weights[weight][0].mask is not None:
                if (masked := self._stand_in(weight)) is not weight:
                    return masked
        args = [*map(self._stand_in, args)]
        kwargs = {name: self._stand_in(value) for name, value in kwargs.items()}
        result = func(*args, **kwargs)
        if (
            self._statistics
            and func in PRODUCTS
            and any(map(self._gathers, [*args, *kwargs.values()]))
        ):
            for stack, chunks in PRODUCTS[func](*args, **kwargs):
                for rows in chunks() if self._gathers(stack) else ():
                    self._statistics[stack.untyped_storage()].add(stack, rows)
        return result

    def _is_weight(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value in self._weights

    def _gathers(self, value: Any) -> bool:
        is_plain = type(value) is Tensor and value.layout == torch.strided
        return is_plain and value.untyped_storage() in self._statistics

    def _stand_in(self, value: Any) -> Any:
        if not self._is_weight(value):
            return value
        self.last_uses[value] = self._replay.finished
        if value not in self.pruned:
            self._replay.is_final = False
        elif value not in self._matrices:
            self._matrices[value] = self.pruned[value].to_dense()
        return self._matrices.get(value, value)


def as_matrix(weight: Tensor, use: Use) -> Tensor:
    """A dense and contiguous copy of what the layer multiplies by."""
    if isinstance(weight, Sparse):
        way_out = "Prune it without `calibration`."
        require_dense_room("prune_", weight.numel(), [weight], way_out)
    matrix = weight.detach().to_dense().clone(memory_format=torch.contiguous_format)
    return matrix if use.mask is None else matrix.mul_(use.mask.to_dense())
