"""Moving between devices, and computing on them."""

import copy
import gc
import io
import warnings
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from sparsemod import DeviceMismatchWarning, Sparse, SparseBuffer, SparseParameter
from tests.helpers import (
    Layer,
    assert_holds,
    assert_like_dense,
    densify,
    each_kind,
    each_matrix,
    holder,
    ring,
    scattered,
)

OPERATIONS = {
    "matmul": lambda W, x: W @ x.T,
    "reflected": lambda W, x: x @ W.T,
    "linear": lambda W, x: nn.functional.linear(x, W),
    "mv": lambda W, x: torch.mv(W, x[0]),
    "addmm": lambda W, x: torch.addmm(x[0, 0], W, x.T),
    "multiply": lambda W, x: W * x,
    "add": lambda W, x: x + W,
}
each_operation = pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)


@each_kind
def test_module_to_moves_indices_too(devices, source):
    model = holder(W=SparseParameter(source()), B=SparseBuffer(source()))
    W = model.W
    for device in (devices[1], devices[2], torch.device("cpu")):
        model.to(device, torch.float32)
        assert model.W is W and list(dict(model.named_buffers())) == ["B"]
        for tensor in (W, model.B, copy.deepcopy(W)):
            assert tensor.device == tensor.indices().device == device
            assert_holds(tensor, source())
        assert {part.device for part in model.state_dict().values()} == {device}


def test_cpu_frees_the_copies_on_devices(devices):
    model = Layer(SparseParameter(ring())).to(devices[0])
    model(torch.ones(2, 5, dtype=torch.float64, device=devices[0]))
    patterns = model.W._pattern, model.W._pattern.replica(devices[1])
    copies = [weakref.ref(pattern.encoding.data) for pattern in patterns]
    gc.disable()
    try:
        del patterns
        model.cpu()
        assert not any(copy() is not None for copy in copies)
    finally:
        gc.enable()


def test_pin_memory():
    pinned = Sparse(ring()).pin_memory()
    assert pinned.is_pinned() == ring().pin_memory().is_pinned()
    assert_holds(pinned, ring())


@pytest.mark.parametrize("whole_model", [False, True])
def test_map_location(devices, whole_model):
    model = holder(W=SparseParameter(ring())).to(devices[1])
    torch.save(model if whole_model else model.state_dict(), file := io.BytesIO())
    for device in (torch.device("cpu"), devices[2]):
        loaded = torch.load(io.BytesIO(file.getvalue()), device, weights_only=not whole_model)
        if not whole_model:
            state, loaded = loaded, holder(W=SparseParameter(torch.eye(5).double()))
            loaded.load_state_dict(state, assign=True)
        assert loaded.W.device == loaded.W.indices().device == device
        assert_holds(loaded.W, ring())


@each_matrix
@each_operation
def test_operation_on_a_device(devices, matrix, operation):
    dense = matrix().to(devices[1])
    assert_like_dense(operation, dense, torch.randn_like(dense))


@pytest.mark.parametrize(
    "operation",
    [
        lambda W: W.sum(1),
        lambda W: W.amax(0),
        lambda W: W[[3, 0]],
        lambda W: W[:, 1:4].relu(),
        lambda W: W @ W.t(),
        lambda W: torch.cat([W, W * 2]),
        lambda W: W + W.t(),
    ],
)
def test_structure_on_a_device(devices, operation):
    assert_like_dense(operation, ring().to(devices[1]))


@each_operation
@pytest.mark.parametrize("sparse_on_cpu", [False, True])
def test_mismatch_warns_once_and_is_right(devices, operation, sparse_on_cpu):
    here, there = ("cpu", devices[1]) if sparse_on_cpu else (devices[1], "cpu")
    W, dense = SparseParameter(ring().to(here)), ring().requires_grad_()
    x = scattered(5, 5, density=2)
    with pytest.warns(DeviceMismatchWarning) as caught:
        actual = operation(W, x.to(there))
    (warning,) = caught
    assert all(part in str(warning.message) for part in (str(here), str(there), ".to("))
    assert warning.filename == __file__
    assert actual.device == torch.device(there)
    expected = operation(dense, x)
    assert_close(densify(actual).cpu(), expected)
    (densify(actual).sum().cpu() + expected.sum()).backward()
    assert_close(W.grad.values(), dense.grad[ring() != 0].to(here))


def test_mismatch_can_be_made_an_error(devices):
    with warnings.catch_warnings(), pytest.raises(DeviceMismatchWarning):
        warnings.simplefilter("error", DeviceMismatchWarning)
        Sparse(ring()) @ ring().to(devices[0])


@pytest.mark.torch_sparse
@pytest.mark.parametrize("reduce", ["sum", "mean", "min", "max"])
def test_mismatch_through_torch_sparse(devices, reduce):
    import torch_sparse

    x = torch.randn(7, 3, dtype=torch.float64)
    with pytest.warns(DeviceMismatchWarning) as caught:
        actual = torch_sparse.matmul(SparseParameter(scattered()), x.to(devices[1]), reduce)
    assert [warning.filename for warning in caught] == [__file__]
    expected = torch_sparse.matmul(torch_sparse.SparseTensor.from_dense(scattered()), x, reduce)
    assert_close(actual, expected.to(devices[1]))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="simulated devices cast nothing")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(devices, dtype):
    dense, x = ring().float().to(devices[0]), torch.randn(5, 3, device=devices[0])
    with torch.autocast("cuda", dtype):
        assert_close(SparseParameter(dense) @ x, dense @ x)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="NCCL needs a GPU")
def test_ddp_over_nccl(devices, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = nn.parallel.DistributedDataParallel(Layer(SparseParameter(ring())).to(devices[0]))
        x, reference = torch.randn(3, 5, dtype=torch.float64), Layer(nn.Parameter(ring()))
        (model(x.to(devices[0])).sum().cpu() + reference(x).sum()).backward()
        assert_close(model.module.W.grad.cpu().values(), reference.W.grad[ring() != 0])
    finally:
        dist.destroy_process_group()
