"""MPS takes the route of the simulated devices, which has to fit what MPS offers."""

import pytest
import torch

from sparsemod import Sparse, _kernels, _precision
from tests.devices.profiling import calls_with_dtypes
from tests.helpers import assert_like_dense, ring, scattered

OPERATIONS = {
    "product": lambda W, x: W @ x,
    "max of terms": lambda W, x: _kernels.reduce_matmul(W._pattern, W.values(), x, "max"),
    "max": lambda W, x: W.max(1),
    "argmin": lambda W, x: W.argmin(0),
    "amax": lambda W, x: W.amax(1),
    "count_nonzero": lambda W, x: W.count_nonzero(1),
    "topk": lambda W, x: W.topk(2),
    "softmax": lambda W, x: torch.sparse.softmax(W, 1),
    "square": lambda W, x: W @ W,
    "max of a graph": lambda W, x: Sparse.from_dense(x).max(1),
    "mean of a graph": lambda W, x: Sparse.from_dense(x).mean(1),
    "sample_adj": lambda W, x: W.sample_adj(torch.arange(3), 2),
}


@pytest.mark.parametrize("source", [ring, lambda: scattered(200, 200, 0.02)], ids=["ring", "large"])
@pytest.mark.parametrize("name", OPERATIONS)
def test_no_scatter_reduces_int64(device, simulated, name, source):
    W = Sparse(source().float()).to(device)
    calls = calls_with_dtypes(lambda: OPERATIONS[name](W, W.to_dense()))
    scatters = "aten::scatter_reduce", "aten::scatter_add", "aten::index_add"
    assert calls and not [c for c in calls if c[0].startswith(scatters) and c[1][0] == "long int"]


@pytest.mark.parametrize(
    "operation", [lambda W: W @ W, lambda W: W @ W.to_dense(), lambda W: W.sum(1)]
)
def test_no_index_add_gets_complex_numbers(device, simulated, operation):
    dense = (ring() + 1j * ring(shift=2)).cfloat().to(device)
    calls = calls_with_dtypes(lambda: operation(Sparse(dense)))
    assert {dtypes[0] for name, dtypes in calls if "index_add" in name} <= {"float", "double"}
    assert_like_dense(operation, dense)


def test_its_autocast_is_noticed_and_kept_out_of_the_kernels():
    torch.set_autocast_enabled("mps", True)
    try:
        assert _precision.is_any_autocast()
        with torch._C._DisableAutocast():
            assert not torch.is_autocast_enabled("mps")
    finally:
        torch.set_autocast_enabled("mps", False)
