"""Checkpoint format 1: a sparse tensor as four plain ones. Format 2 varies one of them."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from sparsemod._errors import PatternMismatchError, warn_caller
from sparsemod._ops.operands import as_operand, values_within
from sparsemod._pattern import Pattern, formats
from sparsemod._pattern.caches import lasting
from sparsemod._pattern.core import DIGEST_BITS, UNKNOWN_DIGEST, is_same_pattern
from sparsemod._pattern.indices import INTEGER_DTYPES, MOST_DIMS, check_backed
from sparsemod._state.change import adopt, check_can_adopt
from sparsemod._tensor import Sparse
from sparsemod._tensor.changes import note_replacement, undisturbed
from sparsemod._tensor.sparse import describe, is_dtensor, is_plain, own
from sparsemod._torch_sparse import sources
from sparsemod.serialization import _format2
from sparsemod.serialization._pickling import received_pattern

SUFFIXES = ("indices", "shape", "digest")
#: Those of both formats.
ALL_SUFFIXES = (*SUFFIXES, *_format2.SUFFIXES)

# While format 2 is being written: the parts of each tensor so far, which its aliases share.
_compact: ContextVar[dict[Tensor, dict[str, Tensor]] | None] = ContextVar("compact", default=None)

WRONG_DIGEST = (
    "Its digest does not match its indices and shape. The checkpoint is damaged, or its parts come "
    "from different patterns, whose values cannot be averaged entry by entry. To average such "
    "models, use their `sparsemod.dense_state_dict`."
)

# How far a slow float32 average of equal numbers drifts. No share of another pattern hides below
# it, since that share turns some of the digest's zeros into more.
_AVERAGING_DRIFT = 5e-3
MOST_UNBACKED = 1 << 20  # An expanded dense matrix of so many elements costs little to read.


@functools.singledispatch
@undisturbed
def entries(tensor: Sparse, key: str, keep_vars: bool = False) -> dict[str, Tensor]:
    """What a state dict holds for `tensor`."""
    pattern, device, written = tensor._pattern, tensor.device, _compact.get()
    values = tensor if keep_vars else tensor.values().detach().contiguous()
    if written is not None and pattern.is_known:
        if tensor not in written:
            shared = {} if tensor.is_meta else {"digest": shared_digest(key, tensor)}
            written[tensor] = compact_parts(pattern, device) | shared
        return {key: values} | {f"{key}.{suffix}": part for suffix, part in written[tensor].items()}
    indices = pattern.copy_of_indices()
    return {
        key: values,
        f"{key}.indices": indices.to(device)
        if pattern.is_known
        else torch.zeros_like(indices, device=device),
        f"{key}.shape": torch.tensor(pattern.shape, device=device),
        f"{key}.digest": shared_digest(key, tensor),
    }


@contextlib.contextmanager
def compactly() -> Iterator[None]:
    """Have `entries` write format 2, so that a whole model's indices are never held at once."""
    token = _compact.set({})
    try:
        yield
    finally:
        _compact.reset(token)


def compact_parts(pattern: Pattern, device: torch.device) -> dict[str, Tensor]:
    """What format 2 holds beside the values, by suffix."""
    device = pattern.device if device.type == "meta" else device  # The values may be offloaded.
    return {suffix: part.to(device) for suffix, part in _format2.positions(pattern).items()} | {
        "shape": torch.tensor(pattern.shape, device=device),
        "digest": pattern.digest_tensor(device),
    }


def parts_of(state_dict: Mapping[str, Any], key: str) -> dict[str, Any]:
    """What `state_dict` holds beside the values under `key`, by suffix."""
    parts = ((suffix, state_dict.get(f"{key}.{suffix}")) for suffix in ALL_SUFFIXES)
    # Under `set_model_state_dict`, a bare object stands for a part that did not come.
    return {suffix: part for suffix, part in parts if part is not None and type(part) is not object}


def shared_digest(key: str, tensor: Sparse) -> Tensor:
    digests = tensor._digests or SharedDigests()
    pattern, device = tensor._pattern, tensor.device
    if not pattern.is_known or tensor.is_meta:
        return tensor.digest
    digest = digests.share(key, pattern, device)
    tensor._digests = digests
    if tensor._pattern is not pattern:  # Another thread has changed it meanwhile.
        tensor._digests = None
    return digest


@functools.singledispatch
def read(live: Pattern, state_dict: Mapping[str, Any], key: str) -> formats.Parts:
    """Check what `state_dict` holds under `key`, in either format, for a tensor that has `live`."""
    _check_native(key, state_dict[key])
    stored = as_operand(state_dict[key])
    if isinstance(stored, Sparse):
        _check_shape(stored._pattern.shape, live)
        return stored.values(), stored._pattern
    if not isinstance(stored, Tensor):
        raise TypeError(f"Expected a tensor, but the checkpoint holds {describe(stored)}.")
    if is_dtensor(stored):
        raise TypeError(
            "The checkpoint holds a shard of it, but the model is not sharded. Go through "
            "`torch.distributed.checkpoint`, or save with `full_state_dict=True`."
        )
    parts = parts_of(state_dict, key)
    if stored.shape == live.shape and not parts:
        check_backed(stored, f'"{key}"', allowance=max(MOST_UNBACKED, live.nnz))
        return values_within(stored.detach(), live), live
    _check_parts(key, stored, parts, live)
    if "indices" in parts:
        pattern = _read_pattern(stored, live, parts["indices"], parts["shape"], parts.get("digest"))
    else:
        _check_shape(parts["shape"].flatten().tolist(), live)
        with lasting():
            pattern = _format2.read_pattern(key, parts, stored, live.shape)
        _check_digest(parts.get("digest"), pattern)
        pattern = live if is_same_pattern(live, pattern) else pattern.to(stored.device)
    if stored.shape != pattern.values_shape:
        raise ValueError(
            f"Its indices need values of shape {pattern.values_shape}, but the checkpoint holds "
            f"{describe(stored)}. One of the two is truncated, or has been replaced."
        )
    return stored, pattern


def _check_native(key: str, stored: Any) -> None:
    """The indices of a native sparse tensor may be expanded as ours may."""
    if not isinstance(stored, Tensor) or isinstance(stored, Sparse):
        return
    if stored.layout in formats.NATIVE_LAYOUTS:
        for index in formats.native_indices(stored):
            check_backed(index, f'An index of "{key}"', stored.dim())


def _check_parts(key: str, values: Tensor, parts: Mapping[str, Any], live: Pattern) -> None:
    """What can be told without reading an element, however large a part claims to be."""
    in_rows = "row_offsets" in parts or "columns" in parts
    where = ["bitmap"] if "bitmap" in parts else ["row_offsets", "columns"] * in_rows or ["indices"]
    for suffix in (*where, "shape"):
        if suffix not in parts:
            raise ValueError(
                f'"{key}.{suffix}" is missing, and {describe(values)} is not the dense matrix of '
                f"shape {tuple(live.shape)}. Keep all the keys that the state dict had."
            )
    for suffix, part in parts.items():
        if suffix not in (*where, "shape", "digest"):
            raise ValueError(
                f'Both "{key}.{where[0]}" and "{key}.{suffix}" say where its entries are, so two '
                "checkpoints have been mixed. Keep the keys of one."
            )
        if not is_plain(part) or part.is_nested or part.is_quantized:
            raise TypeError(f'"{key}.{suffix}" must be a dense tensor, but is {describe(part)}.')
        check_backed(part, f'"{key}.{suffix}"', len(live.shape) if suffix == "indices" else 1)
    if parts["shape"].numel() > MOST_DIMS:
        raise ValueError(f'size mismatch: "{key}.shape" is {describe(parts["shape"])}.')
    if "digest" in parts and parts["digest"].shape != (len(UNKNOWN_DIGEST),):
        raise ValueError(
            f'"{key}.digest" must have {len(UNKNOWN_DIGEST)} elements, but is '
            f"{describe(parts['digest'])}. It is damaged."
        )
    if "indices" in parts and parts["indices"].shape[1:] != values.shape[:1]:
        raise ValueError(
            f'"{key}.indices" needs one column for each value, but is {describe(parts["indices"])}'
            f", and the values are {describe(values)}. One of the two is truncated or damaged."
        )


def _check_shape(shape: Any, live: Pattern) -> None:
    if tuple(shape) != tuple(live.shape):
        raise ValueError(
            f"size mismatch: the checkpoint has the shape {tuple(shape)}, and the model "
            f"{tuple(live.shape)}."
        )


def _read_pattern(
    values: Tensor, live: Pattern, indices: Tensor, shape: Tensor, digest: Tensor | None
) -> Pattern:
    if indices.is_meta:
        if values.is_meta and indices.shape == (live.sparse_dim, live.nnz):
            return live
        raise ValueError("Its indices are on the meta device, so they hold no data.")
    if indices.is_floating_point() or shape.is_floating_point():
        return _averaged_pattern(live, indices, shape, digest)
    _check_shape(shape.flatten().tolist(), live)
    if digest is not None and not indices.numel() and digest.tolist() == UNKNOWN_DIGEST:
        if not live.is_known:
            return live
        raise ValueError(
            "It was saved from a model that was built on the meta device and never loaded, so it "
            "has no pattern."
        )
    if (
        live.is_known
        and indices.dtype in INTEGER_DTYPES
        and indices.shape == (live.sparse_dim, live.nnz)
    ):
        is_live = torch.equal(indices, live.coordinates().to(indices.device))
    else:
        is_live = False
    pattern = live if is_live else received_pattern(values, indices, live.shape)
    _check_digest(digest, pattern)
    return pattern


def _check_digest(digest: Tensor | None, pattern: Pattern) -> None:
    if digest is not None and not pattern.has_digest(digest):
        raise ValueError(WRONG_DIGEST)


def _averaged_pattern(
    live: Pattern, indices: Tensor, shape: Tensor, digest: Tensor | None
) -> Pattern:
    """Averaging state dicts turns indices into floats, which can only confirm the live pattern."""

    def agrees(part: Tensor, exact: Tensor) -> bool:
        if not part.is_floating_point():
            return torch.equal(part, exact.to(part.device))
        tolerance = max(_AVERAGING_DRIFT, 2 * torch.finfo(part.dtype).eps)
        return part.shape == exact.shape and torch.allclose(part, exact.to(part), tolerance, 0)

    if not (
        live.is_known
        and digest is not None
        and live.has_digest(digest)
        and agrees(shape, torch.tensor(live.shape, device="cpu"))
        and agrees(indices, live.coordinates())
    ):
        raise ValueError(
            "Its indices are floating-point numbers, as after averaging state dicts, and they or "
            "its digest are not the model's. Only averages of one pattern load, into a model "
            "that has this pattern; values of different patterns cannot be averaged."
        )
    return live


def load(tensor: Sparse, values: Tensor, pattern: Pattern, key: str, assign: bool) -> Sparse:
    """Load checked parts into `tensor`, and return what its module should then hold."""
    is_same = is_same_pattern(tensor._pattern, pattern)
    if is_same:
        sources.note_loading(tensor, values)
    if assign:
        if not is_same:
            check_can_adopt(tensor, pattern)
        result = own(values.detach(), pattern.to(values.device))
        note_replacement(tensor, result)
        return sources.succeed(result, tensor)
    if tensor.is_meta:
        if not values.is_meta:
            warn_caller(
                f"for {key}: copying from a non-meta checkpoint to a meta parameter is a no-op. "
                "Pass `assign=True`, or call `to_empty` first."
            )
    elif is_same:
        with torch.no_grad():
            tensor._unchecked_values().copy_(values)
        if tensor._digests is not None:
            tensor._digests.forget_foreign(pattern)
    else:
        # Fresh storage, so that an earlier `state_dict()` or `detach()` stays whole.
        with lasting():
            fresh = values.to(tensor.device, tensor.dtype, copy=True).contiguous()
            adopt(tensor, fresh, pattern)
    return tensor


class SharedDigests:
    """The digests that the state dicts of one sparse tensor hold, each with its key.

    Many hand-written moving averages copy one state dict into another, in place. The values arrive
    through a plain tensor, which cannot refuse those of another pattern, but the other digest
    arrives in the same way, and stays to be found here.

    It keeps an alias of each. That sees every write into the digest's memory, which comes with one
    into the values, and stays as it is when a state dict's tensors only get other memory.
    """

    def __init__(self) -> None:
        self._keys: dict[Tensor, str] = {}
        self._traces: list[object] = []

    def share(self, key: str, pattern: Pattern, device: torch.device) -> Tensor:
        self.check(pattern, trusts_traces=False)
        with lasting():
            digest = pattern.digest_tensor(device)
            shared = digest.detach()
        self._keys[digest] = key
        self._traces = self._find_traces()
        return shared

    def forget_foreign(self, pattern: Pattern) -> None:
        """For when the values fit `pattern` again."""
        for digest in list(self._keys):
            if _is_foreign(digest, pattern):
                self._keys.pop(digest, None)

    def check(self, pattern: Pattern, trusts_traces: bool = True) -> None:
        """Raise if one is foreign. Those that nobody can write to any more are let go."""
        if not self._keys:
            return
        unshared = [digest for digest in list(self._keys) if not _is_shared(digest)]
        traces = self._find_traces()
        if traces != self._traces or not trusts_traces:
            self._compare(pattern)
        for digest in unshared:
            self._keys.pop(digest, None)
        self._traces = self._find_traces() if unshared else traces

    def _find_traces(self) -> list[object]:
        """What a write changes. One through `.data` is not counted, but reading a device waits."""
        return [
            ctypes.string_at(address, digest.nbytes)
            if digest.is_cpu and type(digest) is Tensor and (address := digest.data_ptr())
            else digest._version
            for digest in list(self._keys)
        ]

    def _compare(self, pattern: Pattern) -> None:
        for digest, key in list(self._keys.items()):
            if _is_foreign(digest, pattern):
                raise PatternMismatchError(
                    f'The state dict of another sparsity pattern was copied into "{key}" in '
                    "place, so its values no longer belong to its indices. Load that state dict "
                    "with `load_state_dict`. For a moving average, do so after each change of "
                    "the model's pattern, before the next update."
                )


def _is_shared(digest: Tensor) -> bool:
    """Whether another tensor has its memory. The count includes this one and the storage object."""
    storage = digest.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2


def _is_foreign(digest: Tensor, pattern: Pattern) -> bool:
    """A sum may start from zeros, which belong to any pattern."""
    return any(digest.tolist()[DIGEST_BITS]) and not pattern.has_digest(digest)
