"""`prune_` with `calibration`, against least squares and against pruning by magnitude."""

import copy
import gc
import itertools
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

from sparsemod import Sparse, SparseParameter, dense_state_dict, prune_
from sparsemod._pruning import layer_inputs
from tests.helpers import Layer, ring

pytestmark = pytest.mark.filterwarnings("error:`calibration` shows no inputs")


def correlated(*shape, dim=-1, rank=3):
    """Inputs whose features nearly follow from a few, so that a weight can stand in for another."""
    x = torch.randn(shape).movedim(dim, -1)
    mixture = torch.randn(rank, x.shape[-1], generator=torch.Generator().manual_seed(0))
    return (x[..., :rank] @ mixture + 0.05 * x).movedim(-1, dim)


def mlp(depth=3, width=16):
    pairs = ((nn.Linear(width, width), nn.ReLU(inplace=True)) for _ in range(depth))
    return nn.Sequential(*itertools.chain(*pairs))[:-1]


def sparse_weights(model):
    return [each for each in model.parameters() if isinstance(each, Sparse)]


def outputs(model, batch):
    with torch.no_grad():
        model.eval()
        if isinstance(batch, dict):
            return model(**batch)[0]
        return model(*batch if isinstance(batch, tuple) else [batch]).float()


def assert_beats_magnitude(model, batches, sparsity=0.6, by=0.5, **options):
    """Calibrates `model` on all batches but the last, on which it then measures."""
    *seen, unseen = batches
    expected = outputs(model, unseen)
    plain = prune_(copy.deepcopy(model), sparsity, **options)
    assert prune_(model, sparsity, calibration=iter(seen), **options) is model
    assert [W.nnz() for W in sparse_weights(model)] == [W.nnz() for W in sparse_weights(plain)]
    ours, theirs = ((outputs(each, unseen) - expected).norm() for each in (model, plain))
    assert ours < by * theirs


@pytest.mark.parametrize(("rank", "offset"), [(3, 0), (40, 0), (40, 5)])
def test_values_are_close_to_the_least_squares_fit_on_their_pattern(rank, offset):
    layer, x = nn.Linear(48, 20, bias=False), correlated(500, 48, rank=rank) + offset
    expected = outputs(layer, x)
    W = prune_(layer, 0.5, calibration=x.split(64)).weight
    stored = W.with_values(torch.ones(W.nnz())).to_dense().bool()
    fits = (
        x[:, row] @ torch.linalg.lstsq(x[:, row], y).solution
        for row, y in zip(stored, expected.T, strict=True)
    )
    best = (torch.stack([*fits], 1) - expected).norm()
    assert (outputs(layer, x) - expected).norm() < 1.1 * best + 0.005 * expected.norm()


def test_with_unrelated_inputs_the_smallest_products_go_and_the_others_stay_as_they_are():
    layer, scales = nn.Linear(30, 20), torch.rand(30) + 0.1
    scores = layer.weight.detach().abs() * scales
    expected = layer.weight.detach() * (scores > scores.median())
    assert_close(prune_(layer, 0.5, calibration=[scales.diag()]).weight.to_dense(), expected)


def test_a_small_weight_with_a_large_input_stays():
    layer = nn.Linear(5, 5).double()
    layer.weight.data = ring()
    x = torch.randn(200, 5).double() * torch.tensor([0, 100, 100, 1, 1])
    assert prune_(layer, 0.92, calibration=[x]).weight.indices().tolist() == [[0, 1], [1, 2]]


def test_a_faint_input_gets_no_huge_weight():
    layer, x = nn.Linear(16, 64), correlated(200, 16)
    x[:, :4] *= 1e-4
    assert prune_(layer, 0.5, calibration=[x]).weight.values().abs().max() < 2


@pytest.mark.parametrize("scale", [1e-24, 1e-23, 1e-22, 1e-20, 1e16])
def test_inputs_at_the_ends_of_the_range(scale):
    layer, x = nn.Linear(64, 8), correlated(50, 64) * scale
    assert prune_(layer, 0.5, calibration=[x]).weight.values().abs().max() < 2


class Applies(nn.Module):
    def __init__(self, product, *shape):
        super().__init__()
        self.product, self.W = product, nn.Parameter(torch.randn(shape))

    def forward(self, x):
        return self.product(self.W, x)


PRODUCTS = {
    "linear": (lambda W, x: F.linear(input=x, weight=W), (5, 5), (2, 3, 5)),
    "addmm": (lambda W, x: torch.addmm(x[0, :4], x, W), (6, 4), (7, 6)),
    "transposed": (lambda W, x: x @ W.T, (4, 6), (2, 3, 6)),
    "left": (lambda W, x: W @ x, (4, 6), (2, 6, 3)),
    "vector": (lambda W, x: W @ x, (4, 6), (6,)),
    "stack": (lambda W, x: torch.bmm(x, W), (3, 6, 4), (3, 7, 6)),
    "conv1d": (lambda W, x: F.conv1d(x, W, None, 2, 3, 2), (4, 3, 2), (3, 9)),
    "same": (
        lambda W, x: F.conv2d(x, W, padding="same", dilation=(1, 3)),
        (4, 3, 2, 2),
        (2, 3, 5, 6),
    ),
    "valid": (lambda W, x: F.conv2d(x, W, padding="valid", stride=[2]), (4, 3, 1, 1), (2, 3, 5, 6)),
    "groups": (
        lambda W, x: F.conv2d(x, W, None, (1, 2), (2, 0), groups=2),
        (6, 2, 3, 2),
        (3, 4, 5, 6),
    ),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("product", "shape", "input_shape"), PRODUCTS.values(), ids=PRODUCTS)
def test_statistics_give_the_squares_of_the_outputs(product, shape, input_shape, monkeypatch):
    model, x, squares = Applies(product, *shape), torch.randn(input_shape), []
    expected = (product(model.W, x) - product(0 * model.W, x)).square().sum()

    def reconstruct(weight, present, gram, kept):
        squares.append((weight @ gram * weight).sum())
        return weight, present

    monkeypatch.setattr("sparsemod._pruning.calibration.reconstruct", reconstruct)
    monkeypatch.setattr(layer_inputs, "_MOST_PATCHES", 1)
    prune_(model, 0.5, calibration=[x, x], filter=lambda *_: True)
    assert_close(squares, [2 * expected.detach()], rtol=1e-4, atol=0)


def convolutions():
    layers = nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect"), nn.BatchNorm2d(8), nn.ReLU()
    model = nn.Sequential(*layers, nn.Conv2d(8, 8, 3, groups=2), nn.Conv2d(8, 8, 3, groups=8))
    return model.to(memory_format=torch.channels_last)


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("build", "shape", "dim"),
    [(mlp, (64, 16), 1), (convolutions, (4, 8, 9, 9), 1), (encoder, (8, 9, 16), 2)],
)
def test_stock_layers(build, shape, dim, dtype):
    model = build().to(dtype)
    batches = [correlated(*shape, dim=dim).to(dtype) for _ in range(4)]
    assert_beats_magnitude(model, batches, by=0.8 if build is convolutions else 0.5)
    assert {W.dtype for W in sparse_weights(model)} == {dtype}


SIZES = {"vocab_size": 12, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
FEED = {"intermediate_size": 32, "num_key_value_heads": 2, "pad_token_id": 0}
TRANSFORMERS = {
    "gpt2": {},
    "llama": FEED,
    "mixtral": FEED | {"num_local_experts": 3},
    "bert": FEED,
    "albert": FEED | {"embedding_size": 16},
    "t5": {"d_ff": 32, "d_kv": 16, "num_decoder_layers": 2},
}


@pytest.mark.parametrize("kind", TRANSFORMERS)
def test_transformers(kind):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(kind, **SIZES, **TRANSFORMERS[kind])
    model, runs = transformers.AutoModel.from_config(config), []
    names = ["input_ids", "decoder_input_ids"][: 1 + config.is_encoder_decoder]
    batches = [{name: torch.randint(12, (6, 8 + at)) for name in names} for at in range(5)]
    first = next(m for m in model.modules() if isinstance(m, nn.ModuleList))[0]
    inner = next(m for m in first.modules() if type(m).__name__ in ("Linear", "Conv1D"))
    inner.register_forward_hook(lambda *_: runs.append(1))
    assert_beats_magnitude(model, batches, by=0.7)
    assert len(runs) <= 2 * 4 + 2 + 3 or kind == "albert"  # Twice a batch, and not once a block.


@pytest.mark.parametrize("start", ["sparse", "masked", "ao"])
def test_pruned_weights_only_lose_entries(start):
    model, batches = mlp(), correlated(4, 64, 16)
    if start == "sparse":
        prune_(model, 0.3)
    elif start == "masked":
        with torch.no_grad():
            prune.random_unstructured(model[0], "weight", 0.3)
    else:
        sparsifier = pytest.importorskip("torch.ao.pruning").WeightNormSparsifier(0.3, (1, 1), 1)
        sparsifier.prepare(model, [{"tensor_fqn": "0.weight"}])
        sparsifier.step()
    absent = model[0].weight.detach().to_dense() == 0
    assert_beats_magnitude(model, batches)
    assert not absent[tuple(model[0].weight.indices())].any()
    before = dense_state_dict(model)
    for sparsity in (0, 0.6):
        assert_close(
            dense_state_dict(prune_(model, sparsity, calibration=batches)), before, rtol=0, atol=0
        )


def test_attention_to_other_inputs_with_padding():
    model = nn.TransformerDecoderLayer(16, 2, 32, batch_first=True).eval()
    padding = torch.arange(9) >= torch.randint(1, 10, (8, 1))
    batches = [
        (x, 3 * y.roll(5, -1), None, None, None, padding) for x, y in correlated(4, 2, 8, 9, 16)
    ]
    assert_beats_magnitude(model, batches)


def test_adapters_take_part_and_stay_as_they_are():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["0", "2"], init_lora_weights=False)
    model = peft.get_peft_model(mlp(), config)
    adapters = copy.deepcopy(peft.get_peft_model_state_dict(model))
    assert_beats_magnitude(model, correlated(4, 64, 16))
    assert_close(peft.get_peft_model_state_dict(model), adapters, rtol=0, atol=0)


def test_a_weight_that_is_applied_both_ways_loses_its_share_once():
    model = Applies(lambda W, x: (x @ W.T).tanh() @ W, 12, 16)
    assert (
        prune_(model, 0.75, calibration=correlated(2, 40, 16), filter=lambda *_: True).W.nnz() == 48
    )


def test_a_masked_layer_outside_any_container():
    model, sparsifiers = Block(), pytest.importorskip("torch.ao.pruning")
    sparsifiers.WeightNormSparsifier().prepare(model, [{"tensor_fqn": "layer.weight"}])
    assert_beats_magnitude(model, correlated(4, 64, 16))


def test_a_layer_that_is_too_wide_is_taken_in_stretches(monkeypatch):
    monkeypatch.setattr(layer_inputs, "MOST_STATISTICS", 50 * 17)
    assert_beats_magnitude(nn.Linear(50, 7), correlated(4, 64, 50))


class Wired(nn.Module):
    """Five blocks, which `wiring` connects."""

    def __init__(self, wiring):
        super().__init__()
        self.blocks, self.wiring = nn.ModuleList(Block() for _ in range(5)), wiring

    def forward(self, x):
        return self.wiring(self.blocks, x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 16)

    def forward(self, x, log=None):
        y = self.layer(x + sum(log or ())).tanh()
        if log is not None:
            log.append(y)
        return y


def chain(blocks, x):
    for block in blocks:
        x = block(x)
    return x


def residual(blocks, x):
    for block in blocks:
        x += block(x)
    return x


def with_side_effects(blocks, x):
    log = []
    for block in blocks:
        x = block(x, log)
    return x


def by_size(blocks, x):
    """Only a later batch reads the first block's output again."""
    first = blocks[0](x)
    x = chain(blocks[1:4], first)
    return blocks[4](x + first if len(x) > 30 else x)


WIRINGS = {
    "chain": chain,
    "backwards": lambda blocks, x: chain(blocks[::-1], x),
    "residual": residual,
    "skip": lambda blocks, x: blocks[4](chain(blocks[1:4], first := blocks[0](x)) + first),
    "twice": lambda blocks, x: chain(blocks, chain(blocks, x)),
    "side effects": with_side_effects,
    "by size": by_size,
    "early exit": lambda blocks, x: chain(blocks if len(x) > 30 else blocks[:2], x),
}


@pytest.mark.parametrize("wiring", WIRINGS)
def test_each_block_is_fitted_to_what_the_pruned_ones_before_it_give(wiring):
    model, batches = Wired(WIRINGS[wiring]), [correlated(size, 16) for size in (30, 40, 50)]
    twin, originals = copy.deepcopy(model), copy.deepcopy(batches)
    prune_(model, 0.5, calibration=batches)
    for block in twin.blocks[:: -1 if wiring == "backwards" else 1]:
        inputs = []
        with block.layer.register_forward_pre_hook(lambda _, args, to=inputs: to.append(args)):
            for batch in batches:
                outputs(twin, batch.clone())
        prune_(block.layer, 0.5, calibration=inputs)
    assert_close(dense_state_dict(model), dense_state_dict(twin), rtol=1e-3, atol=1e-4)
    assert_close(batches, originals)


def test_memory_and_work_for_a_block_do_not_grow_with_depth():
    def count(shape):
        gc.collect()
        tensors = (each for each in gc.get_objects() if type(each) is torch.Tensor)
        return sum(each.shape == shape and 0 not in each.stride() for each in tensors)

    model = nn.Sequential(*(Block() for _ in range(12)))
    shapes, seen, runs = [(1, 16, 16), (7, 16)], [], []
    model[0].layer.register_forward_hook(lambda *_: runs.append(1))
    model[11].layer.register_forward_hook(lambda *_: seen.append([*map(count, shapes)]))
    prune_(model, 0.5, calibration=[torch.randn(7, 16) for _ in range(5)])
    grams, activations = seen[-1]
    assert len(runs) == 2 + 2 * 5 and grams == 1 and activations <= 4 * 5


@pytest.mark.parametrize("level", [0, 1, 1e-30, 1e15])
def test_constant_inputs(level):
    layer, x = nn.Linear(16, 8, bias=False), torch.full((3, 16), float(level))
    expected, plain = outputs(layer, x), prune_(copy.deepcopy(layer), 0.5)
    prune_(layer, 0.5, calibration=[x])
    if level < 1:
        assert_close(layer.weight.to_dense(), plain.weight.to_dense())
    else:
        assert layer.weight.nnz() == 64
        assert_close(outputs(layer, x) / level, expected / level, rtol=0, atol=0.02)


def test_what_the_inputs_do_not_reach_goes_by_magnitude():
    model = nn.Sequential(nn.Linear(5, 5), Layer(SparseParameter(ring()))).double()
    model[0].spare, model[0].rnn = nn.Linear(5, 5), nn.GRU(5, 5)
    plain = dense_state_dict(prune_(copy.deepcopy(model), 0.9))
    with pytest.warns(UserWarning, match=r"magnitude: 0\.spare\.weight, 0\.rnn.*, 1\.W\.$"):
        state = dense_state_dict(prune_(model, 0.9, calibration=[ring()]))
    assert [key for key in state if not torch.equal(state[key], plain[key])] == ["0.weight"]


def failing():
    yield torch.ones(2, 16)
    raise OSError("The disk is gone.")


class Interrupts(nn.Module):
    def forward(self, x):
        if len(x) == 3:
            raise KeyboardInterrupt
        return x


GOOD = torch.arange(32.0).view(2, 16)
BAD = {
    "empty": (list, ValueError, "is empty"),
    "endless": (lambda: itertools.repeat(GOOD), ValueError, "islice"),
    "one batch": (lambda: {"input": GOOD}, TypeError, r"\[batch\]"),
    "number": (lambda: 32, TypeError, "iterable"),
    "nan": (lambda: [GOOD, GOOD * torch.nan], ValueError, '"0.weight" hold inf or NaN'),
    "inf": (lambda: [GOOD / 0], ValueError, '"0.weight" hold inf or NaN'),
    "shape": (lambda: [GOOD, GOOD.T], RuntimeError, "shape"),
    "loader": (failing, OSError, "disk"),
    "interrupt": (lambda: [GOOD, torch.ones(3, 16)], KeyboardInterrupt, None),
}


@pytest.mark.parametrize(("batches", "error", "message"), BAD.values(), ids=BAD)
def test_after_an_error_nothing_has_changed(batches, error, message):
    model = nn.Sequential(*mlp(2), nn.BatchNorm1d(16), Interrupts(), nn.Linear(16, 2).eval())
    prune.l1_unstructured(model[0], "weight", 0.1), prune_(model[2], 0.1)
    state, attributes = copy.deepcopy(model.state_dict()), [dict(vars(each)) for each in model]
    with pytest.raises(error, match=message):
        prune_(model, 0.5, calibration=batches())
    assert_close(model.state_dict(), state, rtol=0, atol=0)
    for module, before in zip(model, attributes, strict=True):
        assert vars(module).keys() == before.keys()
        assert all(vars(module)[name] is before[name] for name in before)
    model(GOOD).sum().backward()


def test_a_weight_that_would_overflow_is_refused():
    layer = nn.Linear(4, 1, bias=False).half()
    nn.init.constant_(layer.weight, 60000)
    with pytest.raises(ValueError, match="in torch.float16"):
        prune_(layer, 0.5, calibration=[torch.full((2, 4), 0.01).half()])


def test_all_forms_of_a_batch_and_all_modes_give_the_same(capsys):
    model, x = mlp(1), correlated(40, 16)
    expected = prune_(copy.deepcopy(model), 0.5, calibration=[x]).state_dict()
    assert "Calibrating: 100%" in capsys.readouterr().err
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x), 40)
    nested = torch.nested.nested_tensor([x[:9], x[9:]], layout=torch.jagged)
    for batches in ([(x,)], [{"input": x}], loader, [x.to_sparse()], [nested]):
        assert_close(prune_(copy.deepcopy(model), 0.5, calibration=batches).state_dict(), expected)
    for mode in (torch.inference_mode(), torch.autocast("cpu")):
        twin = copy.deepcopy(model)
        with mode:
            prune_(twin, 0.5, calibration=[x])
        assert_close(twin.state_dict(), expected)
        twin(x).sum().backward()


class Updates(nn.Linear):
    """As the layers of GraphGym do."""

    def forward(self, graph):
        graph.x = super().forward(graph.x)
        return graph


def test_blocks_that_change_the_object_that_they_are_given():
    plain, x = nn.Sequential(*(nn.Linear(16, 16) for _ in range(4))), correlated(40, 16)
    model, graph = nn.Sequential(*(Updates(16, 16) for _ in plain)), types.SimpleNamespace(x=x)
    model.load_state_dict(plain.state_dict())
    prune_(model, 0.5, calibration=[graph])
    assert_close(model.state_dict(), prune_(plain, 0.5, calibration=[x]).state_dict())
    assert graph.x is x


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.torchscript
def test_scripted_layers_are_in_evaluation_mode_too():
    plain, x = nn.Sequential(nn.BatchNorm1d(16), nn.Dropout(), *mlp(1)), correlated(40, 16)
    model = copy.deepcopy(plain)
    model[0], model[1] = map(torch.jit.script, model[:2])
    for each in (plain, model):
        prune_(each, 0.5, calibration=[x])
    assert_close(dict(model.state_dict()), dict(plain.state_dict()))
    assert all(each.training for each in model.modules())


def test_a_weight_that_is_reshaped_on_its_way():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv1d(16, 16, 1)

        def forward(self, x):
            return F.linear(x, self.conv.weight.squeeze(2).float())

    plain, model, x = nn.Linear(16, 16), Model(), correlated(40, 16)
    plain.weight.data = model.conv.weight.data[..., 0].clone()
    for each in (plain, model):
        prune_(each, 0.5, calibration=[x])
    assert_close(model(x), F.linear(x, plain.weight))


def test_a_compiled_model_is_not_compiled_for_the_calibration():
    model, x, graphs = mlp(), correlated(40, 16), []
    expected = prune_(copy.deepcopy(model), 0.5, calibration=[x]).state_dict()
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    prune_(compiled, 0.5, calibration=[x])
    assert_close(model.state_dict(), expected)
    assert not graphs


def test_optimizer_and_gradients_follow():
    model, x = mlp(), correlated(40, 16)
    optimizer, W = torch.optim.Adam(model.parameters()), model[2].weight
    for sparsity in (0.4, 0.7):
        model(x).square().sum().backward()
        optimizer.step()
        before = [each.to_dense().clone() for each in (optimizer.state[W]["exp_avg"], W.grad)]
        prune_(model, sparsity, calibration=[x], optimizer=optimizer)
        after = [each.values() for each in (optimizer.state[W]["exp_avg"], W.grad)]
        assert_close(after, [each[tuple(W.indices())] for each in before])
    assert model[2].weight is W and model.training
    optimizer.step()
