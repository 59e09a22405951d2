import math
import random
import re

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import scipy.sparse
import torch
from torch import nn
from torch.testing import assert_close

from sparsemod import Sparse, SparseBuffer, SparseParameter, compact_state_dict, sparsify
from tests.helpers import ROOT, assert_holds, coo, cube, holder, ring, scattered, vector_valued

# Each source, and the parts that are smallest for it.
SOURCES = {
    "ring": (ring, {"bitmap": torch.uint8}),
    "long_ring": (lambda: ring(40), {"row_offsets": torch.uint8, "columns": torch.uint8}),
    "no_entries": (lambda: torch.zeros(4, 5).double(), {"indices": torch.int32}),
    "odd_sizes": (lambda: scattered(7, 13), {"bitmap": torch.uint8}),
    "many_runs": (lambda: scattered(701, 403, 0.5), {"bitmap": torch.uint8}),
    "dense_enough": (lambda: scattered(131, 129, 0.6), {"bitmap": torch.uint8}),
    "empty_rows": (
        lambda: torch.cat([torch.zeros(48, 9001), scattered(47, 9001, 0.5)]),
        {"bitmap": torch.uint8},
    ),
    "thin": (
        lambda: scattered(40, 300, 0.03),
        {"row_offsets": torch.int16, "columns": torch.int16},
    ),
    "wide": (
        lambda: scattered(2, 50_000, 1e-3),
        {"row_offsets": torch.uint8, "columns": torch.uint16},
    ),
    "wider": (
        lambda: scattered(2, 70_000, 1e-3),
        {"row_offsets": torch.uint8, "columns": torch.int32},
    ),
    "tall": (lambda: scattered(3000, 50, 1e-3), {"indices": torch.int32}),
    "cube": (cube, {"bitmap": torch.uint8}),
    "kernels": (lambda: scattered(12, 9).view(4, 3, 3, 3), {"bitmap": torch.uint8}),
    "vector": (lambda: scattered(1, 21)[0], {"bitmap": torch.uint8}),
    "vector_valued": (vector_valued, {"bitmap": torch.uint8}),
}


def with_other_pattern(source):
    dense = torch.zeros(source.shape, dtype=source.dtype)
    dense.view(-1)[-1] = 7
    return holder(W=SparseParameter(dense.to_sparse(Sparse(source).sparse_dim())))


def open_with_numpy(arrays):
    shape, values = tuple(arrays["W.shape"]), arrays["W"]
    if "W.columns" in arrays:
        parts = values, arrays["W.columns"].astype(int), arrays["W.row_offsets"].astype(int)
        return scipy.sparse.csr_array(parts, shape).toarray()
    dense, sizes = np.zeros(shape), shape[: len(shape) - values.ndim + 1]
    if "W.bitmap" in arrays:
        assert len(arrays["W.bitmap"]) == math.ceil(math.prod(sizes) / 8)
        bits = np.unpackbits(arrays["W.bitmap"], count=math.prod(sizes), bitorder="little")
        dense[bits.reshape(sizes) == 1] = values
    else:
        dense[tuple(arrays["W.indices"])] = values
    return dense


@pytest.mark.parametrize("name", SOURCES)
def test_smallest_parts_open_with_numpy_and_with_every_loader(name):
    source, parts = SOURCES[name][0](), SOURCES[name][1]
    saved = holder(W=SparseParameter(source))
    state = compact_state_dict(saved)
    assert list(state) == ["W", *(f"W.{suffix}" for suffix in (*parts, "shape", "digest"))]
    assert {suffix: state[f"W.{suffix}"].dtype for suffix in parts} == parts
    assert all(type(part) is torch.Tensor and part.is_contiguous() for part in state.values())
    first = saved.state_dict()
    assert "W.indices" in first and all(state[k].equal(first[k]) for k in state if k in first)
    file = safetensors.torch.save(state)
    assert np.array_equal(open_with_numpy(safetensors.numpy.load(file)), source.to_dense())
    for assign in (False, True):
        model = with_other_pattern(source)
        model.load_state_dict(safetensors.torch.load(file), assign=assign)
        assert_holds(model.W, source)
    dense = holder(W=nn.Parameter(torch.empty(source.shape, dtype=source.dtype, device="meta")))
    assert_holds(sparsify(dense, checkpoint=safetensors.torch.load(file)).W, source)


def test_stored_zeros_and_huge_shapes_survive():
    matrix = coo([[5, 10**9 - 1], [3, 4 * 10**9]], [0.0, 2.0], (10**9, 5 * 10**9))
    state = compact_state_dict(holder(A=SparseBuffer(matrix), B=SparseBuffer(Sparse(ring()) * 0)))
    model = holder(
        A=SparseBuffer(coo([[0], [0]], [1.0], matrix.shape)), B=SparseBuffer(torch.eye(5))
    )
    model.load_state_dict(state)
    assert model.A.indices().equal(matrix._indices()) and model.A.values().tolist() == [0, 2]
    assert model.B.indices().equal(Sparse(ring()).indices())


def test_half_pruned_bfloat16_takes_under_six_tenths():
    dense = holder(W=nn.Parameter(scattered(256, 512, 0.48).bfloat16()))
    states = compact_state_dict(holder(W=SparseParameter(dense.W))), dense.state_dict()
    ours, theirs = (len(safetensors.torch.save(state)) for state in states)
    assert ours < 0.56 * theirs


def test_only_tied_weights_share_their_parts():
    W = SparseParameter(ring())
    state = compact_state_dict(holder(W=W, tied=W, twin=SparseParameter(W.clone())))
    first, tied, twin = (state[f"{name}.bitmap"].data_ptr() for name in ("W", "tied", "twin"))
    assert first == tied != twin


def test_stored_checkpoint_opens():
    sources = {name: SOURCES[name][0] for name in ("ring", "long_ring", "no_entries", "cube")}
    model = holder(**{name: nn.Parameter(torch.ones(s().shape)) for name, s in sources.items()})
    sparsify(model, checkpoint=ROOT / "tests" / "fixtures" / "format2_state_dict.safetensors")
    for name, source in sources.items():
        assert_holds(getattr(model, name), source())


def damaged(part, rng):
    """`part` with one fault, or None for its absence."""

    def with_element(change):
        flat = part.flatten().long() if not part.is_floating_point() else part.flatten().clone()
        at = rng.randrange(len(flat))
        flat[at] = change(int(flat[at]))
        return flat.view(part.shape).to(rng.choice([part.dtype, flat.dtype]))

    faults = [
        lambda: None,
        lambda: "text",
        lambda: torch.cat([part, part.new_zeros(*part.shape[:-1], rng.randint(1, 9))], -1),
        lambda: part.new_zeros(1).expand(*part.shape[:-1], 10**12),
        lambda: part.new_zeros(1).expand(10**12, *part.shape[1:]),
        lambda: part[None],
        lambda: part.new_zeros(()),
        lambda: part.to("meta"),
    ]
    if part.numel():
        faults.append(lambda: part[..., : rng.randrange(part.shape[-1])])
    if part.numel() and not part.is_floating_point():
        faults += [
            lambda: with_element(lambda old: old ^ 1 << rng.randrange(8)),
            lambda: with_element(lambda old: rng.choice([-1, 2**31, old ^ 2**32, 2**63 - 1])),
            lambda: part.long().flip(-1).to(part.dtype),
            lambda: part.long().roll(1).to(part.dtype),
            lambda: part.to(rng.choice([torch.bool, torch.int8, torch.half, torch.cfloat])),
            lambda: part.long().to_sparse(),
        ]
    return rng.choice(faults)()


@pytest.mark.filterwarnings("ignore:for W. copying from a non-meta")
@pytest.mark.parametrize(
    "name", [name for name in SOURCES if name not in ("many_runs", "empty_rows")]
)
def test_any_damage_is_harmless_or_names_the_key_and_changes_nothing(name):
    source, rng, refusals = SOURCES[name][0](), random.Random(name), 0
    saved, before = holder(W=SparseParameter(source)), with_other_pattern(source).W
    states = compact_state_dict(saved), saved.state_dict()
    for _ in range(120):
        state = dict(rng.choices(states, [3, 1])[0])
        for key in rng.sample(list(state), rng.choice([1, 1, 2])):
            state[key] = damaged(state[key], rng)
        state = {key: part for key, part in state.items() if part is not None}
        dense = holder(W=nn.Parameter(before.detach().to_dense()))
        for model in (holder(W=SparseParameter(before.clone())), dense):
            W = model.W
            try:
                if model is dense:
                    sparsify(model, checkpoint=state)
                else:
                    model.load_state_dict(state)
            except RuntimeError as error:
                assert re.search(r'"W[".]|for W:', str(error))
                assert model.W is W and W.to_dense().equal(before.to_dense())
                refusals += 1
            else:  # Without a digest, a fault can make another valid matrix.
                assert "W.digest" not in state or model.W.to_dense().equal(source.to_dense())
    assert refusals > 150


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("ring", lambda s: {"W.bitmap": s["W.bitmap"][:-1]}, '"W.bitmap" must have 4 elements'),
        ("ring", lambda s: {"W": s["W"][:-1]}, 'marks 5 entries, but "W" holds 4'),
        ("ring", lambda s: {"W.bitmap": torch.tensor([15, 0, 0, 2]).byte()}, "beyond the sizes"),
        ("ring", lambda s: {"W.indices": torch.zeros(2, 5).int()}, "have been mixed"),
        ("long_ring", lambda s: {"W.row_offsets": None}, '"W.row_offsets" is missing'),
        ("long_ring", lambda s: {"W.columns": s["W.columns"] + 1}, 'range for "W.columns"'),
        ("long_ring", lambda s: {"W.row_offsets": s["W.row_offsets"].flip(0)}, "from 40 to 0"),
        ("thin", lambda s: {"W.columns": s["W.columns"].flip(0)}, "sorted"),
    ],
)
def test_damage_is_explained_without_a_digest(name, change, message):
    model = holder(W=SparseParameter(SOURCES[name][0]()))
    state = compact_state_dict(model) | {"W.digest": None}
    with pytest.raises(RuntimeError, match=message):
        model.load_state_dict(state | change(state))
    assert_close(model.W.to_dense(), SOURCES[name][0]())
