"""One matrix over many ranks. The reference is the dense matrix in one process."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import sparsemod
from sparsemod import Sparse
from tests.distributed.launch import on_ranks
from tests.distributed.models import adam, assert_same_state, drawn, mesh_of, network, train
from tests.distributed.test_ddp import Traffic
from tests.helpers import MATRICES, assert_holds, ring, scattered


def one_full_row():
    dense = scattered(9, 30, 0.03)
    dense[4] = torch.arange(1.0, 31)
    return dense


SOURCES = MATRICES | {"one_entry": lambda: drawn(1).to_dense(), "one_full_row": one_full_row}
each_source = pytest.mark.parametrize("source", SOURCES)


def distributed(dense):
    return nn.Parameter(sparsemod.distributed.distribute(dense, mesh_of()))


def placed(x, dim=None):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    placement = Replicate() if dim is None else Shard(dim % x.dim())
    return distribute_tensor(x.detach(), mesh_of(), [placement]).requires_grad_()


def assert_like_dense(operation, dense, x=None, dim=None):
    """Results and both gradients."""
    ours = distributed(dense), *([] if x is None else [placed(x, dim)])
    theirs = [each.clone().requires_grad_() for each in (dense, x) if each is not None]
    actual, expected = operation(*ours).full_tensor(), operation(*theirs)
    actual = actual.to_dense() if isinstance(actual, Sparse) else actual
    assert_close(actual, expected)
    seed = torch.randn_like(expected)
    actual.backward(seed), expected.backward(seed)
    assert type(ours[0].grad) is type(ours[0]) and ours[0].grad.shape == dense.shape
    assert_close(ours[0].grad.full_tensor().values(), theirs[0].grad[dense != 0])
    if x is not None:
        assert_close(ours[1].grad.full_tensor(), theirs[1].grad)


def check_products(dense):
    (rows, columns), draw = dense.shape, lambda *shape: torch.randn(shape, dtype=dense.dtype)
    for dim in (None, 0, -1):
        assert_like_dense(torch.matmul, dense, draw(columns, 3), dim)
        assert_like_dense(lambda W, x: x @ W, dense, draw(3, rows), dim)
        assert_like_dense(lambda W, x: F.linear(x, W), dense, draw(3, 2, columns), dim)
    assert_like_dense(lambda W, x: W @ x, dense, draw(columns), 0)
    assert_like_dense(lambda W, x: W @ x, dense, draw(2, columns, 3), 1)


@each_source
@on_ranks(2)
def test_products_on_two_ranks(source):
    check_products(SOURCES[source]())


@each_source
@on_ranks(3)
def test_products_on_three_ranks(source):
    check_products(SOURCES[source]())


@each_source
@on_ranks(3)
def test_sums_and_scaling(source):
    dense = SOURCES[source]()
    for dim, size in enumerate(dense.shape):
        assert_like_dense(lambda W, dim=dim: W.sum(dim), dense)
        assert_like_dense(lambda W, dim=dim: W.sum(dim=dim - 2, keepdim=True), dense)
        factors = (1 + torch.rand(size, dtype=dense.dtype)).unsqueeze(1 - dim)
        for placement in (None, dim):
            assert_like_dense(lambda W, v: v * W, dense, factors, placement)
            assert_like_dense(lambda W, v: W / v, dense, factors, placement)
    assert_like_dense(lambda W: (W * 2).abs().sum(), dense)


@on_ranks(3)
def test_normalized_graph_convolution():
    def convolve(A, x):
        A = A.with_values(A.values().abs()) if isinstance(A, Sparse) else A.abs()
        scale = (A.sum(1) + 1).rsqrt()
        return (scale[:, None] * A * scale[None, :]) @ x

    for dense in (ring(), scattered(11, 11)):
        assert_like_dense(convolve, dense, torch.randn(len(dense), 4, dtype=torch.float64), 0)


@each_source
@on_ranks(3)
def test_entries_are_shared_out_evenly_and_rank_zero_wins(source):
    dense = SOURCES[source]()
    W = distributed(dense.flip(1) * 2 if dist.get_rank() else dense)
    assert (W.shape, W.dim(), W.nnz()) == (dense.shape, 2, dense.count_nonzero())
    assert len(W.values().to_local()) <= -(-W.nnz() // 3)
    assert_holds(W.full_tensor(), dense)
    assert torch.equal(W.indices().full_tensor(), dense.nonzero().T)
    assert torch.equal(W.digest, Sparse(dense).digest)


@each_source
@on_ranks(3)
def test_entries_from_anywhere(source):
    dense, rank = SOURCES[source](), dist.get_rank()
    indices = dense.nonzero().T.repeat(1, 2)  # Each comes twice, and the last rank has none.
    order = torch.randperm(indices.shape[1])
    mine = indices[:, order[rank::2] if rank < 2 else order[:0]]
    values = (dense[tuple(mine)] / 2).requires_grad_()
    W = sparsemod.distributed.from_local(mine, values, dense.shape, mesh_of())
    assert len(W.values().to_local()) <= -(-W.nnz() // 3)
    assert_holds(W.full_tensor(), dense)
    assert torch.equal(W.digest, Sparse(dense).digest)
    W.values().square().sum().full_tensor().backward()
    assert_close(values.grad, 4 * values)


@on_ranks(3)
def test_building_and_stepping_gather_nothing():
    """One row has all entries, and a rank needs a third of x."""
    count, rank = 30_000, dist.get_rank()
    columns = torch.arange(rank, count, 3)
    indices = torch.stack([torch.zeros_like(columns), columns])
    with Traffic() as building:
        W = sparsemod.distributed.from_local(
            indices, torch.ones(len(columns)), (3, count), mesh_of()
        )
    assert max(each.nbytes for each in building.tensors) < 0.4 * 4 * count
    x = placed(torch.ones(count, 8), 0)
    assert (W @ x).full_tensor()[:, 0].tolist() == [count, 0, 0]
    with Traffic() as stepping:
        (W @ x).to_local().sum().backward()
    assert sum(each.nbytes for each in stepping.tensors) < 1000


@on_ranks(2)
def test_shape_beyond_int32():
    size, rank = 10**10, dist.get_rank()
    indices = torch.tensor([[size - 1, rank], [size - 1 - rank, 7]])
    W = sparsemod.distributed.from_local(indices, torch.ones(2), (size, size), mesh_of())
    assert W.indices().full_tensor().tolist() == [
        [0, 1, size - 1, size - 1],
        [7, 7, size - 2, size - 1],
    ]


BAD = {
    "range": (ValueError, "Index 9", torch.tensor([[9], [0]]), torch.ones(1), (5, 5)),
    "negative": (ValueError, "Index -1", torch.tensor([[0], [-1]]), torch.ones(1), (5, 5)),
    "floats": (TypeError, "integers", torch.zeros(2, 1), torch.ones(1), (5, 5)),
    "count": (ValueError, "need values", torch.zeros(2, 1).long(), torch.ones(2), (5, 5)),
    "shape": (ValueError, r"\(5, 6\)", torch.zeros(2, 1).long(), torch.ones(1), (5, 6)),
    "dtype": (ValueError, "float64", torch.zeros(2, 1).long(), torch.ones(1).double(), (5, 5)),
}


@pytest.mark.parametrize("fault", BAD)
@on_ranks(3)
def test_bad_entries_on_one_rank_raise_on_all(fault):
    kind, message, *bad = BAD[fault]
    good = torch.zeros(2, 1).long(), torch.ones(1), (5, 5)
    with pytest.raises(kind, match=message):
        sparsemod.distributed.from_local(*(bad if dist.get_rank() == 1 else good), mesh_of())


@on_ranks(2)
def test_a_vector_scales_the_columns():
    assert_like_dense(torch.mul, ring(), torch.arange(5.0, dtype=torch.float64))


@on_ranks(2)
def test_all_else_raises():
    from torch.distributed.tensor import Replicate, distribute_tensor

    W, x = distributed(ring()), placed(torch.ones(5, dtype=torch.float64))
    refused = [
        *(W.mean, W.max, W.exp, W.t, W.to_dense, W.to_local, W.coo, W.set_diag, W.any),
        *(lambda: W[0], lambda: W + 1, lambda: torch.dot(W, x), lambda: list(W)),
        lambda: W.redistribute(placements=[Replicate()]),
        lambda: pickle.dumps(W),
        lambda: dist.all_reduce(W),
        lambda: torch.sparse.mm(W, x, reduce="mean"),
        lambda: torch.matmul(W, x, out=torch.empty_like(x)),
        lambda: distribute_tensor(Sparse(ring()), mesh_of(), [Replicate()]),
    ]
    for call in refused:
        with pytest.raises(NotImplementedError):
            call()
    with pytest.raises(NotImplementedError, match="DTensor.from_local"):
        W @ torch.ones(5, dtype=torch.float64)
    with pytest.raises(RuntimeError, match="contracted sizes"):
        W @ placed(torch.ones(4, dtype=torch.float64))
    with pytest.raises(TypeError, match="DTensor"):
        Sparse(ring()).with_values(W.values())
    for target, data in ((Sparse(ring()), W), (Sparse(ring()), W.values()), (W, Sparse(ring()))):
        with pytest.raises(ValueError, match="only one of them is sharded"):
            target.data = data


@on_ranks(2)
def test_inference_mode():
    model, x = parallel(network()), torch.randn(3, 6, dtype=torch.float64)
    with torch.inference_mode():
        assert_close(model(x), network()(x))
        W = model[0].weight
        assert_close((W**2).sum(axis=1).full_tensor(), drawn(17).to_dense().square().sum(1))
    train(model, adam(model), [0], whole=True)


@pytest.mark.skipif("2.10" <= torch.__version__ < "2.13", reason="DTensor asks no subclass there")
@on_ranks(2)
def test_tripwire():
    W, x = distributed(ring()), placed(torch.ones(5, dtype=torch.float64))
    for call in (lambda: torch.dot(W, x), lambda: torch.dot(x, W), W.sum, lambda: x + W):
        with (
            torch._C.DisableTorchFunction(),
            pytest.raises(NotImplementedError, match="values alone"),
        ):
            call()


@on_ranks(2)
def test_compiler_gives_the_matrix():
    W, x = distributed(ring()), placed(torch.ones(5, 2, dtype=torch.float64))
    result = torch.compile(lambda W, x: (W @ x) * W.dim(), backend="aot_eager")(W, x)
    assert_close(result.full_tensor(), 2 * ring() @ x.full_tensor())


@on_ranks(2)
def test_casts_and_copies_keep_the_matrix():
    module = nn.Module()
    module.W, module.A = distributed(ring()), nn.Buffer(distributed(scattered()).detach())
    W, twin = module.W, copy.deepcopy(module)
    module.float().to("cpu")
    assert module.W is W and W.dtype == torch.float32 and isinstance(W, sparsemod.SparseParameter)
    assert "nnz=5" in repr(W)
    nn.init.constant_(twin.W, 2.0)
    assert_holds(W.full_tensor(), ring())
    assert_holds(module.A.full_tensor(), scattered().float())
    assert_holds(twin.W.full_tensor(), 2.0 * (ring() != 0))


def parallel(model):
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    plan |= {name: ColwiseParallel(output_layouts=Replicate()) for name in "35"}
    parallelize_module(model, mesh_of(), plan)[3].weight.requires_grad_(False)
    return model


@pytest.mark.parametrize("nnz", [(17, 6, 1), (0, 1, 36), (2, 0, 0)], ids=str)
@on_ranks(3)
def test_tensor_parallel_steps_equal_one_process(nnz):
    model, twin = parallel(network(nnz)), network(nnz)
    for each in (model, twin):
        train(each, adam(each), range(3), whole=True)
    assert_same_state(model, twin)
