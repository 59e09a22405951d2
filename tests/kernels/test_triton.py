"""What only the Triton backend has. Through `backend`, it also meets the tests of the others."""

import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from sparsemod import Sparse, _kernels
from sparsemod._kernels import triton
from sparsemod._kernels.portable import dense as dense_route
from sparsemod._pattern.core import compact
from tests.helpers import run_python
from tests.kernels.oracle import (
    FLOATING,
    assert_like_dense,
    dense,
    dense_reduce,
    draw,
    from_mask,
    linear,
    ring,
)
from tests.kernels.triton_setup import triton_on_cpu_tensors

pytestmark = pytest.mark.triton
DEFAULT_DTYPES = triton.PREFERRED_DTYPES


@pytest.fixture(autouse=True)
def kernels():
    with triton_on_cpu_tensors():
        yield


def skewed():
    """Empty rows and short ones, and hubs in both directions."""
    mask = torch.rand(21, 150) < 0.02
    mask[3], mask[7], mask[:, 5], mask[11] = True, torch.rand(150) < 0.3, True, False
    return from_mask(mask)


def bitmap(rows=29, columns=333):
    mask = torch.rand(rows, columns) < 0.9
    mask[1], mask[-1, -1] = False, True
    pattern = compact(mask.nonzero().t(), mask.shape)
    assert pattern.is_bitmap
    return pattern


@pytest.fixture
def short_segments():
    """Hubs then need four levels."""
    with mock.patch("sparsemod._kernels.triton.levels.SHORTEST_LIMIT", 4):
        yield


@pytest.mark.parametrize(("dtype", "width"), [*zip(FLOATING, [1, 16, 7, 130], strict=True)])
@pytest.mark.parametrize("transpose", [False, True])
def test_rows_that_are_cut(short_segments, transpose, dtype, width):
    pattern = skewed()
    assert_like_dense(
        lambda v, x: _kernels.matmul(pattern, v, x, transpose),
        lambda v, x: (dense(pattern, v).T if transpose else dense(pattern, v)) @ x,
        draw(pattern.nnz, dtype=dtype),
        draw(pattern.shape[not transpose], width, dtype=dtype),
    )
    assert len((pattern.transposed()[0] if transpose else pattern)._caches["levels"]) >= 3


@pytest.mark.parametrize("reduce", ["mean", "min", "max"])
@pytest.mark.parametrize("make", [skewed, bitmap])
def test_reductions_of_rows_that_are_cut(make, reduce):
    pattern = make()
    # Whole numbers tie often, and the first entry has to win across segments too.
    values, x = (draw(*shape).round() for shape in [(pattern.nnz,), (pattern.shape[1], 3)])
    assert_like_dense(
        lambda v, x: _kernels.reduce_matmul(pattern, v, x, reduce),
        lambda v, x: dense_reduce(pattern, v, x, reduce),
        values,
        x,
    )


def test_nan_wins_across_segments(short_segments):
    pattern, x = skewed(), draw(150, 2)
    x[140, 0], x[:, 1] = torch.nan, -torch.inf
    result = _kernels.reduce_matmul(pattern, torch.ones(pattern.nnz), x, "max")
    assert_close(result, dense_reduce(pattern, torch.ones(pattern.nnz), x, "max"), equal_nan=True)


def test_columns_beyond_a_signed_16_bits():
    pattern = compact(torch.tensor([[0, 0, 1], [3, 65_535, 40_000]]), (2, 65_536))
    values, x = draw(3), draw(65_536, 2)
    assert pattern.encoding.column_bytes == 2
    assert_close(_kernels.matmul(pattern, values, x), dense(pattern, values) @ x)


@pytest.mark.skipif(torch.cuda.is_available(), reason="tests/devices has this for a GPU")
@pytest.mark.parametrize(("size", "width"), [((1 << 27) + 9, 16), ((1 << 31) + 9, 1)])
def test_offsets_beyond_int32(size, width):
    pattern = compact(torch.tensor([[0, 0, 1], [5, size - 1, size - 2]]), (2, size))
    x = torch.empty(size, width, dtype=torch.float16)  # Only the pages that are used take memory.
    x[5], x[-2], x[-1] = 1, 2, 4
    values, ones = torch.ones(3, dtype=x.dtype), torch.ones(2, width, dtype=x.dtype)
    assert _kernels.matmul(pattern, values, x).T.tolist() == [[5, 2]] * width
    assert _kernels.reduce_matmul(pattern, values, x, "max").T.tolist() == [[4, 2]] * width
    assert (_kernels.sampled(pattern, ones, x) / width).tolist() == [1, 4, 2]


@pytest.mark.skipif(torch.cuda.is_available(), reason="only the interpreter checks")
def test_access_outside_an_array_is_noticed():
    pattern = ring()
    pattern.columns()[2] = 5000
    with pytest.raises(Exception, match="has left its arrays"):
        _kernels.matmul(pattern, draw(5), draw(5, 3))


def test_long_sum_keeps_its_digits():
    size = 1 << 16
    pattern = from_mask(torch.ones(1, size))
    result = _kernels.matmul(pattern, torch.full((size,), 0.1), torch.ones(size, 2))
    assert_close(result, torch.full((1, 2), size / 10), rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("dtype", "tokens"), [*zip(FLOATING, [1, 3, 2, 1], strict=True), (torch.bfloat16, 9)]
)
@pytest.mark.parametrize("transpose", [False, True])
def test_bitmap(monkeypatch, transpose, dtype, tokens):
    monkeypatch.setattr(dense_route, "PANEL_ELEMENTS", 4000)
    pattern = bitmap()
    assert_like_dense(
        lambda v, x: linear(pattern, v, x, transpose),
        lambda v, x: x @ (dense(pattern, v) if transpose else dense(pattern, v).T),
        draw(pattern.nnz, dtype=dtype),
        draw(tokens, pattern.shape[not transpose], dtype=dtype),
    )
    assert "transposed" not in pattern._caches


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("shape", [(2, 1), (1, 3), (2, 2), (5, 1), (1, 5)])
def test_absent_entries_of_a_bitmap_stay_zero(transpose, shape):
    pattern = bitmap(95, 100)
    values, x = draw(pattern.nnz), draw(shape[0], pattern.shape[not transpose], shape[1])
    x[-1, 3, -1], x[0, 8, 0] = torch.inf, torch.nan
    matrix = dense(pattern, values).T if transpose else dense(pattern, values)
    expected = torch.where(matrix[..., None] != 0, matrix[..., None] * x[:, None], 0).sum(2)
    assert_close(_kernels.matmul(pattern, values, x, transpose), expected, equal_nan=True)


def test_default_is_half_precision_bitmaps_and_deterministic_mode():
    def covered(pattern):
        dtypes = *FLOATING, torch.int32, torch.complex64
        return [dtype for dtype in dtypes if triton.covers(pattern, torch.empty(0, dtype=dtype))]

    with mock.patch.object(triton, "PREFERRED_DTYPES", DEFAULT_DTYPES):
        assert (covered(ring()), covered(bitmap())) == ([torch.float16, torch.bfloat16], FLOATING)
        torch.use_deterministic_algorithms(True)
        try:
            assert covered(ring()) == FLOATING
        finally:
            torch.use_deterministic_algorithms(False)


def test_trial_passes():
    from sparsemod._kernels.triton import trial

    assert trial.run(torch.device("cpu"), torch.float16) is None


def fails_to_compile(*arguments, warps):
    raise RuntimeError("Failed to find C compiler")


def writes_nothing(*arguments, warps):
    pass


@pytest.mark.parametrize(
    ("launch", "reason"), [(fails_to_compile, "C compiler"), (writes_nothing, "wrong numbers")]
)
def test_failed_trial_warns_once_and_products_are_right(launch, reason):
    W, x = Sparse(dense(ring(), draw(5))), draw(5, 3)
    with triton_on_cpu_tensors(launch), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        triton._verdicts.clear()
        for cast in (torch.Tensor.half, torch.Tensor.half, torch.Tensor.bfloat16):
            assert_close(F.linear(cast(x.T), cast(W)), F.linear(cast(x.T), cast(W.to_dense())))
    (warning,) = caught
    assert reason in str(warning.message) and "SPARSEMOD_PORTABLE=1" in str(warning.message)


def test_triton_is_imported_on_first_use_and_can_be_turned_off():
    program = """if True:
        import sys, torch, sparsemod
        from sparsemod._kernels import triton
        sparsemod.Sparse(torch.eye(3)) @ torch.ones(3)
        print(sorted(triton.DEVICE_TYPES), "sparsemod._kernels.triton.launch" in sys.modules)
    """
    assert run_python("-c", program, SPARSEMOD_PORTABLE="") == "['cuda'] False\n"
    assert run_python("-c", program, SPARSEMOD_PORTABLE="1") == "[] False\n"


@pytest.mark.parametrize("architecture", [80, 90])
def test_kernels_compile_without_spills(architecture):
    report = run_python("-m", "tests.kernels.triton_compile", architecture, TRITON_INTERPRET="0")
    lines = [line.split() for line in report.splitlines()]
    assert len({name for name, *_ in lines}) == 7
    assert [line for line in lines if line[-2:] != ["STACK:0", "atomics:0"]] == []
