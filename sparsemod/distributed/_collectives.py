"""The collectives of ``torch.distributed`` move the stored values, once the ranks agree on them.

Backends do not compare sizes: a shorter message leaves stale values, and a longer one aborts.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Container
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map_only

from sparsemod._errors import PatternMismatchError, name_of, unsupported
from sparsemod._ops.read_only import check_writable
from sparsemod._patches import patch
from sparsemod._tensor import Sparse
from sparsemod._tensor.handlers import as_values, instances
from sparsemod._tensor.sparse import HANDLERS, Handler
from sparsemod._tensor.tripwire import BYPASS_HANDLERS
from sparsemod.distributed._ddp import name_under_ddp
from sparsemod.distributed._ranks import (
    are_equal,
    compare_summaries,
    gather_notes,
    require_equal,
    summary,
)

# Without the wrap, the tripwire refuses.
feature = patch.Feature("Collectives", "torch.distributed")

COLLECTIVES = """
    broadcast all_reduce reduce all_gather all_gather_into_tensor all_gather_single gather scatter
    reduce_scatter reduce_scatter_tensor reduce_scatter_single all_to_all all_to_all_single
""".split()
POINT_TO_POINT = ["send", "isend", "recv", "irecv"]

# Each with the argument that only one rank fills.
_OPERATORS = {
    "broadcast_": None,
    "allreduce_": None,
    "allgather_": None,
    "reduce_": None,
    "reduce_scatter_": None,
    "alltoall_": None,
    "gather_": "output_tensors",
    "scatter_": "input_tensors",
}
_FOR_STATE = (
    "Load one checkpoint on all ranks first, or keep a buffer local to each rank with "
    "`broadcast_buffers=False` or DDP's ignore list."
)
_ON_ONE_RANK = ("gather_list", "scatter_list")
_ONLY_READ = ("input", "input_tensor", "input_list", "input_tensor_list", "scatter_list")


def _check_patterns(func: Any, group: Any, everywhere: Any, arguments: Any) -> None:
    tensors = instances(Sparse, arguments)
    summaries = sorted({summary(tensor) for tensor in tensors})
    way_out = "Send whole tensors with the `*_object` collectives, or pass `W.values()`."
    # What only one rank passes cannot decide whether all of them communicate.
    if instances(Sparse, everywhere) and dist.get_rank(group) >= 0:
        operand = f"{name_of(func)}(...)"
        compare_summaries({operand: " and ".join(summaries)}, group, tensors[0].device, way_out)
    if len(summaries) > 1:
        raise PatternMismatchError(
            f"`{name_of(func)}` moves values between tensors of one pattern, but got "
            f"{' and '.join(summaries)}. {way_out}"
        )


def _moved(
    func: Any,
    arguments: dict[str, Any],
    group: Any,
    only_read: Container[str],
    on_one_rank: Container[str | None],
) -> Any:
    """The arguments with values for their sparse tensors, once those have passed all checks."""
    for tensor in instances(Sparse, [v for name, v in arguments.items() if name not in only_read]):
        check_writable(func, tensor)
    everywhere = [value for name, value in arguments.items() if name not in on_one_rank]
    _check_patterns(func, group, everywhere, arguments)
    return tree_map_only(Sparse, lambda tensor: tensor.values().detach(), arguments)


def _function_handler(func: Any) -> Handler:
    signature = inspect.signature(func)
    # These two read their `tensor`; the others write into it.
    only_read = (*_ONLY_READ, "tensor") if name_of(func) in ("all_gather", "gather") else _ONLY_READ

    def handler(*args: Any, **kwargs: Any) -> Any:
        arguments = dict(signature.bind(*args, **kwargs).arguments)
        return func(**_moved(func, arguments, arguments.get("group"), only_read, _ON_ONE_RANK))

    return handler


def _operator_handler(operator: Any, on_one_rank: str | None) -> Handler:
    """Older PyTorch consults ``__torch_function__`` in only some collectives. The operators of
    the others end at the tripwire, and from there here."""
    names = [argument.name for argument in operator._schema.arguments]

    def handler(*args: Any) -> Any:
        arguments = dict(zip(names, args, strict=False))
        group = dist.ProcessGroup.unbox(arguments["process_group"])
        with torch._C._EnableTorchFunction():
            return operator(**_moved(operator, arguments, group, ["input_tensors"], [on_one_rank]))

    return handler


@feature.wrap("torch.distributed:_broadcast_coalesced")
def broadcast_coalesced(
    original: Callable[..., None], group: Any, tensors: list[Tensor], *args: Any, **kwargs: Any
) -> None:
    """Lets DDP, FSDP1 and others sync the values of a module's state, if the patterns agree."""
    sparse = {f"tensor {at}": each for at, each in enumerate(tensors) if isinstance(each, Sparse)}
    summaries = {place: summary(tensor) for place, tensor in sparse.items()}
    if not are_equal(summaries, group, device := next(iter(sparse.values())).device):
        named = {name_under_ddp(W) or place: summaries[place] for place, W in sparse.items()}
        require_equal(gather_notes(named, group, device), _FOR_STATE)
    original(group, as_values(tensors), *args, **kwargs)


def refuse_unchecked(*args: Any, **kwargs: Any) -> None:
    raise unsupported(
        "torch.distributed",
        "would move the values alone in this call, and cannot compare the peer's pattern",
        "Send the whole tensor with `send_object_list`, or pass `W.values()`.",
    )


for _name in COLLECTIVES:
    if _func := getattr(dist.distributed_c10d, _name, None):
        HANDLERS[_func] = _function_handler(_func)
for _name, _on_one_rank in _OPERATORS.items():
    _func = getattr(torch.ops.c10d, _name).default
    BYPASS_HANDLERS[_func] = _operator_handler(_func, _on_one_rank)
for _name in POINT_TO_POINT:
    HANDLERS[getattr(dist.distributed_c10d, _name)] = refuse_unchecked
for _name in ("send", "recv_", "recv_any_source_"):
    BYPASS_HANDLERS[getattr(torch.ops.c10d, _name).default] = refuse_unchecked


_AVERAGING = "torch.distributed.algorithms.model_averaging.utils"
averaging = patch.Feature("Model averaging", _AVERAGING)  # Without the wrap, `W.data = x` refuses.


@averaging.wrap(f"{_AVERAGING}:average_parameters", patch.always)
def average_apart(
    original: Callable[..., None], params: Any, process_group: Any, **options: Any
) -> None:
    """Averages each sparse parameter by itself. PyTorch would join them all in a dense buffer."""
    params = list(params)
    sparse = instances(Sparse, params)
    if len(sparse) < len(params) or not sparse:
        original(
            (each for each in params if not isinstance(each, Sparse)), process_group, **options
        )
    if not dist._rank_not_in_group(process_group):  # type: ignore[attr-defined]
        for W in sparse:
            dist.all_reduce(W.data, group=process_group)
            W.data.div_(dist.get_world_size(process_group))
