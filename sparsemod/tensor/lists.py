"""A call of a ``_foreach_*`` function, taken apart by the positions of its lists."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from sparsemod.errors import name_of, unsupported
from sparsemod.tensor.containers import by_position, contains_sparse
from sparsemod.tensor.sparse import Sparse

Row = Sequence[Any]


class ListCall:
    """Its `rows` hold the arguments for one position each, as a single-tensor function has them."""

    def __init__(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._call, arguments = by_position(func, args, kwargs)
        if any(isinstance(each, Sparse) for each in arguments):
            raise unsupported(func, "takes sparse tensors only inside its lists")
        if "_addc" in name_of(func) and len(arguments) > 3 and isinstance(arguments[3], Tensor):
            arguments[3] = arguments[3].tolist()  # A factor for each position.
        self._are_lists = [isinstance(each, (list, tuple)) for each in arguments]
        lengths = {len(each) for each in arguments if isinstance(each, (list, tuple))}
        if len(lengths) > 1:
            raise RuntimeError(f"`{name_of(func)}` needs lists of one length, but got {lengths}.")
        self.rows: list[Row] = [
            [each[at] if isinstance(each, (list, tuple)) else each for each in arguments]
            for at in range(lengths.pop())
        ]

    def on_rows(self, rows: Sequence[Row]) -> Any:
        """The function on these rows, in one call, which on CUDA is one launch."""
        columns = zip(zip(*rows, strict=True), self._are_lists, strict=True)
        return self._call(*(list(column) if is_list else column[0] for column, is_list in columns))

    def on_row(self, *row: Any) -> Any:
        results = self.on_rows([row])
        return results[0] if results else row[0]  # In place, some versions return nothing.

    def map(self, for_sparse: Callable[[Row], Any]) -> tuple[Any, ...]:
        """The result for each row. Those without a sparse tensor still share one call."""
        dense = {at: row for at, row in enumerate(self.rows) if not contains_sparse(row)}
        found = dict(zip(dense, dense and (self.on_rows([*dense.values()]) or ()), strict=False))
        return tuple(
            found.get(at) if at in dense else for_sparse(row) for at, row in enumerate(self.rows)
        )
