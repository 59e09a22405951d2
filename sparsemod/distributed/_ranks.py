"""How ranks agree on patterns, and fail together.

Note [Ranks fail together]

An error on one rank would leave the others waiting. So what can fail goes through `jointly`, which
raises on all ranks or on none. It exchanges its reports in a collective, or, where a rank may never
come, in a `rendezvous` through the store: a collective would pair with whatever that rank does
next, such as averaging gradients.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import time
import uuid
import weakref
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from sparsemod._errors import PatternMismatchError
from sparsemod._pattern import Pattern
from sparsemod._pattern.caches import lasting
from sparsemod._pattern.core import from_stored, is_same_pattern
from sparsemod._pattern.indices import index_dtype
from sparsemod._state.change import adopt, check_can_adopt
from sparsemod._tensor import Sparse

T = TypeVar("T")

#: Takes some JSON from this rank, and returns that of each rank of a group.
Exchange = Callable[[Any], list[Any]]

# What one rank may report to the others, each before its base class.
_FAILURES = (PatternMismatchError, NotImplementedError, TypeError, ValueError, RuntimeError)

_PROBE_SECONDS, _LONGEST_PAUSE = 1.0, 0.1
_UNUSED_TAG = 0x5BA25E  # No message has it, so a probe takes none that is meant for the user.

# For each group, the prefix of its keys in the store, and the number of rendezvous so far.
_rounds: weakref.WeakKeyDictionary[Any, tuple[str, int]] = weakref.WeakKeyDictionary()

_ONE_PATTERN = "Only values travel, so a tensor needs one pattern on every rank. "
_SAME_MODEL = "Patterns may differ between ranks, but the model must otherwise be the same."


def jointly(name: str, work: Callable[[], T], *exchanges: Exchange) -> T:
    """``work()``. If it fails on one rank, all raise.

    With an exchange for each dimension of a mesh, a failure reaches all of it.
    """
    return with_notes(name, lambda: (work(), None), *exchanges)[0] if exchanges else work()


def with_notes(
    name: str, work: Callable[[], tuple[T, Any]], *exchanges: Exchange
) -> tuple[T, list[Any]]:
    """`jointly`, for `work` that also gives a note. Returns those of the last exchange."""
    failure: Exception | None = None
    try:
        result, note = work()
        report = {"note": note}
    except Exception as error:
        failure = error
    for exchange in exchanges:
        if failure is not None:
            kind = next((at for at, each in enumerate(_FAILURES) if isinstance(failure, each)), -1)
            report = {"kind": kind, "message": str(failure)}
        reports = exchange(report)
        for rank, other in enumerate(reports):
            if failure is None and "kind" in other:
                message = f"{name} failed on rank {rank}: {other['message']}"
                failure = _FAILURES[other["kind"]](message)
    if failure is not None:
        raise failure
    return result, [each["note"] for each in reports]


def rendezvous(note: Any, occasion: str, group: Any, device: torch.device) -> list[Any]:
    """An `Exchange` through the group's store, for when some rank may never come."""
    store = dist.distributed_c10d._get_process_group_store(group)
    deadline = time.monotonic() + _timeout(group, device).total_seconds()
    way_out = "Make the same change on all ranks, at the same step."
    try:
        place, turn = _rounds.get(group) or (_new_place(store, group, deadline), 0)
        keys = _keys(f"{place}/{turn}", group)
        store.set(keys[group.rank()], json.dumps([occasion, note]))
        _wait(lambda: keys, store, group, deadline)
    except TimeoutError as error:
        raise PatternMismatchError(
            f"On this rank, {occasion}, but not on all others within the group's timeout. {way_out}"
        ) from error
    except RuntimeError as error:
        raise PatternMismatchError(
            f"On this rank, {occasion}, but another rank has died or given up before it got there: "
            f"see the error of that rank. {way_out}"
        ) from error
    _rounds[group] = place, turn + 1
    if turn:  # Whoever has come this time has read the notes of the last.
        with contextlib.suppress(RuntimeError):  # Not every store can delete.
            store.delete_key(_keys(f"{place}/{turn - 1}", group)[group.rank()])
    occasions, notes = zip(*map(json.loads, store.multi_get(keys)), strict=True)
    for rank, other in enumerate(occasions):
        if other != occasion:
            raise PatternMismatchError(
                f"On this rank, {occasion}, but on rank {rank}, {other}. {way_out}"
            )
    return list(notes)


def others_arrive(group: Any) -> bool:
    """Whether all ranks make this call at about this time. Ranks may get different answers."""
    store, key = dist.distributed_c10d._get_process_group_store(group), "sparsemod/arrivals"
    deadline, arrivals = time.monotonic() + _LONGEST_PAUSE, store.add(key, 1)
    complete = -(-arrivals // group.size()) * group.size()
    while store.add(key, 0) < complete:
        if time.monotonic() > deadline:
            store.add(key, -1)
            return False
        time.sleep(1e-3)
    return True


def _keys(place: str, group: Any) -> list[str]:
    return [f"sparsemod/{place}/{rank}" for rank in range(group.size())]


def _new_place(store: Any, group: Any, deadline: float) -> str:
    """A name that all ranks know, and that no earlier run has used: a store outlives a restart.

    It is the hash of a fresh token from each rank, once all have signed that they read those.
    """
    tokens = _keys("tokens", group)
    signed: list[str] = []
    store.set(tokens[group.rank()], uuid.uuid4().hex)
    _wait(lambda: tokens, store, group, deadline)

    def sign() -> list[str]:
        place = hashlib.sha256(b"".join(store.multi_get(tokens))).hexdigest()[:16]
        if place not in signed:
            store.set(_keys(place, group)[group.rank()], "read")
        signed.append(place)
        return _keys(place, group)

    _wait(sign, store, group, deadline)
    return signed[-1]


def _wait(find_keys: Callable[[], list[str]], store: Any, group: Any, deadline: float) -> None:
    """Until each rank has set its key. The store's own `wait` would not notice that one died."""
    began = probed = time.monotonic()
    while not store.check(keys := find_keys()):
        if (now := time.monotonic()) > deadline:
            raise TimeoutError
        if now > probed + _PROBE_SECONDS:
            probed = now
            for rank, key in enumerate(keys):
                if rank != group.rank() and _has_left(rank, group) and not store.check([key]):
                    raise RuntimeError(f"The connection to rank {rank} of the group is closed.")
        time.sleep(min(1e-4 + (now - began) / 10, _LONGEST_PAUSE))


def _has_left(rank: int, group: Any) -> bool:
    """Gloo refuses to await a message on a closed connection. Other backends do not tell."""
    if "cpu:gloo" not in dist.get_backend_config(group):
        return False
    try:
        group.recv([torch.empty(1, device="cpu")], rank, _UNUSED_TAG)
    except RuntimeError:
        return True
    return False


def _timeout(group: Any, device: torch.device) -> timedelta:
    options = getattr(group._get_backend(device), "options", None)
    return getattr(options, "_timeout", dist.default_pg_timeout)  # type: ignore[no-any-return]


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
        compare_summaries(summaries, group, next(iter(tensors.values())).device, way_out)


def require_identical(
    tensors: Mapping[str, Sparse], group: Any, device: torch.device, way_out: str
) -> None:
    """Like `require_agreement`, for the values too. A rank that has no `tensors` takes part."""
    summaries = {
        name: f"{summary(tensor)} and values of digest {_values_digest(tensor)}"
        for name, tensor in tensors.items()
    }
    if not are_equal(summaries, group, device):
        require_equal(gather_notes(summaries, group, device), way_out, rule="")


def _values_digest(tensor: Sparse) -> str:
    if tensor.is_meta:
        return "unknown"
    values = tensor.values().detach().cpu().resolve_conj().resolve_neg().contiguous().flatten()
    return (
        hashlib.sha256(values.view(torch.uint8).numpy().data).hexdigest()[:16]
        if len(values)
        else ""
    )


def are_equal(summaries: dict[str, str], group: Any, device: torch.device) -> bool:
    """Whether all ranks have these `summaries`. Only one number travels."""
    digest = hashlib.sha256(json.dumps(summaries, sort_keys=True).encode()).digest()
    return len(set(gather_numbers(int.from_bytes(digest[:7], "little"), group, device))) == 1


def compare_summaries(
    summaries: dict[str, str], group: Any, device: torch.device, way_out: str
) -> None:
    if not are_equal(summaries, group, device):
        require_equal(gather_notes(summaries, group, device), way_out)


def require_equal(summaries: list[dict[str, str]], way_out: str, rule: str = _ONE_PATTERN) -> None:
    """Raise unless the summaries of all ranks are those of the first."""
    first = summaries[0]
    for rank, other in enumerate(summaries):
        for name in first | other:
            if first.get(name) != other.get(name):
                raise PatternMismatchError(
                    f"The ranks disagree on `{name}`: rank 0 of the group has "
                    f"{first.get(name, 'none')}, and rank {rank} has {other.get(name, 'none')}. "
                    f"{rule}{way_out}"
                )


def require_sparse_everywhere(name: str, group: Any, device: torch.device) -> None:
    """Raise if a rank has no sparse tensors, and so will take no part in what follows.

    Such a rank starts DDP by gathering its number of parameters. It gets -1 from us, and raises.
    """
    for rank, count in enumerate(gather_numbers(-1, group, device)):
        if count != -1:
            raise RuntimeError(
                f"`{name}` is sparse here, but rank {rank} of the group has no sparse tensors. "
                f"{_SAME_MODEL}"
            )


def adopt_from_rank_zero(
    tensors: Mapping[str, Sparse], group: Any, may_be_unknown: bool = False
) -> None:
    """Give `tensors` the pattern and values of rank 0, wherever a rank has another pattern."""
    if not tensors:
        return
    device = next(iter(tensors.values())).device
    notes = gather_notes({name: _note(tensor) for name, tensor in tensors.items()}, group, device)
    _check_kinds(notes)
    for name, note in notes[0].items():
        is_needed = not may_be_unknown or any(other[name]["is_known"] for other in notes)
        if is_needed and not note["is_known"]:
            raise RuntimeError(
                f"`{name}` was built on the meta device on rank 0 of the group, so it has no "
                "pattern to give to the others. Load a checkpoint there before wrapping."
            )
    received = {
        name: _broadcast(tensors[name], first["nnz"], group)
        for name, first in notes[0].items()
        if any(note[name]["summary"] != first["summary"] for note in notes)
    }
    if not received:
        return
    changes = {
        name: (values, pattern)
        for name, (values, pattern) in received.items()
        if not is_same_pattern(tensors[name]._pattern, pattern)
    }
    refusals = [_refusal(name, tensors[name], pattern) for name, (_, pattern) in changes.items()]
    for rank, refusal in enumerate(gather_notes(next(filter(None, refusals), ""), group, device)):
        if refusal:
            raise PatternMismatchError(f"On rank {rank} of the group, {refusal}")
    with lasting():
        for name, (values, pattern) in changes.items():
            adopt(tensors[name], values, pattern)


def _note(tensor: Sparse) -> dict[str, Any]:
    pattern = tensor._pattern
    kind = f"the shape {tuple(pattern.shape)} ({pattern.sparse_dim} sparse dimensions)"
    return {
        "kind": f"{kind} and {tensor.dtype}",
        "nnz": pattern.nnz,
        "is_known": pattern.is_known,
        "summary": summary(tensor),
    }


def _check_kinds(notes: list[dict[str, Any]]) -> None:
    first = notes[0]
    for rank, other in enumerate(notes):
        for name in first | other:
            kinds = [
                note[name]["kind"] if name in note else "no sparse tensor"
                for note in (first, other)
            ]
            if kinds[0] != kinds[1]:
                raise RuntimeError(
                    f"For `{name}`, rank 0 of the group has {kinds[0]}, but rank {rank} has "
                    f"{kinds[1]}. {_SAME_MODEL}"
                )


def _broadcast(tensor: Sparse, nnz: int, group: Any) -> tuple[Tensor, Pattern]:
    """The values and pattern that `tensor` has on rank 0, where it has `nnz` entries."""
    with lasting():
        if dist.get_rank(group) == 0:
            values = tensor.values().detach().contiguous()
        else:
            values = tensor.new_empty(nnz, *tensor._pattern.values_shape[1:])
        dist.broadcast(values, group=group, group_src=0)
        return values, broadcast_pattern(tensor._pattern, nnz, group, values.device)


def broadcast_pattern(pattern: Pattern, nnz: int, group: Any, device: torch.device) -> Pattern:
    """Rank 0's `pattern`, which has `nnz` entries. That of the others only gives the shape."""
    if is_source := dist.get_rank(group) == 0:
        indices = pattern.copy_of_indices().to(device)
    else:
        dtype = index_dtype(*pattern.shape)
        indices = torch.empty(pattern.sparse_dim, nnz, dtype=dtype, device=device)
    dist.broadcast(indices, group=group, group_src=0)
    return pattern if is_source else from_stored(indices, pattern.shape, copy=False)


def _refusal(name: str, tensor: Sparse, pattern: Pattern) -> str | None:
    problem = f"`{name}` differs from that of rank 0."
    if not tensor.is_leaf:
        return f"{problem} Only a leaf can take another pattern: `detach()` it before wrapping."
    try:
        check_can_adopt(tensor, pattern)
    except PatternMismatchError as error:
        return f"{problem} {error}"
    return None
