"""``DTensor`` and tensor parallelism."""

from __future__ import annotations

from typing import Any

from sparsemod._errors import unsupported
from sparsemod._patches import patch
from sparsemod._tensor import Sparse

_MODULE = "torch.distributed.tensor"

feature = patch.Feature("DTensor", _MODULE, [f"{_MODULE}:DTensor.from_local"])


@feature.wrap(f"{_MODULE}._api:_FromTorchTensor.forward")
def refuse_local_tensor(original: Any, *args: Any, **kwargs: Any) -> None:
    """Refuses a sparse tensor in `from_local`, which calls no operator that could trip."""
    raise unsupported(
        "DTensor.from_local",
        "would take a sparse tensor for the vector of its values",
        "Use `sparsemod.distributed.from_local`, or pass `W.values()` or `W.to_dense()`.",
    )


styles = patch.Feature("Tensor parallelism", _MODULE, [f"{_MODULE}.parallel:parallelize_module"])


@styles.wrap(f"{_MODULE}:distribute_tensor")
def distribute_entries(
    original: Any,
    tensor: Sparse,
    device_mesh: Any = None,
    placements: Any = None,
    *,
    src_data_rank: int | None = 0,
) -> Sparse:
    """Shares out the entries, also for `ColwiseParallel` and `RowwiseParallel`. One layout serves
    both, and is even however skewed the rows are."""
    from sparsemod.distributed._building import distribute

    if src_data_rank or not placements or not all(each.is_shard() for each in placements):
        raise unsupported(
            "distribute_tensor",
            f"only shards the first rank's sparse tensor, but got the placements {placements} and "
            f"src_data_rank={src_data_rank}",
            "Use `sparsemod.distributed.distribute(W, mesh)`, or keep it whole on every rank.",
        )
    is_done = tensor._pattern.is_sharded and tensor.device_mesh == device_mesh  # type: ignore[attr-defined]
    return tensor if is_done else distribute(tensor, device_mesh)
