"""Recurrent layers and cells with sparse weights, beside the masked dense ones."""

import contextlib
import copy
import io
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_sequence
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from sparsemod import Sparse, SparseParameter, _native
from sparsemod._ops import recurrent
from tests.helpers import entries, ring

NETWORKS = {
    "tanh": nn.RNN,
    "relu": lambda *sizes, **options: nn.RNN(*sizes, nonlinearity="relu", **options),
    "lstm": nn.LSTM,
    "projected": lambda *sizes, **options: nn.LSTM(*sizes, proj_size=3, **options),
    "gru": nn.GRU,
}
CELLS = {
    "tanh": nn.RNNCell,
    "relu": lambda *sizes, **options: nn.RNNCell(*sizes, nonlinearity="relu", **options),
    "lstm": nn.LSTMCell,
    "gru": nn.GRUCell,
}
each_network = pytest.mark.parametrize("network", NETWORKS.values(), ids=NETWORKS)

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


@pytest.fixture(autouse=True, params=["step by step", "dense kernel"])
def way(request, monkeypatch):
    if request.param == "step by step":
        monkeypatch.setattr(recurrent._Layer, "suits_dense_kernel", lambda *args: False)


def twins(model, density=0.4, only="weight"):
    model = model.double()
    sparse = copy.deepcopy(model)
    for name, weight in model.named_parameters():
        if only in name:
            weight.data *= torch.rand_like(weight) < density
            setattr(sparse, name, SparseParameter(weight))
    return sparse, model


def tensors_of(result):
    return [each for each in tree_leaves(result) if each is not None and each.is_floating_point()]


def assert_alike(sparse, dense, *inputs, **tolerance):
    """Outputs, and the gradients of parameters and inputs."""
    leaves, results = [each.requires_grad_() for each in tensors_of(inputs)], []
    for model in (sparse, dense):
        torch.manual_seed(0)
        outputs = tensors_of(model(*inputs))
        loss = sum(each.sin().sum() for each in outputs)
        results.append((outputs, torch.autograd.grad(loss, [*model.parameters(), *leaves])))
    (actual, gradients), (expected, references) = results
    assert_close(actual, expected, **tolerance)
    for leaf, ours, theirs in zip(
        [*sparse.parameters(), *leaves], gradients, references, strict=True
    ):
        if isinstance(leaf, Sparse):
            ours, theirs = entries(ours, leaf), theirs[tuple(leaf.indices())]
        assert_close(ours, theirs, **tolerance)


def steps(*shape):
    return torch.randn(shape, dtype=torch.float64)


def state_for(model, x):
    last = model(x)[1]
    return tuple(map(torch.randn_like, last)) if isinstance(last, tuple) else torch.randn_like(last)


@each_network
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bias": False, "batch_first": True},
        {"num_layers": 3, "bidirectional": True},
        {"num_layers": 2, "dropout": 0.5, "bidirectional": True, "batch_first": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("shape", [(6, 2, 4), (6, 4)])
def test_network_matches_dense(network, options, shape):
    (sparse, dense), x = twins(network(4, 5, **options)), steps(*shape)
    assert_alike(sparse, dense, x)
    assert_alike(sparse, dense, x, state_for(dense, x))


@each_network
@pytest.mark.parametrize("bidirectional", [False, True])
def test_packed_sequences(network, bidirectional):
    sparse, dense = twins(network(4, 5, num_layers=2, bidirectional=bidirectional))
    x = pack_sequence([steps(length, 4) for length in (2, 5, 1, 5, 3)], enforce_sorted=False)
    assert isinstance(sparse(x)[0], PackedSequence)
    assert_alike(sparse, dense, x, state_for(dense, x))


@each_network
@pytest.mark.parametrize(("density", "only"), [(0, "weight"), (0.4, "weight_hh"), (1, "weight_ih")])
def test_any_of_the_weights_may_be_sparse(network, density, only):
    assert_alike(*twins(network(4, 5, num_layers=2), density, only), steps(3, 2, 4))


def in_float32(*sizes, **options):
    return [model.float() for model in twins(nn.LSTM(*sizes, **options))]


@pytest.mark.parametrize("size", [1, 5, 16, 77])
@pytest.mark.parametrize(
    "options", [{"bias": False}, {"num_layers": 2, "bidirectional": True}], ids=str
)
def test_each_build_takes_all_steps_of_an_lstm(build, size, options, monkeypatch):
    monkeypatch.setattr(_native, "library", build)
    sparse, dense = in_float32(4, size, **options)
    packed = pack_sequence([torch.randn(n, 4) for n in (2, 5, 1, 5, 3)], enforce_sorted=False)
    for x in (torch.randn(3, 40, 4), torch.randn(3, 4), torch.randn(3, 0, 4), packed):
        assert_alike(sparse, dense, x, state_for(dense, x), rtol=1e-4, atol=1e-4)


def test_gates_are_accurate_over_the_whole_range(build, monkeypatch):
    monkeypatch.setattr(_native, "library", build)
    sizes = torch.cat([torch.logspace(-30, 3, 1000), torch.tensor([0, torch.inf, torch.nan])])
    x, lstm = torch.cat([sizes, -sizes]).view(1, -1, 1), nn.LSTM(1, 1, bias=False)
    lstm.weight_ih_l0 = SparseParameter(torch.ones(4, 1))
    lstm.weight_hh_l0 = SparseParameter(torch.ones(4, 1))
    cell = x.double().sigmoid() * x.double().tanh()
    expected = x.double().sigmoid() * cell.tanh(), cell
    actual = [each.double() for each in lstm(x)[1]]
    assert_close(actual, list(expected), rtol=1e-6, atol=1e-37, equal_nan=True)


def test_lstm_in_float32_has_higher_and_batched_derivatives():
    (sparse, dense), x = in_float32(3, 6), torch.randn(4, 2, 3, requires_grad=True)
    results = []
    for model in (sparse, dense):
        with torch.backends.mkldnn.flags(enabled=False):
            output = checkpoint(model, x, use_reentrant=False)[0].mul_(1)
            (first,) = torch.autograd.grad(output.square().sum(), x, create_graph=True)
            second = torch.autograd.grad(first.square().sum(), (x, model.weight_hh_l0))
            jacobian = torch.autograd.functional.jacobian(
                lambda x, m=model: m(x)[0], x, vectorize=True
            )
        results.append(
            [first, second[0], second[1].to_dense() * (dense.weight_hh_l0 != 0), jacobian]
        )
    assert_close(*results)


@pytest.mark.parametrize("watched", ["forward", "backward", "selected", "neither"])
def test_lstm_in_float32_is_recomputed_with_or_without_a_mode(watched, monkeypatch):
    monkeypatch.setattr(recurrent._Layer, "suits_dense_kernel", lambda *args: False)
    (sparse, dense), x = in_float32(3, 6), torch.randn(4, 2, 3, requires_grad=True)

    def watching(part):
        return FlopCounterMode(display=False) if part == watched else contextlib.nullcontext()

    keep_all = partial(create_selective_checkpoint_contexts, lambda *args, **kwargs: True)
    options = {"context_fn": keep_all} if watched == "selected" else {}
    with watching("forward"):
        output = checkpoint(lambda x: sparse(x)[0], x, use_reentrant=False, **options)
    with watching("backward"):
        output.sin().sum().backward()
    assert_close(x.grad, torch.autograd.grad(dense(x)[0].sin().sum(), x)[0])


def test_lstm_in_float32_goes_back_twice_and_runs_without_gradients():
    (sparse, dense), x = in_float32(3, 6), torch.randn(4, 2, 3, requires_grad=True)
    loss, expected = sparse(x)[0].sum(), torch.autograd.grad(dense(x)[0].sum(), x)
    for _ in range(2):
        assert_close(torch.autograd.grad(loss, x, retain_graph=True), expected)
    with torch.inference_mode():
        assert_close(sparse(x), dense(x))


def test_weights_with_as_many_entries_as_rows():
    dense = nn.RNN(5, 5).double()
    dense.weight_ih_l0.data, dense.weight_hh_l0.data = ring(), ring(shift=2)
    assert_alike(*twins(dense, density=1), steps(5, 5, 5))


@pytest.mark.parametrize("cell", CELLS.values(), ids=CELLS)
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("batch", [(), (0,), (3,)])
def test_cell_matches_dense(cell, bias, batch):
    sparse, dense = twins(cell(4, 5, bias=bias))
    state = (steps(*batch, 5), steps(*batch, 5)) if cell is nn.LSTMCell else steps(*batch, 5)
    assert_alike(sparse, dense, steps(*batch, 4))
    assert_alike(sparse, dense, steps(*batch, 4), state)


@each_network
def test_absent_entries_stay_zero_against_nan(network):
    dense, x = network(4, 5), steps(3, 2, 4)
    dense.weight_ih_l0.data[:, 0] = 0
    sparse, dense = twins(dense)
    assert_close(sparse(x.index_fill(2, torch.tensor(0), torch.nan)), dense(x))
    output, seed = (
        sparse(x.requires_grad_())[0],
        steps(3, 2, 1).index_fill(1, torch.tensor(0), torch.nan),
    )
    (gradient,) = torch.autograd.grad(output, x, seed.expand_as(output))
    assert not gradient[..., 0].any()
    assert_close(
        gradient[:, 1], torch.autograd.grad(dense(x)[0], x, seed.expand_as(output))[0][:, 1]
    )


@each_network
def test_second_derivatives_and_checkpointing(network):
    sparse, x = twins(network(2, 4))[0], steps(2, 1, 2).requires_grad_()
    assert torch.autograd.gradgradcheck(lambda x: sparse(x)[0], x, fast_mode=True)
    outputs = checkpoint(sparse, x, use_reentrant=False)[0], sparse(x)[0].mul_(1)
    assert_close(*(torch.autograd.grad(each.sum(), sparse.weight_ih_l0) for each in outputs))


@each_network
def test_module_is_copied_cast_and_loaded(network):
    (sparse, dense), other, x = twins(network(4, 5)), twins(network(4, 5))[0], steps(3, 2, 4)
    file = io.BytesIO()
    torch.save(copy.deepcopy(sparse), file)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=False).state_dict())
    other.flatten_parameters()
    assert_close(other.float()(x.float()), dense.float()(x.float()))


@each_network
def test_autocast(network):
    sparse, dense = (model.float() for model in twins(network(4, 5, num_layers=2)))
    x = torch.randn(3, 2, 4)
    with torch.autocast("cpu"):
        actual = sparse(x)
    assert_close(actual, dense(x), atol=0.03, rtol=0, check_dtype=False)
    actual[0].sum().backward()
    assert sparse.weight_hh_l0.grad.dtype is torch.float32


def test_bad_arguments_are_named():
    cell, network = twins(nn.LSTMCell(4, 5))[0], twins(nn.GRU(4, 5))[0]
    with pytest.raises(RuntimeError, match="needs a state of shape"):
        cell(steps(3, 4), (steps(1, 5), steps(3, 5)))
    with pytest.raises(RuntimeError, match="at least one step"):
        network(steps(0, 2, 4))
    with pytest.raises(NotImplementedError, match="weights only"):
        cell(Sparse(steps(3, 4)), (steps(3, 5), steps(3, 5)))
