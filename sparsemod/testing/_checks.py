"""What the self-check tries, on each device and over ranks. Each compares with the dense matrix."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.testing import assert_close

from sparsemod._errors import DeviceMismatchWarning
from sparsemod._kernels import reduce_matmul
from sparsemod._pruning.rewiring import set_pattern_
from sparsemod._state import SparseBuffer, SparseParameter
from sparsemod._tensor import Sparse


class Skipped(Exception):
    """This machine cannot run the check, for the reason given."""


def draw(*shape: int, density: float = 1.0, seed: int = 0) -> Tensor:
    """Eighths, which every floating type holds exactly."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randint(-8, 9, shape, generator=generator).double() / 8
    return values * (torch.rand(shape, generator=generator) < density)


def assert_near(actual: Tensor, expected: Tensor) -> None:
    tolerance = max(4 * torch.finfo(actual.dtype).eps, 1e-5 if actual.dtype == torch.float32 else 0)
    scale = float(expected.detach().abs().max())
    assert_close(actual.detach().cpu().double(), expected.detach(), rtol=0, atol=tolerance * scale)


def _compare(
    function: Callable[..., Tensor],
    dense: Tensor,
    x: Tensor,
    device: torch.device,
    dtype: torch.dtype,
) -> None:
    # A view one element into a buffer, as DataParallel's replicas and batches may be.
    shifted = F.pad(x.flatten(), (1, 0)).to(dtype).to(device)[1:].view(x.shape)
    ours = SparseParameter(dense.to(dtype).to(device)), shifted.requires_grad_()
    theirs = dense.clone().requires_grad_(), x.clone().requires_grad_()
    result, expected = function(*ours), function(*theirs)
    seed = draw(*expected.shape, seed=2)
    gradients = torch.autograd.grad(result, ours, seed.to(dtype).to(device))
    gradients = gradients[0].values(), gradients[1]
    of_matrix, of_x = torch.autograd.grad(expected, theirs, seed)
    for pair in zip((result, *gradients), (expected, of_matrix[dense != 0], of_x), strict=True):
        assert_near(*pair)


def _matrices() -> Iterator[Tensor]:
    """One with nnz == M == N, one with columns, a bitmap, and a row that is summed in pieces."""
    yield torch.diag(torch.arange(1.0, 6).double()).roll(1, 1)
    yield draw(70, 90, density=0.1)
    yield draw(130, 150, density=0.6)
    yield draw(1, 300, density=0.5)


def _products(dtype: torch.dtype, device: torch.device) -> None:
    """On a bitmap, these go through the kernel for a few tokens and through dense panels."""
    for dense in _matrices():
        rows, columns = dense.shape
        for shape in ((columns,), (columns, 7), (3, columns, 32)):
            _compare(torch.matmul, dense, draw(*shape, seed=1), device, dtype)
        for tokens in (3, 200):
            _compare(
                lambda W, x: F.linear(x, W), dense, draw(tokens, columns, seed=1), device, dtype
            )
            _compare(lambda W, x: x @ W, dense, draw(tokens, rows, seed=1), device, dtype)


def _wide_columns(dtype: torch.dtype, device: torch.device) -> None:
    for columns in (65_000, 70_000):  # In 16 bits without a sign, and in 32.
        _compare(torch.matmul, draw(3, columns, density=0.002), draw(columns, 2), device, dtype)


def _reductions(dtype: torch.dtype, device: torch.device) -> None:
    for dense in _matrices():
        W, x = Sparse(dense.to(dtype).to(device)), draw(dense.shape[1], 7, seed=1)
        terms, is_absent = dense[..., None] * x, dense[..., None] == 0
        expected = {
            "mean": terms.sum(1) / (~is_absent).sum(1).clamp(min=1),
            "min": terms.masked_fill(is_absent, torch.inf).amin(1).nan_to_num(posinf=0),
            "max": terms.masked_fill(is_absent, -torch.inf).amax(1).nan_to_num(neginf=0),
        }
        for reduce, answer in expected.items():
            assert_near(
                reduce_matmul(W._pattern, W.values(), x.to(dtype).to(device), reduce), answer
            )


def _convolutions(dtype: torch.dtype, device: torch.device) -> None:
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for density in (0.005, 0.6):  # As products with patches, and through the dense kernel.
            weight, x = draw(48, 40, 3, 3, density=density), draw(2, 40, 6, 5, seed=1)
            _compare(lambda W, x: F.conv2d(x, W, padding=1), weight, x, device, dtype)


def _not_finite(dtype: torch.dtype, device: torch.device) -> None:
    for dense in _matrices():
        for tokens in (1, 200):
            x = draw(tokens, dense.shape[1], seed=1)
            x[-1, 3] = torch.nan
            result = F.linear(x.to(dtype).to(device), Sparse(dense.to(dtype).to(device)))
            expected = (dense * x[:, None]).masked_fill(dense == 0, 0).sum(2)
            assert_close(result.isnan().cpu(), expected.isnan())
            assert_near(result.nan_to_num(), expected.nan_to_num())


def _in_each_dtype(
    check: Callable[[torch.dtype, torch.device], None], device: torch.device
) -> None:
    for dtype in (torch.float32, torch.float64, torch.bfloat16, torch.float16):
        if device.type != "mps" or dtype is not torch.float64:
            try:
                check(dtype, device)
            except AssertionError as error:
                raise AssertionError(f"in {dtype}: {error}") from error


def _deterministic(device: torch.device) -> None:
    generator = torch.Generator().manual_seed(0)
    dense = draw(40, 20_000, density=0.01).index_fill_(0, torch.tensor(3), 0.1)
    x = torch.randn(20_000, 16, generator=generator)
    W, placed = Sparse(dense.float().to(device)), x.to(device)
    was_on = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        first, *others = (W @ placed for _ in range(4))
    finally:
        torch.use_deterministic_algorithms(was_on)
    assert_near(first, dense @ x.double())
    if not all(map(first.equal, others)):
        raise AssertionError("the same product gave other bits when it was repeated")


def _capture(device: torch.device) -> None:
    if device.type != "cuda":
        raise Skipped("it needs CUDA")

    def step(W: Tensor, x: Tensor) -> Tensor:
        convolved = F.conv1d(x[None], W[:, :, None])[0]
        return convolved + W.triu() @ x + F.linear(x[:, 0], W)[:, None]

    for dense in _matrices():
        W, x = Sparse(dense.half().to(device)), draw(dense.shape[1], 8, seed=1)
        placed, graph = torch.ones_like(x).half().to(device), torch.cuda.CUDAGraph()
        side = torch.cuda.Stream(device)
        side.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(side):
            step(W, placed)
        with torch.cuda.device(device), torch.cuda.graph(graph, stream=side):
            result = step(W, placed)
        placed.copy_(x)
        graph.replay()
        assert_near(result, step(dense, x))


def _wide_batch(device: torch.device) -> None:
    dense, x = draw(4, 4, density=0.6), draw(65535 * 16 + 17, 4, seed=1)
    assert_near(F.linear(x.float().to(device), Sparse(dense.float().to(device))), x @ dense.T)


def _moves(device: torch.device) -> None:
    layer, dense = linear_layer(), linear_layer(is_sparse=False)
    layer.to(device).load_state_dict(linear_layer(seed=1).to(device).state_dict())
    layer.load_state_dict(linear_layer().state_dict())
    x = draw(6, 20, seed=1)
    assert_near(layer(x.float().to(device)), dense(x))
    assert_near(layer.half().cpu().weight.to_dense(), dense.weight)


def _mismatch_warning(device: torch.device) -> None:
    if device.type == "cpu":
        raise Skipped("it needs a second device")
    dense, x = draw(8, 8, density=0.5), draw(8, 3, seed=1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_near(Sparse(dense.float()) @ x.float().to(device), dense @ x)
    if not any(each.category is DeviceMismatchWarning for each in caught):
        raise AssertionError("a product across two devices gave no DeviceMismatchWarning")


ON_EACH_BACKEND: dict[str, Callable[[torch.device], None]] = {
    "products and gradients": functools.partial(_in_each_dtype, _products),
    "wide matrices": functools.partial(_in_each_dtype, _wide_columns),
    "mean, min and max": functools.partial(_in_each_dtype, _reductions),
    "convolutions": functools.partial(_in_each_dtype, _convolutions),
    "absent entries against NaN": functools.partial(_in_each_dtype, _not_finite),
    "deterministic mode": _deterministic,
    "capture in a CUDA graph": _capture,
    "a batch of a million": _wide_batch,
}
ON_EACH_DEVICE: dict[str, Callable[[torch.device], None]] = {
    "moves and state dicts": _moves,
    "the mismatch warning": _mismatch_warning,
}


def linear_layer(seed: int = 0, is_sparse: bool = True) -> nn.Linear:
    """A sparse layer in float32, or its dense twin in float64."""
    layer, weight = nn.Linear(20, 12, bias=False), draw(12, 20, density=0.3, seed=seed)
    layer.weight = SparseParameter(weight.float()) if is_sparse else nn.Parameter(weight)  # type: ignore[assignment]
    return layer


def assert_same_gradient(layer: nn.Linear, x: Tensor) -> None:
    """`layer` has the gradient that its dense twin gets from the mean square of its output."""
    dense, stored = linear_layer(is_sparse=False), tuple(layer.weight.indices().cpu())
    with torch.no_grad():  # It may have dropped entries.
        dense.weight *= torch.zeros_like(dense.weight).index_put_(stored, torch.ones(()).double())
    dense(x).square().mean().backward()
    assert layer.weight.grad is not None and dense.weight.grad is not None
    assert_near(layer.weight.grad.values(), dense.weight.grad[dense.weight != 0])


def data_parallel(accelerators: list[torch.device]) -> str:
    if not accelerators or accelerators[0].type == "mps":
        raise Skipped("it needs a GPU")
    ids = [device.index for device in accelerators] if len(accelerators) > 1 else [0, 0]
    layer, x = linear_layer().to(accelerators[0]), draw(4 * len(ids), 20, seed=1)
    nn.DataParallel(layer, ids)(x.float()).square().mean().backward()
    assert_same_gradient(layer, x)
    return f"{len(ids)} replicas on {len(accelerators)} device(s)"


#: It gets this rank's device, and a folder that all ranks share.
RankCheck = Callable[[torch.device, Path], None]


def _backward(model: nn.Module, device: torch.device) -> torch.Tensor:
    """Take this rank's part of a batch through `model` and back, and return the whole batch."""
    x = draw(4 * dist.get_world_size(), 20, seed=1)
    model.zero_grad()
    model(
        x.chunk(dist.get_world_size())[dist.get_rank()].float().to(device)
    ).square().mean().backward()
    return x


def ddp(device: torch.device, folder: Path, drops: int = 0) -> None:
    """Each rank starts from a pattern of its own, and has to end with the gradient of rank 0's."""
    layer = linear_layer(seed=dist.get_rank()).to(device)
    layer.mask = SparseBuffer(draw(5, 5, density=0.5, seed=dist.get_rank()).float().to(device))
    model = nn.parallel.DistributedDataParallel(layer)
    for _ in range(3):
        assert_same_gradient(layer, _backward(model, device))
        set_pattern_(layer.weight, layer.weight.indices()[:, drops:])  # type: ignore[arg-type]


@functools.cache
def _mesh(kind: str) -> Any:
    return dist.device_mesh.init_device_mesh(kind, (dist.get_world_size(),))


def _sharded_layer(seed: int, device: torch.device) -> Any:
    from torch.distributed.fsdp import fully_shard  # It is slow to import.

    layer: Any = fully_shard(linear_layer(seed).to(device), mesh=_mesh(device.type))
    if torch.__version__ < "2.9":  # There, gloo sums when it is asked to average.
        layer.set_force_sum_reduction_for_comms(True)
    return layer


def _assert_is_first_layer(layer: Any, device: torch.device) -> None:
    whole, x = linear_layer(0).to(device), _backward(layer, device)
    whole.weight.grad = layer.weight.grad.full_tensor()
    assert_near(layer.weight.full_tensor().to_dense(), whole.weight.to_dense().cpu().double())
    assert_same_gradient(whole, x)


def fsdp(device: torch.device, folder: Path) -> None:
    _assert_is_first_layer(_sharded_layer(dist.get_rank(), device), device)


def checkpoint(device: torch.device, folder: Path) -> None:
    from torch.distributed import checkpoint

    checkpoint.save(_sharded_layer(0, device).state_dict(), checkpoint_id=folder / "saved")
    layer = _sharded_layer(5, device)
    checkpoint.load(layer.state_dict(), checkpoint_id=folder / "saved")
    _assert_is_first_layer(layer, device)


def one_matrix(device: torch.device, folder: Path) -> None:
    from torch.distributed.tensor import Shard, distribute_tensor

    from sparsemod.distributed import from_local

    mesh, dense, x = _mesh(device.type), draw(9, 7, density=0.4), draw(7, 3, seed=1)
    mine = dense.nonzero().t()[:, dist.get_rank() :: dist.get_world_size()]
    W: Any = nn.Parameter(from_local(mine, dense[tuple(mine)].float(), dense.shape, mesh))
    shards = distribute_tensor(x.float(), mesh, [Shard(0)]).requires_grad_()
    result = (W @ shards).full_tensor()
    result.sum().backward()
    assert_near(result, dense @ x)
    assert_near(W.grad.full_tensor().values(), x.sum(1).expand(9, 7)[dense != 0])
    assert_near(shards.grad.full_tensor(), dense.sum(0)[:, None].expand(7, 3))  # type: ignore[union-attr]


CHECKS: dict[str, RankCheck] = {
    "DDP": ddp,
    "another nnz under DDP": functools.partial(ddp, drops=3),
    "FSDP2": fsdp,
    "a distributed checkpoint": checkpoint,
    "one matrix on many ranks": one_matrix,
}
