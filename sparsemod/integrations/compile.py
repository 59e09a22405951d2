"""``torch.compile``: its graphs hold plain values, and only our handlers may put them there.

Importing the compiler takes seconds, so this installs itself when it first meets a sparse tensor.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.fx import Proxy
from torch.utils._pytree import tree_leaves

from sparsemod import tracing
from sparsemod.integrations import patch
from sparsemod.ops.copies import DenseCopy
from sparsemod.tensor import HANDLERS, Sparse


class _Unhandled(Proxy):
    """A sparse tensor in the graph, as code outside our handlers gets it."""


def _install() -> bool:
    """Whether this compiler has all that we need. If not, it breaks its graph at sparse tensors."""
    try:
        from torch._dynamo.exc import unimplemented
        from torch._dynamo.output_graph import OutputGraph, SubgraphTracer
        from torch._dynamo.symbolic_convert import InstructionTranslator
        from torch._dynamo.variables.torch import TorchInGraphFunctionVariable as Function
        from torch._dynamo.variables.torch_function import TensorWithTFOverrideVariable as Subclass
    except ImportError:
        return False
    needed = [
        (OutputGraph, "call_user_compiler"),
        (Function, "torch_function_override_enabled"),
        (Subclass, "as_proxy"),
        (SubgraphTracer, "create_proxy"),
    ]
    if not all(hasattr(*target) for target in needed):
        return False

    @patch.wrap(OutputGraph, "call_user_compiler")
    def pass_values(original: Callable[..., Any], output: Any, graph: Any, inputs: Any) -> Any:
        """A compiled graph, and the backward that it saves its inputs for, expect plain tensors."""
        compiled = original(output, graph, inputs)
        if not any(isinstance(input, (Sparse, DenseCopy)) for input in inputs):
            return compiled
        return lambda *args: compiled(*map(_plain, args))

    @patch.wrap(Function, "torch_function_override_enabled")
    def dispatch(
        original: Callable[..., bool], function: Any, tx: Any, args: Any, kwargs: Any
    ) -> bool:
        """Its list of functions that consult __torch_function__ lacks ``torch.sparse.*``."""
        return original(function, tx, args, kwargs) or (
            function.get_function() in HANDLERS
            and tx.symbolic_torch_function_state.torch_function_subclass_enabled
            and any(
                _is_sparse(arg.realize()) for arg in (*args, *kwargs.values()) if arg.is_tensor()
            )
        )

    @patch.wrap(Subclass, "as_proxy")
    def mark(original: Callable[..., Any], variable: Any) -> Any:
        proxy = original(variable)
        if _is_sparse(variable):
            tx = InstructionTranslator.current_tx()
            in_handler = not tx.symbolic_torch_function_state.torch_function_subclass_enabled
            if not in_handler and not tx.output.should_exit:
                return _Unhandled(proxy.node, proxy.tracer)
        return proxy

    @patch.wrap(SubgraphTracer, "create_proxy")
    def break_graph(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The compiler has operations of its own, such as iteration, that consult no handler."""
        if any(isinstance(leaf, _Unhandled) for leaf in tree_leaves((args, kwargs))):
            unimplemented(
                gb_type="Operation on a sparsemod tensor",
                context="",
                explanation="This operation on a sparse tensor runs only outside the graph.",
                hints=["Use `W.values()` and `W.with_values(...)`, or allow graph breaks."],
            )
        return original(*args, **kwargs)

    return True


def _plain(value: Any) -> Any:
    return Tensor.as_subclass(value, Tensor) if isinstance(value, (Sparse, DenseCopy)) else value


def _is_sparse(variable: Any) -> bool:
    return getattr(variable, "class_type", None) is Sparse


tracing.on_first_compile(_install)
