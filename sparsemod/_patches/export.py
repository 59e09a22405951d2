"""``torch.export``, whose programs hold values under their own names and patterns as constants."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparsemod._errors import unsupported
from sparsemod._patches import patch
from sparsemod._pattern.caches import UNCAPTURABLE
from sparsemod._pattern.indices import INTEGER_DTYPES
from sparsemod._state.stock_layers import has_sparse_experts
from sparsemod._tensor import Sparse
from sparsemod._tensor.handlers import instances
from sparsemod._tensor.sparse import describe
from sparsemod._tensor.tracing import stand_in
from sparsemod._torch_sparse import sources

feature = patch.Feature("torch.export", "torch.export._trace", ["torch.export:export"])


def _alias(operator: Any) -> Any:
    """An operator of ours that is `operator` to all but the ONNX exporter."""
    name, schema = operator.overloadpacket.__name__, str(operator._schema)
    torch.library.define(f"sparsemod::{name}", schema[schema.index("(") :], tags=UNCAPTURABLE)
    torch.library.impl(f"sparsemod::{name}", "CompositeImplicitAutograd", operator)
    return getattr(torch.ops.sparsemod, name).default


# Graph libraries apply these to row pointers. The ONNX exporter makes a table of nodes x edges of
# the first, and refuses the second. By another name, they get translations that spare dense models.
_ALIASES = {
    operator: _alias(operator)
    for operator in (
        torch.ops.aten.repeat_interleave.self_Tensor,
        torch.ops.aten.segment_reduce.default,
    )
}


class _Slot(NamedTuple):
    """Where a module keeps a sparse tensor."""

    table: dict[str, Any]
    name: str
    tensor: Sparse


@feature.wrap("torch.export._trace:_export", patch.holds_sparse)
def export_values(original: Callable[..., Any], mod: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Shows export the values of a sparse model, and the model their matrices. Export swaps
    parameters for fake tensors, which have neither a pattern nor a tripwire."""
    for found in instances(Sparse, (args, kwargs)):
        raise unsupported(
            "torch.export",
            f"would fix the pattern of an input, {describe(found)}",
            "Make it a `SparseBuffer` of the model, or pass its `values()` and call `with_values`.",
        )
    slots = [
        _Slot(table, name, value)
        for module in mod.modules()
        for table in (module._parameters, module._buffers, vars(module))
        for name, value in table.items()
        if isinstance(value, Sparse)
    ]
    with _naming_experts(mod), _replaced(slots, _values_of), _presenting(mod, slots) as calls:
        # Only running the model's Python as it is lets the handlers see stand-ins.
        program = original(mod, *args, **kwargs | {"strict": False})
    if not calls:
        problem = f"runs a {type(mod).__name__} without its hooks, and would see the values alone"
        raise unsupported("torch.export", problem, "Put it into an `nn.Sequential`.")
    for name, constant in program.constants.items():
        if isinstance(constant, Tensor) and constant.dtype in INTEGER_DTYPES:
            program.constants[name] = constant.clone()  # Kernels trust a pattern's own tensors.
    _use_aliases(program)
    return program


@contextlib.contextmanager
def _naming_experts(model: nn.Module) -> Iterator[None]:
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    try:
        yield
    except GuardOnDataDependentSymNode as error:
        if not any(map(has_sparse_experts, model.modules())):
            raise
        problem = "cannot follow sparse experts, which run in a loop over those that are chosen"
        way_out = (
            "Spare them with a `filter`, or call `sparsemod.densify(model)` and then "
            '`model.set_experts_implementation("grouped_mm")`.'
        )
        raise unsupported("torch.export", problem, way_out) from error


def _use_aliases(program: Any) -> None:
    for node in program.graph.nodes:
        if node.target in _ALIASES:
            node.target = _ALIASES[node.target]
    program.graph_module.recompile()


def _values_of(slot: _Slot) -> Tensor:
    slot.tensor.has_value()  # A graph looks whether it has its ones while they can be read.
    values = slot.tensor.values().detach()
    if isinstance(slot.tensor, nn.Parameter):
        return nn.Parameter(values, slot.tensor.requires_grad)
    return values


def _matrix_of(slot: _Slot) -> Tensor:
    matrix = stand_in(Sparse, slot.table[slot.name], slot.tensor._pattern)
    matrix._was_written = slot.tensor._was_written
    return sources.inherit(matrix, slot.tensor, is_copy=True)


@contextlib.contextmanager
def _replaced(slots: list[_Slot], replacement: Callable[[_Slot], Tensor]) -> Iterator[None]:
    """Tied tensors stay tied."""
    before = [slot.table[slot.name] for slot in slots]
    new = {id(slot.tensor): replacement(slot) for slot in slots}
    try:
        for slot in slots:
            slot.table[slot.name] = new[id(slot.tensor)]
        yield
    finally:
        for slot, old in zip(slots, before, strict=True):
            slot.table[slot.name] = old


@contextlib.contextmanager
def _presenting(model: nn.Module, slots: list[_Slot]) -> Iterator[list[contextlib.ExitStack]]:
    """During each call of `model`, its slots hold matrices. Yields an item for each call."""
    calls: list[contextlib.ExitStack] = []

    def enter(module: nn.Module, args: Any) -> None:
        calls.append(contextlib.ExitStack())
        calls[-1].enter_context(_replaced(slots, _matrix_of))

    def leave(module: nn.Module, args: Any, result: Any) -> None:
        calls[-1].close()
        for found in instances(Sparse, result):
            way_out = "Return its `values()` or `to_dense()`."
            raise unsupported("torch.export", f"cannot return {describe(found)}", way_out)

    with (
        model.register_forward_pre_hook(enter, prepend=True),
        model.register_forward_hook(leave, always_call=True),
    ):
        try:
            yield calls
        finally:  # While it exports, PyTorch skips even that hook after an error.
            for call in reversed(calls):
                call.close()


def _register_translations() -> None:
    # Dense models must export with any version. Without these, the exporter refuses our operators.
    with contextlib.suppress(ImportError):
        importlib.import_module("sparsemod._patches.onnx")


# It cannot wait for the first pattern: a program that was loaded from a file needs none.
patch.after_import("onnxscript.function_libs.torch_lib.ops", _register_translations)
