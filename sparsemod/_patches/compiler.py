"""``torch.compile``: its graphs hold plain values, and only our handlers may put them there.

Before PyTorch 2.13, or if a name that this needs is missing, it breaks its graph at sparse tensors.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.fx import Proxy
from torch.utils._pytree import tree_leaves

from sparsemod._errors import unsupported
from sparsemod._ops.read_only import DenseCopy
from sparsemod._patches import patch
from sparsemod._pattern.core import OF_A_PATTERN, STATIC_ADDRESS
from sparsemod._tensor import Sparse, tracing
from sparsemod._tensor.sparse import HANDLERS, note_in_graph
from sparsemod._tensor.tripwire import disarmed

_NEW_COMPILER = "torch._dynamo" if torch.__version__ >= "2.13" else None
_VARIABLES = "torch._dynamo.variables"
_BUILDER = f"{_VARIABLES}.builder"
_SUBCLASS = f"{_VARIABLES}.torch_function:TensorWithTFOverrideVariable"

# Any version needs the first. Without the last, nnz is a constant of each graph.
inputs = patch.Feature("Inputs of torch.compile", "torch._dynamo", ["torch:compile"])
feature = patch.Feature("torch.compile", _NEW_COMPILER)
any_nnz = patch.Feature("torch.compile for any nnz", _NEW_COMPILER)

feature.override(_SUBCLASS, "as_proxy", "call_torch_function")
feature.override("torch._dynamo.output_graph:OutputGraph", "call_user_compiler")
feature.override(
    "torch._dynamo.output_graph:SubgraphTracer",
    "create_proxy",
    "maybe_lift_tracked_freevar_to_input",
)


@feature.setup
def _allow_tracing() -> None:
    tracing.can_be_traced = inputs.install()


@feature.wrap(f"{_SUBCLASS}.__init__", lambda arguments: any(map(_is_our_class, arguments)))
def trace_through_handlers(
    original: Callable[..., None], variable: Any, *args: Any, **kwargs: Any
) -> None:
    """Has a handler mean the same when it is traced as when it is run, and breaks the graph where
    the compiler would go around the handlers, as in iteration. Fake tensors have no tripwire."""
    from torch._dynamo.variables.torch import get_overridable_functions

    original(variable, *args, **kwargs)
    patch.specialize(variable, _SparseVariable)
    get_overridable_functions().update(HANDLERS)  # The compiler's list lacks `torch.sparse.*`.


def _is_our_class(value: object) -> bool:
    return value is Sparse or value is DenseCopy


class _SparseVariable:
    """For the compiler's stand-in for a sparse tensor, or for one of its rows."""

    def call_torch_function(self: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
        from torch._dynamo.variables.torch_function import (
            call_torch_function,
            get_torch_function_fn,
        )

        if self.class_type is not Sparse:
            return super().call_torch_function(tx, *args, **kwargs)  # type: ignore[misc]
        # The method would turn dispatch off in the handler, where `W.shape` is then the values'.
        if not hasattr(self, "torch_function_fn"):
            self.torch_function_fn = get_torch_function_fn(tx, self)
        return call_torch_function(tx, self.torch_function_fn, *args, **kwargs)

    def as_proxy(self: Any, **options: Any) -> Any:
        from torch._dynamo.symbolic_convert import InstructionTranslator

        proxy, tx = super().as_proxy(**options), InstructionTranslator.current_tx()  # type: ignore[misc]
        if tx.output.should_exit or _is_in_handler(tx) or not _is_our_class(self.class_type):
            return proxy
        for tracer in (proxy.tracer, tx.output.current_tracer):
            patch.specialize(tracer, _GuardedTracer)
        return _Unhandled(proxy.node, proxy.tracer)


def _is_in_handler(tx: Any) -> bool:
    """Whether dispatch is off in the traced code, and our own code has turned it off."""
    if tx.symbolic_torch_function_state.torch_function_subclass_enabled:
        return False
    frame = tx.output.current_tx
    while frame is not None and not frame.f_globals.get("__name__", "").startswith("sparsemod."):
        frame = getattr(frame, "parent", None)
    return frame is not None


class _Unhandled(Proxy):
    """A sparse tensor in the graph, as code outside our handlers gets it."""


class _GuardedTracer:
    """For a graph that such a tensor may try to enter."""

    def create_proxy(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _Unhandled in map(type, tree_leaves((args, kwargs))):
            _break_graph()
        return super().create_proxy(*args, **kwargs)  # type: ignore[misc]

    def maybe_lift_tracked_freevar_to_input(self: Any, value: Any, **options: Any) -> Any:
        # A subgraph's outputs come here. A custom function's would get gradients without a pattern.
        if type(value) is _Unhandled and self.source_target == "autograd.Function":
            _break_graph()
        return super().maybe_lift_tracked_freevar_to_input(value, **options)  # type: ignore[misc]


def _break_graph() -> None:
    from torch._dynamo.exc import unimplemented

    unimplemented(
        gb_type="Operation on a sparsemod tensor",
        context="",
        explanation="This operation on a sparse tensor runs only outside the graph.",
        hints=["Use `W.values()` and `W.with_values(...)`, or allow graph breaks."],
    )


class _PlainInputs:
    """For a graph with sparse inputs. It, and its backward pass, expect plain tensors."""

    def call_user_compiler(self: Any, *args: Any, **kwargs: Any) -> Any:
        compiled = super().call_user_compiler(*args, **kwargs)  # type: ignore[misc]
        return lambda *inputs: compiled(*map(_plain, inputs))


def _plain(value: Any) -> Any:
    if not isinstance(value, (Sparse, DenseCopy)):
        return value
    if isinstance(value, Sparse):
        value._check_current()
        if isinstance(value.grad_fn, BackwardCFunction):
            note_in_graph(value)
    with disarmed():
        return Tensor.as_subclass(value, Tensor)


@feature.wrap("torch._dynamo.utils:to_subclass", lambda arguments: arguments[1] is Sparse)
def note_result(original: Callable[..., Sparse], *args: Any) -> Sparse:
    """Lets a custom function find the pattern of a sparse result of a graph."""
    note_in_graph(result := original(*args))
    return result


def _is_sparse_or_indices(arguments: Sequence[Any]) -> bool:
    tensors = [each for each in arguments if isinstance(each, Tensor)]
    if torch.compiler.is_exporting():  # It needs its constants.
        return any(isinstance(each, Sparse) for each in tensors)
    return any(
        isinstance(each, Sparse | DenseCopy) or OF_A_PATTERN in vars(each) for each in tensors
    )


@inputs.wrap(f"{_BUILDER}:VariableBuilder.wrap_tensor", _is_sparse_or_indices)
def keep_as_input(original: Callable[..., Any], builder: Any, value: Tensor) -> Any:
    """Keeps values and indices inputs of the graph. As constants, which freezing or a guarded
    address would make them, they lose their class and miss a change of pattern. The compiled
    graph gets them as plain tensors."""
    from torch._dynamo import config
    from torch._inductor import config as inductor

    if torch.compiler.is_exporting() and isinstance(value, Sparse):
        way_out = "Multiply outside `torch.cond` and the like, or export with `strict=False`."
        raise unsupported("torch.export", "cannot compile code with a sparse tensor", way_out)
    names = ("prepare_freezing", "install_free_tensors")
    if isinstance(value, Sparse) and "_pattern" in vars(value) and value._pattern.is_known:
        value._pattern.packed  # noqa: B018  A graph takes it, and cannot trace its making.
        value.has_value()  # Traced code cannot look whether a graph still has its ones.
    if STATIC_ADDRESS in vars(value):
        vars(value)[STATIC_ADDRESS] = "unguarded"
    with (
        config.patch({name: False for name in names if hasattr(config, name)}),
        inductor.patch(freezing=False),
    ):
        variable = original(builder, value)
    output = builder.tx.output
    if isinstance(value, Sparse | DenseCopy) and tracing.can_be_traced:
        patch.specialize(output, _PlainInputs)
    if not any_nnz.missing and any_nnz.module and _has_free_nnz(value):
        # No guard may compare `W.size()` with the symbol for nnz. Values fit their pattern.
        others = (each for each in output.tracked_fakes if each.source != builder.source)
        output.tracked_fakes[:] = others
    return variable


def _has_free_nnz(tensor: Any) -> bool:
    """The compiler treats sizes of 0 and 1 apart, and rebuilds a view from the size of its base."""
    if type(tensor) is not Sparse or "_pattern" not in vars(tensor) or tensor._is_view():
        return False
    values = tensor._unchecked_values()
    return len(values) > 1 and values.is_contiguous() and not values.storage_offset()


def _has_symbolic_size(arguments: Sequence[Any]) -> bool:
    tensor = arguments[0]
    if torch.compiler.is_exporting() or not isinstance(tensor, Tensor):
        return False
    return OF_A_PATTERN in vars(tensor) or _has_free_nnz(tensor)


@any_nnz.wrap(f"{_BUILDER}:_automatic_dynamic", _has_symbolic_size)
def size_by_symbol(
    original: Callable[..., Any], tensor: Tensor, tx: Any, source: Any, *args: Any, **kwargs: Any
) -> Any:
    """Gives values and indices a size that may change, so that one graph serves every block of a
    model. It would read that from `W.size()` at run time, and get the number of rows."""
    from torch._dynamo.source import AttrSource, TensorProperty, TensorPropertySource
    from torch._dynamo.variables.builder import VariableBuilder
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    context = original(tensor, tx, source, *args, **kwargs)
    sizes = list(context.dynamic_sizes)
    if not isinstance(tensor, Sparse):
        sizes[-1] = DimDynamic.DYNAMIC
    elif getattr(source, "member", None) != "_base":
        builder = VariableBuilder(tx, AttrSource(AttrSource(source, "_pattern"), "nnz"))
        nnz: Any = builder.wrap_symint(tensor._pattern.nnz, DimDynamic.DYNAMIC)
        # Traced code may read nnz without fixing it, as it would any integer of a module.
        tx.output.variable_tracker_cache[builder.source] = nnz
        symbols = context.shape_env_to_source_to_symbol_cache.setdefault(
            id(tx.output.shape_env), {}
        )
        symbols[TensorPropertySource(source, TensorProperty.SIZE, 0).name] = nnz.sym_num.node.expr
        sizes[0] = DimDynamic.DYNAMIC
    return dataclasses.replace(context, dynamic_sizes=sizes)
