"""The collectives of ``torch.distributed`` move the stored values, once the ranks agree on them.

Backends do not compare sizes: a shorter message leaves stale values, and a longer one aborts.
"""

from __future__ import annotations

import hashlib
import inspect
import json
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from sparsemod.errors import PatternMismatchError
from sparsemod.ops.copies import check_writable
from sparsemod.tensor import HANDLERS, Handler, Sparse, name_of, sparse_leaves, unsupported

COLLECTIVES = """
    broadcast all_reduce reduce all_gather all_gather_into_tensor all_gather_single gather scatter
    reduce_scatter reduce_scatter_tensor reduce_scatter_single all_to_all all_to_all_single
""".split()
POINT_TO_POINT = ["send", "isend", "recv", "irecv"]

_ON_ONE_RANK = ("gather_list", "scatter_list")
_ONLY_READ = ("input", "input_tensor", "input_list", "input_tensor_list", "scatter_list")


def gather_numbers(number: int, group: Any, device: torch.device) -> list[int]:
    """One integer from each rank of `group`."""
    mine = torch.tensor([number], device=device)
    numbers = [torch.empty_like(mine) for _ in range(dist.get_world_size(group))]
    dist.all_gather(numbers, mine, group)
    return torch.cat(numbers).tolist()


def gather_notes(note: Any, group: Any, device: torch.device) -> list[Any]:
    """Some JSON from each rank of `group`. Unlike `all_gather_object`, it stays on `device`."""
    text = json.dumps(note).encode()
    size = max(gather_numbers(len(text), group, device))
    mine = torch.tensor(list(text.ljust(size)), dtype=torch.uint8, device=device)
    texts = [torch.empty_like(mine) for _ in range(dist.get_world_size(group))]
    dist.all_gather(texts, mine, group)
    return [json.loads(bytes(text.tolist())) for text in texts]


def summary(tensor: Sparse) -> str:
    """Equal on two ranks exactly when the values of one fit the tensor of the other."""
    pattern = tensor._pattern
    digest = pattern.digest().hex()[:16] if pattern.is_known else "unknown"
    return f"{pattern.describe()} of {tensor.dtype} (digest {digest})"


def require_agreement(tensors: Mapping[str, Sparse], group: Any, way_out: str) -> None:
    """Raise on every rank of `group` unless each holds `tensors` with the same patterns."""
    if tensors:
        summaries = {name: summary(tensor) for name, tensor in tensors.items()}
        _compare(summaries, group, next(iter(tensors.values())).device, way_out)


def _compare(summaries: dict[str, str], group: Any, device: torch.device, way_out: str) -> None:
    fingerprint = hashlib.sha256(json.dumps(summaries, sort_keys=True).encode()).digest()
    if len(set(gather_numbers(int.from_bytes(fingerprint[:7], "little"), group, device))) == 1:
        return
    first, *others = gather_notes(summaries, group, device)
    rank, other = next((rank, other) for rank, other in enumerate(others, 1) if other != first)
    name = next(name for name in first | other if first.get(name) != other.get(name))
    raise PatternMismatchError(
        f"The ranks disagree on `{name}`: rank 0 of the group has {first.get(name, 'none')}, and "
        f"rank {rank} has {other.get(name, 'none')}. Only values travel, so sparse tensors need "
        f"one pattern on every rank. {way_out}"
    )


def _check_patterns(func: Any, arguments: dict[str, Any]) -> None:
    tensors, group = sparse_leaves(arguments), arguments.get("group")
    summaries = sorted({summary(tensor) for tensor in tensors})
    way_out = "Send whole tensors with the `*_object` collectives, or pass `W.values()`."
    # What only one rank passes cannot decide whether all of them communicate.
    on_every_rank = [value for name, value in arguments.items() if name not in _ON_ONE_RANK]
    if sparse_leaves(on_every_rank) and dist.get_rank(group) >= 0:
        operand = f"{name_of(func)}(...)"
        _compare({operand: " and ".join(summaries)}, group, tensors[0].device, way_out)
    if len(summaries) > 1:
        raise PatternMismatchError(
            f"`{name_of(func)}` moves values between tensors of one pattern, but got "
            f"{' and '.join(summaries)}. {way_out}"
        )


def _on_values(func: Any) -> Handler:
    signature = inspect.signature(func)
    # These two read their `tensor`; the others write into it.
    only_read = (*_ONLY_READ, "tensor") if name_of(func) in ("all_gather", "gather") else _ONLY_READ

    def handler(*args: Any, **kwargs: Any) -> Any:
        arguments = dict(signature.bind(*args, **kwargs).arguments)
        for tensor in sparse_leaves(
            [arguments[name] for name in arguments if name not in only_read]
        ):
            check_writable(func, tensor)
        _check_patterns(func, arguments)
        return func(**tree_map_only(Sparse, lambda tensor: tensor.values().detach(), arguments))

    return handler


def refuse_unchecked(*args: Any, **kwargs: Any) -> None:
    raise unsupported(
        "torch.distributed",
        "would move the values alone in this call, and cannot compare the peer's pattern",
        "Send the whole tensor with `send_object_list`, or pass `W.values()`.",
    )


if dist.is_available():
    for _name in COLLECTIVES:
        if _func := getattr(dist.distributed_c10d, _name, None):
            HANDLERS[_func] = _on_values(_func)
    for _name in POINT_TO_POINT:
        HANDLERS[getattr(dist.distributed_c10d, _name)] = refuse_unchecked
