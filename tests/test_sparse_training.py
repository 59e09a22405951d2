"""`prune_` and `rewire_`, against `torch.nn.utils.prune` and the dense gradient."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from sparsemod import PatternMismatchError, Sparse, SparseParameter, prune_, rewire_
from sparsemod._pruning import regrowth
from tests.helpers import Layer, coo, holder, ring, scattered, train


def network():
    return nn.Sequential(nn.Linear(9, 12), nn.ReLU(inplace=True), nn.Linear(12, 4)).double()


def step(model, optimizer, number=0):
    x = torch.randn(8, 9, dtype=torch.float64, generator=torch.Generator().manual_seed(number))
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()


def test_gradual_pruning_from_dense_equals_masking():
    model = network()
    twin, before = copy.deepcopy(model), list(map(id, model.parameters()))
    ours, theirs = (torch.optim.Adam(each.parameters(), 0.05) for each in (model, twin))
    for number, sparsity in enumerate((0.25, 0.5, 0.3, 0.9, 1.0)):
        step(model, ours, number), step(twin, theirs, number)
        assert prune_(model, sparsity, optimizer=ours) is model
        for layer, dense in ((model[0], twin[0]), (model[2], twin[2])):
            mask = getattr(dense, "weight_mask", torch.ones_like(dense.weight))
            more = round(sparsity * mask.numel()) - int((mask == 0).sum())
            scores = getattr(dense, "weight_orig", dense.weight).detach()
            prune.l1_unstructured(dense, "weight", max(more, 0), importance_scores=scores)
            assert layer.weight.nnz() == dense.weight_mask.sum()
            assert_close(layer.weight.to_dense(), dense.weight)
    assert list(map(id, model.parameters())) == before


def test_ties_between_equal_magnitudes_fall_as_in_pytorch():
    layer = nn.Linear(40, 30)
    layer.weight.data = torch.randint(1, 4, (30, 40)).float()
    twin = prune.l1_unstructured(copy.deepcopy(layer), "weight", 0.45)
    assert_close(prune_(layer, 0.45).weight.to_dense(), twin.weight)


def test_optimizer_that_was_left_out_raises_or_goes_on():
    model = network()
    fresh, used = torch.optim.Adam(model.parameters()), torch.optim.Adam(model.parameters())
    step(model, used)
    loss = model(torch.ones(9, dtype=torch.float64)).sum()
    before = prune_(model, 0.5)[2].weight.detach().clone()
    with pytest.raises(PatternMismatchError, match="forward pass again"):
        loss.backward()
    with pytest.raises(PatternMismatchError, match="another sparsity pattern"):
        step(model, used)
    step(model, fresh)
    assert not torch.equal(model[2].weight, before)


def test_filter_ties_masks_and_zeros():
    model = nn.Sequential(*(nn.Linear(6, 6) for _ in range(5)))
    model[1].weight = model[0].weight
    nn.init.zeros_(model[2].weight)
    mask = prune.random_unstructured(model[3], "weight", 0.75).weight_mask
    prune_(model, 0.5, filter=lambda name, weight: name != "4.weight")
    assert model[1].weight is model[0].weight and model[0].weight.nnz() == 18
    assert torch.equal(model[3].weight.indices(), mask.nonzero().T)
    assert [isinstance(layer.weight, Sparse) for layer in model] == [True, True, False, True, False]


def test_prune_takes_a_sparse_parameter_of_any_module():
    model = prune_(Layer(SparseParameter(ring())), 0.92)
    assert_close(model.W.to_dense(), ring() * (ring().abs() > 0.8))


def test_bad_arguments_change_nothing():
    model = network()
    optimizer = torch.optim.LBFGS(model.parameters())
    optimizer.step(lambda: (loss := model(torch.ones(9).double()).sum()).backward() or loss)
    with pytest.raises(NotImplementedError, match="LBFGS"):
        prune_(model, 0.5, optimizer=optimizer)
    for share in (-0.1, 50, float("nan"), "half"):
        for function in (prune_, rewire_):
            with pytest.raises(ValueError, match="from 0 to 1"):
                function(model, share)
    with pytest.raises(ValueError, match="no weight to prune"):
        prune_(nn.LayerNorm(3), 0.5)
    with pytest.raises(ValueError, match="no sparse parameter"):
        rewire_(model, 0.5)
    assert type(model[0].weight) is nn.Parameter


@pytest.mark.parametrize("density", [0.02, 0.3, 0.9])
@pytest.mark.parametrize("fraction", [0, 0.3, 1])
def test_random_growth_loses_no_entry(density, fraction):
    model = Layer(SparseParameter(scattered(30, 40, density)))
    train(model, optimizer := torch.optim.Adam(model.parameters()))
    W, old = model.W, model.W.detach().clone()
    moments = optimizer.state[W]["exp_avg"].to_dense()
    rewire_(model, fraction, optimizer=optimizer)
    count, is_new = (
        min(round(fraction * old.nnz()), 1200 - old.nnz()),
        old.index_of(W.indices()) < 0,
    )
    assert (W.nnz(), is_new.sum()) == (old.nnz(), count) and not W.values()[is_new].any()
    assert_close(W.values()[~is_new].abs().sort()[0], old.values().abs().sort()[0][count:])
    assert_close(optimizer.state[W]["exp_avg"].values(), moments[tuple(W.indices())])
    train(model, optimizer)


def test_random_growth_is_even_and_needs_no_dense_matrix():
    size = 10**9
    huge = holder(
        W=SparseParameter(coo(torch.arange(2000).repeat(2, 1), torch.ones(2000), (size, size)))
    )
    grown = rewire_(huge, 1).W.indices()
    assert grown.shape == (2, 2000)
    assert_close(grown.double().mean(1) / size, torch.full((2,), 0.5).double(), atol=0.03, rtol=0)


X = torch.randn(2, 7, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
USES = {
    "linear": lambda W: F.linear(X, W, X[0, 0]).relu_(),
    "left": lambda W: W @ X.mT,
    "right": lambda W: X @ W,
    "transposed": lambda W: X @ W.T + (W.t() @ X.mT).mT,
    "vector": lambda W: W @ X[0, 0] * (X[1, 1] @ W),
    "twice": lambda W: torch.addmm(X[0, 0], (X[0] @ W).tanh(), W),
    "recomputed": lambda W: checkpoint(lambda x: (x @ W).tanh(), X, use_reentrant=False),
    "scaled": lambda W: X @ (W * X[0, 0, :, None]),
    "partly_seen": lambda W: X @ W + F.embedding(torch.arange(7) % 5, W) * 3,
}


@pytest.mark.parametrize("block", [7, 1 << 22])
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("matrix", [ring, lambda: scattered(5, 5)])
def test_growth_follows_the_dense_gradient(matrix, use, block, monkeypatch):
    monkeypatch.setattr(regrowth, "BLOCK_POSITIONS", block)
    dense, calls = matrix().requires_grad_(), []
    model = holder(W=SparseParameter(dense))
    old = model.W.detach().clone()
    (USES[use](dense) + 1).square().sum().backward()
    rewire_(model, 0.6, closure=lambda: calls.append(1) or (USES[use](model.W) + 1).square().sum())
    grown = model.W.indices()[:, old.index_of(model.W.indices()) < 0]
    expected = dense.grad.abs()[dense == 0].topk(round(0.6 * old.nnz())).values
    assert_close(dense.grad[tuple(grown)].abs().sort(descending=True).values, expected)
    assert len(calls) == 1 or use in ("scaled", "partly_seen")


def test_closure_may_call_backward_and_leaves_statistics_alone():
    model = prune_(nn.Sequential(nn.Linear(9, 9), nn.BatchNorm1d(9), nn.Linear(9, 2)), 0.6)
    twin, x = copy.deepcopy(model), torch.randn(8, 9)
    rewire_(model, 0.3, closure=lambda: model(x).square().sum())
    rewire_(twin, 0.3, closure=lambda: twin(x).square().sum().backward())
    assert_close(model.state_dict(), twin.state_dict())
    assert model[1].num_batches_tracked == 0 and model[1].weight.grad is None


def test_closure_that_tells_nothing_is_refused():
    model = holder(W=SparseParameter(ring()))
    closures = {
        "depends on no sparse": lambda: torch.ones(()),
        "must return the loss": lambda: model.W @ X[0].T,
        "inf or NaN": lambda: (model.W @ X[0].T).sum() * torch.inf,
    }
    for message, closure in closures.items():
        with pytest.raises((TypeError, ValueError), match=message):
            rewire_(model, 0.5, closure=closure)
    assert_close(model.W.to_dense(), ring())


def test_hooks_of_a_dense_weight_stay():
    model, seen = network(), []
    model[0].weight.register_hook(lambda gradient: gradient * 0)
    model[0].weight.register_post_accumulate_grad_hook(lambda W: seen.append(W.nnz()))
    step(prune_(model, 0.5), torch.optim.SGD(model.parameters(), 0))
    assert seen == [54] and not model[0].weight.grad.any() and model[2].weight.grad.any()


def test_closure_may_run_a_compiled_model():
    model, x = prune_(network(), 0.5), torch.randn(3, 9, dtype=torch.float64)
    twin, compiled = copy.deepcopy(model), torch.compile(model, backend="eager", fullgraph=True)
    rewire_(model, 0.3, closure=lambda: compiled(x).square().sum())
    rewire_(twin, 0.3, closure=lambda: twin(x).square().sum())
    assert_close(model.state_dict(), twin.state_dict())
