"""Stops a function of PyG that no wrap has reached from reading a matrix as a list of edges.

Note [References from before the wraps]

A function that was put in a dict, a partial or a default argument before ``import sparsemod`` is
still PyG's own. Some, such as `contains_self_loops`, look up no name at all while they run, so only
the tensor can notice them. When it is asked what one asks of a list of edges, it looks at who is
calling, as a warning does. Our wraps never pass a graph on as `edge_index`, so a wrapped function
that has one there has been called around its wrap. This only ever raises, and dense programs do not
get here.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from sparsemod._errors import unsupported
from sparsemod._ops import graphs
from sparsemod._tensor import Sparse
from sparsemod._tensor.handlers import getter

AS_LIST = "Pass `adj_t.indices().flip(0)`, which is in the order of `adj_t.values()`."

# No function gets to a result without one of these, or without `edge_list`.
_QUESTIONS = (getter("layout"), Tensor.max, Tensor.size, Tensor.unbind, Tensor.view)
_LIBRARIES = ("sparsemod.", "torch.", "torch_geometric.")

# The module and the name of each wrapped function. The compiler runs other code under that name.
_wrapped: set[tuple[str, str]] = set()


def watch(functions: Iterable[Any]) -> None:
    """From now on, refuse a graph to the originals of those `functions` that take a list."""
    is_first = not _wrapped
    for function in map(inspect.unwrap, filter(inspect.isfunction, functions)):
        code = function.__code__
        if (
            "edge_index" in code.co_varnames[: code.co_argcount]
            and "." not in function.__qualname__
        ):
            _wrapped.add((function.__globals__["__name__"], code.co_name))
    if is_first:
        for question in _QUESTIONS:
            graphs.precede(question, require_wrapped)
        graphs.precede(Tensor.__getitem__, _before_indexing)


def require_wrapped(*arguments: Any) -> None:
    """Raise if the libraries' code that is running has a graph that it got around a wrap."""
    if torch.compiler.is_dynamo_compiling():
        return
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (module := _module_of(frame)).startswith(_LIBRARIES):
        name = frame.f_code.co_name
        if (module, name) in _wrapped and _would_misread(frame):
            raise unsupported(
                name,
                "of PyG would misread a sparse tensor, since this reference to it was stored "
                "before `import sparsemod`",
                f"Import sparsemod first, or look `{name}` up in its module when you call it.",
            )
        frame = frame.f_back


def _would_misread(frame: FrameType) -> bool:
    """A function with a branch for native sparse tensors is right about a plain matrix."""
    graph: Any = frame.f_locals.get("edge_index")
    has_branch = "is_torch_sparse_tensor" in frame.f_code.co_names
    return is_graph(graph) and not (has_branch and graph._source is None)


def _before_indexing(tensor: Any, key: Any) -> None:
    """`edge_index[0]` is also how the rest of PyG, which has no wraps, starts on a list."""
    require_wrapped()
    if torch.compiler.is_dynamo_compiling() or type(key) is not int or not is_graph(tensor):
        return
    frame = sys._getframe(1)
    while _module_of(frame).startswith("sparsemod.") and frame.f_back is not None:
        frame = frame.f_back
    code = frame.f_code
    is_of_pyg = _module_of(frame).startswith("torch_geometric.")
    if is_of_pyg and any("edge_index" in name for name in code.co_varnames + code.co_names):
        raise takes_lists(f"{_module_of(frame)}.{code.co_name}")


def takes_lists(name: str) -> NotImplementedError:
    return unsupported(name, "of PyG takes a list of edges, and no matrix", AS_LIST)


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_graph(value: object) -> bool:
    return isinstance(value, Sparse) and value._pattern.sparse_dim == 2
