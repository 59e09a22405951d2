"""Any optimizer steps as on the masked dense model, and its state follows the model."""

import copy
import functools
import io
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close

from sparsemod import (
    PatternMismatchError,
    Sparse,
    SparseParameter,
    densify,
    prune_,
    rewire_,
    set_pattern_,
    sparsify,
)
from tests import optimizers
from tests.helpers import Layer, coo, cube, masked, ring, scattered, train, vector_valued

OWN = [
    each
    for each in vars(optimizers).values()
    if isinstance(each, type) and issubclass(each, optim.Optimizer)
]
KINDS = [*OWN, optim.Adafactor, optim.Adam, optim.Adagrad, optim.Rprop]
each_optimizer = pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
ring_and_other = pytest.mark.parametrize("matrix", [ring, scattered])


def train_under_mask(model, optimizer, mask, steps=1):
    for step in range(steps):
        torch.manual_seed(step)
        train(model, optimizer)
        if not isinstance(model.W, Sparse):
            model.W.data *= mask


def trained_twins(matrix, kind, steps=3, **options):
    """The sparse model with its optimizer, and then the masked dense one with its own."""
    twins = []
    for W in (SparseParameter(matrix), masked(matrix)):
        twins += [model := Layer(W), kind(model.parameters(), lr=0.1, **options)]
        train_under_mask(*twins[-2:], matrix != 0, steps)
    return twins


def assert_go_on_alike(model, optimizer, reference, its_optimizer, mask):
    before = model.W.detach().to_dense().clone()
    train_under_mask(model, optimizer, mask, 2)
    train_under_mask(reference, its_optimizer, mask, 2)
    assert_close(model.W.to_dense(), reference.W)
    assert not torch.equal(model.W.to_dense(), before)


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@each_optimizer
@ring_and_other
def test_optimizer_steps_as_on_the_masked_dense_model(matrix, kind):
    assert_go_on_alike(*trained_twins(matrix(), kind), matrix() != 0)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (optim.Adafactor, {"foreach": True, "weight_decay": 0.1}),
        (optimizers.Clipping, {"foreach": True}),
        (optimizers.Clipping, {"fused": True}),
        (optim.Adagrad, {"initial_accumulator_value": 0.5}),
    ],
)
def test_other_forms_do_so_too(kind, options):
    assert_go_on_alike(*trained_twins(ring(), kind, **options), ring() != 0)


@pytest.mark.skipif(not hasattr(optim, "Muon"), reason="this PyTorch has no Muon")
def test_muon():
    weights = SparseParameter(scattered()), masked(scattered())
    for W in weights:
        train(Layer(W), optim.Muon([W], lr=0.1))
    # It works in bfloat16.
    assert_close(weights[0].to_dense(), weights[1] * (scattered() != 0), atol=3e-3, rtol=0)


@pytest.mark.parametrize("source", [cube, vector_valued, lambda: ring() * (1 + 2j)])
@pytest.mark.parametrize(
    "kind", [optimizers.Normalized, optimizers.Centred, optim.Adam, optim.Adafactor]
)
def test_other_kinds_of_tensors(source, kind):
    W = SparseParameter(source())
    if kind is optim.Adafactor and W.is_complex():
        pytest.skip("Adafactor takes no complex parameters")
    mask = W.with_values(torch.ones_like(W.values(), dtype=torch.bool)).to_dense()
    dense = nn.Parameter(W.detach().to_dense())
    dense.register_hook(lambda gradient: gradient * mask)
    for each in (W, dense):
        optimizer = kind([each], lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            (each.to_dense() - 1).abs().pow(3).sum().backward()
            optimizer.step()
            dense.data *= mask
    assert_close(W.to_dense(), dense)


def test_the_optimizers_of_pytorch_optimizer_agree_or_raise():
    collection = pytest.importorskip("pytorch_optimizer")
    outcomes, mask = {}, ring() != 0
    for name in collection.get_supported_optimizers():
        results = []
        for W in (masked(ring()), masked(ring() * (1 + 1e-12)), SparseParameter(ring())):
            try:
                torch.manual_seed(0)
                optimizer = collection.load_optimizer(name)([W], lr=0.01)
                getattr(optimizer, "train", bool)()
                train_under_mask(Layer(W), optimizer, mask, steps=4)
            except Exception:
                break
            results.append(W.detach().to_dense())
        # Unless the dense model gives no result, or one that rounding decides.
        if len(results) > 1 and torch.allclose(*results[:2], rtol=0, atol=1e-9):
            outcomes[name] = results[2:] and torch.allclose(*results[::2], rtol=0, atol=1e-7)
    assert not [name for name, outcome in outcomes.items() if outcome is False]
    assert sum(map(bool, outcomes.values())) > 0.95 * len(outcomes) > 90


@pytest.mark.parametrize(
    "make",
    [
        optimizers.Belief,
        lambda parameters: optim.Adagrad(parameters, initial_accumulator_value=0.1),
        lambda parameters: optim.AdamW(parameters, fused=True),
    ],
)
def test_a_matrix_too_large_to_be_dense_trains(make):
    W = SparseParameter(coo([[0, 5, 999_999], [3, 7, 1]], [1.0, 2, 3], (10**6, 10**6)))
    optimizer = make([W])
    (W @ torch.ones(10**6)).sum().backward()
    optimizer.step()
    assert (W.values() < torch.tensor([1.0, 2, 3])).all()
    assert max(each.untyped_storage().nbytes() for each in optimizer.state[W].values()) == 12


@pytest.mark.parametrize("kind", [optimizers.Noisy, optimizers.Normalized, optim.Adafactor])
def test_what_would_need_that_matrix_dense_raises(kind):
    W = SparseParameter(coo([[0], [3]], [1.0], (10**6, 10**6)))
    W.sum().backward()
    with pytest.raises(NotImplementedError, match="too many for the memory"):
        kind([W]).step()


@pytest.mark.parametrize("kind", [optim.Adam, optim.Adagrad, optimizers.Belief])
@ring_and_other
def test_state_is_the_matrix_between_steps(matrix, kind):
    model, optimizer, reference, its_optimizer = trained_twins(matrix(), kind)
    for key, theirs in its_optimizer.state[reference.W].items():
        ours = optimizer.state[model.W][key]
        assert_close((ours * model.W).to_dense(), theirs * reference.W)
        assert_close(ours.mean(), theirs.mean())


def test_a_write_to_the_state_between_steps():
    model, optimizer, reference, its_optimizer = trained_twins(ring(), optimizers.Normalized)
    for state in (optimizer.state[model.W], its_optimizer.state[reference.W]):
        state["spread"].mul_(0.5).add_(0.1)
    assert_go_on_alike(model, optimizer, reference, its_optimizer, ring() != 0)
    assert_usual_rules(model.W)


@pytest.mark.parametrize("inner", [optim.Adam, optim.Adafactor, optimizers.Normalized])
@ring_and_other
def test_a_step_inside_a_step(matrix, inner):
    class Wrapper(optimizers.Momentum):
        def __init__(self, parameters, lr):
            super().__init__(parameters := [*parameters], lr)
            self.inner = inner(parameters[:1], lr=lr)

        def update(self, p, gradient, state):
            if p.dim() == 1:
                return gradient
            gradient.sub_(gradient.mean(1, keepdim=True))
            self.inner.step()
            return sum(each for each in self.inner.state[p].values() if each.dim()) / p.norm()

    assert_go_on_alike(*trained_twins(matrix(), Wrapper), matrix() != 0)


def test_state_that_is_loaded_past_pytorch_is_checked_too():
    models = [Layer(SparseParameter(ring(shift=shift))) for shift in (1, 2)]
    old, new = (optimizers.Momentum(model.parameters()) for model in models)
    train(models[0], old), train(models[1], new)
    new.state[models[1].W] = old.state[models[0].W]
    with pytest.raises(PatternMismatchError, match="another sparsity pattern"):
        train(models[1], new)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("kind", [optim.Adam, optim.Adafactor])
def test_a_distributed_checkpoint_with_the_state_of_a_release_resumes(kind, tmp_path):
    dcp = pytest.importorskip("torch.distributed.checkpoint")
    saved = released(2, f"scattered {kind.__name__}")
    dcp.save(saved, checkpoint_id=tmp_path)
    model = Layer(SparseParameter(scattered(seed=1)))
    train(model, optimizer := kind(model.parameters(), lr=0.1))
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    dcp.load(state, checkpoint_id=tmp_path)
    optimizer.load_state_dict(state["optimizer"])
    reference, its_optimizer = resumed(saved, scattered, kind)
    train(model, optimizer), train(reference, its_optimizer)
    assert_close(model.W, reference.W)


def assert_usual_rules(W):
    with pytest.raises(NotImplementedError, match="zeros"):
        W + 1
    assert W.numel() == 25


@pytest.mark.parametrize("kind", [optimizers.Belief, optim.Adam, optim.LBFGS])
def test_a_closure_and_the_hooks_get_matrices(kind):
    model, means = Layer(SparseParameter(ring())), []
    optimizer = kind(model.parameters())

    def closure():
        assert_usual_rules(optimizer.param_groups[0]["params"][0])
        optimizer.zero_grad()
        (loss := model(ring()).sum()).backward()
        return loss

    optimizer.register_step_post_hook(lambda *_: means.append(model.W.grad.mean()))
    optimizer.step(closure)
    assert_close(means, [model.W.grad.to_dense().mean()])


def test_a_step_that_raises_has_ended():
    class Failing(optimizers.Momentum):
        def update(self, p, gradient, state):
            p.add_(2)
            raise KeyboardInterrupt

    model = Layer(SparseParameter(ring()))
    with pytest.raises(KeyboardInterrupt):
        train(model, Failing(model.parameters()))
    assert_usual_rules(model.W)
    assert_go_on_alike(
        model,
        optimizers.Assigning([model.W]),
        reference := Layer(masked(model.W.detach().to_dense())),
        optimizers.Assigning([reference.W]),
        ring() != 0,
    )


def test_a_kernel_of_its_own_gets_no_pointer():
    class Raw(optimizers.Momentum):
        def update(self, p, gradient, state):
            return p.data_ptr(), p.numel()

    model = Layer(SparseParameter(ring()))
    with pytest.raises(NotImplementedError, match="fewer numbers"):
        train(model, Raw(model.parameters()))


@each_optimizer
@ring_and_other
@pytest.mark.parametrize("model_first", [False, True])
def test_state_resumes_in_a_model_of_another_pattern(matrix, kind, model_first):
    saved, old, *reference = trained_twins(matrix(), kind)
    state = through_a_file(old.state_dict())
    assert all(type(each) is torch.Tensor for each in state["state"].get(0, {}).values())
    model = Layer(SparseParameter(matrix().flip(0)))
    optimizer = kind(model.parameters())
    loads = [(model, saved.state_dict()), (optimizer, state)]
    for each, what in loads if model_first else loads[::-1]:
        each.load_state_dict(what)
    assert_go_on_alike(model, optimizer, *reference, matrix() != 0)


@pytest.mark.parametrize("kind", [optimizers.Normalized, optimizers.Factored, optim.Adam])
@pytest.mark.parametrize("copied", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_goes_on_alike(kind, copied):
    model, optimizer, *reference = trained_twins(ring(), kind)
    assert_go_on_alike(*copied((model, optimizer)), *reference, ring() != 0)


@pytest.mark.parametrize("kind", [optimizers.Belief, optim.Adam, optim.Adafactor, optim.LBFGS])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_state_of_another_pattern_with_equal_nnz_is_refused(kind, dtype):
    models = [Layer(SparseParameter(ring(shift=shift, dtype=dtype))) for shift in (1, 1, 2)]
    old, same, other = (kind(model.parameters(), lr=0.1) for model in models)
    train(models[0], old)
    for each in (same, other):
        each.load_state_dict(through_a_file(old.state_dict()))
    train(models[1], same)
    other.load_state_dict(other.state_dict())  # Saving it again does not make it fit.
    with pytest.raises(PatternMismatchError, match="another sparsity pattern"):
        train(models[2], other)
    assert_close(models[2].W.to_dense(), ring(shift=2, dtype=dtype))


def released(release, name):
    path = Path(__file__).parent / "fixtures" / f"format{release}_optimizers.pt"
    return torch.load(path, weights_only=True)[name]


def resumed(saved, matrix, kind):
    model = Layer(SparseParameter(matrix().flip(0)))
    optimizer = kind(model.parameters())
    optimizer.load_state_dict(copy.deepcopy(saved["optimizer"]))
    model.load_state_dict(saved["model"])
    return model, optimizer


@pytest.mark.parametrize("release", [1, 2])
@ring_and_other
@pytest.mark.parametrize(
    "kind", [optim.Adam, optim.Adagrad, optim.Adafactor, optimizers.Momentum, optimizers.Belief]
)
def test_state_that_a_release_saved_resumes(release, matrix, kind):
    saved = released(release, f"{matrix.__name__} {kind.__name__}")
    model, optimizer = resumed(saved, matrix, kind)
    reference, state = Layer(masked(model.W.detach().to_dense())), saved["optimizer"]["state"][0]
    reference.bias.data.copy_(model.bias)
    for key in state.keys() - {"step"}:
        state[key] = torch.zeros_like(matrix()).masked_scatter(matrix() != 0, state[key])
    if (variance := state.pop("variance", None)) is not None:
        state |= {"row_var": variance.mean(1, True), "col_var": variance.mean(0, True)}
    (its_optimizer := kind(reference.parameters())).load_state_dict(saved["optimizer"])
    assert_go_on_alike(model, optimizer, reference, its_optimizer, matrix() != 0)


@ring_and_other
def test_an_optimizer_that_needs_other_state_than_it_saved_raises(matrix):
    saved = released(2, f"{matrix.__name__} Factored")

    class Strict(optimizers.Factored):
        def update(self, p, gradient, state):
            return gradient / state["columns" if p.dim() > 1 else "all"]

    for kind in (optimizers.Factored, Strict):
        model, optimizer = resumed(saved, matrix, kind)
        for _ in range(2):
            with pytest.raises(PatternMismatchError, match="needs other state"):
                train(model, optimizer)


@pytest.mark.parametrize("kind", [optimizers.Momentum, optimizers.Factored, optim.Adafactor])
def test_state_follows_pruning(kind):
    model = Layer(nn.Parameter(scattered(density=2)))
    train(model, optimizer := kind(model.parameters(), lr=0.1))
    for sparsity in (0.3, 6 / 7):
        weight, state = model.W.detach().to_dense(), copy.deepcopy(optimizer.state[model.W])
        prune_(model, sparsity, filter=lambda *_: True, optimizer=optimizer)
        mask = model.W.to_dense() != 0
        reference = Layer(masked(weight * mask))
        reference.bias.data.copy_(model.bias)
        its_optimizer = kind(reference.parameters(), lr=0.1)
        its_optimizer.state[reference.W] = {key: each.to_dense() for key, each in state.items()}
        its_optimizer.state[reference.bias] = copy.deepcopy(optimizer.state[model.bias])
        assert_go_on_alike(model, optimizer, reference, its_optimizer, mask)


CONVERTED = [optim.Adam, optim.Adagrad, optim.Adafactor, optimizers.Normalized]


@pytest.mark.parametrize("kind", CONVERTED)
@ring_and_other
@pytest.mark.parametrize("opens_checkpoint", [False, True])
def test_optimizer_goes_on_after_sparsify(matrix, kind, opens_checkpoint):
    model, _, *reference = trained_twins(matrix(), kind)
    dense, its_optimizer = trained_twins(matrix(), kind)[2:]
    W = dense.W
    options = (
        {"checkpoint": model.state_dict()}
        if opens_checkpoint
        else {"filter": lambda n, _: n == "W"}
    )
    assert sparsify(dense, **options).W is W and isinstance(W, SparseParameter)
    assert_go_on_alike(dense, its_optimizer, *reference, matrix() != 0)


@pytest.mark.parametrize("kind", [*CONVERTED, optim.Rprop])
@ring_and_other
def test_optimizer_goes_on_after_densify(matrix, kind):
    model, optimizer, reference, its_optimizer = trained_twins(matrix(), kind)
    W = model.W
    assert densify(model).W is W and type(W) is nn.Parameter
    assert_close(W.grad, reference.W.grad)
    reference.W._backward_hooks.clear()
    assert_go_on_alike(model, optimizer, reference, its_optimizer, mask=1)
    assert W.count_nonzero() == W.numel()


@pytest.mark.parametrize("how", ["stale", "loaded", "LBFGS"])
def test_state_that_cannot_follow_densify_raises(how):
    model = Layer(SparseParameter(ring()))
    kind = optim.LBFGS if how == "LBFGS" else lambda each: optim.Adam(each, fused=True)
    train(model, optimizer := kind(model.parameters()))
    state = copy.deepcopy(optimizer.state_dict())
    if how == "stale":
        set_pattern_(model.W, Sparse(ring(shift=2)).indices())
    densify(model)
    if how == "loaded":
        optimizer.load_state_dict(state)
    with pytest.raises(PatternMismatchError, match="state of a sparse tensor"):
        train(model, optimizer)


@pytest.mark.parametrize("change", [prune_, rewire_])
def test_entries_that_survive_keep_their_gradient(change):
    model = Layer(SparseParameter(scattered(density=0.7)))
    model(scattered(seed=1)).sum().backward()
    before = model.W.grad.to_dense()
    change(model, 0.5)
    stored = model.W.with_values(torch.ones(model.W.nnz())).to_dense()
    assert_close(model.W.grad.to_dense(), before * stored)
    assert model.W.grad.count_nonzero() < before.count_nonzero()


def prune_twice(model, optimizer):
    for sparsity in (0.3, 0.5):
        prune_(model, sparsity, filter=lambda *_: True, optimizer=optimizer)


@pytest.mark.parametrize(
    "kind",
    [
        optim.Adam,
        lambda each, lr: optim.SGD(each, lr, momentum=0.9),
        lambda each, lr: optim.AdamW(each, lr, fused=True),
        optimizers.Momentum,
        optim.Adafactor,
    ],
)
@pytest.mark.parametrize("earlier_steps", [0, 2])
@pytest.mark.parametrize("where", ["closure", "hook before", "hook after"])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_pruning_during_a_step(kind, earlier_steps, where, is_sparse):
    """The twin prunes at the same point, but outside the step."""
    twins = []
    for is_inside in (True, False):
        model = Layer((SparseParameter if is_sparse else nn.Parameter)(scattered(density=2)))
        train(model, optimizer := kind(model.parameters(), lr=0.1), earlier_steps)
        model(scattered(seed=1)).sum().backward()
        change = functools.partial(prune_twice, model, optimizer)
        if not is_inside:
            for call in (change, optimizer.step)[:: -1 if where == "hook after" else 1]:
                call()
        elif where == "closure":
            optimizer.step(change)
        else:
            when = "pre" if where == "hook before" else "post"
            with getattr(optimizer, f"register_step_{when}_hook")(lambda *_, call=change: call()):
                optimizer.step()
        with pytest.raises(NotImplementedError, match="zeros"):
            model.W + 1
        train(model, optimizer, 2)
        twins.append((model.W.to_dense(), optimizer.state_dict()["state"]))
    assert_close(*twins)


def test_rewiring_in_a_hook_before_the_step():
    twins = []
    for is_inside in (True, False):
        model = Layer(SparseParameter(ring()))
        train(model, optimizer := optim.Adam(model.parameters(), 0.1))

        def change(*_, model=model, optimizer=optimizer):
            torch.manual_seed(0)
            rewire_(model, 0.4, optimizer=optimizer)

        optimizer.register_step_pre_hook(change) if is_inside else change()
        optimizer.step()
        twins.append(model.W.to_dense())
    assert_close(*twins)


@pytest.mark.parametrize("kind", [optim.Adam, optimizers.Normalized])
def test_a_compiled_step(kind):
    model, optimizer, *reference = trained_twins(ring(), kind)
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    assert_go_on_alike(model, optimizer, *reference, ring() != 0)
