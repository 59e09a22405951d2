"""A graph as code sees it that chooses its branch by ``isinstance(adj, SparseTensor)``."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from sparsemod._torch_sparse import sources

_PROPERTIES = ("device", "dtype", "is_cuda", "requires_grad")  # Methods in torch_sparse.
_OPERATORS = """
    __add__ __radd__ __iadd__ __mul__ __rmul__ __imul__ __matmul__ __rmatmul__ __getitem__ __eq__
    __ne__ __sub__ __truediv__ __neg__
""".split()


class View:
    """No tensor, but an object that passes each call on to its graph. See `view_class`."""

    def __init__(self, graph: Any) -> None:
        self.graph = graph

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Iterable[type], args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return call(cls, func, args, kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if name == "graph" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.graph, name)

    @property
    def storage(self) -> Any:
        return self.graph.storage

    def nnz(self) -> Any:
        return _SomeEntries(self.graph) if sources.has_duplicates(self.graph) else self.graph.nnz()

    def to_torch_sparse_csr_tensor(self, dtype: torch.dtype | None = None) -> Any:
        """PyG multiplies by this. The graph has that layout, and quicker kernels."""
        return self.graph

    def __repr__(self) -> str:
        return repr(self.graph)

    def __deepcopy__(self, memo: dict[int, Any]) -> View:
        return type(self)(copy.deepcopy(self.graph, memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A layer's cache may hold a view. What is stored names no private class."""
        return self.graph.__reduce_ex__(protocol)

    __hash__ = object.__hash__


class _SomeEntries:
    """For a number of edges that merging has lost. Before a product, PyG asks if it is zero."""

    def __init__(self, graph: Any) -> None:
        self._graph = graph

    def __eq__(self, other: object) -> bool:
        return self._graph._pattern.nnz == 0 if other == 0 else self.__index__() == other  # type: ignore[no-any-return]

    def __index__(self) -> int:
        return self._graph.nnz()  # type: ignore[no-any-return]


def view_class(base: type, graphs: type) -> type[View]:
    """A subclass of ``SparseTensor``, or of PyG's placeholder for it, for the class `graphs`."""
    names = {name for name in (*dir(base), *vars(graphs)) if not name.startswith("_")}
    names.update(*(vars(each) for each in graphs.__mro__ if "_torch_sparse" in each.__module__))
    names = {name for name in names if not name.startswith("_") and hasattr(graphs, name)}
    names = names.union(_OPERATORS, ("t", "dim", "sum", "to")) - vars(View).keys()
    members = {name: _passing_on(name) for name in names if callable(getattr(graphs, name))}
    members |= {name: _reading(name) for name in _PROPERTIES}
    return type("SparseTensor", (View, base), {**members, "__hash__": object.__hash__})


def _passing_on(name: str) -> Callable[..., Any]:
    def method(self: View, *args: Any, **kwargs: Any) -> Any:
        return call(type(self), getattr(self.graph, name), args, kwargs)

    return method


def _reading(name: str) -> Callable[..., Any]:
    return lambda self: getattr(self.graph, name)


def call(kind: type[View], func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`func` on the graphs behind any views, with a view of the graph that it gives."""
    result = func(*unviewed(tuple(args)), **{key: unviewed(kwargs[key]) for key in kwargs})
    return viewed(kind, result)


def viewed(kind: type[View], value: Any) -> Any:
    if type(value) is tuple:
        return tuple(viewed(kind, each) for each in value)
    return kind(value) if isinstance(value, torch.Tensor) and sources.form_of(value) else value


def unviewed(value: Any) -> Any:
    """`value` with the graph in place of a view, also inside lists and tuples."""
    if type(value) in (tuple, list):
        return type(value)([unviewed(each) for each in value])
    return value.graph if isinstance(value, View) else value
