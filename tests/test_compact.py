"""Compact patterns take little memory, and give what the dense matrix gives."""

import copy
import gc
import pickle
import weakref
from functools import partial

import pytest
import scipy.sparse
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from sparsemod import Sparse, SparseParameter, _native, set_pattern_
from sparsemod._kernels.portable import dense as dense_route
from sparsemod._pattern import Pattern
from sparsemod._pattern.caches import lasting
from sparsemod._pattern.pieces import cut, joined
from sparsemod.serialization._pickling import pack, unpack

needs_native = pytest.mark.skipif(_native.library is None, reason="needs the native kernels")

SHAPES = {  # Bytes an entry, row pointers included, and what gives that encoding.
    "bitmap": (0.5, (150, 200), 0.5),
    "16 bits": (2.2, (300, 65_536), 0.001),
    "32 bits": (4.1, (10, 70_000), 0.02),
    "coordinates": (8, (50_000, 30), 0.005),
}


def pruned(shape, density, dtype=torch.float32):
    return (torch.randn(shape) * (torch.rand(shape) < density)).to(dtype)


def pattern_bytes(W):
    storages = [tensor.untyped_storage() for tensor in W._pattern.tensors()]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.fixture(params=SHAPES)
def matrix(request):
    most, *rest = SHAPES[request.param]
    dense = pruned(*rest)
    dense[-1, -1] = 1
    W = SparseParameter(dense)
    assert pattern_bytes(W) <= most * W.nnz()
    return W, dense


def test_every_encoding_holds_the_same_indices_and_digest(matrix):
    W, dense = matrix
    before, indices = pattern_bytes(W), dense.nonzero().T
    for each in (W, pickle.loads(pickle.dumps(W)), copy.deepcopy(W), Sparse(dense.to_sparse_csr())):
        assert torch.equal(each.indices(), indices) and torch.equal(each.to_dense(), dense)
        assert each._pattern.digest() == Pattern(indices, dense.shape).digest()
        assert pattern_bytes(each) == before


@pytest.mark.parametrize(
    "take",
    [
        lambda A: A[3:9],
        lambda A: A[1::4],
        lambda A: A[5:5],
        lambda A: A[:, 7:25],
        lambda A: A[[9, 2, 2, -1]],
        lambda A: A[[4, 1]],
        lambda A: F.embedding(torch.tensor([[3, 3], [0, 8]]), A),
        lambda A: A.triu(2) + A.tril(-1),
        lambda A: A.T.sum(0) + A.sum(1),
        lambda A: (A * A.sum(1, keepdim=True) * A.sum(0, keepdim=True)).sum(0),
    ],
)
def test_derived_matrices_and_their_gradients(matrix, take):
    W, dense = matrix
    expected = take(dense.requires_grad_())
    wanted = torch.autograd.grad(expected.square().sum(), dense)[0][dense != 0]
    for _ in range(2):  # The second time from the cache.
        got = take(W)
        assert_close(got.to_dense(), expected, rtol=1e-4, atol=2e-3)
        gradient = torch.autograd.grad(got.square().sum(), W)[0].values()
        assert_close(gradient, wanted, rtol=0, atol=1e-4 * wanted.abs().max().item())


@needs_native
@pytest.mark.parametrize(("density", "most"), [(0.5, 0.65), (0.2, 0.35)])
def test_memory_after_inference(density, most):
    dense = pruned((2048, 2048), density, torch.bfloat16)
    model = torch.nn.Linear(2048, 2048, dtype=dense.dtype)
    W = model.weight = SparseParameter(dense)
    model.load_state_dict(model.state_dict())
    with torch.no_grad():
        for x in (torch.randn(batch, 2048, dtype=dense.dtype) for batch in (1, 16, 100)):
            assert_close(model(x), F.linear(x.float(), dense.float(), model.bias.float()).to(x))
            assert_close(x @ W, (x.float() @ dense.float()).to(x), rtol=0.016, atol=1e-3)
    assert W.values().nbytes + pattern_bytes(W) <= most * dense.nbytes


@needs_native
@pytest.mark.parametrize("density", [0.07, 0.2, 0.25])
def test_one_token_keeps_columns_only_where_there_is_room(density):
    dense = pruned((600, 1024), density)
    W = SparseParameter(dense, requires_grad=False)
    for tokens in ((), (1,), (1, 1), (50,)):
        x, y = torch.randn(*tokens, 1024), torch.randn(*tokens, 600)
        assert_close((F.linear(x, W), y @ W), (x @ dense.T, y @ dense), rtol=1e-4, atol=1e-4)
    assert W.values().nbytes + pattern_bytes(W) <= 0.35 * dense.nbytes


STACKS = {  # Bytes an entry, and what gives that encoding.
    "filters, bitmap": (0.4, (64, 40, 3, 3), 0.5),
    "filters, 16 bits": (2.6, (12, 6, 3, 2, 2), 0.3),
    "filters, 32 bits": (4.1, (3, 2000, 40), 0.01),
    "experts, bitmap": (0.5, (4, 150, 128), 0.5),
    "experts, 16 bits": (3, (3, 2, 20, 500), 0.02),
    "narrow experts": (0.4, (5, 400, 24), 0.5),
    "coordinates": (12, (6, 500, 70), 0.001),
}


@pytest.fixture(params=STACKS)
def stack(request):
    most, *rest = STACKS[request.param]
    dense = pruned(*rest)
    dense[1], dense.view(-1)[-1] = 0, 1
    W = SparseParameter(dense)
    assert pattern_bytes(W) <= most * W.nnz()
    return W, dense


def test_more_dimensions_are_compact_too(stack):
    W, dense = stack
    before, indices = pattern_bytes(W), dense.nonzero().T
    state = pack(W._pattern, is_private=True)
    sent = unpack(W.values(), *state[:2], b"another token", True)
    cuts = [cut(part, dense.shape, W.device) for part in indices.tensor_split(3, dim=1)]
    for each in (W._pattern, sent, joined(cuts, dense.shape, dense.dim())):
        assert torch.equal(each.coordinates(), indices)
        assert all(torch.equal(each.along(dim), index) for dim, index in enumerate(indices))
        assert each.digest() == Pattern(indices, dense.shape).digest()
    assert pattern_bytes(W) == pattern_bytes(pickle.loads(pickle.dumps(W))) == before
    wanted = torch.cat([indices[:, ::997], torch.ones_like(indices[:, :1])], dim=1)
    assert W.index_of(wanted).tolist() == [*range(0, W.nnz(), 997), -1]


@pytest.mark.parametrize("key", [0, 1, -1, (2, 1), slice(1, 3), slice(2, 2), [2, 0, 2]], ids=str)
def test_parts_of_a_stack(stack, key):
    W, dense = stack
    assert torch.equal(W[key].to_dense(), dense[key])
    if dense[key].dim() > 1:
        x = torch.randn(dense.shape[-1], 3)
        assert_close(W[key] @ x, dense[key] @ x, rtol=1e-4, atol=1e-4)


@needs_native
def test_experts_stay_small_and_train():
    dense, x = pruned((4, 256, 128), 0.5), torch.randn(4, 7, 256, requires_grad=True)

    def experts(W):
        return (
            torch.bmm(x, W)
            + torch.stack([x[at] @ W[at] for at in range(4)])
            + (W @ x.mT[:, :128])[:, :128].mT
        )

    W = SparseParameter(dense.bfloat16())
    with torch.no_grad(), torch.autocast("cpu"):
        experts(W)
    assert W.values().nbytes + pattern_bytes(W) < 0.6 * dense.bfloat16().nbytes
    W, dense = SparseParameter(dense), dense.requires_grad_()
    ours, theirs = (torch.autograd.grad(experts(A).sin().sum(), (x, A)) for A in (W, dense))
    assert_close((ours[0], ours[1].values()), (theirs[0], theirs[1][dense != 0]), rtol=0, atol=0.02)


@needs_native
@pytest.mark.parametrize("size", [3, 20])
@pytest.mark.parametrize(
    ("convolve", "channels"),
    [(F.conv2d, 64), (partial(F.conv2d, groups=16), 1024), (F.conv_transpose2d, 64)],
    ids=["plain", "grouped", "transposed"],
)
def test_convolution_stays_small(convolve, channels, size):
    dense, x = pruned((64, 64, 3, 3), 0.5), torch.randn(1, channels, size, size)
    W = SparseParameter(dense)
    with torch.no_grad():
        assert_close(convolve(x, W), convolve(x, dense), rtol=1e-4, atol=1e-4)
    assert W.values().nbytes + pattern_bytes(W) < 0.55 * dense.nbytes


@needs_native
def test_a_pattern_in_training_takes_at_most_16_bytes_an_entry_plus_pointers(matrix):
    W, _ = matrix
    for batch in (1, 5, 70):
        x, y = (torch.randn(batch, size, requires_grad=True) for size in W.shape)
        ((x @ W).sum() + F.linear(y, W).sum() + (W @ y.T).sum()).backward()
    assert pattern_bytes(W) <= 16 * W.nnz() + 8 * sum(W.shape)


@pytest.mark.parametrize("tokens", [1, 5, 200])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("poison", [torch.inf, torch.nan])
def test_absent_entries_stay_zero_against_what_is_not_finite(tokens, dtype, poison):
    dense, x = pruned((150, 150), 0.7, dtype), torch.randn(tokens, 150, dtype=dtype)
    W, x[0, 3] = SparseParameter(dense), poison
    for product, weight in [(F.linear, dense), (torch.matmul, dense.T)]:
        expected = torch.where(weight != 0, weight * x[:, None].double(), 0).sum(-1).to(dtype)
        assert_close(product(x, W), expected, equal_nan=True, rtol=2e-3, atol=1e-4)
    (gradient,) = torch.autograd.grad((y := torch.ones_like(x).requires_grad_()) @ W.T, y, x)
    assert_close(gradient, expected, equal_nan=True, rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize("library", [_native.library, None], ids=["native", "portable"])
@pytest.mark.parametrize("shape", [(300, 120), (4, 120, 80)])
def test_dense_route_in_several_panels(monkeypatch, library, shape):
    monkeypatch.setattr(_native, "library", library)
    monkeypatch.setattr(dense_route, "PANEL_ELEMENTS", 5000)
    dense, x = pruned((130, 120), 0.8).requires_grad_(), torch.randn(shape, requires_grad=True)
    W, product = SparseParameter(dense), F.linear if len(shape) == 2 else lambda x, A: A @ x
    got, expected = (product(x, A).relu_() for A in (W, dense))
    ours, theirs = (
        torch.autograd.grad(got.sum(), (x, W)),
        torch.autograd.grad(expected.sum(), (x, dense)),
    )
    wanted = expected, theirs[0], theirs[1][dense != 0]
    assert_close((got, ours[0], ours[1].values()), wanted, rtol=1e-4, atol=1e-3)
    assert pattern_bytes(W) < (1 if library else 9) * W.nnz()  # It has built no transpose.


def test_compiled_product_follows_a_new_bitmap():
    W, x = SparseParameter(pruned((150, 200), 0.5)), torch.randn(3, 200)
    compiled = torch.compile(lambda x: F.linear(x, W), backend="aot_eager")
    for _ in range(2):
        assert_close(compiled(x), F.linear(x, W.to_dense()), rtol=1e-4, atol=1e-4)
        set_pattern_(W, (W.indices() + 1) % torch.tensor([[150], [200]]), fill=1)


@needs_native
def test_compiled_and_observed_code_leaves_a_bitmap_as_it_is():
    dense, x = pruned((150, 200), 0.5), torch.randn(3, 200)
    W = SparseParameter(dense)
    before = pattern_bytes(W)

    def program(W):
        return F.linear(x, W) * W.sum(1) + W.to_dense()[:, 0]

    compiled = torch.compile(program, backend="aot_eager", fullgraph=torch.__version__ >= "2.13")
    with torch.no_grad():
        assert_close(compiled(W), program(dense), rtol=1e-4, atol=1e-3)
        with FlopCounterMode(display=False):
            program(W)
    assert pattern_bytes(W) == before


@pytest.mark.parametrize(
    "derive",
    [
        lambda A, B: A.fill_diag(1.0),
        lambda A, B: A.remove_diag(),
        lambda A, B: A + B,
        lambda A, B: A + A.T,
        lambda A, B: A.to_symmetric(),
        lambda A, B: A[2:20, 3:9],
        lambda A, B: A.tril(),
    ],
)
def test_structure_is_computed_once_and_freed_without_gc(derive):
    A, B = Sparse(pruned((40, 40), 0.2)), Sparse(pruned((40, 40), 0.2))
    gc.disable()
    try:
        held = weakref.ref(derive(A, B)._pattern)
        assert derive(A * 2, B)._pattern is held()
        del A
        assert held() is None
    finally:
        gc.enable()


def test_new_arguments_and_long_chains_do_not_pile_up():
    first = A = Sparse(pruned((60, 60), 0.3))
    made = []
    for step in range(50):
        A = A + Sparse(pruned((60, 60), 0.01))
        made += [weakref.ref(each._pattern) for each in (A, first[step:], first.fill_diag(1, step))]
    assert sum(pattern() is not None for pattern in made) <= 20


@pytest.mark.parametrize("take", [lambda W: W[7:9], lambda W: W[[3, 3]], lambda W: W[5]])
@pytest.mark.parametrize("density", [0.02, 0.5])
def test_taking_rows_allocates_nothing_the_size_of_the_matrix(take, density):
    W = SparseParameter(pruned((2000, 500), density))
    with torch.profiler.profile(profile_memory=True) as profiler:
        take(W), F.embedding(torch.tensor([1, 1, 9]), W)
    assert max(event.self_cpu_memory_usage for event in profiler.events()) < W.nnz()


ON_STRUCTURE = {
    "sum": lambda A: A.sum(1),
    "softmax": lambda A: torch.sparse.softmax(A, 0).values(),
    "square": lambda A: (A.T @ A).values(),
    "symmetric": lambda A: A.to_symmetric().values(),
    "columns": lambda A: A[:, torch.tensor([3, 1, 3, -1])].values(),
    "diagonal": lambda A: A.fill_diag(2.0).values(),
}


@pytest.mark.parametrize("operation", ON_STRUCTURE.values(), ids=ON_STRUCTURE)
def test_under_functionalize_and_in_a_checkpoint_whose_mode_has_ended(operation):
    A = Sparse(pruned((130, 130), 0.55, torch.float64))
    values = A.values().clone().requires_grad_()

    def loss(values):
        return operation(A.with_values(values)).square().sum()

    assert_close(torch.func.functionalize(loss)(values.detach()), loss(values).detach())
    with FlopCounterMode(display=False):
        recomputed = checkpoint(loss, values, use_reentrant=False)
    assert_close(*(torch.autograd.grad(each, values) for each in (recomputed, loss(values))))


@pytest.mark.parametrize("name", ["square", "symmetric", "diagonal"])
def test_meta_values_keep_real_patterns(name):
    A = Sparse(pruned((130, 130), 0.55))
    got = ON_STRUCTURE[name](A.to("meta"))
    assert got.is_meta and got.shape == ON_STRUCTURE[name](A).shape


def test_the_tripwire_stays_armed_where_an_interrupt_could_leave_a_cache_half_built():
    W = Sparse(torch.eye(3))
    with lasting(), pytest.raises(RuntimeError):
        torch.zeros(3).set_(W)


@pytest.mark.parametrize("size", [5, 8200])  # The larger takes its sums through the kernels.
def test_as_many_entries_as_rows_and_columns(size):
    rows, values = torch.arange(size), torch.rand(size, dtype=torch.float64) + 1
    columns, scale = (rows + 2) % size, torch.rand(size, dtype=torch.float64)
    S = scipy.sparse.csr_array((values.numpy(), (rows.numpy(), columns.numpy())))
    A, factors = Sparse(S), scale.numpy()
    pairs = [
        (A @ A, S @ S),
        (A + A.T, S + S.T),
        (A.to_symmetric(), S + S.T),
        (A.fill_diag(1.0), S + scipy.sparse.identity(size)),
        (A.triu(), scipy.sparse.triu(S)),
        (A[1:4], S[1:4]),
        (A[[3, 0, 3]], S[[3, 0, 3]]),
        (A * scale[:, None], S.multiply(factors[:, None])),
        (A * scale[None, :], S.multiply(factors[None, :])),
        (torch.sparse.softmax(A, 0), S.sign()),
    ]
    for got, expected in pairs:
        assert abs(got.to_scipy() - expected).max() < 1e-12
    for dim in (0, 1):
        assert_close(A.sum(dim).numpy(), S.sum(dim))
