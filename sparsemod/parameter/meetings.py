"""Steps that several ranks take together, so that an error is raised on all of them or on none."""

from __future__ import annotations

import contextlib
import hashlib
import json
import time
import uuid
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from sparsemod.errors import PatternMismatchError

T = TypeVar("T")

#: Takes some JSON from this rank, and returns that of each rank of a group.
Exchange = Callable[[Any], list[Any]]

# What one rank may report to the others, each before its base class.
_FAILURES = (PatternMismatchError, NotImplementedError, TypeError, ValueError, RuntimeError)

_PROBE_SECONDS, _LONGEST_PAUSE = 1.0, 0.1
_UNUSED_TAG = 0x5BA25E  # No message has it, so a probe takes none that is meant for the user.

# For each group, where in its store the ranks meet, and how often they have.
_meetings: weakref.WeakKeyDictionary[Any, tuple[str, int]] = weakref.WeakKeyDictionary()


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


def meet(note: Any, occasion: str, group: Any, device: torch.device) -> list[Any]:
    """An `Exchange` through the group's store, for when some rank may never come.

    A collective would pair with whatever that rank does next, such as averaging gradients.
    """
    store = dist.distributed_c10d._get_process_group_store(group)
    deadline = time.monotonic() + _timeout(group, device).total_seconds()
    way_out = "Make the same change on all ranks, at the same step."
    try:
        place, meeting = _meetings.get(group) or (_new_place(store, group, deadline), 0)
        keys = _keys(f"{place}/{meeting}", group)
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
    _meetings[group] = place, meeting + 1
    if meeting:  # Whoever has come to this meeting has read the notes of the last.
        with contextlib.suppress(RuntimeError):  # Not every store can delete.
            store.delete_key(_keys(f"{place}/{meeting - 1}", group)[group.rank()])
    occasions, notes = zip(*map(json.loads, store.multi_get(keys)), strict=True)
    for rank, other in enumerate(occasions):
        if other != occasion:
            raise PatternMismatchError(
                f"On this rank, {occasion}, but on rank {rank}, {other}. {way_out}"
            )
    return list(notes)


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
