"""What a pattern computes once: its other forms for good, and derived patterns while in use."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import DisableTorchFunction, _DisableFuncTorch
from torch.utils._python_dispatch import _disable_current_modes, is_in_torch_dispatch_mode

#: The tags of an operator that may check indices or build a cache, and so stays out of CUDA graphs.
UNCAPTURABLE = (torch.Tag.cudagraph_unsafe,)

#: For each type of device that has graphs, whether one is being captured.
CAPTURING: dict[str, Callable[[], bool]] = {"cuda": torch.cuda.is_current_stream_capturing}

T = TypeVar("T")
_MOST_DERIVED = _MOST_PREPARED = 16
# In ``A = A + B``, each pattern would otherwise hold the next, for as long as the first lives.
_DEEPEST = 3
# A capture cannot derive a pattern, so its warm-up keeps so many times more of them.
_ROOM_FOR_WARM_UP = 8
_MISSING: Any = object()


class Fence:
    """The moment at which a stream will have finished building some tensors.

    A caller orders its streams for the values, but cannot know of the caches behind them.
    """

    def __init__(self, device: torch.device) -> None:
        stream = torch.accelerator.current_stream(device)
        self._device, self._event, self._passed = device, stream.record_event(), {stream}

    def let_pass(self, tensors: Callable[[], Iterable[Tensor]]) -> None:
        """Have the current stream wait for them, and keep their memory until it is done."""
        stream = torch.accelerator.current_stream(self._device)
        # A capture begins with a wait for the whole device, and may not wait for an older event.
        if stream not in self._passed and not is_capturing(self._device):
            stream.wait_event(self._event)
            for tensor in tensors():
                tensor.record_stream(stream)
            self._passed.add(stream)


def has_streams(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta", "mps")


def is_capturing(device: torch.device) -> bool:
    return device.type in CAPTURING and CAPTURING[device.type]()


def is_warm_up(device: torch.device) -> bool:
    """Whether a capture may follow or has begun. PyTorch asks for a side stream for both."""
    if device.type != "cuda":
        return device.type in CAPTURING
    return torch.cuda.current_stream(device) != torch.cuda.default_stream(device)


def refuse_capture(device: torch.device) -> None:
    """A capture only records kernels, so what is built inside one holds no numbers yet."""
    if is_capturing(device):
        raise RuntimeError(
            "A sparse tensor has to check or index its pattern here, which cannot be done while a "
            "CUDA graph is being captured. Run the same step once before, on a side stream. If "
            "that has been done, it works on new positions in each call, as `F.embedding`, "
            "`torch.cat` and sparse times sparse do, and has to stay outside the graph."
        )


def graph_under_capture(device: torch.device) -> object:
    """Where PyTorch cannot say which graph that is, an object that never dies stands for it."""
    if device.type == "cuda":
        with contextlib.suppress(AttributeError, RuntimeError):
            return torch.cuda.CUDAGraph.get_currently_capturing_graph()
    return torch.cuda.CUDAGraph


lock = threading.RLock()

if hasattr(os, "register_at_fork"):  # A child must not inherit the lock from a thread it lacks.
    os.register_at_fork(
        before=lock.acquire,
        after_in_parent=lock.release,
        after_in_child=lock._at_fork_reinit,  # type: ignore[attr-defined]
    )


@contextlib.contextmanager
def lasting() -> Iterator[None]:
    """Make tensors that stay usable after the caller's modes and transforms have ended."""
    unseen = _disable_current_modes if is_in_torch_dispatch_mode() else contextlib.nullcontext
    # `torch.export` would record the changes of grad mode, and not be able to load them.
    unrecorded = DisableTorchFunction if torch.compiler.is_exporting() else contextlib.nullcontext
    with unrecorded(), torch.inference_mode(False), torch.no_grad(), _DisableFuncTorch(), unseen():
        yield


class Caches:
    """A base class of `Pattern`."""

    nnz: int
    _is_recorded = False
    _depth = 0  # How many patterns hold this one in a chain, each derived from the one before.

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # Made within a capture, it is built anew by each replay, and so may be its caches.
        self._is_recorded = is_capturing(device)
        self._caches: dict[Hashable, Any] = {}
        self._fences: dict[Hashable, Fence] = {}
        self._derived: dict[Hashable, int] = {}  # The entries of each, with the last used last.
        self.prepared: dict[Hashable, Callable[..., Any]] = {}

    def tensors(self) -> list[Tensor]:
        return tensors_in(tuple(self._caches.values()))

    def cached(self, key: Hashable, build: Callable[[], T]) -> T:
        """`build()`, computed once. Its result must not refer to this pattern."""
        result: T = self._caches.get(key, _MISSING)
        if result is _MISSING:
            if not self._is_recorded:
                refuse_capture(self.device)
            with lock, lasting():
                if key not in self._caches:
                    built = build()
                    if has_streams(self.device) and not self._is_recorded:
                        self._fences[key] = Fence(self.device)
                    self._caches[key] = built
                result = self._caches[key]
        if self._fences and key in self._fences and not torch.compiler.is_dynamo_compiling():
            self._fences[key].let_pass(lambda: tensors_in(result))
        return result

    def keep_prepared(self, key: Hashable, call: Callable[..., T]) -> Callable[..., T]:
        """Put a call of a kernel, which must not refer to this pattern, in `prepared`."""
        if len(self.prepared) >= _MOST_PREPARED:
            self.prepared.clear()
        self.prepared[key] = call
        return call

    def derived(self, key: Hashable, build: Callable[[], T]) -> T:
        """`cached`, for a tuple that starts with a new pattern, and a `key` that may keep changing.

        Beside the latest, those last used stay, up to twice the entries of this pattern.
        """
        with lock:
            is_kept = key in self._caches and key not in self._derived
            if is_kept or is_capturing(self.device):
                # A CUDA graph goes on reading it, so it stays for good.
                self._derived.pop(key, None)
                return self.cached(key, build)
            room = _ROOM_FOR_WARM_UP if is_warm_up(self.device) else 1
            if self._depth >= room * _DEEPEST:
                with lasting():
                    return build()
            result: Any = self.cached(key, build)
            result[0]._depth = self._depth + 1
            self._derived.pop(key, None)
            count, entries = room * _MOST_DERIVED, room * 2 * self.nnz
            while len(self._derived) >= count or sum(self._derived.values()) > entries:
                oldest = next(iter(self._derived))
                del self._derived[oldest], self._caches[oldest]
                self._fences.pop(oldest, None)
            self._derived[key] = result[0].nnz
            return result  # type: ignore[no-any-return]


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Caches):
        return value.tensors()
    if isinstance(value, tuple):
        return [tensor for part in value for tensor in tensors_in(part)]
    return [value] if isinstance(value, Tensor) else []
