"""What only a device can get wrong: wide and unaligned operands, and streams."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import profile
from torch.testing import assert_close

from sparsemod import PatternMismatchError, Sparse, SparseBuffer, SparseParameter, set_pattern_
from sparsemod._patches import processes
from sparsemod.testing import _checks
from tests.helpers import assert_holds, coo, ring, scattered

LOOSE = {"rtol": 1e-3, "atol": 1e-3}


def matrix(rows, columns, density, device):
    return scattered(rows, columns, density, dtype=torch.float32).to(device)


@pytest.mark.parametrize("batch", [1_048_560, 1_048_577, 4_200_000])
def test_batch_beyond_the_grid_of_cusparse(cuda, route, batch):
    dense, x = matrix(8, 8, 0.5, cuda), torch.randn(batch, 8, device=cuda)
    assert_close(F.linear(x, Sparse(dense)), x @ dense.T, **LOOSE)


@pytest.mark.parametrize("shift", [1, 2, 3])
@pytest.mark.parametrize("width", [1, 4, 32])
def test_operands_that_start_anywhere(device, route, shift, width):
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


def test_deterministic_mode(device, route):
    W, x = Sparse(matrix(16, 20_000, 0.03, device)), torch.randn(20_000, 16, device=device)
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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_operand_of_more_elements_than_int32_counts(cuda, route, dtype):
    size, width = 1 << 21, 1040
    if torch.cuda.mem_get_info(cuda)[0] < 24 * size * width:
        pytest.skip("it needs 52 GB")
    rows = torch.arange(size, device=cuda)
    W = Sparse(
        coo(torch.stack([rows, rows.flip(0)]), torch.ones_like(rows).to(dtype), (size, size))
    )
    x = torch.randn(size, width, device=cuda, dtype=dtype)
    with profile() as profiler:
        result = W @ x
    assert all(map(torch.equal, result.split(1 << 16), (p.flip(0) for p in x.split(1 << 16)[::-1])))
    assert "aten::index_add_" not in {event.name for event in profiler.events()}


@pytest.mark.parametrize("is_deterministic", [False, True])
def test_long_row_is_summed_in_blocks(device, route, is_deterministic):
    size = 1_000_000
    indices = torch.stack([torch.zeros(size).long(), torch.arange(size)])
    W = Sparse(coo(indices, torch.full((size,), 0.1), (40, size))).to(device)
    torch.use_deterministic_algorithms(is_deterministic)
    try:
        results = (W @ torch.ones(size, 4, device=device))[0], torch.ones(4, size).to(device) @ W.T
    finally:
        torch.use_deterministic_algorithms(False)
    for result in (results[0], results[1][:, 0]):
        assert_close(result.cpu(), torch.full((4,), size / 10), rtol=1e-5, atol=0)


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
    assert (
        sorted(shapes) == [[5]] * 2 + [[6]] * 4
    )  # Values and order; pointers and columns of both.


def test_pinned_matrix_has_pinned_indices(device):
    W = Sparse(ring()).pin_memory()
    pinned = W._pattern._caches["pinned"][:2]
    assert [(len(part), part.is_pinned()) for part in pinned] == [(6, W.is_pinned())] * 2
    assert_holds(W.to(device, non_blocking=True), ring())


def test_tensor_that_was_sent_to_another_process_keeps_its_pattern(device):
    W = SparseParameter(ring().to(device))
    receive, parts = processes._reduce(W.detach())
    for tensor in (W, receive(*parts)):
        with pytest.raises(PatternMismatchError, match="shared memory"):
            set_pattern_(tensor, ring(shift=2).nonzero().T)
    assert set_pattern_(W.detach().clone(), ring(shift=2).nonzero().T).nnz() == 5


@pytest.mark.parametrize("name", CHECKS := _checks.ON_EACH_BACKEND | _checks.ON_EACH_DEVICE)
def test_self_check(device, route, name):
    try:
        assert CHECKS[name](device) is None
    except _checks.Skipped as reason:
        pytest.skip(str(reason))


def test_self_check_of_data_parallel(devices, ids):
    assert "replicas" in _checks.data_parallel(list(dict.fromkeys(devices)))
