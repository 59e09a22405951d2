"""Custom autograd functions, and what a backward pass keeps from its forward pass.

See Note [Gradients are matrices]. Autograd sums a gradient down to the shape of its input, and if
nnz equals the number of columns, it would silently do so with a matrix meant for a sparse one.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules._functions import BackwardHookFunction

from sparsemod._ops.autograd import check_graph, for_autograd, for_python, pattern_of
from sparsemod._patches import patch
from sparsemod._pattern import Pattern
from sparsemod._tensor import Sparse
from sparsemod._tensor.changes import RECOMPUTING, clock
from sparsemod._tensor.handlers import instances
from sparsemod._tensor.sparse import Handler, check_unchanged, describe, is_plain, wrap

_MODULE = "torch.autograd.function"
_FRAME = "torch.utils.checkpoint:_CheckpointFrame"

# PyTorch 2.13 gave the frame a method that saves its inputs, and lets handlers see `inputs=`.
_IS_OLD = torch.__version__ < "2.13"

feature = patch.Feature(
    "Custom autograd functions", "torch.autograd", ["torch.autograd:Function.apply"]
)
feature.override(f"{_MODULE}:BackwardCFunction", "apply", "save_for_backward", "register_hook")

#: By the class of an autograd function, what runs in its place if it gets a sparse tensor.
FUNCTION_HANDLERS: dict[type, Handler] = {}

_new_contexts: ContextVar[list[Any] | None] = ContextVar("new_contexts", default=None)


class _SparseContext:
    """For the context of a function that may see a sparse tensor. It is its node in the graph."""

    _sparse_inputs: Sequence[Pattern | None] = ()  # For each argument.
    _sparse_outputs: Sequence[Pattern | None] = ()
    _sparse_leaves: Sequence[Callable[..., None]] = ()  # Checks that none has changed its pattern.
    _sparse_saved: Mapping[int, Pattern] = {}

    def __init__(self) -> None:
        if (contexts := _new_contexts.get()) is not None:
            contexts.append(self)

    def save_for_backward(self: Any, *tensors: Any, **options: Any) -> None:
        self._sparse_saved = _patterns(tensors)
        super().save_for_backward(*tensors, **options)  # type: ignore[misc]

    @property
    def saved_tensors(self: Any) -> tuple[Tensor, ...]:
        return _restored(super().saved_tensors, self._sparse_saved)  # type: ignore[misc]

    def apply(self: Any, *gradients: Any, **options: Any) -> Any:
        matrices = _as_matrices(gradients, self._sparse_outputs)
        return self._at_entries(super().apply(*matrices, **options))  # type: ignore[misc]

    def apply_boxed(self: Any, gradients: list[Any]) -> Any:
        gradients[:] = _as_matrices(gradients, self._sparse_outputs)
        return self._at_entries(super().apply_boxed(gradients))  # type: ignore[misc]

    def register_hook(self: Any, hook: Callable[..., Any]) -> Any:
        """The backward hooks of modules sit on such a node."""
        inputs, outputs = self._sparse_inputs, self._sparse_outputs

        def on_values(for_inputs: Any, for_outputs: Any) -> Any:
            result = hook(_as_matrices(for_inputs, inputs), _as_matrices(for_outputs, outputs))
            if result is None or len(result) != len(inputs):
                return result
            pairs = zip(result, inputs, strict=True)
            return tuple(for_autograd("A hook", *pair, may_drop=False) for pair in pairs)

        is_of_module = self._forward_cls is BackwardHookFunction and (inputs or outputs)
        return super().register_hook(on_values if is_of_module else hook)  # type: ignore[misc]

    def _at_entries(self: Any, result: Any) -> Any:
        for check in self._sparse_leaves:
            check(None)
        gradients = list(result) if isinstance(result, tuple) else [result]
        for at, pattern in enumerate(self._sparse_inputs[: len(gradients)]):
            if self.needs_input_grad[at]:
                gradient = gradients[at]
                if pattern and is_plain(gradient) and gradient.dim() > len(pattern.shape):
                    gradient = gradient.sum_to_size(pattern.shape)  # As autograd does for a batch.
                gradients[at] = for_autograd(self.name(), gradient, pattern, may_drop=True)
        return tuple(gradients) if self._sparse_inputs else result


def _as_matrices(gradients: Sequence[Any], patterns: Sequence[Pattern | None]) -> tuple[Any, ...]:
    return tuple(map(for_python, gradients, patterns or [None] * len(gradients)))


@feature.wrap(f"{_MODULE}:_SingleLevelFunction.apply", patch.always)
def apply(original: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Has `backward` and the backward hooks of modules get and give matrices, and lets reentrant
    checkpointing notice a change of pattern. Splits and joins matrices for `Scatter` and `Gather`.
    Every `Function.apply` comes here, also one that was bound earlier."""
    if function in FUNCTION_HANDLERS and any(map(_is_sparse, args)):
        return FUNCTION_HANDLERS[function](*args, **kwargs)
    if not torch.is_grad_enabled():
        return original(function, *args, **kwargs)
    has_sparse = any(map(_is_sparse, args))
    # Under saved-tensor hooks, it may save a sparse tensor that is no argument.
    if has_sparse or torch._C._autograd._top_saved_tensors_default_hooks(False):
        # Outputs do not always lead to the context: a view that was changed in place hides it.
        function._backward_cls = patch.with_mixin(function._backward_cls, _SparseContext)
        token = _new_contexts.set(contexts := list[Any]())
        try:
            outputs = _as_tuple(result := original(function, *args, **kwargs))
        finally:
            _new_contexts.reset(token)
        ctx = contexts[0]
    else:
        outputs = _as_tuple(result := original(function, *args, **kwargs))
        ctx = _context_of(function, outputs)
    if ctx is not None and (has_sparse or any(map(_is_sparse, outputs))):
        _note_patterns(ctx, args, outputs)
    if hasattr(ctx, "run_function"):
        ctx.run_function = _recomputing(ctx.run_function, {})
    return result


def _context_of(function: type, outputs: Sequence[Any]) -> Any:
    for output in outputs:
        if getattr(node := getattr(output, "grad_fn", None), "_forward_cls", None) is function:
            return node
    return None


_is_sparse = Sparse.__instancecheck__


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _note_patterns(ctx: Any, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
    patch.specialize(ctx, _SparseContext)
    ctx._sparse_inputs, ctx._sparse_outputs = (
        [*map(pattern_of, inputs)],
        [*map(pattern_of, outputs)],
    )
    ctx._sparse_leaves = [
        functools.partial(check_unchanged, weakref.ref(each), each._change)
        for each in inputs
        if isinstance(each, Sparse) and each._observers and each.requires_grad
    ]


def _patterns(values: Sequence[Any]) -> dict[int, Pattern]:
    return {at: value._pattern for at, value in enumerate(values) if isinstance(value, Sparse)}


def _restored(values: Sequence[Any], patterns: dict[int, Pattern]) -> tuple[Any, ...]:
    """A saved-tensor hook may give back the values in place of a sparse tensor."""
    restored = list(values)
    for at, pattern in patterns.items():
        value = restored[at]
        if isinstance(value, Sparse):
            continue
        if value.shape != pattern.values_shape:
            raise RuntimeError(
                f"A saved-tensor hook turned a sparse tensor of {pattern.describe()} into "
                f"{describe(value)}. It must give back that sparse tensor, or its values."
            )
        with torch.enable_grad():
            restored[at] = wrap(value, pattern.to(value.device))
    return tuple(restored)


def _recomputing(function: Callable[..., Any], patterns: dict[int, Pattern]) -> Callable[..., Any]:
    """`function`, in which a tensor refuses to be read if its pattern changes from now on."""
    moment = clock.now

    def recompute(*args: Any, **kwargs: Any) -> Any:
        token = RECOMPUTING.set(range(moment + 1, clock.now + 1))
        try:
            return function(*_restored(args, patterns), **kwargs)
        finally:
            RECOMPUTING.reset(token)

    return recompute


checkpointing = patch.Feature(
    "Activation checkpointing", "torch.utils.checkpoint", ["torch.utils.checkpoint:checkpoint"]
)


@checkpointing.wrap(f"{_FRAME}.__init__" if _IS_OLD else f"{_FRAME}.save_inputs", patch.always)
def save_inputs(original: Callable[..., None], frame: Any, *args: Any, **kwargs: Any) -> None:
    """Keeps the patterns of its inputs, and lets the recomputation notice a change of pattern."""
    original(frame, *args, **kwargs)
    frame.recompute_fn = _recomputing(frame.recompute_fn, _patterns(args))


def run_backward(original: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
    """Does for `backward(inputs=...)` what its handler does on later versions."""
    check_graph(outputs, instances(Sparse, (args, kwargs)))
    return original(outputs, *args, **kwargs)


if _IS_OLD:
    feature.wrap("torch.autograd:_engine_run_backward")(run_backward)
