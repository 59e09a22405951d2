"""Convolutions with a sparse weight, by each way of computing them, beside the dense ones."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from sparsemod import Sparse, SparseParameter, _native
from sparsemod._kernels import convolutions, windows
from sparsemod._kernels.native import unfolding
from sparsemod._kernels.portable import dense, patches
from tests.helpers import assert_like_dense, ring
from tests.kernels.oracle import using

WAYS = {"patches": patches, "dense": dense, "unfolding": unfolding}

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@pytest.fixture(params=WAYS)
def way(request, monkeypatch):
    if request.param == "unfolding" and _native.library is None:
        pytest.skip("the native kernels are not built, or are turned off")
    monkeypatch.setattr(convolutions, "_quickest", lambda *args: WAYS[request.param])


def pruned(*shape, density=0.3, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype) * (torch.rand(shape) < density)


def images(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype)


def random_case(seed):
    """A weight, an input and options in 1 to 3 dimensions."""
    draw, dims = random.Random(seed), 1 + seed % 3
    kernel, stride, padding, dilation = (
        [draw.randint(low, high) for _ in range(dims)]
        for low, high in ((1, 4), (1, 3), (0, 3), (1, 2))
    )
    groups, outputs, inputs = draw.choice([1, 1, 2, 3]), draw.randint(1, 5), draw.randint(1, 4)
    size = [
        max(1, (taps - 1) * step + 1 - 2 * margin) + draw.randint(0, 24 // dims**2)
        for taps, step, margin in zip(kernel, dilation, padding, strict=True)
    ]
    weight = pruned(groups * outputs, inputs, *kernel, density=draw.choice([0, 0.1, 0.3, 0.6, 1]))
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return weight, images(draw.randint(1, 4), groups * inputs, *size), options


@pytest.mark.parametrize("seed", range(45))
def test_any_geometry_matches_dense(way, seed, monkeypatch):
    if seed % 2:
        monkeypatch.setattr(windows, "_CHUNK_ELEMENTS", 500)
    weight, x, options = random_case(seed)
    conv = getattr(F, f"conv{x.dim() - 2}d")
    assert_like_dense(lambda w, x, b: conv(x, w, b, **options), weight, x, images(len(weight)))


@pytest.mark.parametrize("seed", range(12))
def test_transposed_convolution_matches_dense(way, seed):
    weight, x, options = random_case(seed)
    y = getattr(F, f"conv{x.dim() - 2}d")(x, weight, **options)
    options["output_padding"] = [step - 1 for step in options["stride"]]
    conv = getattr(F, f"conv_transpose{x.dim() - 2}d")
    assert_like_dense(lambda w, y, b: conv(y, w, b, **options), weight, y, images(x.shape[1]))


@pytest.mark.parametrize("padding", ["same", "valid", 1, (2,)])
@pytest.mark.parametrize("batch", [(), (0,), (5,)])
def test_padding_and_batches(padding, batch):
    x = images(*batch, 5, 5, 5)
    for weight in (pruned(5, 5, 2, 3), ring()[:, :, None, None]):
        assert_like_dense(lambda w, x: F.conv2d(x, w, padding=padding), weight, x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_large_weight_in_each_dtype(way, dtype):
    weight, x = pruned(96, 48, 3, 3, dtype=dtype) / 8, images(3, 48, 9, 11, dtype=dtype)
    ours = SparseParameter(weight), x.requires_grad_()
    theirs = weight.double().requires_grad_(), x.detach().double().requires_grad_()
    actual, expected = (F.conv2d(x, w, padding=1) for w, x in (ours, theirs))
    seed = torch.randn_like(actual)
    grad_weight, grad_x = torch.autograd.grad(expected, theirs, seed.double())
    of_weight, of_x = torch.autograd.grad(actual, ours, seed)
    results = actual, of_weight.values(), of_x
    for result, wanted in zip(results, (expected, grad_weight[weight != 0], grad_x), strict=True):
        assert result.dtype is dtype
        assert (result - wanted).norm() < 8 * torch.finfo(dtype).eps * wanted.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("length", [3, 40, 251])
def test_each_build_sweeps_tiles_and_panels(build, dtype, length, monkeypatch):
    monkeypatch.setattr(_native, "library", build)
    monkeypatch.setattr(convolutions, "_quickest", lambda *args: unfolding)
    # Sums of small integers are exact in any order.
    weight, x = (3 * pruned(70, 90, 3)).round().to(dtype), images(2, 90, length).round().to(dtype)
    for needs in ((True, True), (True, False), (False, True)):
        results = []
        for each in (SparseParameter(weight), weight.clone()):
            leaves = each.requires_grad_(needs[0]), x.clone().requires_grad_(needs[1])
            result = F.conv1d(leaves[1], leaves[0], padding=1)
            result.backward(result.detach().sign())
            results.append([result, leaves[1].grad, leaves[0].grad])
        if needs[0]:
            results[0][2], results[1][2] = results[0][2].values(), results[1][2][weight != 0]
        assert_close(*results)


@pytest.mark.parametrize("threads", [1, 2, 3, 8])
@pytest.mark.parametrize(
    ("weight", "density", "x", "stride"),
    [
        ((40, 50, 3, 3), 0.6, (5, 50, 7, 7), 1),
        ((40, 50, 3, 3), 0.02, (1, 50, 15, 14), 1),
        ((30, 3, 7, 7), 0.2, (2, 3, 30, 33), 2),
        ((1100, 70, 1, 1), 0.2, (9, 70, 2, 2), 1),
        ((20, 200, 1, 1), 0.05, (37, 200, 1, 1), 2),
    ],
)
def test_each_build_shares_out_images(build, threads, weight, density, x, stride, monkeypatch):
    monkeypatch.setattr(convolutions, "_quickest", lambda *args: unfolding)
    weight, x = (3 * pruned(*weight, density=density)).round().float(), images(*x).round().float()
    results = []
    for each in (SparseParameter(weight), weight.clone().requires_grad_()):
        with using(build, threads):
            y = F.conv2d(x.requires_grad_(), each, None, stride, weight.shape[-1] // 2)
            of_x, of_weight = torch.autograd.grad(y, (x, each), y.detach().sign())
        results.append([y, of_x, of_weight.to_dense() * (weight != 0)])
    assert_close(*results, rtol=0, atol=1e-3)


def test_repeated_convolution_follows_its_operands():
    weight = pruned(6, 4, 3, 3, density=0.1)
    W = Sparse(weight)
    for x in (images(2, 4, 5, 5), images(2, 4, 5, 5).mT, images(2, 5, 5, 4).movedim(3, 1)):
        for dtype in (torch.float64, torch.float32):
            assert_close(F.conv2d(x.to(dtype), W.to(dtype)), F.conv2d(x, weight).to(dtype))
        W, weight = 2 * W, 2 * weight


def test_complex_and_integer_weights():
    weight, x = pruned(4, 3, 2, dtype=torch.cdouble), images(2, 3, 6, dtype=torch.cdouble)
    assert_like_dense(lambda w, x: F.conv1d(x, w, padding=1), weight, x)
    weight, x = (9 * weight.real).long(), (9 * x.real).long()
    assert_close(F.conv1d(x, Sparse(weight)), F.conv1d(x, weight))


def entry_by_entry(weight, x):
    """A convolution with a stride of 2 in which nothing is multiplied by an absent entry."""
    rows = [x.new_zeros(len(x), (x.shape[2] - 3) // 2 + 1) for _ in range(len(weight))]
    for row, channel, tap in weight.nonzero().tolist():
        window = x[:, channel, tap::2][:, : rows[row].shape[1]]
        rows[row] = rows[row] + weight[row, channel, tap] * window
    return torch.stack(rows, 1)


@pytest.mark.parametrize("poison", [torch.inf, torch.nan])
@pytest.mark.parametrize("where", ["weight", "x", "gradient"])
def test_absent_entries_stay_zero_against(way, poison, where):
    weight, x, seed = pruned(6, 4, 3, density=0.5), images(2, 4, 10), images(2, 6, 4)
    weight[0, 0, 0] = 1
    {"weight": weight, "x": x, "gradient": seed}[where][0, 0, 0] = poison
    ours = SparseParameter(weight), x.requires_grad_()
    actual, expected = F.conv1d(x, ours[0], stride=2), entry_by_entry(weight.requires_grad_(), x)
    assert_close(actual, expected, equal_nan=True)
    grad_weight, grad_x = torch.autograd.grad(expected, (weight, x), seed)
    of_weight, of_x = torch.autograd.grad(actual, ours, seed)
    assert_close((of_weight.values(), of_x), (grad_weight[weight != 0], grad_x), equal_nan=True)


def test_higher_and_forward_derivatives(way):
    weight, x = Sparse(pruned(2, 2, 2, 2, density=0.6)), images(1, 4, 3, 4).requires_grad_()

    def conv(values, x):
        return F.conv2d(x, weight.with_values(values), None, (1, 2), 1, 1, 2)

    inputs = weight.values().clone().requires_grad_(), x
    assert torch.autograd.gradcheck(conv, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(conv, inputs, fast_mode=True)


def test_gradients_of_each_sample():
    weight, x = pruned(3, 2, 3), images(4, 2, 7)

    def gradients(convert, source):
        def loss(source, x):
            return F.conv1d(x, convert(source)).square().sum()

        return torch.func.vmap(torch.func.grad(loss), (None, 0))(source, x)

    actual = gradients(Sparse(weight).with_values, Sparse(weight).values())
    assert_close(actual, gradients(lambda dense: dense, weight)[:, weight != 0])


def test_channels_last_input_gives_such_a_result(way):
    x = images(2, 4, 5, 6).contiguous(memory_format=torch.channels_last)
    weight = pruned(3, 4, 3, 3)
    assert_like_dense(lambda w, x: F.conv2d(x, w, padding=1), weight, x)
    assert F.conv2d(x, Sparse(weight)).is_contiguous(memory_format=torch.channels_last)


def test_very_sparse_weight_is_never_spread_out():
    indices, shape = [[7], [99_999], [2]], (100_000, 100_000, 3)
    weight = SparseParameter(torch.sparse_coo_tensor(indices, [2.0], shape))
    x = torch.randn(1, 100_000, 4)
    result = F.conv1d(x, weight)
    result.sum().backward()
    assert_close(result[0, 7], 2 * x[0, -1, 2:])
    assert_close(weight.grad.values()[0], x[0, -1, 2:].sum())


def twins(**options):
    model = nn.Conv2d(4, 6, 3, padding=1, **options)
    model.weight.data *= torch.rand_like(model.weight) < 0.3
    sparse = copy.deepcopy(model)
    sparse.weight = SparseParameter(model.weight)
    return sparse, model


@pytest.mark.parametrize("padding_mode", ["zeros", "reflect", "circular"])
def test_module_is_copied_cast_and_loaded(padding_mode):
    (sparse, model), x = twins(padding_mode=padding_mode), images(2, 4, 5, 5)
    other = twins(padding_mode=padding_mode)[0]
    other.load_state_dict(copy.deepcopy(sparse).state_dict())
    assert_close(other.double()(x), model.double()(x))
    assert_close(other.to(memory_format=torch.channels_last)(x), model(x))
    assert other.to("meta")(x.to("meta")).shape == (2, 6, 5, 5)


def test_autocast():
    (sparse, model), x = twins(), torch.randn(2, 4, 5, 5)
    with torch.autocast("cpu"):
        actual, expected = sparse(x), model(x)
    assert_close(actual, expected, atol=0.02, rtol=0.02)
    (actual.sum() + expected.sum()).backward()
    assert_close(
        sparse.weight.grad.values(), model.weight.grad[model.weight != 0], atol=0.1, rtol=0.02
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w, x: F.conv2d(x[:, :3], w), "expects 4 channels"),
        (lambda w, x: F.conv2d(x, w, groups=4), "divides"),
        (lambda w, x: F.conv2d(x, w, groups=0), "positive"),
        (lambda w, x: F.conv1d(x[0], w), "weight of 3 dimensions"),
        (lambda w, x: F.conv2d(x, w, stride=0), "stride"),
        (lambda w, x: F.conv2d(x, w, padding=-1), "padding"),
        (lambda w, x: F.conv2d(x, w, padding=(1, 1, 1)), "padding"),
        (lambda w, x: F.conv2d(x, w, padding="same", stride=2), "stride of 1"),
        (lambda w, x: F.conv2d(x, w, dilation=3), "must fit"),
        (lambda w, x: F.conv2d(x, w, images(1)), "bias of shape"),
        (lambda w, x: F.conv2d(x.float(), w), "same dtype"),
        (lambda w, x: F.conv2d(Sparse(x), w), "weight only"),
        (lambda w, x: F.conv2d(x, Sparse(w.to_dense().to_sparse(2))), "all sparse"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(RuntimeError, match=message):
        call(Sparse(pruned(6, 4, 3, 3)), images(2, 4, 5, 5))


def test_operator_checks_what_it_is_given():
    weight, x = Sparse(pruned(6, 4, 3)), images(2, 4, 5)
    values = weight.values().detach().clone().requires_grad_()
    operator, head = torch.ops.sparsemod.convolution, (weight.indices(), [6, 4, 3], values)
    torch.library.opcheck(operator, (*head, x.requires_grad_(), 2, [5], [1], [0], [1], 1))
    for options in (([6], [1], [0], [1], 1), ([5], [0], [0], [1], 1), ([5], [1], [0], [1], 2)):
        with pytest.raises(RuntimeError, match="sparse weight"):
            operator(*head, x, 2, *options)
