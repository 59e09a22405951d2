"""The route for CUDA, run on CPU tensors. It shows what cuSPARSE would be given, and no more."""

import pytest
import torch
from torch.profiler import profile
from torch.utils._python_dispatch import TorchDispatchMode

from sparsemod import SparseParameter, _kernels, _native
from sparsemod._kernels import backends
from sparsemod._kernels.portable import csr, cusparse, gather, panels
from tests.kernels.oracle import at_entries, dense, draw, ring, scattered

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def cuda_route(monkeypatch):
    monkeypatch.setattr(_native, "library", None)
    monkeypatch.setitem(panels.PREFERRED, "cpu", cusparse)
    monkeypatch.setattr(panels, "_is_cpu_vector", lambda x, extent: False)


class Calls(TorchDispatchMode):
    """Collects the dense arrays that reach the routines behind which cuSPARSE would be."""

    def __init__(self):
        super().__init__()
        self.arrays = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in (aten.addmm, aten.addmv, aten.sparse_sampled_addmm):
            for arg in args:
                self.arrays += [arg.values(), arg.col_indices()] if arg.is_sparse_csr else [arg]
        return func(*args, **(kwargs or {}))


def shifted(*shape):
    return draw(torch.Size(shape).numel() + 1)[1:].view(shape)


@pytest.mark.parametrize("width", [1, 2, 7, 20])
@pytest.mark.parametrize("pattern", [ring(), scattered(7, 5), scattered(1, 5, 0.8)])
def test_arrays_are_aligned_and_narrow_enough(monkeypatch, pattern, width):
    monkeypatch.setattr(cusparse, "MOST_COLUMNS", 8)
    values, x, grad = shifted(pattern.nnz), shifted(5, width), shifted(pattern.shape[0], width)
    with Calls() as calls:
        result = backends.product(pattern, values, x, -2, False)
        gradients = backends.gradients(pattern, values, x, grad, -2, False)
    matrix = dense(pattern, values)
    expected = matrix @ x, at_entries(pattern, grad @ x.T), matrix.T @ grad
    torch.testing.assert_close((result, *gradients), expected)
    assert len(calls.arrays) >= 12
    assert all(array.data_ptr() % 16 == 0 for array in calls.arrays)
    assert all(max(array.shape) <= 8 for array in calls.arrays if array.dim() == 2)


def test_deterministic_mode_avoids_it():
    assert panels.routines_for(ring(), draw(5, 3), 3) is cusparse
    torch.use_deterministic_algorithms(True)
    try:
        assert panels.routines_for(ring(), draw(5, 3), 3) is gather
        values, x = draw(5), draw(5, 3)
        torch.testing.assert_close(_kernels.matmul(ring(), values, x), dense(ring(), values) @ x)
    finally:
        torch.use_deterministic_algorithms(False)


def test_operands_that_int32_cannot_count_go_in_runs_of_columns(monkeypatch):
    for module in (csr, cusparse):
        monkeypatch.setattr(module, "INT32_MAX", 30)
    pattern = scattered(7, 5)
    values, x = draw(pattern.nnz), draw(5, 20)
    with Calls() as calls:
        result = backends.product(pattern, values, x, -2, False)
    torch.testing.assert_close(result, dense(pattern, values) @ x)
    assert calls.arrays and all(array.numel() < 30 for array in calls.arrays)


def test_every_operator_stays_out_of_cuda_graphs():
    names = [n for n in torch._C._dispatch_get_all_op_names() if n.startswith("sparsemod::")]
    assert len(names) >= 7
    for name in names:
        assert torch.Tag.cudagraph_unsafe in torch._library.utils.lookup_op(name).tags, name


@pytest.mark.skipif(torch.__version__ < "2.13", reason="its compiler breaks at sparse tensors")
def test_indices_are_a_static_input_of_a_compiled_graph():
    """Any other input is copied under mode="reduce-overhead", and would miss its pattern."""
    from torch._dynamo.backends.common import aot_autograd

    def note(graph, inputs):
        static = torch._guards.TracingContext.get().fw_metadata.static_input_indices
        dtypes.extend(inputs[at].dtype for at in static)
        return graph

    dtypes, W = [], SparseParameter(torch.eye(3)).detach()
    torch.compiler.reset()
    torch.compile(torch.matmul, backend=aot_autograd(fw_compiler=note))(W, draw(3, 2))
    assert torch.uint8 in dtypes  # The packed pattern.


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
def test_weight_decay_is_one_call_for_all_parameters(kind):
    parameters = [SparseParameter(torch.eye(3)), *(torch.nn.Parameter(draw(3)) for _ in range(9))]
    for parameter in parameters:
        parameter.grad = 2 * parameter.detach()
    with profile() as profiler:
        kind(parameters, lr=0.1, weight_decay=0.1, foreach=True).step()
    steps = [each for each in profiler.events() if each.name.startswith("Optimizer.step")]
    names = [child.name for child in steps[0].cpu_children]
    assert names.count("aten::_foreach_add") == 1 and "aten::add" not in names
