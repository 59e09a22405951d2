"""Stock DataParallel against the dense matrix on one device."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.parallel import comm, data_parallel, replicate
from torch.testing import assert_close

from sparsemod import (
    Sparse,
    SparseBuffer,
    SparseParameter,
    UnregisteredSparseWarning,
    register_sparse,
    set_pattern_,
)
from sparsemod.testing import reset_transfers, transfers
from tests.helpers import Layer, assert_holds, each_kind, each_matrix, holder, masked, ring

ROLES = {
    "trained": SparseParameter,
    "frozen": lambda source: SparseParameter(source, requires_grad=False),
    "buffer": SparseBuffer,
}
each_role = pytest.mark.parametrize("role", ROLES.values(), ids=ROLES)


class Product(nn.Module):
    def __init__(self, W):
        super().__init__()
        self.W = W

    def forward(self, x):
        return x @ self.W


@each_matrix
@each_role
@pytest.mark.parametrize("rows", [1, 9])
def test_outputs_and_gradients_equal_one_device(devices, ids, matrix, role, rows):
    dense = matrix()
    model, reference = Layer(role(dense)).to(devices[0]), Layer(masked(dense))
    x = torch.randn(rows, dense.shape[1], dtype=torch.float64, requires_grad=True)
    actual, expected = nn.DataParallel(model, ids)(x), reference(x)
    assert_close(actual.cpu(), expected)
    trained = [x, model.W] if model.W.requires_grad else [x]
    gradients = torch.autograd.grad(actual.square().sum(), trained, materialize_grads=True)
    wanted = torch.autograd.grad(expected.square().sum(), [x, reference.W])
    assert_close([g.cpu().to_dense() for g in gradients], wanted[: len(trained)])


@each_role
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_and_then_with(devices, ids, role, mode):
    model, x = Layer(role(ring())).to(devices[0]), torch.randn(8, 5, dtype=torch.float64)
    with mode():
        assert_close(data_parallel(model, x, ids).cpu(), Layer(ring())(x))
    data_parallel(model, x, ids).sum().backward()
    assert (model.W.grad is not None) == model.W.requires_grad


@each_kind
@each_role
@pytest.mark.parametrize("detach", [False, True])
def test_each_replica_has_its_own_copy(devices, ids, source, role, detach):
    model = holder(W=role(source()), dense=nn.Parameter(torch.ones(3))).to(devices[0])
    is_buffer = role is SparseBuffer
    (model.register_buffer if is_buffer else model.register_parameter)("tied", model.W)
    for index, replica in zip(ids, replicate(model, ids, detach), strict=True):
        assert replica.W.device.index == replica.W.indices().device.index == index
        assert replica.tied is replica.W
        assert_holds(replica.W, source())


def test_training_follows_a_new_pattern(devices, ids):
    model, reference = Layer(SparseParameter(ring())).to(devices[0]), Layer(masked(ring()))
    for _ in range(2):
        for each in (nn.DataParallel(model, ids), reference):
            optimizer = torch.optim.Adam(each.parameters(), lr=0.1)
            for step in range(3):
                optimizer.zero_grad()
                each(torch.arange(40.0).double().view(8, 5).add(step).sin()).sum().backward()
                optimizer.step()
        assert_holds(model.W, reference.W.data)
        set_pattern_(model.W, Sparse(ring(shift=2)).indices(), fill=0.5)
        set_pattern_(model.W, Sparse(ring(shift=3)).indices(), fill=0.5)
        reference.W = masked((ring(shift=3) != 0).double() / 2)


@each_role
def test_indices_cross_once(simulated, devices, ids, role):
    model = nn.DataParallel(Layer(role(ring())).to(devices[0]), ids)
    index_bytes = []
    for _ in range(3):
        reset_transfers()
        model(torch.ones(8, 5, dtype=torch.float64)).sum().backward()
        moved = transfers(include_cpu=False)
        index_bytes.append(sum(n for dtype, n in moved.items() if not dtype.is_floating_point))
    assert index_bytes == [3 * 6 * (4 + 2), 0, 0]  # Three copies of 6 pointers and 6 columns.


def test_sparse_input_is_split_and_output_joined_as_a_matrix(devices, ids):
    A, B = ring(8).requires_grad_(), ring(8, shift=3)
    parameter = SparseParameter(A.to(devices[0]))
    result = nn.DataParallel(Product(SparseBuffer(B)).to(devices[0]), ids)(parameter)
    assert_holds(result, (A @ B).detach())
    result.to_dense().square().sum().backward()
    (A @ B).square().sum().backward()
    assert_close(parameter.grad.cpu().values(), A.grad[A != 0])


def test_what_cannot_be_split_is_refused(devices, ids):
    cube = Sparse(torch.ones(4, 2, 2, device=devices[0]))
    with pytest.raises(NotImplementedError, match="splits only matrices.*to_dense"):
        nn.DataParallel(nn.Identity(), ids)(cube)
    with pytest.raises(NotImplementedError, match="values alone"):
        comm.broadcast(cube, ids)


def test_unregistered_native_tensor_warns_until_registered(devices, ids):
    model = nn.Sequential(Layer(ring().to_sparse())).to(devices[0])
    with pytest.warns(UnregisteredSparseWarning, match=r"0\.W.*register_sparse"):
        replicate(model, ids)
    x = torch.randn(8, 5, dtype=torch.float64)
    parallel = nn.DataParallel(register_sparse(model).to(devices[0]), ids)
    assert_close(parallel(x).cpu(), Layer(ring())(x))


@pytest.mark.torch_sparse
def test_sparse_tensor_of_torch_sparse_warns(devices, ids):
    from torch_sparse import SparseTensor

    foreign = SparseTensor.from_dense(ring())
    with pytest.warns(UnregisteredSparseWarning, match="adj.*SparseParameter"):
        replicate(holder(adj=foreign), ids)
    with pytest.warns(UnregisteredSparseWarning, match="among the inputs"):
        nn.DataParallel(nn.Identity(), ids).scatter((torch.ones(4), foreign), {}, ids)


@pytest.mark.torch_sparse
def test_model_of_the_torch_sparse_report(devices, ids):
    """rusty1s/pytorch_sparse#340, with `SparseParameter` added to its constructor."""
    import scipy.sparse
    import torch_sparse

    shape, count = (10_000, 20_000), 2_000_000
    row, col, value = (
        torch.randint(shape[0], (count,)),
        torch.randint(shape[1], (count,)),
        torch.randn(count),
    )

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.W = SparseParameter(
                torch_sparse.SparseTensor(row=row, col=col, value=value, sparse_sizes=shape)
            )

        def forward(self, x):
            assert self.W.storage._value.device == x.device
            return torch_sparse.matmul(self.W, x)

    model, x = Model().to(devices[0]), torch.randn(shape[1], 30)
    alone = copy.deepcopy(model)
    actual, expected = nn.DataParallel(model, ids, dim=1)(x), alone(x.to(devices[0]))
    independent = scipy.sparse.coo_array((value, (row, col)), shape) @ x.numpy()
    assert_close(actual.cpu(), torch.from_numpy(independent), atol=1e-3, rtol=0)
    (actual.sum() + expected.sum()).backward()
    assert_close(model.W.grad, alone.W.grad)
    with pytest.raises(RuntimeError, match=rf"\(10000, 20000\) and \({20_000 // len(ids)}, 30\)"):
        nn.DataParallel(model, ids)(x)
