"""What only a device can get wrong: wide and unaligned operands, streams and CUDA graphs."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import profile
from torch.testing import assert_close

from sparsemod import PatternMismatchError, Sparse, SparseBuffer, SparseParameter, set_pattern_
from sparsemod._patches import processes
from sparsemod.testing import _checks
from tests.helpers import assert_holds, ring, scattered

LOOSE = {"rtol": 1e-3, "atol": 1e-3}


@pytest.fixture
def device(devices):
    return devices[0]


@pytest.fixture
def cuda(device):
    if device.type != "cuda":
        pytest.skip("it needs a GPU")
    return device


def matrix(rows, columns, density, device):
    return scattered(rows, columns, density, dtype=torch.float32).to(device)


@pytest.mark.parametrize("batch", [1_048_560, 1_048_577, 4_200_000])
def test_batch_beyond_the_grid_of_cusparse(cuda, batch):
    dense, x = matrix(8, 8, 0.5, cuda), torch.randn(batch, 8, device=cuda)
    assert_close(F.linear(x, Sparse(dense)), x @ dense.T, **LOOSE)


@pytest.mark.parametrize("shift", [1, 2, 3])
@pytest.mark.parametrize("width", [1, 4, 32])
def test_operands_that_start_anywhere(device, shift, width):
    dense = matrix(64, 64, 0.2, device)
    W = Sparse(dense)
    values = F.pad(W.values(), (shift, 0))[shift:].requires_grad_()
    x = torch.randn(64 * width + shift, device=device)[shift:].view(64, width)
    result = W.with_values(values) @ x
    result.backward(x)
    assert_close((result, values.grad), (dense @ x, (x @ x.T)[dense != 0]), **LOOSE)


def test_layer_with_one_output(device):
    dense, x = matrix(1, 64, 0.5, device), torch.randn(7, 64, device=device, requires_grad=True)
    F.linear(x, SparseParameter(dense)).backward(gradient := torch.randn(7, 1, device=device))
    assert_close(x.grad, gradient @ dense, **LOOSE)


def test_deterministic_mode(device):
    W, x = Sparse(matrix(16, 20_000, 0.3, device)), torch.randn(20_000, 16, device=device)
    torch.use_deterministic_algorithms(True)
    try:
        first, *others = (W @ x for _ in range(5))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(map(first.equal, others))


@pytest.mark.parametrize("is_argument", [False, True])
def test_compiled_with_cuda_graphs(cuda, is_argument):
    dense, x, layer = matrix(64, 64, 0.1, cuda), torch.randn(8, 64, device=cuda), nn.Module()
    layer.W = SparseBuffer(dense)
    function = F.linear if is_argument else lambda x, _: F.linear(x, layer.W)
    compiled, W = torch.compile(function, mode="reduce-overhead"), Sparse(dense)
    for _ in range(4):
        assert_close(compiled(x, W), x @ dense.T, **LOOSE)


def test_capture_after_a_warm_up(cuda):
    dense, x = matrix(64, 64, 0.1, cuda), torch.randn(64, 8, device=cuda)
    W, graph = Sparse(dense), torch.cuda.CUDAGraph()
    W @ x
    with torch.cuda.graph(graph):
        result = W @ x
    x.mul_(2)
    graph.replay()
    assert_close(result, dense @ x, **LOOSE)


def test_prefetched_matrix_outlives_its_last_use(cuda):
    side, x = torch.cuda.Stream(), torch.randn(512, 32, device=cuda)
    dense = matrix(512, 512, 0.02, "cpu")
    with torch.cuda.stream(side):
        W = Sparse(dense).pin_memory().to(cuda, non_blocking=True)
    torch.cuda.current_stream().wait_stream(side)
    W.record_stream(torch.cuda.current_stream())
    W @ x
    torch.cuda._sleep(500_000_000)
    result = W @ x
    del W
    with torch.cuda.stream(side):
        Sparse(dense.roll(1, 1)).to(cuda)  # It would get the memory that was not recorded.
    assert_close(result, dense.to(cuda) @ x, **LOOSE)


def test_record_stream_covers_the_pattern(device):
    W = Sparse(ring()).to(device, non_blocking=True)
    W.t()
    with profile(record_shapes=True) as profiler:
        W.record_stream(torch.accelerator.current_stream(device))
    shapes = [e.input_shapes[0] for e in profiler.events() if e.name == "aten::record_stream"]
    assert sorted(shapes) == [[2, 5], [2, 5], [5], [5]]  # Values and order, indices of both.


def test_pinned_matrix_has_pinned_indices(device):
    W = Sparse(ring()).pin_memory()
    indices = W._pattern.tensors()[-1]
    assert indices.shape == (2, 5) and indices.is_pinned() == W.is_pinned()
    assert_holds(W.to(device, non_blocking=True), ring())


def test_tensor_that_was_sent_to_another_process_keeps_its_pattern(device):
    W = SparseParameter(ring().to(device))
    receive, parts = processes._reduce(W.detach())
    for tensor in (W, receive(*parts)):
        with pytest.raises(PatternMismatchError, match="shared memory"):
            set_pattern_(tensor, ring(shift=2).nonzero().T)
    assert set_pattern_(W.detach().clone(), ring(shift=2).nonzero().T).nnz() == 5


@pytest.mark.parametrize("name", _checks.ON_EACH_DEVICE)
def test_self_check(device, name):
    assert _checks.ON_EACH_DEVICE[name](device) is None


def test_self_check_of_data_parallel(devices, ids):
    assert "replicas" in _checks.data_parallel(list(dict.fromkeys(devices)))
