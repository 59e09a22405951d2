"""Every build of the C++ kernels agrees with the portable path, whatever strategy it picks."""

import os
import platform
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sparsemod import _kernels, _native
from sparsemod._kernels import backends, native
from sparsemod._kernels.portable import dense
from sparsemod._pattern import Pattern
from sparsemod._pattern.core import compact
from sparsemod._pattern.derived import sort_entries
from sparsemod._pattern.encodings import BITMAP
from sparsemod._tensor.sparse import wrap
from tests.helpers import ROOT, run_python
from tests.kernels.oracle import FLOATING, draw, from_mask, ring, using

AWKWARD = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 30, 33, 48, 64, 65, 81, 100, 128, 129, 200, 257]


def whole_numbers(*shape):
    """Their sums are exact in any order, so backends must agree to the last bit."""
    return torch.randint(-3, 4, shape, dtype=torch.float32)


def random_pattern(rows, columns, nnz):
    keys = torch.randint(rows * columns, (nnz,)).unique()
    return Pattern.checked(torch.stack([keys // columns, keys % columns]), (rows, columns))


def every_kernel(pattern, values, x, grad, transpose):
    """The product, and its gradients together and apart."""
    results = []
    for needs in [(True, True), (True, False), (False, True)]:
        leaves = [t.detach().requires_grad_(n) for t, n in zip((values, x), needs, strict=True)]
        y = _kernels.matmul(pattern, *leaves, transpose)
        results += [y, *torch.autograd.grad(y, [t for t in leaves if t.requires_grad], grad)]
    return results


def assert_agrees(
    build, pattern, batch, width, threads, transpose, strided=False, dtype=torch.float32
):
    rows, columns = reversed(pattern.shape) if transpose else pattern.shape
    values = whole_numbers(pattern.nnz)
    x, grad = whole_numbers(batch, columns, width), whole_numbers(batch, rows, width)
    if strided:
        values = whole_numbers(pattern.nnz, 2)[:, 1]
        x, grad = x.mT.contiguous().mT, grad[:1].expand_as(grad)
    values, x, grad = (each.to(dtype) for each in (values, x, grad))
    with using(build, threads):
        got = every_kernel(compact(pattern.indices, pattern.shape), values, x, grad, transpose)
    with using(None):
        expected = every_kernel(pattern, values, x, grad, transpose)
    assert all(map(torch.equal, got, expected))


@st.composite
def patterns(choose):
    torch.manual_seed(choose(st.integers(0, 1000)))
    kind = choose(st.sampled_from(["scattered", "empty rows", "full row", "ring"]))
    rows, columns = (choose(st.sampled_from([1, 2, 15, 16, 17, 50, 131, 300])) for _ in "rc")
    if kind == "ring":
        return ring(rows)
    mask = torch.rand(rows, columns) < choose(st.sampled_from([0.02, 0.2, 0.9]))
    if kind != "scattered":
        mask[torch.rand(rows) < 0.7] = False
    if kind == "full row":
        mask[choose(st.integers(0, rows - 1))] = True
    return from_mask(mask)


extents = st.one_of(
    st.tuples(st.integers(1, 3), st.sampled_from(AWKWARD)),
    st.tuples(st.sampled_from(AWKWARD), st.sampled_from([1, 1, 2, 3, 7])),
    st.tuples(st.sampled_from([16, 17, 33]), st.sampled_from([8, 9, 16, 40])),
)
dtypes = st.sampled_from(FLOATING)
seeded = settings(max_examples=120, derandomize=True, deadline=None, database=None)


@seeded
@given(patterns(), extents, st.sampled_from([1, 2, 3, 4]), st.booleans(), st.booleans(), dtypes)
def test_products_and_gradients(build, pattern, extent, threads, transpose, strided, dtype):
    assert_agrees(build, pattern, *extent, threads, transpose, strided, dtype)


@st.composite
def bitmaps(choose):
    torch.manual_seed(choose(st.integers(0, 1000)))
    shape = choose(st.sampled_from([(131, 257), (3, 9000), (2000, 17), (193, 192), (1, 30_001)]))
    mask = torch.rand(shape) < choose(st.sampled_from([0.5, 0.9, 1]))
    mask[-1, -20:] = choose(st.booleans())
    mask[1 : len(mask) // 9] = False
    return from_mask(mask)


WAYS = st.sampled_from([backends.SWEEP, backends.DENSE, backends.FEW_TOKENS, backends.TILES])


@settings(seeded, max_examples=110)
@given(bitmaps(), extents, st.sampled_from([1, 2, 3]), st.booleans(), dtypes, WAYS)
def test_every_way_to_multiply_a_bitmap(build, pattern, extent, threads, transpose, dtype, way):
    def way_for(pattern, x, extent, transpose, dots):
        if not pattern.encoding:
            return None
        is_unfit = dots or (way is backends.FEW_TOKENS and 1 not in extent)
        return backends.SWEEP if is_unfit and way is not backends.DENSE else way

    assert compact(pattern.indices, pattern.shape).encoding.column_bytes == BITMAP
    with (
        mock.patch.object(backends, "way_for", way_for),
        mock.patch.object(dense, "PANEL_ELEMENTS", 9999),
    ):
        assert_agrees(build, pattern, *extent, threads, transpose, dtype=dtype)


@settings(seeded, max_examples=60)
@given(patterns(), st.sampled_from([1, 70, 70_000, 300_000]), dtypes, st.sampled_from([1, 3]))
def test_sparse_times_sparse(build, a, columns, dtype, threads):
    b = random_pattern(a.shape[1], columns, max(columns // 8, 300))
    a, b = (compact(each.indices, each.shape) for each in (a, b))
    values = [whole_numbers(each.nnz).to(dtype).requires_grad_() for each in (a, b)]
    results = []
    for library in (build, None):
        with using(library, threads):
            C = wrap(values[0], a) @ wrap(values[1], b)
            grad = (torch.arange(C.nnz()) % 5).to(dtype)
            results.append(
                [C.indices(), C.values(), *torch.autograd.grad(C.values(), values, grad)]
            )
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("shape", [(300, 700), (1, 9000), (9000, 2), (30_000, 50)])
@pytest.mark.parametrize("threads", [2, 5])
def test_threads_share_a_stable_sort(build, shape, threads):
    indices = torch.stack([torch.randint(size, (40_000,)) for size in shape])
    pattern = random_pattern(*shape, 40_000)
    with using(build, threads):
        ordered, order = sort_entries(indices, shape)
        transpose, back = compact(pattern.indices, shape).transposed()
    expected = (indices[0] * shape[1] + indices[1]).argsort(stable=True)
    assert torch.equal(order, expected) and torch.equal(ordered, indices[:, expected])
    assert torch.equal(back, pattern.indices[1].argsort(stable=True))
    assert torch.equal(transpose.coordinates(), pattern.indices[:, back].flip(0))


@seeded
@given(st.one_of(patterns(), bitmaps()))
def test_sorting_decoding_and_transposing(build, pattern):
    indices = (
        pattern.indices[:, torch.randint(pattern.nnz, (2 * pattern.nnz,))]
        if pattern.nnz
        else pattern.indices
    )
    results = []
    for library in (build, None):
        with using(library):
            encoded = compact(pattern.indices, pattern.shape)
            assert torch.equal(encoded.coordinates(), pattern.indices)
            transpose, order = encoded.transposed()
            results.append([transpose.coordinates(), order, *sort_entries(indices, pattern.shape)])
    assert all(map(torch.equal, *results))


@settings(seeded, max_examples=40)
@given(patterns(), st.integers(1, 3), st.sampled_from(AWKWARD[:14]), st.booleans())
def test_extremes_and_their_winners(build, pattern, batch, width, largest):
    values, x = whole_numbers(pattern.nnz), whole_numbers(batch, pattern.shape[1], width)
    x[torch.rand(x.shape) < 0.01] = torch.inf  # Against a stored zero, that makes NaN.
    results = []
    for library in (build, None):
        with using(library):
            best, winners = backends.extremes(pattern, values, x, largest)
        results.append((best, winners.masked_fill(best.isnan(), -1)))  # Any NaN may win.
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)


LARGE = {  # Operands outgrow a 2 MB cache, with the matrix as it is or transposed.
    "tiled": ((40, 12_000, 60_000), 1, 45),
    "tiled batch": ((40, 12_000, 60_000), 3, 30),
    "tiled linear": ((40, 9000, 30_000), 70, 1),
    "one large tile": ((900, 20_000, 200_000), 2, 30),
    "short runs": ((900, 40_000, 330_000), 2, 40),
    "prefetched": ((9000, 9000, 15_000), 1, 70),
    "folded whole": ((20_000, 20_000, 15_000), 35, 1),
    "wide columns": ((40, 70_000, 150_000), 1, 20),
    "vector": ((300, 500, 40_000), 1, 1),
}


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("name", LARGE)
@pytest.mark.parametrize("dtype", FLOATING[1:])
def test_strategies_for_large_operands(build, name, transpose, dtype):
    sizes, batch, width = LARGE[name]
    assert_agrees(build, random_pattern(*sizes), batch, width, 2, transpose, dtype=dtype)


@pytest.mark.parametrize(("batch", "width"), [(1, 1), (1, 30), (100, 1), (3, 16)])
def test_python_threads_get_the_same_bits_on_every_run(build, batch, width):
    pattern = random_pattern(300, 300, 20_000)
    operands = draw(pattern.nnz), draw(batch, 300, width), draw(batch, 300, width)
    with using(build), ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(lambda _: every_kernel(pattern, *operands, False), range(8))
    assert all(all(map(torch.equal, first, other)) for other in others)


def test_sizes_past_int32_take_the_portable_path(build):
    indices = torch.tensor([[0], [0]])
    with using(build):
        assert native.covers(Pattern.checked(indices, (5, 2**31 - 2)), draw(1))
        assert not native.covers(Pattern.checked(indices, (5, 2**31)), draw(1))


def test_environment_variable_forces_the_portable_path():
    script = "from sparsemod import _native; print(_native.build, _native.library)"
    environment = {**os.environ, "SPARSEMOD_PORTABLE": "1"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.split() == ["portable", "None"]


@pytest.mark.parametrize(("batch", "width"), [(1, 1), (5, 1), (1, 30), (100, 1)])
@pytest.mark.parametrize("sizes", [(300, 300, 60_000), (900, 900, 20_000), None], ids=str)
def test_one_thread_does_all_where_no_openmp_is_found(build, monkeypatch, sizes, batch, width):
    monkeypatch.setattr(_native, "_launch", None)
    pattern = random_pattern(*sizes) if sizes else ring(9000)
    assert_agrees(build, pattern, batch, width, threads=4, transpose=False)


WITHOUT_OPENMP = """
import ctypes.util, torch
torch._C.__file__ = ctypes.util.find_library("m")  # Where the runtime is looked for.
torch.set_num_threads(4)
from sparsemod import Sparse, _native
dense, x = torch.randn(300, 300).double().relu(), torch.randn(300, 30).double()
torch.testing.assert_close(Sparse(dense) @ x, dense @ x)
print(_native.build != "portable", *_native.pool())
"""


@pytest.mark.skipif(_native.library is None, reason="needs the native kernels")
def test_kernels_load_where_no_openmp_is_found():
    assert run_python("-c", WITHOUT_OPENMP).split() == ["True", "0", "1"]


@pytest.mark.parametrize("machine", ["aarch64", "arm64"])
def test_setup_builds_what_arm_loads(monkeypatch, machine):
    pytest.importorskip("setuptools", "77")
    monkeypatch.setattr(platform, "machine", lambda: machine)
    assert (*runpy.run_path(ROOT / "setup.py")["BUILDS"],) == _native.runnable() == ("neon",)
