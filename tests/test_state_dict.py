import copy
import hashlib
import io
import struct
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn, optim
from torch.testing import assert_close

from sparsemod import PatternMismatchError, Sparse, SparseBuffer, SparseParameter
from tests.helpers import Layer, assert_holds, each_kind, holder, ring, scattered, train

FIXTURES = Path(__file__).with_name("fixtures")
OTHER_PATTERNS = {"equal_nnz": lambda: ring(shift=2), "other_nnz": lambda: scattered(5, 5)}
each_other = pytest.mark.parametrize("other", OTHER_PATTERNS.values(), ids=OTHER_PATTERNS)


def layer(source):
    return Layer(SparseParameter(source))


def through_file(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **options)


def test_format_1():
    state = holder(W=SparseParameter(ring(3))).state_dict()
    indices = [[0, 1, 2], [1, 2, 0]]
    digest = hashlib.sha256(struct.pack("<4q6i", 2, 2, 3, 3, *indices[0], *indices[1])).digest()
    bits = np.unpackbits(np.frombuffer(digest[:8], np.uint8), bitorder="little").tolist()
    expected = {
        "W": torch.tensor([0.25, -0.5, 0.75], dtype=torch.float64),
        "W.indices": torch.tensor(indices, dtype=torch.int32),
        "W.shape": torch.tensor([3, 3]),
        "W.digest": torch.tensor([*digest, *bits], dtype=torch.float32),
    }
    assert_close(dict(state), expected, rtol=0, atol=0)
    assert all(type(part) is torch.Tensor and part.is_contiguous() for part in state.values())
    native = torch.sparse_coo_tensor(state["W.indices"], state["W"], state["W.shape"].tolist())
    assert_close(native.to_dense(), ring(3))


def test_stored_checkpoint_opens():
    model = nn.Linear(5, 5)
    model.weight, model.graph = SparseParameter(torch.eye(5)), SparseBuffer(torch.eye(3).long())
    model.load_state_dict(torch.load(FIXTURES / "format1_state_dict.pt"))
    assert_holds(model.weight, ring())
    assert_holds(model.graph, ring(3, dtype=torch.int64))


def test_stored_model_opens():
    model = torch.load(FIXTURES / "format1_model.pt", weights_only=False)
    assert isinstance(model.weight, SparseParameter) and isinstance(model.graph, SparseBuffer)
    assert_holds(model.graph, ring(3, dtype=torch.int64))
    assert_close(model(torch.eye(5)), ring().T.float() + torch.arange(5))


ROUTES = {
    "torch.save": lambda state: through_file(state, weights_only=True, map_location="cpu"),
    "safetensors": lambda state: safetensors.torch.load(safetensors.torch.save(state)),
}


@each_kind
@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
@pytest.mark.parametrize("assign", [False, True])
def test_round_trip_adopts_the_pattern(source, route, assign):
    saved = holder(W=SparseParameter(source()), A=SparseBuffer(source()))
    empty = torch.zeros(source().shape).double().to_sparse(Sparse(source()).sparse_dim())
    model = holder(W=SparseParameter(empty), A=SparseBuffer(empty))
    W = model.W
    model.load_state_dict(route(saved.state_dict()), assign=assign)
    assert (model.W is W) != assign
    assert isinstance(model.W, SparseParameter) and model.W.requires_grad
    assert_holds(model.W, source())
    assert_holds(model.A, source())


@each_kind
def test_sparse_tensor_loads_with_weights_only(source):
    assert_holds(through_file(SparseParameter(source()), weights_only=True), source())


def test_map_location_moves_a_pickled_model():
    model = through_file(layer(ring()), weights_only=False, map_location="meta")
    assert model.W.is_meta and model.W.shape == (5, 5)


def test_pickle_with_damaged_indices_raises():
    rebuild, (values, indices, *rest) = SparseParameter(ring()).__reduce_ex__(2)
    for damaged, message in ((indices + 3, "out of range"), (indices[[0, 0]], "digest")):
        with pytest.raises(ValueError, match=message):
            rebuild(values, damaged, *rest)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_distributed_checkpoint(tmp_path):
    from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

    dcp.save(get_model_state_dict(layer(ring(shift=2))), checkpoint_id=tmp_path)
    model = layer(ring())
    state = get_model_state_dict(model)
    dcp.load(state, checkpoint_id=tmp_path)
    set_model_state_dict(model, state)
    assert_holds(model.W, ring(shift=2))
    model = layer(scattered(5, 5))
    dcp.load(model.state_dict(), checkpoint_id=tmp_path)
    assert_holds(model.W, ring(shift=2))


@pytest.mark.parametrize("assign", [False, True])
def test_model_built_on_meta(assign):
    with torch.device("meta"):
        model = layer(torch.empty(5, 5, dtype=torch.float64))
    if not assign:
        model.to_empty(device="cpu")
        with pytest.raises(RuntimeError, match="meta device"):
            model.W.indices()
    model.load_state_dict(layer(ring()).state_dict(), assign=assign)
    assert_close(model(ring()), layer(ring())(ring()))


def test_non_persistent_buffer_is_left_out():
    model = holder(A=SparseBuffer(ring(), persistent=False))
    assert not model.state_dict()
    model.load_state_dict({})
    assert_holds(model.A, ring())


def test_same_pattern_is_copied_in_place():
    model = layer(ring())
    earlier, model.W.grad = model.W.detach(), ring()
    model.load_state_dict(layer(2 * ring()).state_dict())
    assert_holds(earlier, 2 * ring())
    assert model.W.grad is not None


@each_other
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_other_pattern_gets_fresh_storage_and_trains(other, mode):
    model, reference = layer(ring()), layer(other())
    loss = model(ring()).sum()
    loss.backward()
    earlier, state = model.W.detach(), model.state_dict()
    with mode():
        model.load_state_dict(reference.state_dict())
    assert model.W.grad is None
    assert_holds(earlier, ring())
    for each in (model, reference):
        train(each, optim.Adam(each.parameters()), 2)
    assert_holds(model.W, reference.W)
    model.load_state_dict(state)
    assert_holds(model.W, ring())


@pytest.mark.parametrize("convert", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr, Sparse])
def test_native_sparse_tensor_loads(convert):
    model = holder(W=SparseParameter(ring()))
    model.load_state_dict({"W": convert(scattered(5, 5))})
    assert_holds(model.W, scattered(5, 5))


def test_dense_matrix_loads_inside_the_pattern():
    model = holder(W=SparseParameter(ring()))
    model.load_state_dict({"W": ring().relu()})
    assert_holds(model.W, Sparse(ring()).relu())


def average(states, weights):
    pairs = list(zip(states, weights, strict=True))
    return {key: sum(weight * state[key] for state, weight in pairs) for key in states[0]}


def without(state, *keys):
    return {key: value for key, value in state.items() if key not in keys}


DAMAGE = {
    '"W.indices" is missing': lambda s: without(s, "W.indices"),
    '"W.shape" is missing': lambda s: without(s, "W.shape"),
    "not the dense matrix": lambda s: without(s, "W.indices", "W.shape", "W.digest"),
    "truncated|damaged": lambda s: s | {"W": s["W"][:4]},
    "damaged": lambda s: s | {"W.indices": s["W.indices"][:, :4]},
    "out of range": lambda s: s | {"W.indices": s["W.indices"] + 1},
    "sorted": lambda s: s | {"W.indices": s["W.indices"].flip(1)},
    "size mismatch": lambda s: s | {"W.shape": s["W.shape"] + 1},
    "digest": lambda s: s | {"W.digest": s["W.digest"].flip(0)},
    "averaged": lambda s: average([layer(ring()).state_dict(), s], [0.999, 0.001]),
    "outside the sparsity pattern": lambda s: {"W": ring(shift=2), "bias": s["bias"]},
}


@pytest.mark.parametrize("cause", DAMAGE)
@pytest.mark.parametrize("options", [{}, {"strict": False}, {"assign": True}], ids=str)
def test_damaged_checkpoint_is_reported_and_changes_nothing(cause, options):
    model, state = layer(ring()), DAMAGE[cause](layer(2 * ring(shift=2)).state_dict())
    W = model.W
    with pytest.raises(RuntimeError, match=f'(?s)loading state_dict.*"W".*({cause})'):
        model.load_state_dict(state, **options)
    assert model.W is W
    assert_holds(W, ring())


def test_strict_false_reports_keys_as_for_dense():
    result = layer(ring()).load_state_dict(holder(V=SparseBuffer(ring())).state_dict(), False)
    assert result.missing_keys == ["W", "bias"]
    assert result.unexpected_keys == ["V", "V.indices", "V.shape", "V.digest"]


def test_sparse_checkpoint_does_not_load_into_a_dense_model():
    with pytest.raises(RuntimeError, match="size mismatch for W"):
        Layer(nn.Parameter(ring())).load_state_dict(layer(ring()).state_dict(), strict=False)


def test_average_of_one_pattern_loads():
    matrix = scattered(30, 3000)
    model = layer(matrix)
    states = [layer(scale * matrix).state_dict() for scale in (1, 2, 6)]
    model.load_state_dict(average(states, [1 / 3] * 3))
    assert_holds(model.W, 3 * matrix)


def test_copied_module_loads_into_itself():
    model = layer(ring())
    other = copy.copy(model)
    other._parameters = {"W": SparseParameter(ring()), "bias": model.bias}
    other.load_state_dict(layer(ring(shift=2)).state_dict())
    assert_holds(model.W, ring())
    assert_holds(other.W, ring(shift=2))


OPTIMIZERS = {
    "adam": optim.Adam,
    "fused": lambda parameters: optim.Adam(parameters, fused=True),
    "momentum": lambda parameters: optim.SGD(parameters, 0.1, momentum=0.9),
}
each_optimizer = pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)


def trained(source, make):
    model = layer(source)
    optimizer = make(model.parameters())
    train(model, optimizer, 2)
    return model, optimizer


@each_other
@each_optimizer
def test_optimizer_refuses_state_of_another_pattern(other, make):
    model, optimizer = trained(ring(), make)
    model.load_state_dict(layer(other()).state_dict())
    with pytest.raises(PatternMismatchError, match="load the optimizer's own state"):
        train(model, optimizer)
    assert_holds(model.W, other())


@each_other
@each_optimizer
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_resuming_works_in_either_order(other, make, order):
    ours, saved = trained(ring(), make), trained(other(), make)
    for at in order:
        ours[at].load_state_dict(through_file(saved[at].state_dict()))
    train(*ours, 2), train(*saved, 2)
    assert_holds(ours[0].W, saved[0].W)


@each_optimizer
def test_loaded_state_of_another_size_is_refused(make):
    model, optimizer = trained(ring(), make)
    optimizer.load_state_dict(trained(scattered(5, 5), make)[1].state_dict())
    with pytest.raises(PatternMismatchError):
        train(model, optimizer)


@pytest.mark.parametrize("at", [0, 2**17 - 1, 2**17, 2**17 + 8])
def test_one_repeat_among_many_entries_is_found(at):
    """Order is checked a run of entries at a time, so the seams need a look too."""
    model = holder(W=SparseParameter(torch.ones(1, 2**17 + 10)))
    state = model.state_dict()
    state["W.indices"][1, at + 1] = at
    with pytest.raises(RuntimeError, match="each position once"):
        model.load_state_dict(state)


def test_slow_average_loads_and_a_trace_of_another_pattern_does_not():
    model = holder(W=SparseParameter(torch.eye(300)))
    average = state = model.state_dict()
    for _ in range(10_000):
        average = {key: 0.99999 * average[key] + 0.00001 * state[key] for key in state}
    model.load_state_dict(average)
    assert_close(model.W.to_dense(), torch.eye(300), atol=5e-3, rtol=0)
    moved = torch.eye(300)
    moved[-1] = moved[-2]
    other = holder(W=SparseParameter(moved)).state_dict()
    with pytest.raises(RuntimeError, match="different patterns"):
        model.load_state_dict({key: (1 - 1e-9) * state[key] + 1e-9 * other[key] for key in state})
