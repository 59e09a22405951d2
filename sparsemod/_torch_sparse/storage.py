"""The stand-in for ``torch_sparse.SparseStorage``."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from sparsemod._pattern import Pattern
from sparsemod._pattern.core import exported
from sparsemod._pattern.diagonals import traceable_row_pointers
from sparsemod._torch_sparse import sources


class Storage:
    """What ``W.storage`` gives: the accessors of ``torch_sparse.SparseStorage``, as copies."""

    # Caches that torch_sparse may find empty.
    _row = _rowcount = _colptr = _colcount = _csr2csc = _csc2csr = None

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __call__(self) -> Any:
        """``Tensor.storage()``, which this object hides."""
        return self._tensor.values().storage()

    def _pattern(self, accessor: str) -> Pattern:
        sources.require_distinct(self._tensor, f"storage.{accessor}")
        return self._tensor._by_rows("storage")  # type: ignore[no-any-return]

    @property
    def _value(self) -> Tensor | None:
        """Programs ask this for its device, so with duplicates it gives their sums."""
        is_merged = sources.has_duplicates(self._tensor) and self.has_value()
        return self._tensor.values() if is_merged else self.value()  # type: ignore[no-any-return]

    @property
    def _col(self) -> Tensor:
        return self.col()

    @property
    def _rowptr(self) -> Tensor:
        return self.rowptr()

    @property
    def _sparse_sizes(self) -> tuple[int, int]:
        return self.sparse_sizes()

    def value(self) -> Tensor | None:
        tensor = self._tensor
        if sources.lacks_values(tensor):
            return None
        require_every_entry(tensor, "storage.value")
        values: Tensor = tensor._share_values()
        if torch.compiler.is_compiling() or type(values) is not Tensor:
            return values
        if tensor._source is not None and tensor.requires_grad and tensor.is_leaf:
            if not torch._C._are_functorch_transforms_active():
                values.__class__, vars(values)["_graph"] = ValuesOfLeaf, tensor
        return values

    def has_value(self) -> bool:
        return not sources.lacks_values(self._tensor)

    def has_row(self) -> bool:
        return True

    has_rowptr = has_row

    def is_coalesced(self) -> bool:
        return not sources.has_duplicates(self._tensor)

    def sparse_sizes(self) -> tuple[int, int]:
        shape = self._tensor._by_rows("storage").shape
        return shape[0], shape[1]

    def sparse_size(self, dim: int) -> int:
        return self.sparse_sizes()[dim]

    def row(self) -> Tensor:
        return exported(self._pattern("row").along(0))

    def col(self) -> Tensor:
        return exported(self._pattern("col").along(1))

    def rowptr(self) -> Tensor:
        return exported(traceable_row_pointers(self._pattern("rowptr")))

    def colptr(self) -> Tensor:
        return exported(self._pattern("colptr").transposed()[0].row_pointers())

    def rowcount(self) -> Tensor:
        return self.rowptr().diff()

    def colcount(self) -> Tensor:
        return self.colptr().diff()

    def csr2csc(self) -> Tensor:
        return exported(self._pattern("csr2csc").transposed()[1])

    def csc2csr(self) -> Tensor:
        return exported(self._pattern("csc2csr").transposed()[0].transposed()[1])

    def set_value(self, value: Tensor | None, layout: str | None = None) -> Storage:
        return Storage(self._tensor.set_value(value, layout))

    def set_value_(self, value: Tensor | None, layout: str | None = None) -> Storage:
        self._tensor.set_value_(value, layout)
        return self


def require_every_entry(tensor: Any, operation: Any) -> None:
    """For a call in which a ``SparseTensor`` would show its duplicates one by one."""
    if sources.form_of(tensor) == sources.SPARSE_TENSOR:
        sources.require_distinct(tensor, operation)


class ValuesOfLeaf(Tensor):
    """In torch_sparse the values are the leaf, so what programs ask of their gradient goes to the
    graph."""

    _graph: Any

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is torch.autograd.grad:
            return _gradients(*args, **kwargs)
        if is_backward := func in (Tensor.backward, torch.autograd.backward):
            kwargs["inputs"] = tree_map_only(cls, lambda each: each._graph, kwargs.get("inputs"))
        if is_backward or any(kind is not cls for kind in types):  # Dispatch has to stay on.
            args, kwargs = tree_map_only(cls, _plain, (args, kwargs))
            return func(*args, **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @property
    def data(self) -> Tensor:
        return _plain(self).data

    @data.setter
    def data(self, values: Tensor) -> None:
        self._graph.data = self._graph.with_values(values.detach())

    def register_hook(self, hook: Any) -> Any:
        def on_matrix(gradient: Any) -> Any:
            result = hook(gradient.values())
            return None if result is None else gradient.with_values(result)

        return self._graph.register_hook(on_matrix)

    @property
    def grad(self) -> Tensor | None:
        gradient = self._graph.grad
        return None if gradient is None else gradient.values()  # type: ignore[no-any-return]

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        graph = self._graph
        graph.grad = None if gradient is None else graph._from_parts(gradient, graph._pattern)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)


def _plain(values: Tensor) -> Tensor:
    return values.as_subclass(Tensor)


def _gradients(outputs: Any, inputs: Any, **options: Any) -> tuple[Tensor | None, ...]:
    outputs, options = tree_map_only(ValuesOfLeaf, _plain, (outputs, options))
    leaves = [each._graph if isinstance(each, ValuesOfLeaf) else each for each in inputs]
    found = torch.autograd.grad(outputs, leaves, **options)
    batch = [-1] if options.get("is_grads_batched") else []
    return tuple(
        gradient
        if leaf is each or gradient is None
        else gradient.values().view(*batch, *each.shape)
        for gradient, leaf, each in zip(found, leaves, inputs, strict=True)
    )
