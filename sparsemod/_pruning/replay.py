"""Running a model up to one block after the other, for the price of a few whole passes.

Each pass goes through the model's own `forward`, so whatever happens between its blocks happens
as always. But a block whose outputs are final does not run again: it hands out what it gave before.
An output that only such blocks read is not even kept, and NaN stands in for it.

That is right only for blocks without side effects. So a rehearsal on the first batch compares it
with a true pass, and if the two differ, every pass runs all blocks from the start.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from torch.utils.weak import WeakIdKeyDictionary

from sparsemod._precision import widened

#: The arguments and keywords of one call of the model.
Batch = tuple[tuple[Any, ...], Mapping[str, Any]]
#: The number of a call of a block, and of a leaf among its outputs.
Output = tuple[int, int]


class _FarEnough(BaseException):
    """Ends a pass. A model that catches its own errors lets it through."""


class Replay:
    """The passes of `model` over `batches`. Calls of `blocks` are numbered within each pass."""

    def __init__(self, model: nn.Module, blocks: Iterable[nn.Module], batches: list[Batch]) -> None:
        self._model, self._blocks, self.batches = model, list(blocks), batches
        self._survey = _Survey(self)
        self._memories: defaultdict[int, list[tuple[list[Any], TreeSpec]]] = defaultdict(list)
        self._on_output: Callable[[nn.Module, Any], None] | None = None
        self.skips = False

        # Of the pass that is under way:
        self.finished = 0  # How many calls have.
        self.is_inside = False  # Whether one has begun since.
        self.is_final = True  # Whether it has met nothing so far that is going to change.
        self._batch, self._last, self._is_as_surveyed = 0, math.inf, False

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Puts the model into evaluation mode, and afterwards leaves it as it was."""
        with contextlib.ExitStack() as stack:
            if "torch._dynamo" in sys.modules:  # Otherwise nothing is compiled.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            for module in self._model.modules():
                # Not `eval()`: some layers change their weights in that.
                if getattr(module, "training", False):
                    stack.callback(setattr, module, "training", True)
                    module.training = False
                if isinstance(module, (DataParallel, DistributedDataParallel)):
                    alone = functools.partial(_without_replicas, module)
                    stack.enter_context(overridden(module, "forward", alone))
            for block in self._blocks:
                forward = functools.partial(self._call, block, block.forward)
                functools.update_wrapper(forward, block.forward)  # Callers read its signature.
                stack.enter_context(overridden(block, "forward", forward))
            yield

    def survey(self) -> None:
        """Run the first batch through the whole model, and learn the order of its blocks."""
        self._on_output = self._survey.note
        with self._survey:
            self.run(0)
        self._on_output = None

    def rehearse(self, stops: Iterable[float]) -> None:
        """Skip blocks from now on, if passes that end at these calls compute the same that way."""
        self._on_output, self.skips = self._survey.compare, True
        try:
            for last in sorted(stops):
                self.run(0, last)
        except Exception:
            self.skips = False
        self._on_output = None
        self._memories.clear()

    def stop_skipping(self) -> None:
        self.skips = False
        self._memories.clear()

    def run(self, batch: int, last: float = math.inf) -> None:
        """One pass, until call `last` has finished. One that takes another way goes to the end."""
        self.finished, self.is_inside, self.is_final = 0, False, True
        self._batch, self._last, self._is_as_surveyed = batch, last, True
        args, kwargs = tree_map_only(_is_opaque, self._own_copy, copied(self.batches[batch]))
        with contextlib.suppress(_FarEnough):
            self._model(*args, **kwargs)

    def _own_copy(self, value: Any) -> Any:
        """Of an object that a pass may change, such as a cache, or a graph with its features."""
        shared = {id(each): each for each in (*self._model.modules(), *self._model.parameters())}
        for way in (functools.partial(copy.deepcopy, memo=shared), copy.copy):
            with contextlib.suppress(TypeError, RuntimeError):  # It holds a lock, or autograd's.
                return way(value)
        return value

    def _call(self, block: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_inside:
            return forward(*args, **kwargs)
        call, memory = self.finished, self._memories[self._batch]
        self._is_as_surveyed &= self._survey.order[call : call + 1] == [block]
        if self._is_as_surveyed and call < len(memory):
            leaves, structure = memory[call]
            output = tree_unflatten(copied(leaves), structure)
        else:
            self.is_inside = True
            try:
                output = forward(*args, **kwargs)
                if self._on_output is not None:
                    self._on_output(block, output)
            finally:
                self.is_inside = False
            is_rehearsal = self._on_output is not None  # Nothing changes during that.
            if self.skips and self._is_as_surveyed and (self.is_final or is_rehearsal):
                memory.append(tree_flatten(copied(output)))
                self._forget_what_was_read(memory)
        self.finished += 1
        if self._is_as_surveyed and call >= self._last:
            raise _FarEnough
        return output

    def _forget_what_was_read(self, memory: list[tuple[list[Any], TreeSpec]]) -> None:
        for (call, at), reader in self._survey.last_readers.items():
            if reader == len(memory) - 1 and _has_floats(leaf := memory[call][0][at]):
                memory[call][0][at] = leaf.new_full((), math.nan).expand(leaf.shape)


class _Survey(TorchFunctionMode):
    """What a true pass shows: which blocks run, what they give, and who reads that."""

    def __init__(self, replay: Replay) -> None:
        super().__init__()
        self._replay = replay
        self.order: list[nn.Module] = []
        #: The last call that needs each output; infinity if the code between the blocks does.
        self.last_readers: dict[Output, float] = {}
        self._outputs = WeakIdKeyDictionary()  # type: ignore[no-untyped-call]
        self._profiles: list[list[Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if result is None or _tensors(result):  # A stand-in can tell its shape.
            self._note_reading((args, kwargs))
        return result

    def _note_reading(self, value: Any) -> None:
        reader = self._replay.finished if self._replay.is_inside else math.inf
        for tensor in _tensors(value):
            if tensor in self._outputs:
                output = self._outputs[tensor]
                self.last_readers[output] = max(reader, self.last_readers[output])

    def note(self, block: nn.Module, output: Any) -> None:
        call = len(self.order)
        self.order.append(block)
        self._profiles.append(_profile(output))
        self._note_reading(output)  # It may pass on an input.
        for at, leaf in enumerate(tree_flatten(output)[0]):
            if isinstance(leaf, Tensor):
                self._outputs[leaf], self.last_readers[call, at] = (call, at), call + 1

    def compare(self, block: nn.Module, output: Any) -> None:
        if not _tensors(output):
            raise RuntimeError("The block hands on its results where they cannot be compared.")
        expected = self._profiles[self._replay.finished]
        for ours, theirs in zip(_profile(output), expected, strict=True):
            if not (ours - theirs).norm() <= 1e-3 * theirs.norm():
                raise RuntimeError("The block depends on a side effect of an earlier one.")


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _is_opaque(leaf: Any) -> bool:
    """Whether it may hold tensors, or other state, where pytrees do not look."""
    has_state = hasattr(leaf, "__dict__") or hasattr(leaf, "__slots__")
    return isinstance(leaf, np.ndarray) or (has_state and not isinstance(leaf, Tensor))


def _has_floats(value: Any) -> bool:
    is_plain = type(value) is Tensor and value.layout == torch.strided and not value.is_nested
    return is_plain and value.is_floating_point()


def _profile(output: Any) -> list[Tensor]:
    """A few numbers for each tensor, by which to tell it from another."""
    tensors = (widened(each) for each in _tensors(output) if _has_floats(each))
    sizes = (each.abs().clamp(max=1e6) for each in tensors)  # An attention mask would overflow.
    return [torch.atleast_2d(each).flatten(0, -2).sum(0) for each in sizes]


def _without_replicas(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    """The wrapper's own pass would start threads, or wait for ranks that have other batches."""
    if devices := wrapper.device_ids:
        args, kwargs = tree_map_only(Tensor, lambda each: each.to(devices[0]), (args, kwargs))
    return wrapper.module(*args, **kwargs)


def copied(value: Any) -> Any:
    """A model may write into what it gets."""
    return tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), value)


@contextlib.contextmanager
def overridden(owner: object, name: str, value: Any) -> Iterator[None]:
    """Gives this one object another attribute for a while."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    try:
        attributes[name] = value
        yield
    finally:
        attributes.pop(name, None)
        attributes.update(before)
