"""Averages of the floating entries of state dicts: of one pattern they load, and else raise."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.testing import assert_close

from sparsemod import PatternMismatchError, Sparse, SparseParameter, compact_state_dict, sparsify
from tests.helpers import assert_holds, ring, scattered

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
FORMATS = {"format 1": nn.Module.state_dict, "format 2": compact_state_dict}
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
each_format = pytest.mark.parametrize("save", FORMATS.values(), ids=FORMATS)
each_matrix = pytest.mark.parametrize("matrix", [ring(), scattered(40, 400)], ids=["ring", "wide"])


def layer(matrix):
    model = nn.Linear(*reversed(matrix.shape), bias=False)
    model.weight = SparseParameter(matrix.float())
    return model


def floating(function, state, *others):
    return {
        key: function(part, *(other[key] for other in others)) if part.is_floating_point() else part
        for key, part in state.items()
    }


def cast(state, dtype):
    return floating(lambda part: part.to(dtype, copy=True), state)


def moving(ours, theirs):
    for _ in range(200):
        ours = 0.99 * ours + 0.01 * theirs
    return ours


AVERAGES = {
    "mean": lambda ours, theirs: (ours + theirs) / 2,
    "mean of many": lambda ours, theirs: sum([ours] * 299 + [theirs]) / 300,
    "moving": moving,
    "one slow step": lambda ours, theirs: ours.lerp(theirs, 1e-4),
    "extrapolated": lambda ours, theirs: ours + 1.5 * (theirs - ours),
}
each_average = pytest.mark.parametrize("average", AVERAGES.values(), ids=AVERAGES)


@each_dtype
@each_matrix
def test_digest_survives_a_cast(matrix, dtype):
    digest = Sparse(matrix).digest
    assert digest.dtype is torch.float32 and digest.to(dtype).tolist() == digest.long().tolist()
    for save in FORMATS.values():
        assert_close(save(layer(matrix).to(dtype))["weight.digest"], digest, rtol=0, atol=0)


@each_dtype
@each_format
@each_matrix
@each_average
def test_one_pattern_loads_into_any_model(average, matrix, save, dtype):
    state = floating(average, *(cast(save(layer(scale * matrix)), dtype) for scale in (1, 3)))
    expected = Sparse(matrix).with_values(state["weight"].float())
    for model in (layer(matrix), layer(matrix.roll(1, 1))):
        model.load_state_dict(state)
        assert_holds(model.weight, expected)
    assert_holds(sparsify(nn.Linear(*matrix.T.shape, False), checkpoint=state).weight, expected)


@each_dtype
@each_format
@each_matrix
@each_average
def test_different_patterns_raise(average, matrix, save, dtype):
    models = layer(matrix), layer(matrix.roll(1, 1))
    state = floating(average, *(cast(save(model), dtype) for model in models))
    for model in models:
        with pytest.raises(RuntimeError, match="different patterns"):
            model.load_state_dict(state)
    assert_holds(models[0].weight, matrix.float())


IN_PLACE = {
    "lerp": lambda ours, theirs: ours.lerp_(theirs, 1e-3),
    "scale and add": lambda ours, theirs: ours.mul_(0.5).add_(theirs, alpha=0.5),
    "from zeros": lambda ours, theirs: ours.zero_().add_(theirs),
    "foreach": lambda ours, theirs: torch._foreach_lerp_([ours], [theirs], 0.25),
    "data": lambda ours, theirs: ours.data.mul_(0.5).add_(theirs.data / 2),
}


@each_dtype
@each_format
@pytest.mark.parametrize("update", IN_PLACE.values(), ids=IN_PLACE)
def test_in_place_on_the_own_state_dict(update, save, dtype):
    average, same, other = (layer(m).to(dtype) for m in (ring(), 3 * ring(), ring(shift=2)))
    expected = ring().to(dtype)
    for _ in range(20):
        floating(update, save(average), save(same))
        update(expected, (3 * ring()).to(dtype))
    assert_holds(average.weight, expected)
    layer(ring(shift=2)).load_state_dict(save(average))

    floating(update, save(average), save(other))
    x = torch.ones(5, dtype=dtype)
    for use in (lambda: average(x), lambda: save(average), lambda: copy.deepcopy(average)):
        with pytest.raises(PatternMismatchError, match='"weight".*load_state_dict'):
            use()
    average.load_state_dict(save(other))
    assert_holds(average.weight, ring(shift=2))


def test_aliases_of_an_earlier_state_dict_are_watched_and_dead_ones_are_not():
    average = layer(ring())
    aliases = {key: part.detach() for key, part in average.state_dict().items()}
    for _ in range(10):
        average.state_dict()
    assert len(average.weight._digests._keys) == 2
    floating(IN_PLACE["lerp"], aliases, layer(ring(shift=2)).state_dict())
    with pytest.raises(PatternMismatchError):
        average(torch.ones(5))


def with_digest_in(dtype, state):
    return dict(state) | {"weight.digest": state["weight.digest"].to(dtype)}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("dtype", [torch.int64, *DTYPES], ids=str)
def test_distributed_checkpoint_with_either_kind_of_digest(dtype, tmp_path):
    dcp.save(with_digest_in(dtype, layer(ring()).state_dict()), checkpoint_id=tmp_path)
    for model in (layer(ring()), layer(ring(shift=2)), layer(scattered(5, 5))):
        dcp.load(state := model.state_dict(), checkpoint_id=tmp_path)
        assert_holds(model.weight, ring().float())
        model.load_state_dict(state)


@each_format
def test_integer_digest_has_to_be_exact(save):
    state, model = with_digest_in(torch.int64, save(layer(ring()))), layer(ring(shift=2))
    model.load_state_dict(state)
    assert_holds(model.weight, ring().float())
    state["weight.digest"][20] += 1
    with pytest.raises(RuntimeError, match="digest does not match"):
        model.load_state_dict(state)


BY_NAME = {
    "copy_": lambda W, values: W.copy_(values),
    "data.copy_": lambda W, values: W.data.copy_(values),
    "data": lambda W, values: setattr(W, "data", values),
    "slice": lambda W, values: W.__setitem__(slice(None), values),
    "foreach": lambda W, values: torch._foreach_copy_([W], [values]),
    "lerp_": lambda W, values: W.lerp_(values, 0.5),
}


@each_matrix
@pytest.mark.parametrize("write", BY_NAME.values(), ids=BY_NAME)
def test_values_of_a_state_dict_do_not_go_into_a_parameter_by_name(write, matrix):
    model, state = layer(matrix), layer(matrix.roll(1, 1)).state_dict()
    cause = "assign" if write is BY_NAME["slice"] else "load_state_dict"
    with torch.no_grad(), pytest.raises((RuntimeError, ValueError), match=cause):
        write(model.weight, state["weight"])
    assert_holds(model.weight, matrix.float())
