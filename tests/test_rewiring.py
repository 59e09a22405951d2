import copy

import pytest
import torch
from torch import nn, optim
from torch.optim.swa_utils import AveragedModel
from torch.testing import assert_close

from sparsemod import PatternMismatchError, SparseParameter, set_pattern_
from tests.helpers import Layer, assert_holds, ring, scattered, train, vector_valued

OPTIMIZERS = {
    "momentum": lambda parameters: optim.SGD(parameters, 0.1, momentum=0.9, weight_decay=0.1),
    "adam": lambda parameters: optim.Adam(parameters, 0.1, amsgrad=True),
    "fused": lambda parameters: optim.AdamW(parameters, 0.1, fused=True),
}
each_optimizer = pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)


def trained(make):
    model = Layer(SparseParameter(ring()))
    optimizer = make(model.parameters())
    train(model, optimizer, 2)
    return model, optimizer


@each_optimizer
def test_training_equals_the_masked_dense_model(make):
    model, reference = Layer(SparseParameter(ring())), Layer(nn.Parameter(ring()))
    W, mask = model.W, ring() != 0
    reference.W.register_hook(lambda gradient: gradient * mask)
    ours, theirs = make(model.parameters()), make(reference.parameters())
    for matrix in (ring()[[1, 0, 2, 3, 4]], scattered(5, 5), ring(), 0 * ring(), ring()):
        train(model, ours, 3), train(reference, theirs, 3)
        assert_close(W.to_dense(), reference.W)
        shuffled = matrix.nonzero().T.flip(1).repeat(1, 2)
        assert set_pattern_(W, shuffled, fill=0.5, optimizer=ours) is W is model.W
        assert W.grad is None
        kept, mask = mask & (matrix != 0), matrix != 0
        reference.W.data = reference.W.data.where(kept, 0.5) * mask
        for state in theirs.state[reference.W].values():
            state *= kept if state.dim() else 1


def test_new_entries_move_under_rprop():
    model, optimizer = trained(optim.Rprop)
    set_pattern_(model.W, ring(shift=2).nonzero().T, optimizer=optimizer)
    train(model, optimizer)
    assert model.W.values().all()


def test_vector_values():
    W = SparseParameter(vector_valued())
    set_pattern_(W, torch.tensor([[0, 0], [1, 0]]), fill=7)
    assert W.values().tolist() == [[7, 7, 7], [0.25, 0.5, 0.75]]


@pytest.mark.parametrize(
    ("indices", "error"),
    [
        (torch.tensor([[0], [5]]), ValueError),
        (torch.tensor([[-1], [0]]), ValueError),
        (torch.tensor([[0, 1]]), ValueError),
        (torch.zeros(2, 1), TypeError),
        ([[0], [0]], TypeError),
    ],
)
def test_bad_indices_change_nothing(indices, error):
    model, optimizer = trained(optim.Adam)
    before = copy.deepcopy((model.state_dict(), optimizer.state[model.W], model.W.grad))
    with pytest.raises(error, match="Ind"):
        set_pattern_(model.W, indices, optimizer=optimizer)
    assert_close((model.state_dict(), optimizer.state[model.W], model.W.grad), before)


@each_optimizer
@pytest.mark.parametrize("just_loaded", [False, True])
@pytest.mark.parametrize("matrix", [ring(shift=2), scattered(5, 5)], ids=["equal", "other"])
def test_optimizer_left_behind_raises(make, matrix, just_loaded):
    model, optimizer = trained(make)
    if just_loaded:
        optimizer.load_state_dict(optimizer.state_dict())
    set_pattern_(model.W, matrix.nonzero().T)
    with pytest.raises(PatternMismatchError, match="optimizer="):
        train(model, optimizer)


def test_averaged_copy_left_behind_raises():
    model = Layer(SparseParameter(ring()))
    average, indices = AveragedModel(model), ring(shift=2).nonzero().T
    average.update_parameters(model)
    set_pattern_(model.W, indices, fill=1)
    with pytest.raises(PatternMismatchError, match="set_pattern_"):
        average.update_parameters(model)
    set_pattern_(average.module.W, indices)
    average.update_parameters(model)
    assert_holds(average.module.W, (ring(shift=2) != 0) / 2)


def test_gradient_of_the_old_pattern_is_refused():
    W = SparseParameter(ring())
    loss = (W @ ring()).sum()
    set_pattern_(W, ring(shift=2).nonzero().T)
    with pytest.raises(PatternMismatchError, match="forward pass again"):
        loss.backward()


def test_state_that_cannot_follow_is_refused():
    W = SparseParameter(vector_valued())
    optimizer = optim.LBFGS([W])

    def closure():
        optimizer.zero_grad()
        (loss := W.square().sum()).backward()
        return loss

    optimizer.step(closure)
    with pytest.raises(NotImplementedError, match="make a new one"):
        set_pattern_(W, torch.tensor([[0], [0]]), optimizer=optimizer)


def test_shared_memory_is_refused():
    W = SparseParameter(ring()).share_memory_()
    with pytest.raises(PatternMismatchError, match="shared memory"):
        set_pattern_(W, ring(shift=2).nonzero().T)
    assert_holds(W, ring())


def test_optimizer_left_behind_inside_its_closure_raises():
    model = Layer(SparseParameter(ring()))
    train(model, optimizer := torch.optim.Adam(model.parameters()))
    with pytest.raises(PatternMismatchError, match="optimizer="):
        optimizer.step(lambda: set_pattern_(model.W, model.W.t().indices()))


def test_optimizer_inside_the_backward_pass_is_not_left_behind():
    from torch.distributed.optim import _apply_optimizer_in_backward

    W = SparseParameter(ring())
    _apply_optimizer_in_backward(torch.optim.SGD, [W], {"lr": 0.1})
    with pytest.raises(PatternMismatchError, match="inside the backward pass"):
        set_pattern_(W, W.t().indices())
