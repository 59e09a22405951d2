"""`rewire_`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sparsemod.parameter.adoption import holders
from sparsemod.pattern.ordering import sort_keys
from sparsemod.rewiring import change_pattern
from sparsemod.sparse_training import common
from sparsemod.sparse_training.absent_gradients import most_wanted
from sparsemod.tensor import Sparse

M = TypeVar("M", bound=nn.Module)


def rewire_(
    model: M,
    fraction: float,
    *,
    closure: Callable[[], Tensor] | None = None,
    optimizer: Optimizer | None = None,
) -> M:
    """Drop each weight's smallest entries and grow as many, in place, and return `model`.

    It takes the sparse parameters that train. New entries start at zero, at positions that were
    absent before, so nnz stays. Under DDP every rank must call this, and gets the same patterns.

    Args:
        model: The model to rewire.
        fraction: The share of each weight's entries that moves, as far as there is room.
        closure: Without it, entries grow at random (SET). With it, they grow where the gradient of
            the loss that it returns is largest (RigL), summed over DDP's ranks. It may run more
            than once, and should use the same batch each time.
        optimizer: The optimizer whose state is to follow.
    """
    common.check_call("rewire_", model, "fraction", fraction, optimizer)
    weights: list[Sparse] = [
        W for W in model.parameters() if isinstance(W, Sparse) and W.requires_grad
    ]
    if not weights:
        raise ValueError(
            f"`rewire_` found no sparse parameter that trains in this {type(model).__name__}. Call "
            "`prune_` or `sparsify` first."
        )

    def check() -> None:
        for W in weights:
            common.check_weight("rewire_", W, optimizer)

    held = [holder for W in weights for holder in holders(W)]
    common.on_all_ranks("rewire_", check, held, weights[0].device)
    counts = {
        W: min(round(fraction * W._pattern.nnz), common.positions(W) - W._pattern.nnz)
        for W in weights
    }
    counts = {W: count for W, count in counts.items() if count}
    wanted = most_wanted(model, closure, counts) if closure is not None and counts else {}
    for W, count in counts.items():
        stays = common.without_smallest(common.magnitudes(W.values()), count)
        grown = wanted[W] if W in wanted else _absent_at_random(W, count)
        indices = torch.cat([W.indices()[:, stays], grown], dim=1)
        change_pattern(W, indices, 0.0, common.trainer_of(W, optimizer), keeps_gradient=True)
    return model


def _absent_at_random(W: Sparse, count: int) -> Tensor:
    sizes, device = W.shape[: W.sparse_dim()], W.device
    if (
        common.positions(W) <= 4 * W._pattern.nnz
    ):  # Drawing would mostly hit entries, and listing is cheap.
        is_absent = torch.ones(sizes, dtype=torch.bool, device=device)
        is_absent[tuple(W.indices())] = False
        found = is_absent.nonzero().t()
    else:
        found = W.indices()[:, :0]
        while found.shape[1] < count:
            drawn = torch.stack(
                [torch.randint(size, (2 * count,), device=device) for size in sizes]
            )
            found = torch.cat([found, drawn[:, W.index_of(drawn) < 0]], dim=1)
            keys, order = sort_keys(found, sizes).sort()
            found = found[:, order[keys.unique_consecutive(return_counts=True)[1].cumsum(0) - 1]]
    return found[:, torch.randperm(found.shape[1], device=device)[:count]]
