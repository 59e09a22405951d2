"""Calls on graphs; see Note [A graph gives the numbers of its source].

A rule stands in for a handler where the source means something else by a call than a matrix does.
"""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsemod._errors import name_of, unsupported
from sparsemod._kernels.reductions import spread
from sparsemod._ops.arithmetic import add, multiply
from sparsemod._ops.indexing import getitem
from sparsemod._ops.operands import colocate, wrap_dim
from sparsemod._ops.read_only import VIEWS, mark_read_only
from sparsemod._pattern.axes import with_vectors
from sparsemod._pattern.indices import index_dtype
from sparsemod._precision import gathered, summed, widened
from sparsemod._tensor import Sparse
from sparsemod._tensor.handlers import functions_named, implements, writes
from sparsemod._tensor.sparse import (
    HANDLERS,
    ON_GRAPH,
    STEPS,
    call_handler,
    describe,
    is_plain,
    normalized,
    wrap,
)
from sparsemod._torch_sparse import sources
from sparsemod._torch_sparse.sources import AS_MATRIX, SPARSE_TENSOR, form_of, lacks_values
from sparsemod._torch_sparse.storage import require_every_entry

#: Gets the function and its arguments. With NotImplemented, it leaves the call to the handler.
Rule = Callable[..., Any]

_RULES: dict[Any, Rule] = {}

# The results of these hold values of their operands, and no new ones.
_COPIES = frozenset(
    """
    bfloat16 bool byte char clone contiguous cpu cuda data detach double empty_like float half int
    long mtia pin_memory short to type type_as xpu
    """.split()
)
_SELECTIONS = VIEWS | frozenset(
    "block_diag cat concat flip index_select pad roll tril triu".split()
)
# These make gradients and the state of optimizers.
_NOT_GRAPHS = frozenset("_base _grad full_like grad zeros_like".split())


@implements(ON_GRAPH)
def on_graph(func: Any, args: Sequence[Any], kwargs: dict[str, Any] | None) -> Any:
    """A call with a graph among its arguments."""
    if STEPS and threading.get_ident() in STEPS:
        return call_handler(func, args, kwargs)
    rule, result = _RULES.get(func), NotImplemented
    if rule is not None and args and not (kwargs and "out" in kwargs):
        result = rule(func, *args, **normalized(kwargs or {}))
    if result is NotImplemented:
        result = call_handler(func, args, kwargs)
    if args and result is args[0] and form_of(result) and sources.has_duplicates(result):
        if _changes_values(func, kwargs or {}):  # New values may look like counts of edges.
            sources.amend(result, has_value=True)
    if args and form_of(args[0]) and sources.has_duplicates(args[0]) and name_of(func) in _COPIES:
        _check_cast(func, args[0], result)
    return with_source(func, args, kwargs, result)


def _check_cast(func: Any, graph: Sparse, result: Any) -> None:
    """Each of the duplicates would be rounded by itself."""
    if isinstance(result, Sparse) and result.dtype != graph.dtype:
        is_rounded = not torch.can_cast(graph.dtype, result.dtype)
        if result.dtype is torch.bool or (is_rounded and not lacks_values(graph)):
            require_every_entry(graph, func)


def _changes_values(func: Any, kwargs: dict[str, Any]) -> bool:
    return writes(func, kwargs) and name_of(func) not in (
        "detach_",
        "requires_grad_",
        "share_memory_",
    )


def with_source(func: Any, args: Sequence[Any], kwargs: dict[str, Any] | None, result: Any) -> Any:
    """`result`, whose new sparse tensors have inherited the record of the first graph."""
    for each in result if type(result) in (tuple, list) else (result,):
        if isinstance(each, Sparse) and each._source is None:
            _hand_on(name_of(func), [*args, *(kwargs or {}).values()], each)
    return result


def _hand_on(name: str, arguments: list[Any], result: Sparse) -> None:
    # A function on lists is called again for each position.
    if name in _NOT_GRAPHS or name.startswith("_foreach_") or result._pattern.sparse_dim != 2:
        return
    operands = [each for item in arguments for each in _listed(item) if isinstance(each, Sparse)]
    if name in _COPIES:  # Any other operand is an example of a dtype and a device.
        operands = operands[:1]
    graphs = [each for each in operands if each._source is not None]
    if graphs and not any(each is result for each in operands):
        is_copy = name in _COPIES
        has_value = not (is_copy or name in _SELECTIONS) or any(map(_has_values, operands))
        sources.inherit(result, graphs[0], has_value=has_value, is_copy=is_copy)
        if any(map(sources.has_duplicates, graphs[1:])):
            sources.amend(result, has_duplicates=True)


def _listed(item: Any) -> Sequence[Any]:
    return item if type(item) in (list, tuple) else (item,)


def _has_values(tensor: Sparse) -> bool:
    return tensor._source is None or tensor._source.has_value or tensor.requires_grad


def _rule(*funcs: Any) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(funcs, rule))
        return rule

    return register


def precede(func: Any, check: Callable[..., None]) -> None:
    """Have `check` see the positional arguments of each call of `func`, on a graph or a matrix."""
    handler, rule = HANDLERS[func], _RULES.get(func)

    @wraps(handler)
    def checked_handler(*args: Any, **kwargs: Any) -> Any:
        check(*args)
        return handler(*args, **kwargs)

    HANDLERS[func] = checked_handler
    if rule is not None:

        def checked_rule(func: Any, /, *args: Any, **kwargs: Any) -> Any:
            check(*args)
            return rule(func, *args, **kwargs)

        _RULES[func] = checked_rule


def _without_values(result: Sparse, graph: Sparse) -> Sparse:
    """The positions of `result`, each once."""
    ones = wrap(torch.ones_like(result.values().detach()), result._pattern)
    return sources.amend(sources.inherit(ones, graph), has_value=False, has_duplicates=False)


def _merged(result: Sparse, left: Any, right: Any) -> Sparse:
    """For a result in which torch_sparse has summed duplicates too."""
    graph = left if form_of(left) else right
    return sources.amend(sources.inherit(result, graph, has_value=True), has_duplicates=False)


@_rule(Tensor.to_dense)
def _to_dense(func: Any, graph: Sparse, *args: Any, **kwargs: Any) -> Any:
    require_every_entry(graph, func)  # There, one of them overwrites the others.
    return NotImplemented


@_rule(Tensor._nnz)
def _count_edges(func: Any, graph: Sparse) -> Any:
    """PyG's `num_edges`. Without values, each entry says how often its edge came."""
    if sources.has_duplicates(graph) and lacks_values(graph):
        return int(graph.values().long().sum())
    sources.require_distinct(graph, "num_edges")
    return NotImplemented


@_rule(Tensor.is_coalesced)
def _is_coalesced(func: Any, graph: Sparse) -> Any:
    return not sources.has_duplicates(graph)


@_rule(Tensor.t)
def _transpose(func: Any, graph: Sparse) -> Any:
    """A copy in torch_sparse too, so it can be written to."""
    if form_of(graph) != SPARSE_TENSOR:
        return NotImplemented
    result = call_handler(func, (graph,), None)
    result._stands_for_view = False
    return result


@_rule(Tensor.matmul, Tensor.__matmul__, torch.matmul, torch.sparse.mm)
def _product(func: Any, left: Any, right: Any = None, reduce: str = "sum", **named: Any) -> Any:
    is_sum = reduce in ("sum", "add")
    if named or not isinstance(left, Sparse) or not isinstance(right, Tensor):
        if not is_sum and isinstance(left, Sparse):
            sources.require_distinct(left, f"matmul with {reduce!r}")
        return NotImplemented
    if isinstance(right, Sparse):
        return _product_of_two(func, left, right) if is_sum else NotImplemented
    if left.dtype != right.dtype and (form_of(left) == SPARSE_TENSOR or lacks_values(left)):
        left = left.to(right.dtype)
    if is_sum:
        return call_handler(func, (left, right), None)
    if sources.has_duplicates(left):
        if not (lacks_values(left) and right.is_floating_point()):
            sources.require_distinct(left, f"matmul with {reduce!r}")
        if reduce == "mean":
            counts = torch.sum(left, 1).clamp(min=1)
            return (left @ right) / (counts if right.dim() == 1 else counts[:, None])
        left = left.coalesce()
    return call_handler(func, (left, right, reduce), None)


def _product_of_two(func: Any, left: Any, right: Any) -> Any:
    is_left_bare, is_right_bare = lacks_values(left), lacks_values(right)
    if left.dtype != right.dtype and (is_left_bare or is_right_bare):
        left, right = (
            (left.to(right.dtype), right) if is_left_bare else (left, right.to(left.dtype))
        )
    result = call_handler(func, (left, right), None)
    if not isinstance(result, Sparse) or result._pattern.sparse_dim != 2:
        return result
    if is_left_bare and is_right_bare:
        return _without_values(result, left)
    return _merged(result, left, right)


def _of_one_size(left: Sparse, right: Sparse) -> list[Sparse]:
    """torch_sparse pads the smaller of two, where matrices would broadcast."""
    if form_of(left) != SPARSE_TENSOR or form_of(right) != SPARSE_TENSOR:
        return [left, right]
    sizes = max(left.size(0), right.size(0)), max(left.size(1), right.size(1))
    return [
        each if each.sparse_sizes() == sizes else each.sparse_resize(sizes)
        for each in (left, right)
    ]


def _line(graph: Any, other: Any) -> tuple[Sparse, Tensor] | None:
    """If torch_sparse would take `other` for a row or a column, its element for each entry."""
    return _entries_of(graph, other) if form_of(graph) == SPARSE_TENSOR else None


def _entries_of(graph: Sparse, other: Any) -> tuple[Sparse, Tensor] | None:
    if not is_plain(other) or other.dim() < 2:
        return None
    rows, columns = graph._pattern.shape[:2]
    sizes = other.shape[0], other.shape[1]
    if sizes != (rows, 1) and sizes != (1, columns):
        return None
    if other.dim() != graph.dim() and not lacks_values(graph):
        return None
    dim, graph = 0 if sizes == (rows, 1) else 1, colocate(graph, other)[0]
    line, pattern = other.squeeze(1 - dim), graph._pattern
    if line.dim() == 1 and pattern.is_matrix:
        return graph, spread(pattern, line, dim)
    return graph, gathered(line, (pattern.along(dim),))


def with_line(combine: Any, graph: Sparse, other: Tensor) -> Sparse:
    """What torch_sparse's `add` and `mul` give for a dense row or column, for any matrix."""
    if found := _entries_of(graph, other):
        return _with_line(combine, graph, found)
    raise ValueError(
        f"A sparse tensor of shape {tuple(graph.shape)} takes a column ({graph.size(0)}, 1, ...) "
        f"or a row (1, {graph.size(1)}, ...) here, but got {describe(other)}."
    )


def _with_line(combine: Any, graph: Sparse, found: tuple[Sparse, Tensor]) -> Sparse:
    if combine is operator.add:
        require_every_entry(graph, "add")
    placed, entries = found
    values = placed.values()
    if values.dtype != entries.dtype or values.dim() != entries.dim():
        if lacks_values(graph):
            values = values.to(entries.dtype).view(-1, *[1] * (entries.dim() - 1))
        entries = entries.to(values.dtype)
    result = placed.with_values(combine(values, entries))
    return sources.inherit(result, graph, has_value=True, is_copy=True)


@_rule(*functions_named("add"), Tensor.__add__, Tensor.__radd__)
def _add(func: Any, left: Any, right: Any = None, *rest: Any, **options: Any) -> Any:
    right = options.pop("other", right)
    graph, other = (left, right) if form_of(left) else (right, left)
    if found := _line(graph, other):
        if rest or options:
            raise _two_meanings(func, "W + alpha * column", "W.to_dense().add(...)")
        return _with_line(operator.add, graph, found)
    if rest or options or not (form_of(left) and form_of(right)):
        return NotImplemented
    result: Any = add(*_of_one_size(left, right))
    bare = [each for each in (left, right) if lacks_values(each)]
    if len(bare) == 1:  # An average of a model's buffers does this, and would lose the counts.
        sources.require_distinct(bare[0], func)
    if bare:
        return _without_values(result, left)
    return _merged(result, left, right)


@_rule(*functions_named("mul"), Tensor.__mul__, Tensor.__rmul__)
def _multiply(func: Any, left: Any, other: Any = None) -> Any:
    graph, factor = (left, other) if form_of(left) else (other, left)
    if found := _line(graph, factor):
        return _with_line(operator.mul, graph, found)
    if not (form_of(left) and form_of(other)):
        return NotImplemented
    require_every_entry(left, func)
    require_every_entry(other, func)
    return multiply(*_of_one_size(left, other))


def _in_place(combine: Any, func: Any, graph: Any, other: Any = None, **options: Any) -> Any:
    if options or not (found := _line(graph, other)):
        return NotImplemented
    if combine is operator.add:
        require_every_entry(graph, func)
    if lacks_values(graph):
        return graph._take_values(_with_line(combine, graph, found))
    entries = found[1].to(graph.device, graph.dtype).expand(graph._pattern.values_shape)
    return call_handler(func, (graph, wrap(entries, graph._pattern)), None)


_rule(Tensor.add_, Tensor.__iadd__)(partial(_in_place, operator.add))
_rule(Tensor.mul_, Tensor.__imul__)(partial(_in_place, operator.mul))


def _two_meanings(func: Any, for_source: str, for_matrix: str) -> NotImplementedError:
    return unsupported(
        func,
        "means one thing for a matrix, and another for the form that this graph was made from",
        f"For the meaning of the source, write `{for_source}`; for that of the matrix, "
        f"`{for_matrix}`. {AS_MATRIX}, for any call.",
    )


@_rule(*functions_named("mean", "min", "max"), Tensor.sum)
def _reduce(func: Any, graph: Any, dim: Any = None, *rest: Any, **options: Any) -> Any:
    name = name_of(func)
    if form_of(graph) != SPARSE_TENSOR or isinstance(dim, Tensor) or "other" in options:
        return NotImplemented
    is_alike = not (rest or options) and not isinstance(dim, (tuple, list))
    if is_alike and func is getattr(Tensor, name):
        return reduction(graph, dim, name)
    if name == "sum":
        return NotImplemented
    raise _two_meanings(func, f"W.{name}(dim)", f"Sparse(W.to_sparse_coo()).{name}(...)")


def reduction(graph: Sparse, dim: int | None, reduce: str) -> Tensor:
    """The "sum", "mean", "min" or "max" of the stored values, as in torch_sparse."""
    pattern, values = graph._by_rows(reduce), graph.values()
    dim = None if dim is None else wrap_dim(dim, len(pattern.shape))
    if reduce != "sum" and lacks_values(graph):
        return values.new_ones(() if dim is None else pattern.shape[1 - dim])
    if reduce != "sum" or (dim or 0) > 1:
        sources.require_distinct(graph, reduce)
    if dim is None:
        return getattr(values, reduce)()  # type: ignore[no-any-return]
    if dim > 1:
        found = getattr(values, reduce)(dim - 1)
        return found if isinstance(found, Tensor) else found.values  # type: ignore[no-any-return]
    if reduce == "sum" and pattern.is_matrix:
        total = call_handler(Tensor.sum, (graph, dim), None)
        return total if values.dtype == torch.bool else total.to(values.dtype)  # type: ignore[no-any-return]
    lines, count = pattern.along(1 - dim).long(), pattern.shape[1 - dim]
    if reduce in ("min", "max"):
        return _extremes(values, lines, count, f"a{reduce}")
    total = summed(widened(values), lines, count)
    if reduce == "mean":
        ones = torch.ones_like(lines, dtype=index_dtype(len(lines)))
        sizes = summed(ones, lines, count).clamp(min=1)
        is_exact = not (values.is_floating_point() or values.is_complex())
        rounding = ("floor", "trunc")[dim] if is_exact else None  # As torch_scatter has it.
        total = total.div(sizes.view(-1, *[1] * (values.dim() - 1)), rounding_mode=rounding)
    return total.to(values.dtype)


def _extremes(values: Tensor, lines: Tensor, count: int, reduce: str) -> Tensor:
    """An empty line gives 0, and the gradient of a tie goes to the first entry."""
    nnz, column = len(values), [-1, *[1] * (values.dim() - 1)]
    lines, plain = lines.view(column).expand_as(values), values.detach()
    best = plain.new_zeros(count, *values.shape[1:])
    best.scatter_reduce_(0, lines, plain, reduce, include_self=False)
    reaches = (plain == best.gather(0, lines)) | plain.isnan()
    dtype = index_dtype(nnz)  # MPS cannot scatter the least of int64.
    entries = torch.arange(nnz, dtype=dtype, device=values.device).view(column).where(reaches, nnz)
    first = torch.full_like(best, nnz, dtype=dtype).scatter_reduce_(0, lines, entries, "amin")
    return torch.cat([values, values.new_zeros(1, *values.shape[1:])]).gather(0, first.long())


def _cut(graph: Any, dim: int, item: Any) -> Any:
    """With one dimension cut by a slice or a list. The vectors in the entries stay vectors."""
    if dim < 2:
        return getitem(graph, (*[slice(None)] * dim, item))
    values = graph.values()[(*[slice(None)] * (dim - 1), item)]
    return wrap(values, with_vectors(graph._pattern, values.shape[1:]))


@_rule(Tensor.select)
def _select(func: Any, graph: Sparse, dim: int, index: int) -> Any:
    return _index(func, graph, (*[slice(None)] * wrap_dim(dim, graph.dim()), index))


@_rule(Tensor.narrow)
def _narrow(func: Any, graph: Sparse, dim: int, start: int, length: int) -> Any:
    if form_of(graph) != SPARSE_TENSOR or (dim := wrap_dim(dim, graph.dim())) < 2:
        return NotImplemented
    return graph.with_values(graph.values().narrow(dim - 1, start, length))


@_rule(Tensor.index_select)
def _index_select(func: Any, graph: Sparse, dim: int, index: Tensor) -> Any:
    if form_of(graph) != SPARSE_TENSOR or (dim := wrap_dim(dim, graph.dim())) < 2:
        return NotImplemented
    return graph.with_values(graph.values().index_select(dim - 1, index))


@_rule(Tensor.__getitem__)
def _index(func: Any, graph: Any, key: Any) -> Any:
    """In torch_sparse, each index cuts its own dimension, and none takes a dimension away."""
    if form_of(graph) == sources.EDGE_INDEX and isinstance(key, int):
        # What takes a list of edges starts so, and would go on with two rows of the matrix.
        raise _two_meanings("W[i]", "W.indices()[i]", "W[i, :]")
    keys = key if isinstance(key, tuple) else (key,)
    if form_of(graph) != SPARSE_TENSOR or not all(map(_is_for_one_dimension, keys)):
        return NotImplemented
    ellipses = sum(each is Ellipsis for each in keys)
    if ellipses > 1 or len(keys) - ellipses > graph.dim():
        return NotImplemented
    if graph.dim() == 2 and not any(map(_is_number, keys)) and sum(map(_is_list, keys)) < 2:
        return NotImplemented
    result, dim = wrap(graph.values(), graph._pattern), 0
    for at, item in enumerate(keys):
        if item is Ellipsis:
            dim = graph.dim() - (len(keys) - at - 1)
        else:
            result, dim = _cut(result, dim, [item] if _is_number(item) else item), dim + 1
    return result if any(map(_is_list, keys)) else mark_read_only(result)


def _is_number(item: Any) -> bool:
    return isinstance(item, (int, np.integer)) and not isinstance(item, bool)


def _is_list(item: Any) -> bool:
    is_vector = (is_plain(item) or isinstance(item, np.ndarray)) and item.ndim == 1
    return is_vector or isinstance(item, (list, tuple))


def _is_for_one_dimension(item: Any) -> bool:
    return item is Ellipsis or isinstance(item, slice) or _is_number(item) or _is_list(item)
