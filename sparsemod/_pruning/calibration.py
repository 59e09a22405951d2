"""Pruning by what each layer's outputs would miss, on a few inputs.

The blocks of a model take their turns in the order in which they run, so each is fitted to the
inputs that it gets from those that are pruned already. The model itself does not change meanwhile.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sparsemod._errors import warn_caller
from sparsemod._pattern.core import compact
from sparsemod._precision import without_autocast
from sparsemod._pruning.layer_inputs import Statistics
from sparsemod._pruning.reconstruction import reconstruct
from sparsemod._pruning.replay import Batch, Replay, copied
from sparsemod._pruning.rewiring import surplus, without_smallest
from sparsemod._pruning.stand_ins import StandIns, as_matrix
from sparsemod._pruning.uses import Use
from sparsemod._state.stock_layers import is_stock_weight
from sparsemod._tensor import Sparse
from sparsemod._tensor.sparse import describe, own

MOST_BATCHES = 10_000
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)

#: The weights of one block, and the call of a block after which a pass has no more use for them.
Turn = tuple[list[Tensor], float]


def read_batches(calibration: Any) -> list[Batch]:
    """A copy of each, since they run many times, and a loader may reuse its memory."""
    if isinstance(calibration, (Mapping, str, bytes)) or not (
        isinstance(calibration, Iterable) or hasattr(calibration, "__getitem__")
    ):
        raise TypeError(
            f"`calibration` takes an iterable of the model's inputs, but got "
            f"{describe(calibration)}. For a single batch, pass `[batch]`."
        )
    batches = [copied(_as_call(each)) for each in itertools.islice(calibration, MOST_BATCHES + 1)]
    if not batches:
        raise ValueError(
            "`calibration` is empty, or is an iterator that has been used up. Pass a few batches "
            "of the model's inputs, or None to prune by magnitude."
        )
    if len(batches) > MOST_BATCHES:
        raise ValueError(
            f"`calibration` has more than {MOST_BATCHES:,} batches, and all would have to stay in "
            "memory. A few dozen do: pass `itertools.islice(batches, 32)`."
        )
    return batches


def _as_call(batch: Any) -> Batch:
    if isinstance(batch, Mapping):
        return (), dict(batch)
    return tuple(batch) if isinstance(batch, (tuple, list)) else (batch,), {}


def calibrate(
    model: nn.Module, chosen: Mapping[Tensor, list[Use]], sparsity: float, batches: list[Batch]
) -> dict[Tensor, Sparse]:
    """What is to become of the `chosen` weights. Any that it leaves out is to go by magnitude."""
    weights = {weight: uses for weight, uses in chosen.items() if _can_stand_in(weight, uses)}
    blocks = list(dict.fromkeys(_blocks(model, weights)))
    replay = Replay(model, blocks, batches)
    stand_ins = StandIns(weights, replay)
    too_full = {weight for weight in chosen if surplus(weight, sparsity)}
    unseen = set(too_full)
    with _progress(len(weights)) as bar, replay.installed():
        with stand_ins.watching():
            replay.survey()
            turns = _turns(blocks, weights, stand_ins.last_uses)
            replay.rehearse({last for _, last in turns if last < math.inf})
        has_seen_all = False
        for group, last in turns:
            may_be_used = not has_seen_all or any(each in stand_ins.last_uses for each in group)
            wanted = [weight for weight in group if may_be_used and weight in too_full]
            statistics = _gather(wanted, last, weights, stand_ins, replay) if wanted else {}
            has_seen_all |= bool(wanted) and last == math.inf
            for weight in group:
                if parts := statistics.pop(weight, None):
                    unseen.discard(weight)
                with without_autocast(weight):
                    stand_ins.pruned[weight] = _pruned(weight, weights[weight][0], sparsity, parts)
                bar.update()
    if unseen:
        keys = ", ".join(uses[0].key for weight, uses in chosen.items() if weight in unseen)
        warn_caller(
            f"`calibration` shows no inputs of these weights, so they go by magnitude: {keys}."
        )
    return stand_ins.pruned


def _can_stand_in(weight: Tensor, uses: list[Use]) -> bool:
    """Only a stock layer is sure to take a dense matrix for a sparse one."""
    if isinstance(weight, Sparse):
        is_stock = any(is_stock_weight(use.module, use.name, weight) for use in uses)
        return is_stock and weight.is_floating_point() and not weight.dense_dim()
    return weight.is_floating_point()


def _progress(total: int) -> Any:
    from tqdm.auto import tqdm  # Here, so that other programs do not wait for it.

    is_first = not (dist.is_available() and dist.is_initialized() and dist.get_rank())
    options = {} if is_first else {"disable": True}  # False would override `TQDM_DISABLE`.
    return tqdm(desc="Calibrating", total=total, unit="weight", **options)


def _blocks(parent: nn.Module, weights: Mapping[Tensor, list[Use]]) -> Iterator[nn.Module]:
    """The elements of containers, such as a transformer's layers, and the layers outside those.

    An element with a great share of the weights is a stack of blocks itself.
    """
    most = min(max(12, len(weights) / 8), max(1, len(weights) / 2))
    for child in parent.children():
        held = [weights[each] for each in child.parameters() if each in weights]
        is_layer = any(use.module is child for uses in held for use in uses)
        is_called = getattr(type(child), "forward", None) is not nn.Module.forward
        if is_called and len(held) <= most and (is_layer or isinstance(parent, _CONTAINERS)):
            yield child
        else:
            yield from _blocks(child, weights)


def _turns(
    blocks: list[nn.Module], weights: Mapping[Tensor, list[Use]], last_uses: Mapping[Tensor, int]
) -> list[Turn]:
    """In the order of the first batch. What that has not used comes last."""
    owners: dict[Tensor, nn.Module]
    owners = {weight: block for block in reversed(blocks) for weight in block.parameters()}
    groups = defaultdict(list)
    for weight in dict.fromkeys([*last_uses, *weights]):
        groups[owners.get(weight, weights[weight][0].module)].append(weight)
    return [
        (group, max((last_uses[each] for each in group if each in last_uses), default=math.inf))
        for group in groups.values()
    ]


def _gather(
    group: list[Tensor],
    last: float,
    weights: Mapping[Tensor, list[Use]],
    stand_ins: StandIns,
    replay: Replay,
) -> dict[Tensor, Statistics]:
    def attempt() -> dict[Tensor, Statistics]:
        with stand_ins.watching(group) as statistics:
            for batch in range(len(replay.batches)):
                replay.run(batch, last)
        for weight in group:
            if not statistics[weight].are_finite():
                raise ValueError(
                    f'On `calibration`, the inputs of "{weights[weight][0].key}" hold inf or NaN, '
                    "or their squares overflow. Nothing has changed. Pass batches on which the "
                    "model gives finite outputs."
                )
        return statistics

    if replay.skips:
        try:
            return attempt()
        except Exception:  # A batch that was not rehearsed may need what was skipped.
            replay.stop_skipping()
    return attempt()


def _pruned(weight: Tensor, use: Use, sparsity: float, parts: Statistics | None) -> Sparse:
    """Each part gives up the same share of its entries. What is in none goes by magnitude."""
    matrix = as_matrix(weight, use)
    stays = matrix != 0
    if isinstance(weight, Sparse):
        stays[tuple(weight.indices())] = True
    left, is_open = int(stays.sum()), torch.ones_like(stays)
    to_drop = max(0, left - matrix.numel() + round(sparsity * matrix.numel()))
    for place, gram in parts.take() if parts else ():
        part, present, is_new = (each.as_strided(*place) for each in (matrix, stays, is_open))
        count = int(present.sum() * is_new.all())  # A tied weight may be cut up in two ways.
        if dropped := round(to_drop * count / max(1, left)):
            values, mask = reconstruct(part.to(gram.dtype), present, gram, count - dropped)
            part.copy_(values), present.copy_(mask), is_new.fill_(False)
            left, to_drop = left - count, to_drop - dropped
    if to_drop:
        is_open &= stays
        stays[is_open] = without_smallest(matrix[is_open].abs(), to_drop)
    values = matrix[stays]
    if parts is not None and not values.isfinite().all():
        raise ValueError(
            f'"{use.key}" holds inf or NaN, or would in {matrix.dtype} once it is calibrated. '
            "Nothing has changed. Repair the weight, or prune the model in float32."
        )
    return own(values, compact(stays.nonzero().t(), matrix.shape))
