"""Noticing that a state dict of another pattern was copied into a tensor's own, in place.

Many hand-written moving averages do that. The values arrive through a plain tensor, which cannot
refuse them, but the other digest arrives in the same way, and stays to be found.
"""

from __future__ import annotations

import ctypes

import torch
from torch import Tensor

from sparsemod.errors import PatternMismatchError
from sparsemod.pattern import Pattern
from sparsemod.pattern.caches import lasting
from sparsemod.pattern.core import DIGEST_BITS


class LentDigests:
    """The digests that the state dicts of one sparse tensor hold, each with its key.

    It keeps an alias of each. That sees every write into the digest's memory, which comes with one
    into the values, and stays as it is when a state dict's tensors only get other memory.
    """

    def __init__(self) -> None:
        self._lent: dict[Tensor, str] = {}
        self._traces: list[object] = []

    def lend(self, key: str, pattern: Pattern, device: torch.device) -> Tensor:
        self.check(pattern, trusts_traces=False)
        with lasting():
            digest = pattern.digest_tensor(device)
            lent = digest.detach()
        self._lent[digest] = key
        self._traces = self._find_traces()
        return lent

    def forget_foreign(self, pattern: Pattern) -> None:
        """For when the values fit `pattern` again."""
        for digest in list(self._lent):
            if _is_foreign(digest, pattern):
                self._lent.pop(digest, None)

    def check(self, pattern: Pattern, trusts_traces: bool = True) -> None:
        """Raise if one is foreign. Those that nobody can write to any more are let go."""
        if not self._lent:
            return
        unshared = [digest for digest in list(self._lent) if not _is_shared(digest)]
        traces = self._find_traces()
        if traces != self._traces or not trusts_traces:
            self._compare(pattern)
        for digest in unshared:
            self._lent.pop(digest, None)
        self._traces = self._find_traces() if unshared else traces

    def _find_traces(self) -> list[object]:
        """What a write changes. One through `.data` is not counted, but reading a device waits."""
        return [
            ctypes.string_at(address, digest.nbytes)
            if digest.is_cpu and type(digest) is Tensor and (address := digest.data_ptr())
            else digest._version
            for digest in list(self._lent)
        ]

    def _compare(self, pattern: Pattern) -> None:
        for digest, key in list(self._lent.items()):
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
