"""``torch.compile``: its graphs hold plain values, and only our handlers may put them there.

Before PyTorch 2.13, or if one of these targets is missing, it breaks its graph at sparse tensors.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.fx import Proxy
from torch.utils._pytree import tree_leaves

from sparsemod.errors import unsupported
from sparsemod.integrations import patch
from sparsemod.pattern.core import OF_A_PATTERN, STATIC_ADDRESS
from sparsemod.tensor import Sparse
from sparsemod.tensor.containers import instances
from sparsemod.tensor.read_only import DenseCopy
from sparsemod.tensor.sparse import note_custom_function, note_in_graph
from sparsemod.tensor.table import HANDLERS
from sparsemod.tensor.tracing import on_first_compile
from sparsemod.tensor.tripwire import disarmed

feature = patch.Feature("torch.compile", "torch._dynamo" if torch.__version__ >= "2.13" else None)
on_first_compile(feature.install)
# Any version needs this one, so it goes in apart from the others.
constants = patch.Feature("torch.compile with freezing", "torch._dynamo", ["torch:compile"])

_VARIABLES = "torch._dynamo.variables"


class _Unhandled(Proxy):
    """A sparse tensor in the graph, as code outside our handlers gets it."""


class _ReadOnly(Proxy):
    """The same for a row or a diagonal, which only a write would get wrong."""


def _is_sparse(variable: Any) -> bool:
    return getattr(variable, "class_type", None) is Sparse


def _has_subclass_inputs(arguments: Sequence[Any]) -> bool:
    return bool(instances(Sparse | DenseCopy, arguments))  # type: ignore[arg-type]


@feature.wrap("torch._dynamo.output_graph:OutputGraph.call_user_compiler", _has_subclass_inputs)
def pass_values(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A compiled graph, and the backward pass that gets its inputs, expect plain tensors."""
    compiled = original(*args, **kwargs)
    return lambda *inputs: compiled(*map(_plain, inputs))


def _plain(value: Any) -> Any:
    if not isinstance(value, (Sparse, DenseCopy)):
        return value
    if isinstance(value, Sparse):
        value._check_current()
        if isinstance(value.grad_fn, BackwardCFunction):
            note_custom_function(value)
    with disarmed():
        return Tensor.as_subclass(value, Tensor)


@feature.wrap("torch._dynamo.utils:to_subclass", lambda arguments: arguments[1] is Sparse)
def note_result(original: Callable[..., Sparse], *args: Any) -> Sparse:
    """Lets a custom function find the pattern of a sparse result of a graph."""
    note_in_graph(result := original(*args))
    return result


def _has_sparse_variable(arguments: Sequence[Any]) -> bool:
    from torch._dynamo.variables.base import VariableTracker

    variables = instances(VariableTracker, arguments[1:])
    return any(each.is_tensor() and _is_sparse(each.realize()) for each in variables)


@feature.wrap(
    f"{_VARIABLES}.torch:TorchInGraphFunctionVariable.torch_function_override_enabled",
    _has_sparse_variable,
)
def dispatch(original: Callable[..., bool], function: Any, tx: Any, args: Any, kwargs: Any) -> bool:
    """Its list of the functions that consult `__torch_function__` lacks `torch.sparse.*`."""
    return original(function, tx, args, kwargs) or (
        function.get_function() in HANDLERS
        and tx.symbolic_torch_function_state.torch_function_subclass_enabled
    )


@feature.wrap(
    f"{_VARIABLES}.torch_function:TensorWithTFOverrideVariable.as_proxy",
    lambda arguments: getattr(arguments[0], "class_type", None) in (Sparse, DenseCopy),
)
def mark(original: Callable[..., Any], variable: Any) -> Any:
    """Marks a sparse tensor that is on its way into the graph from outside a handler."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    proxy, tx = original(variable), InstructionTranslator.current_tx()
    return (
        proxy
        if tx.output.should_exit or _is_in_handler(tx)
        else _Unhandled(proxy.node, proxy.tracer)
    )


def _is_in_handler(tx: Any) -> bool:
    """Whether dispatch is off in the traced code, and our own code has turned it off."""
    if tx.symbolic_torch_function_state.torch_function_subclass_enabled:
        return False
    frame = tx.output.current_tx
    while frame is not None and not frame.f_globals.get("__name__", "").startswith("sparsemod."):
        frame = getattr(frame, "parent", None)
    return frame is not None


def _has_marked_operand(arguments: Sequence[Any]) -> bool:
    leaves = tree_leaves(arguments)
    is_assignment = any(leaf is operator.setitem for leaf in leaves)
    proxies = [type(leaf) for leaf in leaves if isinstance(leaf, Proxy)]
    return _Unhandled in proxies or (is_assignment and proxies[:1] == [_ReadOnly])


@feature.wrap("torch._dynamo.output_graph:SubgraphTracer.create_proxy", _has_marked_operand)
def break_graph(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """Breaks the graph at a marked tensor. The compiler has operations of its own, such as
    iteration, that consult no handler, and its fake tensors have no tripwire."""
    from torch._dynamo.exc import unimplemented

    unimplemented(
        gb_type="Operation on a sparsemod tensor",
        context="",
        explanation="This operation on a sparse tensor runs only outside the graph.",
        hints=["Use `W.values()` and `W.with_values(...)`, or allow graph breaks."],
    )


def _returns_sparse(arguments: Sequence[Any]) -> bool:
    from torch._dynamo.variables.lists import BaseListVariable

    lists = instances(BaseListVariable, arguments)
    return _has_sparse_variable([*arguments, *(each.items for each in lists)])


@feature.wrap(
    f"{_VARIABLES}.higher_order_ops:AutogradFunctionApplyVariable.trace_backward_graph",
    _returns_sparse,
)
def run_custom_function(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """Breaks the graph at a custom function with a sparse output. The compiler would trace its
    `backward` with a gradient that has lost its pattern."""
    break_graph(original)


def _is_sparse_or_indices(arguments: Sequence[Any]) -> bool:
    tensors = [each for each in arguments if isinstance(each, Tensor)]
    if torch.compiler.is_exporting():  # It needs its constants.
        return any(isinstance(each, Sparse) for each in tensors)
    return any(
        isinstance(each, Sparse | DenseCopy) or OF_A_PATTERN in vars(each) for each in tensors
    )


@constants.wrap(f"{_VARIABLES}.builder:VariableBuilder.wrap_tensor", _is_sparse_or_indices)
def keep_as_input(original: Callable[..., Any], builder: Any, value: Tensor) -> Any:
    """Keeps values and indices inputs of the graph. As constants, which freezing or a guarded
    address would make them, they lose their class and miss a change of pattern."""
    from torch._dynamo import config
    from torch._inductor import config as inductor

    if torch.compiler.is_exporting() and isinstance(value, Sparse):
        way_out = "Multiply outside `torch.cond` and the like, or export with `strict=False`."
        raise unsupported("torch.export", "cannot compile code with a sparse tensor", way_out)
    names = ("prepare_freezing", "install_free_tensors")
    if isinstance(value, Sparse) and "_pattern" in vars(value) and value._pattern.is_known:
        value._pattern.indices  # noqa: B018  A graph takes them, and cannot trace their decoding.
    if STATIC_ADDRESS in vars(value):
        vars(value)[STATIC_ADDRESS] = "unguarded"
    with (
        config.patch({name: False for name in names if hasattr(config, name)}),
        inductor.patch(freezing=False),
    ):
        return original(builder, value)
