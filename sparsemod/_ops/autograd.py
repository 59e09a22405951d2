"""Autograd: gradients, hooks and the backward pass.

Note [Gradients are matrices]

Autograd, DDP and FSDP keep the gradient of a sparse tensor as a plain vector, with one number per
entry. Python must never see that vector: `W.grad`, hooks, `autograd.grad` and custom functions all
get a sparse tensor with the pattern of W, and may give back any form of the matrix. Each way
between the two goes through `for_python` and `for_autograd`.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from sparsemod._errors import PER_ENTRY_HINT, unsupported
from sparsemod._ops.operands import (
    as_operand,
    refuse_window,
    require_same_pattern,
    sample,
    values_within,
)
from sparsemod._pattern import Pattern
from sparsemod._tensor import Sparse
from sparsemod._tensor.handlers import (
    contains_sparse,
    functions_named,
    getter,
    implements,
    implements_unary,
    instances,
    on_storage,
    without_dispatch,
)
from sparsemod._tensor.sparse import (
    HANDLERS,
    as_gradient,
    describe,
    is_dtensor,
    is_plain,
)

Hook = Callable[[Any], Any]
_ORIGINAL = "_sparsemod_hook"

#: The key under which a gradient accumulator keeps the check that it is still its leaf's.
ACCUMULATOR_CHECK = "sparsemod.check"
#: Those checks. There is none unless a graph from before a change of pattern is still alive.
accumulator_checks: weakref.WeakSet[Callable[..., None]] = weakref.WeakSet()


def for_python(values: Tensor | None, pattern: Pattern | None) -> Tensor | None:
    """Autograd's gradient of a tensor that has `pattern`, or that is dense."""
    if values is None or pattern is None or isinstance(values, Sparse):
        return values
    return as_gradient(values, pattern.replica(values.device))


def for_autograd(name: str, gradient: Any, pattern: Pattern | None, *, may_drop: bool) -> Any:
    """The inverse of `for_python`, for whatever `name` was given as a gradient.

    With `may_drop`, it is a derivative by every position, of which only the entries can use theirs.
    """
    if not isinstance(gradient, Tensor):
        return gradient
    if pattern is None:
        return gradient.to_dense() if isinstance(gradient, Sparse) else gradient
    gradient = as_operand(gradient)
    if isinstance(gradient, Sparse):
        require_same_pattern(name, pattern, gradient._pattern)
        return gradient.values()
    if gradient.shape != pattern.shape:
        raise ValueError(
            f"The gradient of a sparse tensor of {pattern.describe()} has that shape too, but "
            f"`{name}` came with {describe(gradient)}. {PER_ENTRY_HINT}"
        )
    if is_dtensor(gradient):
        raise unsupported(name, "takes no dense DTensor as the gradient of a sparse tensor")
    return (sample if may_drop else values_within)(gradient, pattern.replica(gradient.device))


def pattern_of(value: object) -> Pattern | None:
    return value._pattern if isinstance(value, Sparse) else None


def with_matrices(hook: Hook, tensor: Sparse) -> Hook:
    """`hook` as autograd can call it for `tensor`."""
    attributes = vars(tensor)  # The tensor itself would make a cycle, and its pattern may change.

    @functools.wraps(hook)
    def on_values(values: Tensor | None) -> Any:
        pattern = attributes["_pattern"]
        result = hook(for_python(values, pattern))
        return for_autograd("register_hook", result, pattern, may_drop=False)

    setattr(on_values, _ORIGINAL, hook)
    return on_values


def without_matrices(hook: Hook) -> Hook:
    """The inverse of `with_matrices`."""
    return getattr(hook, _ORIGINAL, hook)  # type: ignore[no-any-return]


def batch_of(values: Tensor, pattern: Pattern) -> Tensor:
    """The batch whose items all have `pattern`, with the values that `values` stacks."""
    pattern, count = pattern.replica(values.device), len(values)

    def build() -> tuple[Pattern]:
        indices = pattern.coordinates().long()
        items = torch.arange(count, device=indices.device).repeat_interleave(pattern.nnz)
        return (
            Pattern(torch.cat([items[None], indices.repeat(1, count)]), (count, *pattern.shape)),
        )

    return as_gradient(values.flatten(0, 1), pattern.derived(("batch", count), build)[0])


_READABLE = """
    grad_fn _grad_fn grad_dtype requires_grad retains_grad is_leaf output_nr _version
    _base _backward_hooks _post_accumulate_grad_hooks _has_grad_dtype_override
""".split()
_WRITABLE = ["grad_dtype", "_backward_hooks", "_post_accumulate_grad_hooks"]
_METHODS = ["register_post_accumulate_grad_hook", "retain_grad"]

for _func in (
    *(getter(name) for name in _READABLE if hasattr(Tensor, name)),
    *(getattr(Tensor, name).__set__ for name in _WRITABLE if hasattr(Tensor, name)),
    *functions_named(*_METHODS),
):
    HANDLERS[_func] = on_storage(_func)

_requires_grad_ = on_storage(Tensor.requires_grad_)
_detach_ = on_storage(Tensor.detach_)
_register_hook = on_storage(Tensor.register_hook)
_set_grad = on_storage(Tensor.grad.__set__)  # type: ignore[union-attr]
# Not `on_storage`: hooks and recomputation run inside these two, and must still see matrices.
_backward = without_dispatch(torch.autograd.backward)
_grad = without_dispatch(torch.autograd.grad)


def _check_trainable(tensor: Sparse, requires_grad: bool) -> None:
    if requires_grad and not (tensor.is_floating_point() or tensor.is_complex()):
        raise ValueError(
            f"requires_grad=True needs floating or complex values, but these are {tensor.dtype}. "
            "Convert them with `.float()` first, or leave the tensor frozen."
        )


@implements_unary(Tensor.requires_grad_)
def requires_grad_(input: Sparse, requires_grad: bool = True) -> Sparse:
    _check_trainable(input, requires_grad)
    if input._accumulated is not None and input._accumulated.requires_grad != requires_grad:
        input._accumulated.requires_grad_(requires_grad)
        input._accumulated = None
        return input
    shared = input._shared_values
    if shared is not None and shared.requires_grad:  # They are what trains; see `storage.value()`.
        shared.requires_grad_(requires_grad) if shared.is_leaf or requires_grad else detach_(input)
    else:
        _requires_grad_(input, requires_grad)
    return input


@implements_unary(*functions_named("detach_"))
def detach_(input: Sparse) -> Sparse:
    if input._accumulated is not None and input._accumulated.requires_grad:
        input._accumulated.detach_()  # As `zero_grad` does after `create_graph=True`.
        input._accumulated = None
        return input
    if input._shared_values is not None and input._shared_values.requires_grad:
        input._shared_values = None
    return _detach_(input)  # type: ignore[no-any-return]


@implements(Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
def set_requires_grad(input: Sparse, requires_grad: bool) -> None:
    requires_grad_(input, requires_grad)


for _name in ("grad", "_grad"):
    HANDLERS[getter(_name)] = vars(Sparse)["grad"].fget


@implements(Tensor.grad.__set__, Tensor._grad.__set__)  # type: ignore[union-attr, attr-defined]
def set_grad(input: Sparse, gradient: Tensor | None = None) -> None:
    if gradient is not None and gradient is input.grad:  # As in `W.grad *= 2`.
        return
    pattern = input._pattern
    # FSDP hands over the values that it has reduced. So does DDP, for a step in the backward pass.
    is_in_backward = input._observers and "_in_backward_optimizers" in vars(input)
    is_reduced = is_in_backward or (pattern.is_sharded and is_dtensor(gradient))
    if not (is_reduced and is_plain(gradient)):
        refuse_window("W.grad", gradient, pattern)
        gradient = for_autograd("W.grad = x", gradient, pattern, may_drop=False)
    _set_grad(input, gradient if gradient is None or gradient.requires_grad else gradient.detach())
    input._gradient = None


HANDLERS[Tensor.grad.__delete__] = set_grad  # type: ignore[union-attr]


@implements_unary(Tensor.register_hook)
def register_hook(input: Sparse, hook: Callable[[Tensor], Any]) -> Any:
    return _register_hook(input, with_matrices(hook, input))


def _seeds(outputs: Any, gradients: Any, is_batch: bool = False) -> Any:
    """Gradients for `outputs`. Autograd's own check would let a row pass for a matrix."""
    outputs = outputs if isinstance(outputs, (list, tuple)) else [outputs]
    if not contains_sparse([outputs, gradients]):
        return gradients
    if gradients is None:
        gradients = [None] * len(outputs)
    gradients = gradients if isinstance(gradients, (list, tuple)) else [gradients]

    def seed(output: Any, gradient: Any) -> Any:
        pattern = pattern_of(output)
        if pattern is not None and gradient is None and output.numel() > 1:
            raise RuntimeError("A sparse output is no scalar: reduce it, or pass its gradient.")
        if pattern is not None and is_batch:
            items = (gradient[at] for at in range(len(gradient)))
            return torch.stack(
                [for_autograd("grad", each, pattern, may_drop=True) for each in items]
            )
        return for_autograd("backward", gradient, pattern, may_drop=True)

    return [seed(*pair) for pair in zip(outputs, gradients, strict=True)]


def _values_of(outputs: Any) -> list[Any]:
    outputs = outputs if isinstance(outputs, (list, tuple)) else [outputs]
    with torch.enable_grad():
        return [_root(output) if isinstance(output, Sparse) else output for output in outputs]


def _root(output: Sparse) -> Any:
    # A result of `vjp`, whose graph no operator sees any more.
    if torch._C._functorch.is_dead_tensor_wrapper(output):  # type: ignore[attr-defined]
        return GradientEdge(output.grad_fn, output.output_nr)  # type: ignore[arg-type]
    return output.values()


@implements(torch.autograd.backward)
def backward(tensors: Any, grad_tensors: Any = None, **options: Any) -> None:
    check_graph(_values_of(tensors), instances(Sparse, options.get("inputs")))
    _backward(_values_of(tensors), _seeds(tensors, grad_tensors), **options)


@implements(Tensor.backward)
def tensor_backward(input: Tensor, gradient: Any = None, **options: Any) -> None:
    backward(input, gradient, **options)


@implements(torch.autograd.grad)
def grad(outputs: Any, inputs: Any, grad_outputs: Any = None, **options: Any) -> Any:
    check_graph(_values_of(outputs), instances(Sparse, inputs))
    is_batch = options.get("is_grads_batched", False)
    seeds = _seeds(outputs, grad_outputs, is_batch)
    found = _grad(_values_of(outputs), inputs, seeds, **options)

    def result(values: Tensor | None, pattern: Pattern | None) -> Tensor | None:
        if is_batch and pattern is not None and is_plain(values):
            return batch_of(values, pattern)  # type: ignore[arg-type]
        return for_python(values, pattern)

    inputs = [inputs] if isinstance(inputs, (Tensor, GradientEdge)) else inputs
    return tuple(map(result, found, map(pattern_of, inputs)))


def graph_nodes(roots: Sequence[Any]) -> Iterator[Any]:
    """Each node that a gradient from `roots` would pass."""
    pending, seen = list(roots), set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            yield node


def check_graph(outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
    """Raise if `outputs` depend on one of `inputs` as it was before a change of pattern.

    A backward pass for named inputs skips a retired accumulator, and would lose its share.
    """
    if not accumulator_checks:
        return
    wanted = set(map(id, inputs))
    roots = [getattr(each, "grad_fn", getattr(each, "node", None)) for each in outputs]
    for node in graph_nodes(roots):
        if id(getattr(node, "variable", None)) in wanted and ACCUMULATOR_CHECK in node.metadata:
            node.metadata[ACCUMULATOR_CHECK](None)
