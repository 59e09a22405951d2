import copy
import inspect

import pytest
import torch
from torch import nn, optim
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from sparsemod import PatternMismatchError, SparseParameter
from tests.helpers import Layer, cube, masked, ring, scattered, train, vector_valued

ring_and_other = pytest.mark.parametrize("matrix", [ring, scattered])

ELEMENTWISE = [
    *[(name, {}) for name in "Adadelta Adagrad Adam AdamW Adamax ASGD NAdam RAdam Rprop".split()],
    ("Adam", {"amsgrad": True, "maximize": True}),
    ("RMSprop", {"momentum": 0.9, "centered": True}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
]


def variants():
    for name, options in ELEMENTWISE:
        accepted = inspect.signature(getattr(optim, name)).parameters
        decay = {"weight_decay": 0.1} if "weight_decay" in accepted else {}
        for route in ({"foreach": False}, {"foreach": True}, {"fused": True}):
            if route.keys() <= accepted.keys():
                yield pytest.param(name, options | decay | route, id=f"{name}-{options}-{route}")


def twins(dense):
    return Layer(SparseParameter(dense)), Layer(masked(dense))


def assert_same_weights(model, reference):
    assert_close(model.W.to_dense(), reference.W)
    assert_close(model.bias, reference.bias)


@ring_and_other
@pytest.mark.parametrize(("name", "options"), list(variants()))
def test_optimizer_matches_the_masked_dense_model(matrix, name, options):
    models = twins(matrix())
    optimizers = [getattr(optim, name)(model.parameters(), lr=0.05, **options) for model in models]
    for _ in range(7):
        for model, optimizer in zip(models, optimizers, strict=True):
            train(model, optimizer)
        assert_same_weights(*models)
    assert not torch.equal(models[0].W, matrix())


@pytest.mark.parametrize("foreach", [False, True])
def test_complex_values_train(foreach):
    models = twins(ring() * (1 + 2j))
    for model in models:
        train(model, optim.Adam(model.parameters(), 0.1, weight_decay=0.1, foreach=foreach), 3)
    assert_same_weights(*models)


@pytest.mark.parametrize("source", [ring, scattered, cube, vector_valued])
@pytest.mark.parametrize(
    "make",
    [
        lambda p: optim.LBFGS(p, max_iter=3),
        lambda p: optim.LBFGS(p, max_iter=3, line_search_fn="strong_wolfe"),
        lambda p: optim.AdamW(p, lr=0.1, fused=True),
    ],
    ids=["LBFGS", "LBFGS-wolfe", "AdamW-fused"],
)
def test_optimizer_treats_the_values_as_a_plain_parameter(source, make):
    W = SparseParameter(source())
    plain = nn.Parameter(W.values().detach().clone())
    for parameter, values in ((W, W.values), (plain, lambda: plain)):
        optimizer = make([parameter])

        def closure(optimizer=optimizer, values=values):
            optimizer.zero_grad()
            loss = (values() - 1).pow(4).sum()
            loss.backward()
            return loss

        for _ in range(3):
            optimizer.step(closure)
    assert_close(W.values(), plain)


@ring_and_other
@pytest.mark.parametrize("foreach", [False, True])
def test_gradient_clipping(matrix, foreach):
    models, norms = twins(matrix()), []
    for model in models:
        model(torch.ones(2, model.W.shape[1], dtype=torch.float64)).sum().backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5, foreach=foreach))
        nn.utils.clip_grad_value_(model.parameters(), 0.1, foreach=foreach)
    assert_close(*norms)
    assert_close(models[0].W.grad.values(), models[1].W.grad[matrix() != 0])


def test_grad_scaler_steps_and_skips():
    models = twins(ring(dtype=torch.float32))
    for model in models:
        scaler, optimizer = torch.amp.GradScaler("cpu"), optim.SGD(model.parameters(), 0.1)
        for factor in (1, torch.inf, 1):
            optimizer.zero_grad(set_to_none=False)
            scaler.scale(model(torch.ones(2, 5)).sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2**15
    assert_same_weights(*models)


@pytest.mark.parametrize(
    "name",
    "uniform_ normal_ trunc_normal_ xavier_uniform_ xavier_normal_ kaiming_uniform_ "
    "kaiming_normal_ ones_ zeros_".split(),
)
def test_init_draws_as_for_the_dense_matrix(name):
    dense = scattered(100, 400, density=0.5)
    W, initialize = SparseParameter(dense), getattr(nn.init, name)
    assert initialize(W) is W
    assert_close(W.indices(), dense.nonzero().T)
    spread, mean = torch.std_mean(initialize(dense))
    assert_close(torch.std_mean(W.values()), (spread, mean), rtol=0, atol=0.05 * float(spread))


@pytest.mark.parametrize(
    ("name", "error"), [("eye_", NotImplementedError), ("orthogonal_", PatternMismatchError)]
)
def test_init_that_needs_the_whole_matrix_raises(name, error):
    W = SparseParameter(ring())
    with pytest.raises(error, match="to_dense|sparse_mask"):
        getattr(nn.init, name)(W)
    assert_close(W.to_dense(), ring())


@ring_and_other
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("as_argument", [False, True])
def test_activation_checkpointing(matrix, reentrant, as_argument):
    models = twins(matrix())
    for model in models:
        x = torch.ones(2, model.W.shape[1], dtype=torch.float64, requires_grad=True)
        call = (lambda W, x: (x @ W.T).sin(), model.W * 2, x) if as_argument else (model, x)
        checkpoint(*call, use_reentrant=reentrant).sum().backward()
    assert_close(models[0].W.grad.values(), models[1].W.grad[matrix() != 0])


@ring_and_other
@pytest.mark.parametrize(
    "options",
    [{}, {"multi_avg_fn": get_ema_multi_avg_fn(0.9)}, {"avg_fn": lambda a, b, n: 0.9 * a + b / 10}],
    ids=["swa", "ema", "own"],
)
def test_averaged_model(matrix, options):
    averages = []
    for model in twins(matrix()):
        averages.append(AveragedModel(model, use_buffers=True, **options))
        for _ in range(3):
            train(model, optim.SGD(model.parameters(), 0.5))
            averages[-1].update_parameters(model)
    assert_same_weights(*(average.module for average in averages))


def test_hand_written_update():
    model, reference = twins(scattered())
    for each in (model, reference):
        each(torch.ones(2, 7, dtype=torch.float64)).sum().backward()
        with torch.no_grad():
            each.W -= 0.1 * each.W.grad
            each.W.data = each.W - 0.1 * each.W.grad
    assert_same_weights(model, reference)


def test_parameters_to_vector_and_back():
    model = Layer(SparseParameter(ring()))
    expected = copy.deepcopy(model)
    nn.utils.vector_to_parameters(2 * nn.utils.parameters_to_vector(model.parameters()), [model.W])
    assert_close(model.W.to_dense(), 2 * expected.W.to_dense())


def test_hooks_run_in_a_backward_pass_for_named_inputs():
    W, seen = SparseParameter(ring()), []
    W.register_hook(seen.append)
    W.register_post_accumulate_grad_hook(seen.append)
    (W @ ring()).sum().backward(inputs=[W])
    assert seen[1] is W
    assert_close(seen[0].values(), ring().sum(1).roll(-1))


def test_caches_made_under_inference_mode_serve_training():
    model, reference = twins(scattered())
    with torch.inference_mode():
        model.W.t() @ model(torch.ones(7, dtype=torch.float64))
    for each in (model, reference):
        train(each, optim.SGD(each.parameters(), 0.1), 2)
        (each.W.t() @ each.bias).sum().backward()
    assert_close(model.W.grad.values(), reference.W.grad[scattered() != 0])
