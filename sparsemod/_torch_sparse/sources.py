"""What a graph was made from.

Note [A graph gives the numbers of its source]

The same entries mean different things as a ``SparseTensor``, as PyG's ``EdgeIndex`` and as a
matrix. A tensor that was made from one of the first two is a graph, and has a `Source`. Results
inherit it from the first operand that has one; gradients and an optimizer's tensors have none.

What is stored is always the matrix that a product uses: ones for a graph without values, and the
sum for a position that came twice. Anything may write to those ones, through any alias, so a graph
is without values only while they are still there and do not train.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from sparsemod._errors import unsupported
from sparsemod._pattern import Pattern, formats
from sparsemod._pattern.caches import is_capturing
from sparsemod._pattern.core import is_same_pattern

T = TypeVar("T")

SPARSE_TENSOR, EDGE_INDEX = "SparseTensor", "EdgeIndex"
AS_MATRIX = "`Sparse(W.to_sparse_coo())` is the plain matrix"


class Source(NamedTuple):
    form: str = SPARSE_TENSOR
    has_value: bool = True
    has_duplicates: bool = False  # Whether some of its entries were merged.
    is_reordered: bool = True  # False while the entries are those of an `EdgeIndex`, in its order.

    def for_other_entries(self) -> Source:
        return Source(self.form, self.has_value)


def source_of(data: Any, pattern: Pattern) -> Source | None:
    """For `data` that has been given this pattern."""
    if formats.is_torch_sparse(data):
        storage = data.storage
        return Source(SPARSE_TENSOR, storage._value is not None, len(storage._col) != pattern.nnz)
    if formats.is_edge_index(data):
        is_in_order = torch.equal(data.as_tensor().long(), pattern.coordinates().long())
        return Source(EDGE_INDEX, False, data.size(1) != pattern.nnz, not is_in_order)
    return None


def from_stored(fields: Mapping[str, Any]) -> Source:
    """Pickles hold a dict, which loads with ``weights_only``. Older ones have other keys."""
    return Source(**{name: fields[name] for name in Source._fields if name in fields})


def form_of(value: Any) -> str | None:
    source = value._source if hasattr(value, "_pattern") else None
    return None if source is None else source.form


def amend(tensor: T, **facts: Any) -> T:
    """Change the record of `tensor`, if it has one."""
    if (source := tensor._source) is not None:  # type: ignore[attr-defined]
        fields = dict(zip(Source._fields, source, strict=True))
        tensor._source = Source(**{**fields, **facts})  # type: ignore[attr-defined]
    return tensor


def inherit(result: T, graph: Any, *, has_value: bool = False, is_copy: bool = False) -> T:
    """Give the new tensor `result` the record of `graph`, if there is one.

    By default, `result` holds entries that were taken from `graph`. With `is_copy` those are all of
    them, in their order. With `has_value`, its values are new.
    """
    if (source := graph._source) is not None:
        has_value = has_value or source.has_value or graph.requires_grad
        if torch.compiler.is_compiling():  # Nobody can look at the values of `result`.
            has_value = has_value or graph._was_written
        is_reordered = source.is_reordered or not is_copy
        result._source = Source(source.form, has_value, source.has_duplicates, is_reordered)  # type: ignore[attr-defined]
        if not (has_value or is_copy) and _may_have_been_written(graph):
            # What was taken from its values may happen to be ones.
            amend(result, has_value=not lacks_values(result) or not lacks_values(graph))
    return result


def _may_have_been_written(graph: Any) -> bool:
    """Told by the version counter if that sees the writes: a sample costs only what it draws."""
    if torch.compiler.is_compiling() or is_capturing(graph._pattern.device):
        return False
    values = _readable(graph._unchecked_values())
    if values is not None:
        version = None if values.is_inference() or graph._has_silent_alias else values._version
        if version is None or version != graph._seen_version:
            lacks_values(graph)
            graph._seen_version = version
    return graph._was_written  # type: ignore[no-any-return]


def succeed(new: T, old: Any) -> T:
    """Give `new`, which takes the place of `old` in a module, the record of that."""
    if (source := old._source) is not None:
        is_same = is_same_pattern(old._pattern, new._pattern)  # type: ignore[attr-defined]
        new._source = source if is_same else source.for_other_entries()  # type: ignore[attr-defined]
    return new


def note_loading(graph: Any, values: Tensor) -> None:
    """Whole numbers that arrive for the same entries would pass for the counts of duplicates."""
    if has_duplicates(graph) and not (graph.is_meta or values.is_meta) and lacks_values(graph):
        counts = graph._unchecked_values()
        amend(graph, has_value=not torch.equal(counts, values.to(counts)))


def has_duplicates(tensor: Any) -> bool:
    return tensor._source is not None and tensor._source.has_duplicates


def require_distinct(tensor: Any, operation: Any) -> None:
    """For a call to which two entries in one position are other than their sum."""
    if has_duplicates(tensor):
        raise unsupported(
            operation,
            f"would count each of the duplicate edges of the {tensor._source.form} that this graph "
            "was made from, but they have been summed",
            f"`W.coalesce()` is what torch_sparse makes of them, and {AS_MATRIX} of their sums.",
        )


def lacks_values(tensor: Any) -> bool:
    """Whether this is a graph without values."""
    source = tensor._source
    if source is None or source.has_value or tensor.requires_grad:
        return False
    if torch.compiler.is_dynamo_compiling() or is_capturing(tensor._pattern.device):
        if not tensor._was_written:
            torch._assert_async(_are_counts(tensor.values(), source), _WRITTEN_SINCE)
    elif (values := _readable(tensor._unchecked_values())) is not None:
        tensor._was_written = not _are_counts(values, source)
    return not tensor._was_written


_WRITTEN_SINCE = (
    "This code was compiled or captured for a graph without values, which has been given some "
    "since. Call `has_value()` on the graph first, and have the code compiled or captured again."
)


def _are_counts(values: Tensor, source: Source) -> Tensor:
    """Whether each value says how often its position came."""
    if source.has_duplicates and values.is_floating_point():
        return ((values >= 1) & (values == values.round())).all()
    return (values.abs() >= 1).all() if source.has_duplicates else (values == 1).all()


def _readable(values: Tensor) -> Tensor | None:
    while torch._C._functorch.is_functorch_wrapped_tensor(values):
        values = torch._C._functorch.get_unwrapped(values)
    is_real = type(values) is Tensor and not values.is_meta and not torch.compiler.is_exporting()
    return values if is_real else None
