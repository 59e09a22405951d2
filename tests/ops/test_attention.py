"""`scaled_dot_product_attention` under a sparse mask, against the same mask in dense form."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

from sparsemod import Sparse, SparseBuffer
from sparsemod._ops import attention as ours
from tests.helpers import each_matrix, ring

attention = F.scaled_dot_product_attention


@pytest.fixture(params=["together", "in_turns", "dense"])
def way(request, monkeypatch):
    """Masks as small as these would all go to the dense kernel."""
    if request.param != "dense":
        monkeypatch.setattr(ours, "_POSITIONS_PER_ENTRY", 0)
        monkeypatch.setattr(ours, "_FREE_POSITIONS", -1)
    if request.param == "in_turns":
        monkeypatch.setattr(ours, "_TURN_ON_CPU", 1)


def operands(length, sources, batch=(2, 3), shared=None, dtype=torch.float64):
    shared = batch if shared is None else shared
    shapes = (*batch, length, 4), (*shared, sources, 4), (*shared, sources, 3)
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def assert_like_dense_mask(qkv, mask, dense=None, **options):
    actual = attention(*qkv, mask, **options)
    options.pop("is_causal", None)
    with sdpa_kernel(SDPBackend.MATH):
        expected = attention(*qkv, mask.to_dense() if dense is None else dense, **options)
    assert type(actual) is torch.Tensor
    assert_close(actual, expected)
    if expected.requires_grad:
        seed = torch.randn_like(expected)
        assert_close(*(torch.autograd.grad(each, qkv, seed) for each in (actual, expected)))


def band(length, width):
    rows = torch.arange(length).repeat_interleave(width)
    indices = torch.stack([rows, (rows - torch.arange(width).repeat(length)) % length])
    return Sparse.from_indices(indices, torch.ones(len(rows)), (length, length)).bool()


@each_matrix
@pytest.mark.parametrize("batch", [(), (3,), (2, 3), (2, 1, 2), (0, 2)], ids=str)
def test_one_mask_for_all_heads(way, matrix, batch):
    assert_like_dense_mask(operands(*matrix().shape, batch), Sparse(matrix() != 0))


@pytest.mark.parametrize(
    "shape",
    [(2, 3, 5, 6), (2, 1, 5, 6), (3, 5, 6), (1, 1, 5, 6), (2, 1, 1, 6), (3, 5, 1), (1, 6), (6,)],
    ids=str,
)
def test_mask_broadcasts(way, shape):
    dense = torch.rand(shape) < 0.5
    assert_like_dense_mask(operands(5, 6), Sparse(dense))
    assert_like_dense_mask(operands(5, 6, shared=(3,)), Sparse(dense))
    assert_like_dense_mask(operands(5, 6), Sparse(dense.to_sparse(1)))


def test_stored_false_masks(way):
    full = Sparse(torch.ones(5, 5))
    assert_like_dense_mask(operands(5, 5), full.with_values(ring().flatten() > 0))


@pytest.mark.parametrize("scale", [0.0, -0.7, 300.0])
def test_scale(way, scale):
    assert_like_dense_mask(operands(7, 7), band(7, 3), scale=scale)


def test_causal_masks_as_well(way):
    dense = torch.rand(2, 1, 5, 6) < 0.6
    assert_like_dense_mask(operands(5, 6), Sparse(dense), dense.tril(), is_causal=True)


@pytest.mark.parametrize("heads", [1, 2, 6])
def test_grouped_queries(way, heads):
    qkv = operands(5, 6, (2, 6), shared=(2, heads))
    assert_like_dense_mask(qkv, Sparse(torch.rand(6, 5, 6) < 0.5), enable_gqa=True)


@pytest.mark.parametrize("sizes", [(0, 4), (4, 0)])
def test_empty_sequence(way, sizes):
    assert_like_dense_mask(operands(*sizes), Sparse(torch.zeros(sizes, dtype=torch.bool)))


def test_meta_device(way):
    qkv = [each.to("meta") for each in operands(7, 7)]
    assert attention(*qkv, band(7, 3).to("meta")).shape == (2, 3, 7, 3)


def test_dropout_drops_shares_and_follows_the_seed(way):
    q, k, _ = operands(16, 16, (8, 4))
    identity, mask = torch.eye(16, dtype=torch.float64), band(16, 4)
    shares = attention(q, k, identity, mask.to_dense())
    results = []
    for _ in range(2):
        torch.manual_seed(1)
        results.append(attention(q, k, identity, mask, dropout_p=0.25))
    is_kept = results[0] != 0
    assert torch.equal(*results) and not torch.equal(is_kept[0], is_kept[1])
    assert_close(results[0], shares * is_kept / 0.75)
    assert 0.7 < is_kept.sum() / shares.count_nonzero() < 0.8
    assert not attention(q, k, identity, mask, dropout_p=1.0).any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_rounds_once(way, dtype):
    q, k, v = (each.detach() for each in operands(40, 40, dtype=dtype))
    q, k, mask = q * 200, k * 200, band(40, 9)  # Their products overflow float16.
    expected = attention(q.double(), k.double(), v.double(), mask.to_dense())
    assert_close(attention(q, k, v, mask), expected.to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_autocast(way, dtype):
    (q, k, v), mask = operands(9, 9, dtype=dtype), band(9, 3)
    with torch.autocast("cpu"):
        k = k * 1 if dtype is torch.float64 else k.bfloat16()
        results = [attention(q, k, v, each) for each in (mask, mask.to_dense())]
    assert_close(*results, atol=0.02, rtol=0.02)
    assert_close(*(torch.autograd.grad(y.sum(), (q, v)) for y in results), atol=0.05, rtol=0.05)


def test_nan_reaches_the_rows_that_attend_to_it(way):
    q, k, v = (each.detach() for each in operands(5, 5, ()))
    q[2, 0] = torch.nan
    assert attention(q, k, v, band(5, 2)).isnan().all(1).tolist() == [0, 0, 1, 0, 0]


@pytest.mark.parametrize("way", ["together"], indirect=True)
def test_every_kind_of_derivative(way):
    mask, qkv = Sparse(torch.tensor([[1, 0, 1], [0, 0, 0], [0, 1, 0]]) > 0), operands(3, 3, (2,))

    def attend(q, k, v):
        return attention(q, k, v, mask)

    assert torch.autograd.gradcheck(attend, qkv, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(attend, qkv, fast_mode=True)
    assert_close(torch.func.vmap(attend)(*qkv), attend(*qkv))
    per_item = torch.func.vmap(torch.func.grad(lambda *x: attend(*x).sum()))(*qkv)
    assert_close(per_item, torch.autograd.grad(attend(*qkv).sum(), qkv[0])[0])


@pytest.mark.skipif(torch.__version__ < "2.13", reason="Older versions break at any sparse tensor.")
@pytest.mark.parametrize("way", ["together", "dense"], indirect=True)
def test_compiles_to_one_graph(way):
    torch._dynamo.reset()
    qkv, mask = operands(7, 7, (2,)), SparseBuffer(band(7, 3))
    compiled = torch.compile(lambda *x: attention(*x, mask), backend="aot_eager", fullgraph=True)
    results = compiled(*qkv), attention(*qkv, mask.to_dense())
    assert_close(*results)
    assert_close(*(torch.autograd.grad(y.square().sum(), qkv) for y in results))


@pytest.mark.slow
@pytest.mark.parametrize("way", ["together"], indirect=True)
def test_compiler_leaves_many_turns_alone(way):
    torch._dynamo.reset()
    qkv, mask, sizes = operands(7, 7, (16, 16)), SparseBuffer(band(7, 3)), []

    def backend(graph, inputs):
        sizes.append(len(graph.graph.nodes))
        return graph

    compiled = torch.compile(lambda *x: attention(*x, mask).sin(), backend=backend)
    assert_close(compiled(*qkv), attention(*qkv, mask.to_dense()).sin())
    assert sum(sizes) < 20


def test_long_sequence_keeps_a_number_per_entry_and_head():
    """The dense mask alone would take 40 GB."""
    length, width, saved = 200_000, 8, {}
    (q, k, v), mask = operands(length, length, (1, 2), dtype=torch.float32), band(length, width)

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        result = attention(q, k, v, mask)
    assert sum(saved.values()) < 1.2 * (2 * 4 * mask.nnz() + q.nbytes + k.nbytes + 2 * v.nbytes)
    expected = attention(q[..., -1:, :], k[..., -width:, :], v[..., -width:, :])
    assert_close(result[..., -1:, :], expected)
    assert_close(*(torch.autograd.grad(y.sum(), k) for y in (result[..., -1:, :], expected)))


def test_mask_that_is_added_is_refused():
    qkv = operands(5, 5)
    with pytest.raises(NotImplementedError, match=r"W\.bool\(\)"):
        attention(*qkv, Sparse(ring()))
    assert_like_dense_mask(qkv, Sparse(ring()).bool(), ring() != 0)


def test_stock_layer_whose_mask_forbids_gives_the_dense_result_or_refuses():
    """There, True means the opposite."""
    layer, x = nn.MultiheadAttention(4, 2, batch_first=True), torch.randn(2, 5, 4)
    for is_training in (True, False):
        with torch.set_grad_enabled(is_training):
            expected = layer.train(is_training)(x, x, x, attn_mask=ring() != 0)[0]
            try:
                actual = layer(x, x, x, attn_mask=Sparse(ring() != 0), need_weights=False)[0]
            except NotImplementedError:
                continue
            assert_close(actual, expected)


def test_bad_operands(way):
    (q, k, v), mask = operands(5, 5), Sparse(ring() != 0)
    with pytest.raises(NotImplementedError, match="`key` is a sparse tensor"):
        attention(q, Sparse(k), v)
    for arguments, message in [
        ((q, k, v, band(4, 2)), "broadcasts to"),
        ((q[0], k[0], v[0], Sparse(torch.ones(2, 3, 5, 5) > 0)), "broadcasts to"),
        ((q, k[..., :3], v, mask), "takes the shapes"),
        ((q, k, v[..., :4, :], mask), "takes the shapes"),
        ((q, k, v.float(), mask), "same dtype"),
        ((q.long(), k.long(), v.long(), mask), "floating"),
        ((q, k, v, mask, 1.5), "between 0 and 1"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            attention(*arguments)
    with pytest.raises(RuntimeError, match="must divide"):
        attention(q, k[:, :2], v[:, :2], mask, enable_gqa=True)
