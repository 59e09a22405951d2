"""A few bytes that claim many elements are refused before any memory is taken for those."""

import io
import uuid

import pytest
import torch

from sparsemod import Sparse, SparseParameter, compact_state_dict
from sparsemod.serialization import _pickling, rebuild
from tests.helpers import assert_holds, coo, holder, ring, scattered

MANY = 10**13  # Whoever allocates or reads this many fails in another way, or never ends.
SHAPE = (10**7, 10**7)


def many(*shape, dtype=torch.int32):
    return torch.zeros((), dtype=dtype).expand(shape)


class Pickle:
    def __init__(self, *arguments):
        self.arguments = arguments

    def __reduce__(self):
        return rebuild, (*self.arguments, None, False, {})


def through_file(value):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


VALUES = many(MANY, dtype=torch.float32)
CLAIMS = {
    "expanded": (VALUES, many(2, MANY), SHAPE),
    "many rows": (VALUES, many(MANY, 2), SHAPE),
    "overlapping": (VALUES, torch.zeros(2000).int().as_strided((1000, 1000), (1, 1)), SHAPE),
    "short values": (torch.ones(5), many(2, MANY), SHAPE),
    "shape": (torch.ones(5), ring().nonzero().T, many(MANY)),
}


@pytest.mark.parametrize("name", CLAIMS)
def test_pickle(name):
    with pytest.raises(ValueError, match="repeated|must be a tuple"):
        through_file(Pickle(*CLAIMS[name]))


POINTERS = torch.tensor([0, MANY])
PARCELS = CLAIMS | {
    "columns": (VALUES, (POINTERS, many(MANY), 4), (1, MANY)),
    "few columns": (VALUES, (POINTERS, torch.zeros(5).int(), 4), (1, MANY)),
    "pointers": (torch.ones(5), (many(MANY + 1), torch.zeros(5).int(), 4), (MANY, 5)),
    "bitmap": (VALUES, (POINTERS, many(1, MANY // 8, dtype=torch.uint8), 0), (1, MANY)),
    "empty bitmap": (VALUES, (POINTERS, torch.zeros(0, MANY).byte(), 0), (1, MANY)),
}


@pytest.mark.parametrize("is_private", [False, True])
@pytest.mark.parametrize("name", PARCELS)
def test_pattern_from_another_process(name, is_private):
    with pytest.raises(ValueError, match="It is damaged"):
        _pickling.unpack(*PARCELS[name], uuid.uuid4().bytes, is_private)


STATES = {
    "indices": {"W": VALUES, "W.indices": many(2, MANY), "W.shape": torch.tensor(SHAPE)},
    "columns": {
        "W": VALUES,
        "W.row_offsets": many(SHAPE[0] + 1),
        "W.columns": many(MANY),
        "W.shape": torch.tensor(SHAPE),
    },
    "bitmap": {
        "W": VALUES,
        "W.bitmap": many(10**14 // 8, dtype=torch.uint8),
        "W.shape": torch.tensor(SHAPE),
    },
    "dense": {"W": many(*SHAPE, dtype=torch.float32)},
    "native": {"W": coo(many(2, MANY, dtype=torch.int64), VALUES, SHAPE)},
}


@pytest.mark.parametrize("name", STATES)
def test_state_dict(name):
    model = holder(W=SparseParameter(coo([[0], [0]], [1.0], SHAPE)))
    with pytest.raises(RuntimeError, match='"W".*repeated'):
        model.load_state_dict(STATES[name])


def test_weight_under_a_mask():
    model, claim = holder(W=SparseParameter(coo([[0], [0]], [1.0], SHAPE))), many(*SHAPE)
    with pytest.raises(RuntimeError, match='Missing key.*"W"'):
        model.load_state_dict({"W_orig": claim, "W_mask": claim})


def test_honest_strides_still_load():
    diagonal, ones = torch.arange(500).expand(2, -1), torch.ones(1).expand(500)
    assert_holds(through_file(Pickle(ones, diagonal, (500, 500))), torch.eye(500))
    model = holder(W=SparseParameter(ring(500).float()))
    model.load_state_dict({"W": many(500, 500, dtype=torch.float32)})
    assert not model.W.any()
    model.load_state_dict({"W": ones, "W.indices": diagonal, "W.shape": many(2) + 500})
    assert_holds(model.W, torch.eye(500))


@pytest.mark.parametrize("dense", [ring(), scattered(200, 200, 0.5), scattered(200, 200, 0.05)])
def test_honest_patterns_still_travel(dense):
    W = Sparse(dense)
    positions, shape, _, _ = _pickling.pack(W._pattern, True)
    assert _pickling.unpack(W.values(), positions, shape, uuid.uuid4().bytes, True).matches(
        W._pattern
    )
    model = holder(W=SparseParameter(0 * dense))
    model.load_state_dict(compact_state_dict(holder(W=SparseParameter(dense))))
    assert_holds(model.W, dense)
