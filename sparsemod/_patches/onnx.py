"""The ``sparsemod::`` operators in standard ONNX. Importing this registers them with the exporter.

A file holds values and patterns as an exported program does, and the steps that decode them. Those
depend on constants alone, so a runtime takes them once, when it loads the file.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import onnxscript
from onnxscript import ir
from onnxscript.function_libs.torch_lib.registration import torch_op

from sparsemod._kernels.windows import VALUES, Y
from sparsemod._pattern.encodings import matrix_shape, row_bytes
from sparsemod._pattern.indices import index_dtype
from sparsemod._pattern.layouts import Layout, layout_of

if TYPE_CHECKING:
    Value = Any
else:  # A tensor in the graph. The exporter reads the annotations of the compiled loops.
    Value = onnxscript.onnx_types.TensorType

op: Any = onnxscript.opset18  # Its annotations allow no Python numbers, though it takes them.

_INT32, _INT64, _DOUBLE = ir.DataType.INT32, ir.DataType.INT64, ir.DataType.DOUBLE
_OPSET = onnxscript.values.Opset("pkg.sparsemod", 1)

# ONNX has no sparse product, and a dense one is some hundred times quicker for each term than
# gathering and scattering. These bound the positions that a matrix made dense has for each entry.
_MOST_POSITIONS, _MOST_POSITIONS_IF_SMALL, _SMALL = 16, 128, 1 << 24
_FEWEST_IN_RUN = 1 << 18

#: ONNX's name for each reduction of segments, and the number that it starts from.
_SEGMENTS = {
    "sum": ("add", 0),
    "mean": ("add", 0),
    "prod": ("mul", 1),
    "max": ("max", -math.inf),
    "min": ("min", math.inf),
}


class _Entries:
    """The `rows` and `columns` of a pattern in int64, in the matrix of `matrix_shape`."""

    def __init__(self, packed: Value, sizes: Sequence[int], transpose: bool = False) -> None:
        is_bytes = len(packed.shape) == 1
        self.shape = sizes[:-1] if is_bytes else sizes
        self.nnz: int = sizes[-1] if is_bytes else packed.shape[1]
        self.height, self.width = matrix_shape(self.shape)
        if not self.nnz:
            self.rows = self.columns = _zeros([0], _INT64)
        elif is_bytes:
            self.rows, self.columns = self._decoded(packed)
        else:
            self.rows, self.columns = self._in_matrix(op.Cast(packed, to=_INT64))
        if transpose:
            self.rows, self.columns, self.shape = self.columns, self.rows, self.shape[::-1]
            self.height, self.width = self.width, self.height

    def _decoded(self, data: Value) -> tuple[Value, Value]:
        layout, nnz = layout_of(data.shape[0], self.shape), self.nnz
        if layout is Layout.ROWS:
            split = 4 * (self.height + 1)
            columns = _integers(data, split, nnz, (data.shape[0] - split) // nnz)
            return _counted(_integers(data, 4, self.height - 1, 4), _ints(nnz)), columns
        if layout is Layout.INDICES:
            indices = _integers(data, 0, len(self.shape) * nnz, index_dtype(*self.shape).itemsize)
            return self._in_matrix(op.Reshape(indices, [-1, nnz]))
        bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
        mask = op.Gather(op.Constant(value=ir.tensor(bits)), op.Cast(data, to=_INT32))
        # Not `NonZero`: ONNX Runtime repeats in each call a step whose size it cannot foresee.
        ends = op.CumSum(op.Cast(op.Reshape(mask, [-1]), to=_INT32), 0)
        places, width = _counted(ends, _ints(nnz)), 8 * row_bytes(self.width)
        return op.Div(places, width), op.Mod(places, width)

    def _in_matrix(self, indices: Value) -> tuple[Value, Value]:
        if len(self.shape) == 2:
            return op.Gather(indices, 0), op.Gather(indices, 1)
        places = op.Gather(indices, 0)
        for dim, size in enumerate(self.shape[1:], 1):
            places = op.Add(op.Mul(places, size), op.Gather(indices, dim))
        return op.Div(places, self.width), op.Mod(places, self.width)

    def _places(self) -> Value:
        return op.Add(op.Mul(self.rows, self.width), self.columns)

    def along(self, dim: int) -> Value:
        if len(self.shape) == 2:
            return self.columns if dim else self.rows
        return op.Mod(op.Div(self._places(), math.prod(self.shape[dim + 1 :])), self.shape[dim])

    def suit_dense(self) -> bool:
        positions = self.height * self.width
        most = _MOST_POSITIONS_IF_SMALL if positions <= _SMALL else _MOST_POSITIONS
        return bool(positions <= most * self.nnz)

    def dense(self, values: Value, dtype: Any) -> Value:
        zeros = _zeros([self.height * self.width], dtype)
        spread = op.ScatterElements(zeros, self._places(), op.Cast(values, to=dtype))
        return op.Reshape(spread, list(self.shape), allowzero=1)

    def runs(self, room: Value, x: Value) -> tuple[Value, Value]:
        """The length and number of runs of entries whose rows of `x` take about `room` elements."""
        width = op.Max(op.Shape(x, start=1), _ints(1))
        step = op.Add(op.Div(op.Max(room, _ints(_FEWEST_IN_RUN)), width), [1])
        return step, op.Squeeze(op.Div(op.Add(step, [self.nnz - 1]), step))


def _ints(*numbers: int) -> Value:
    return op.Constant(value_ints=numbers)


def _double(number: float) -> Value:
    return op.Constant(value=ir.tensor(np.array([number], np.float64)))


def _zeros(shape: Any, dtype: Any) -> Value:
    return op.ConstantOfShape(shape, value=ir.tensor(np.zeros(1, dtype.numpy())))


def _integers(data: Value, start: int, count: int, size: int) -> Value:
    """`count` numbers of `size` bytes each. Opset 18 cannot view bytes as another type."""
    digits = [
        op.Cast(op.Slice(data, [start + at], [start + count * size], [0], [size]), to=_INT64)
        for at in reversed(range(size))
    ]
    return functools.reduce(lambda high, low: op.Add(op.Mul(high, 256), low), digits)


def _counted(index: Value, size: Value) -> Value:
    """How many of `index` are at most each number below `size`. They may equal `size`.

    So it turns the rows of entries into the ends of rows, and those back into the rows of entries.
    """
    ones = op.ConstantOfShape(op.Shape(index), value=ir.tensor(np.ones(1, np.int64)))
    counts = op.ScatterElements(_zeros(op.Add(size, [1]), _INT64), index, ones, reduction="add")
    return op.CumSum(op.Slice(counts, [0], size), 0)


def _as_matrix(x: Value, dim: int) -> tuple[Value, Value]:
    """With a row for each index of `dim`, and the sizes that its columns stand for."""
    dims = list(range(len(x.shape)))
    first = op.Transpose(x, perm=[dims.pop(dim), *dims])
    # Not `Flatten`: the optimizer breaks a graph in which two of them have one input.
    sizes = op.Shape(first, start=1)
    width = op.ReduceProd(sizes) if dims else _ints(1)
    return op.Reshape(first, op.Concat(op.Shape(first, end=1), width, axis=0), allowzero=1), sizes


def _like(matrix: Value, sizes: Value, x: Value, dim: int) -> Value:
    """The inverse of `_as_matrix`."""
    dims = list(range(1, len(x.shape)))
    dims.insert(len(x.shape) + dim, 0)
    shape = op.Concat(op.Shape(matrix, end=1), sizes, axis=0)
    return op.Transpose(op.Reshape(matrix, shape, allowzero=1), perm=dims)


# These two loops are compiled from their source, and only once a sparse model needs them.
_compiled = functools.cache(lambda function: onnxscript.script(_OPSET, default_opset=op)(function))


def _scatter_runs(
    total: Value, rows: Value, columns: Value, values: Value, x: Value, step: Value, count: Value
) -> Value:
    for run in range(count):
        start = step * run
        end = start + step
        weights = op.Unsqueeze(op.Slice(values, start, end), [1])
        terms = op.CastLike(op.Gather(x, op.Slice(columns, start, end)), total) * weights
        places = op.Expand(op.Unsqueeze(op.Slice(rows, start, end), [1]), op.Shape(terms))
        total = op.ScatterElements(total, places, terms, reduction="add")
    return total


def _dot_runs(
    dots: Value, rows: Value, columns: Value, a: Value, b: Value, step: Value, count: Value
) -> Value:
    for run in range(count):
        start = step * run
        end = start + step
        left = op.Gather(a, op.Slice(rows, start, end))
        terms = left * op.Gather(b, op.Slice(columns, start, end))
        dots = op.Concat(dots, op.ReduceSum(terms, [1], keepdims=0), axis=0)
    return dots


def _blank():  # type: ignore[no-untyped-def]
    pass


def _translation(function: Callable[..., Any]) -> None:
    """Register `function` for the operator of its name.

    Every export, of a dense model too, parses the header of what is registered. It would fail on an
    annotation that onnxscript does not know, and complain of `*args`. So it gets a blank one.
    """

    def translate(*args, **kwargs):  # type: ignore[no-untyped-def]
        return function(*args, **kwargs)

    vars(translate).update(__signature__=inspect.signature(translate), __wrapped__=_blank)
    torch_op(f"sparsemod::{function.__name__}", trace_only=True)(translate)


@_translation
def coordinates(packed: Value, sizes: Sequence[int], dims: Sequence[int]) -> Value:
    entries = _Entries(packed, sizes)
    indices = op.Concat(*(op.Unsqueeze(entries.along(dim), [0]) for dim in dims), axis=0)
    return op.Cast(indices, to=_INT32 if index_dtype(*entries.shape).itemsize == 4 else _INT64)


@_translation
def product(
    values: Value, indices: Value, shape: Sequence[int], x: Value, dim: int, transpose: bool
) -> Value:
    entries = _Entries(indices, shape, transpose)
    if entries.suit_dense():
        if dim == -2:
            return op.MatMul(entries.dense(values, x.dtype), x)
        return op.MatMul(x, op.Transpose(entries.dense(values, x.dtype)))
    # A row's terms are added one by one, so a long row needs the wider type.
    wide, (matrix, sizes) = _DOUBLE if x.dtype.is_floating_point() else _INT64, _as_matrix(x, dim)
    total = _zeros(op.Concat(_ints(entries.height), op.Shape(matrix, start=1), axis=0), wide)
    room = op.Reshape(op.Size(total), [1])  # Each run may copy the total.
    terms = entries.rows, entries.columns, op.Cast(values, to=wide), matrix
    total = _compiled(_scatter_runs)(total, *terms, *entries.runs(room, matrix))
    return _like(op.Cast(total, to=x.dtype), sizes, x, dim)


@_translation
def sampled(indices: Value, shape: Sequence[int], a: Value, b: Value, dim: int) -> Value:
    entries = _Entries(indices, shape)
    left, right = (op.Cast(_as_matrix(each, dim)[0], to=b.dtype) for each in (a, b))
    runs = entries.runs(_ints(entries.nnz), left)
    factors = entries.rows, entries.columns, left, right
    return op.Cast(_compiled(_dot_runs)(_zeros([0], b.dtype), *factors, *runs), to=a.dtype)


@_translation
def extremes(
    values: Value, indices: Value, shape: Sequence[int], x: Value, largest: bool
) -> tuple[Value, Value]:
    entries, (matrix, sizes) = _Entries(indices, shape), _as_matrix(x, -2)
    weights = op.Unsqueeze(op.Cast(values, to=x.dtype), [1])
    terms = op.Mul(op.Gather(matrix, entries.columns), weights)
    places = op.Expand(op.Unsqueeze(entries.rows, [1]), op.Shape(terms))
    size = op.Concat(_ints(entries.height), op.Shape(matrix, start=1), axis=0)

    def reduced(each: Value, reduction: str, start: Value) -> Value:
        return op.ScatterElements(op.Expand(start, size), places, each, reduction=reduction)

    def first(is_candidate: Value) -> Value:
        numbers = op.Unsqueeze(op.Range(0, entries.nnz, 1), [1])
        return reduced(op.Where(is_candidate, numbers, [entries.nnz]), "min", _ints(entries.nnz))

    # Starting from one of a row's own terms needs no least number for each dtype.
    start = op.ScatterElements(_zeros(size, x.dtype), places, terms)
    best = reduced(terms, "max" if largest else "min", start)
    winners = first(op.Equal(terms, op.Gather(best, entries.rows)))
    if x.dtype.is_floating_point():  # NaN wins over any number.
        nan = first(op.IsNaN(terms))
        winners = op.Where(op.Less(nan, [entries.nnz]), nan, winners)
    best = op.GatherElements(op.Pad(terms, [0, 0, 1, 0]), winners)
    return _like(best, sizes, x, -2), _like(winners, sizes, x, -2)


@_translation
def rows(values: Value, indices: Value, shape: Sequence[int], index: Value) -> Value:
    entries, index = _Entries(indices, shape), op.Cast(index, to=_INT64)
    if entries.suit_dense():
        return op.Gather(entries.dense(values, values.dtype), index)
    pointers = op.Pad(_counted(entries.rows, _ints(entries.height)), [1, 0])
    stops = op.Gather(op.Slice(pointers, [1], [entries.height + 1]), index)
    counts = op.Sub(stops, op.Gather(op.Slice(pointers, [0], [-1]), index))
    ends, total = op.CumSum(counts, 0), op.ReduceSum(counts)
    owners = _counted(ends, total)
    taken = op.Add(op.Range(0, op.Squeeze(total), 1), op.Gather(op.Sub(stops, ends), owners))
    places = op.Add(op.Mul(owners, entries.width), op.Gather(entries.columns, taken))
    table = _zeros(op.Mul(op.Shape(index), entries.width), values.dtype)
    table = op.ScatterElements(table, places, op.Gather(values, taken))
    return op.Reshape(table, [-1, entries.width])


@_translation
def convolution(
    indices: Value,
    shape: Sequence[int],
    first: Value,
    second: Value,
    wanted: int,
    size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Value:
    if wanted == VALUES:
        raise NotImplementedError(
            "ONNX cannot hold the gradient of a sparse convolution. Export the forward pass alone."
        )
    entries = _Entries(indices, shape)
    weight = entries.dense(first, second.dtype)
    options = {"strides": stride, "pads": [*padding] * 2, "dilations": dilation, "group": groups}
    if wanted == Y:
        return op.Conv(second, weight, **options)
    # What `output_padding` was shows only in `size`, which may be symbolic. So ask for the most.
    whole = op.ConvTranspose(
        second, weight, output_padding=[each - 1 for each in stride], **options
    )
    ends = [_ints(each) if isinstance(each, int) else op.Reshape(each, [1]) for each in size]
    return op.Slice(whole, [0] * len(size), op.Concat(*ends, axis=0), [*range(2, 2 + len(size))])


@_translation
def repeat_interleave(
    input: Value,
    repeats: Value,
    dim: int | None = None,
    output_size: int | None = None,
) -> Value:
    if dim is None:
        input, dim = op.Reshape(input, [-1]), 0
    counts = op.Expand(op.Cast(repeats, to=_INT64), op.Gather(op.Shape(input), [dim]))
    return op.Gather(input, _counted(op.CumSum(counts, 0), op.ReduceSum(counts)), axis=dim)


@_translation
def segment_reduce(
    data: Value,
    reduce: str,
    lengths: Value | None = None,
    indices: Value | None = None,
    offsets: Value | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: float | None = None,
) -> Value:
    if offsets is None or axis:
        raise NotImplementedError("In ONNX, `segment_reduce` takes `offsets`, along dimension 0.")
    reduction, start = _SEGMENTS[reduce.removeprefix("a")]
    matrix, sizes = _as_matrix(data, -len(data.shape))
    offsets, matrix = op.Cast(offsets, to=_INT64), op.Cast(matrix, to=_DOUBLE)
    # What comes before the first segment and after the last goes to a row of its own.
    owners = op.Unsqueeze(_counted(offsets, op.Shape(matrix, end=1)), [1])
    size = op.Concat(op.Add(op.Shape(offsets), [1]), op.Shape(matrix, start=1), axis=0)
    total = op.Expand(_double(start if initial is None else initial), size)
    places = op.Expand(owners, op.Shape(matrix))
    total = op.Slice(op.ScatterElements(total, places, matrix, reduction=reduction), [1], [-1])
    if reduce == "mean":
        counts = op.Sub(op.Slice(offsets, [1], op.Shape(offsets)), op.Slice(offsets, [0], [-1]))
        counts = op.Max(op.Cast(counts, to=_DOUBLE), _double(initial is not None))
        total = op.Div(total, op.Unsqueeze(counts, [1]))
    return _like(op.Cast(total, to=data.dtype), sizes, data, -len(data.shape))
