"""What each build does with instructions of its own, for every input that those can get."""

import pytest
import torch
from torch.testing import assert_close

from sparsemod import _kernels, _native
from sparsemod._kernels.native import sweeps
from sparsemod._pattern import Pattern
from sparsemod._pattern.core import compact
from sparsemod._pattern.encodings import BITMAP
from tests.kernels.oracle import FLOATING, dense, draw


@pytest.fixture(autouse=True)
def library(build, monkeypatch):
    monkeypatch.setattr(_native, "library", build)


def bitmap(mask):
    pattern = compact(mask.nonzero().t(), mask.shape)
    assert pattern.encoding.column_bytes == BITMAP
    return pattern


def every_number(dtype):
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)


def expanded(pattern, values):
    wide = torch.promote_types(values.dtype, torch.float32)
    panel = torch.full(pattern.shape, torch.nan, dtype=wide)
    sweeps.to_dense_rows(pattern, values, slice(0, len(panel)), panel)
    return panel


@pytest.mark.parametrize("dtype", FLOATING)
def test_every_mask_expands(dtype):
    mask = (torch.arange(2**16)[:, None] >> torch.arange(16) & 1).view(-1, 1024)
    pattern = bitmap(mask)
    values = draw(pattern.nnz, dtype=dtype)
    assert torch.equal(expanded(pattern, values).double(), dense(pattern, values.double()))


@pytest.mark.parametrize("dtype", FLOATING)
@pytest.mark.parametrize("extra", range(17))
def test_any_end_of_a_row_and_of_the_values(extra, dtype):
    mask = torch.rand(150, 240 + extra) < 0.7
    mask[-3:] = False
    mask[-2, mask.shape[1] - extra :] = True
    pattern = bitmap(mask)
    values = torch.randint(1, 64, (pattern.nnz,)).to(dtype)  # Whole numbers add up exactly.
    matrix = dense(pattern, values.double())
    assert torch.equal(expanded(pattern, values).double(), matrix)
    for transpose, factor in ((False, matrix.T), (True, matrix)):
        x = torch.randint(-3, 4, (1 + extra % 5, len(factor))).to(dtype)
        expected = x.double() @ factor
        for name in ("few_tokens", "tiles"):
            kind = pattern, (dtype, dtype), (len(x), 1), transpose, [*expected.shape]
            assert torch.equal(
                sweeps.prepared_on_bitmap(name, *kind)(values, x), expected.to(dtype)
            )


@pytest.mark.parametrize("dtype", FLOATING)
@pytest.mark.parametrize("shape", [(5, 9001), (9001, 13), (233, 150)])
def test_any_batch_that_fills_a_part_of_a_vector(shape, dtype):
    pattern = bitmap(torch.rand(shape) < 0.9)
    values = torch.randint(1, 4, (pattern.nnz,)).to(dtype)
    for tokens in range(2, 18):
        x = torch.randint(-3, 4, (tokens, shape[1])).to(dtype)
        expected = (x.double() @ dense(pattern, values.double()).T).to(dtype)
        kind = pattern, (dtype, dtype), (tokens, 1), False, [*expected.shape]
        assert torch.equal(sweeps.prepared_on_bitmap("tiles", *kind)(values, x), expected)


@pytest.mark.parametrize("dtype", FLOATING)
@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("shape", [(2300, 150), (150, 2300)])
def test_tiles_in_several_shares_and_blocks(shape, transpose, dtype):
    mask = torch.rand(shape) < 0.2
    mask[:40] = False
    pattern, wide = bitmap(mask), torch.promote_types(dtype, torch.float32)
    values = torch.randint(1, 4, (pattern.nnz,)).to(dtype)
    matrix = dense(pattern, values.double())
    matrix = matrix if transpose else matrix.T
    x = torch.randint(-3, 4, (131, len(matrix))).to(wide)
    expected = (x.double() @ matrix).to(wide)
    x[5, 77] = torch.inf
    expected[5, matrix[77] != 0] = torch.inf
    kind = pattern, (dtype, wide), (len(x), 1), transpose, [*expected.shape]
    assert torch.equal(sweeps.prepared_on_bitmap("tiles", *kind)(values, x), expected)


@pytest.mark.parametrize("dtype", FLOATING)
@pytest.mark.parametrize("diagonals", [1, 3, 8, 9, 27])
@pytest.mark.parametrize("columns", [400, 2**16, 2**16 + 300])
def test_bands_and_what_looks_like_them(columns, diagonals, dtype):
    """The diagonals wrap around at the last column, and some rows break the band."""
    offsets, rows = torch.randperm(150)[:diagonals] + columns - 200, torch.arange(300)[:, None]
    mask = torch.zeros(300, columns, dtype=torch.bool)
    mask[rows, (rows + offsets) % columns] = True
    mask[20], mask[[70, 71]] = mask[20].roll(3), mask[[71, 70]]
    mask[100:140] = False
    pattern = compact(indices := mask.nonzero().t(), mask.shape)
    values, x = (torch.randint(1, 4, (size,)).to(dtype) for size in (pattern.nnz, columns))
    x[offsets[0] + 3] = torch.inf
    expected = torch.zeros(300, dtype=dtype).index_add_(0, indices[0], values * x[indices[1]])
    assert torch.equal(_kernels.matmul(pattern, values, x), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_half_number_widens_exactly_and_spares_its_neighbours(dtype):
    pattern, values = bitmap(torch.tensor([1, 0]).repeat(256, 256)), every_number(dtype)
    expected = dense(pattern, values.float())
    assert_close(expanded(pattern, values), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("factor", [1, 0.75, -1.5, 1 + 2**-7])
@pytest.mark.parametrize("shape", [(2**16, 1), (1, 2**16)], ids=["one by one", "in vectors"])
def test_every_half_number_rounds_as_in_pytorch(shape, factor, dtype):
    size, x = shape[0], every_number(dtype).view(shape)
    diagonal = Pattern.checked(torch.arange(size).repeat(2, 1), (size, size))
    result = _kernels.matmul(diagonal, torch.full((size,), factor, dtype=dtype), x)
    assert_close(result, (factor * x.double()).to(dtype), rtol=0, atol=0, equal_nan=True)
