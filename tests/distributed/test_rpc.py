"""RPC over TensorPipe. Worker w0 drives, and w1 and w2 serve."""

import contextlib
import copyreg
import gc
import io
import pickle
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.multiprocessing import reductions
from torch.testing import assert_close

from sparsemod import PatternMismatchError, Sparse, SparseBuffer, SparseParameter
from tests.distributed.launch import on_ranks
from tests.distributed.test_ddp import Bags, assert_trains_alike, batch
from tests.helpers import Layer, assert_holds, coo, cube, masked, ring, scattered, vector_valued

rpc = pytest.importorskip("torch.distributed.rpc")
if not rpc.is_available():
    pytest.skip("this PyTorch has no RPC", allow_module_level=True)
from torch.distributed import autograd  # noqa: E402
from torch.distributed.rpc import api  # noqa: E402
from torch.distributed.rpc.internal import _InternalRPCPickler  # noqa: E402

driver = on_ranks(3, with_rpc=True, driver_only=True)

ROUTES = {
    "sync": rpc.rpc_sync,
    "async": lambda *args, **kwargs: rpc.rpc_async(*args, **kwargs).wait(),
    "remote": lambda *args, **kwargs: rpc.remote(*args, **kwargs).to_here(),
}
each_route = pytest.mark.parametrize("route", ROUTES)
X = batch(0, 5)


def echo(*args, **kwargs):
    return args, kwargs


def product(W, x):
    return W @ x


def relay(W, x, *workers):
    return rpc.rpc_sync(workers[0], relay, (W * 2, x, *workers[1:])) if workers else W @ x


def fetch_product(rref, x):
    return rref.to_here() @ x


def undispatched_sum(W):
    with torch._C.DisableTorchFunction():
        return W.sum(0)


@each_route
@driver
def test_tensor_that_arrives_has_the_tripwire(route):
    call, W = ROUTES[route], SparseParameter(ring())
    for context in (contextlib.nullcontext, autograd.context):
        with context():
            with pytest.raises(RuntimeError, match="values alone"):
                call("w1", undispatched_sum, (W,))
            with pytest.raises(NotImplementedError, match="values alone"):
                undispatched_sum(call("w1", echo, (W,))[0][0])


def run_module(module, x):
    assert isinstance(module.W, SparseParameter) and module.W.is_leaf and module.W.requires_grad
    assert isinstance(module.mask, SparseBuffer)
    assert [name for name, _ in module.named_parameters()] == ["W", "bias"]
    return module, module(x)


def new_layer():
    return Layer(SparseParameter(ring()))


def parameter_rrefs(rref):
    return [rpc.RRef(parameter) for parameter in rref.local_value().parameters()]


def load(rref, state):
    rref.local_value().load_state_dict(state)


@each_route
@pytest.mark.parametrize("to", ["w0", "w1"])
@driver
def test_tensors_arrive_whole(route, to):
    uncoalesced = coo([[1, 0, 1], [2, 0, 2]], [1.0, 2.0, 3.0], (3, 3))
    empty, huge = torch.zeros(3, 0), coo([[7], [2**40]], [1.0], (9, 2**41))
    for source in (ring(), ring(dtype=torch.int64), cube(), vector_valued(), uncoalesced, empty):
        tensor = Sparse(source)
        (alone, nested), named = ROUTES[route](to, echo, (tensor, {"a": [tensor]}), {"b": tensor})
        for each in (alone, nested["a"][0], named["b"]):
            assert_holds(each, source)
            assert each.dtype == source.dtype
    assert ROUTES[route](to, echo, (Sparse(huge),))[0][0].indices().tolist() == [[7], [2**40]]


@each_route
@driver
def test_module_arrives_with_its_roles(route):
    model = new_layer()
    model.mask = SparseBuffer(scattered())
    returned, output = ROUTES[route]("w1", run_module, (model, X))
    assert_close(output, Layer(masked(ring()))(X))
    assert isinstance(returned.W, nn.Parameter)
    assert_holds(returned.mask, scattered())


@driver
def test_rrefs_and_nested_calls():
    W = Sparse(ring())
    for rref in (rpc.RRef(W), rpc.remote("w1", Sparse, (ring(),))):
        assert_close(rpc.rpc_sync("w2", fetch_product, (rref, X.T)), ring() @ X.T)
        assert_holds(rref.to_here(), ring())
        assert_close(rref.rpc_sync().to_dense(), ring())
    assert rpc.RRef(W).local_value() is W
    assert_close(relay(W, X.T, "w1", "w2", "w0"), 8 * ring() @ X.T)


@driver
def test_remote_module():
    from torch.distributed.nn import RemoteModule

    module = RemoteModule("w1/cpu", Layer, (SparseParameter(ring()),))
    assert_close(module(X), Layer(masked(ring()))(X))
    assert_holds(module.remote_parameters()[0].to_here(), ring())


@driver
def test_many_calls_at_once():
    sources = [scattered(5, 5, seed=seed % 30) for seed in range(300)]
    futures = [rpc.rpc_async("w1", product, (Sparse(source), X.T)) for source in sources]
    for source, future in zip(sources, futures, strict=True):
        assert_close(future.wait(), source @ X.T)


@on_ranks(2, with_rpc=True, driver_only=True, fresh=True)
def test_worker_that_has_not_imported_sparsemod():
    assert not rpc.rpc_sync("w1", eval, ("'sparsemod' in __import__('sys').modules",))
    futures = [rpc.rpc_async("w1", torch.matmul, (Sparse(ring()), X.T)) for _ in range(20)]
    for future in futures:
        assert_close(future.wait(), ring() @ X.T)


@each_route
@driver
def test_builtins_see_matrices(route):
    A, B, call = ring(), ring(shift=2), ROUTES[route]
    assert_holds(call("w1", torch.add, (Sparse(A), Sparse(B)), {"alpha": 2}), A + 2 * B)
    assert_holds(call("w1", torch.mul, (Sparse(A), 3)), 3 * A)
    assert_close(call("w1", torch.matmul, (Sparse(A), X[0])), A @ X[0])
    assert_close(call("w1", torch.matmul, (X[0],), {"other": Sparse(A)}), X[0] @ A)
    with pytest.raises(NotImplementedError, match="cumsum"):
        call("w1", torch.cumsum, (Sparse(A), 0))


@each_route
@driver
def test_torchscript_target_is_refused(route):
    scripted = torch.jit.CompilationUnit("def product(W, x):\n    return W @ x\n").product
    with pytest.raises(NotImplementedError, match="TorchScript.*Python function"):
        ROUTES[route]("w1", scripted, (Sparse(ring()), X[0]))


@pytest.mark.parametrize("trains", [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize("way", ["hops", "builtin", "rref", "result"])
@driver
def test_distributed_autograd_equals_local(way, trains):
    W, dense = SparseParameter(ring(), trains[0]), ring().requires_grad_()
    x, reference = X.T.clone().requires_grad_(trains[1]), X.T.clone().requires_grad_()
    (4 * dense @ reference).sin().sum().backward()
    outputs = {
        "hops": lambda: relay(W, x, "w1", "w2"),
        "builtin": lambda: 4 * rpc.rpc_sync("w1", torch.matmul, (W, x)),
        "rref": lambda: 4 * rpc.rpc_sync("w1", fetch_product, (rpc.RRef(W), x)),
        "result": lambda: rpc.remote("w1", torch.mul, (W, 4)).to_here() @ x,
    }
    with autograd.context() as context:
        loss = outputs[way]().sin().sum()
        for passes in (1, 2):
            autograd.backward(context, [loss], retain_graph=True)
            gradients = autograd.get_gradients(context)
            assert len(gradients) == sum(trains)
            if trains[0]:
                assert_close(gradients[W].values(), passes * dense.grad[ring() != 0])
            if trains[1]:
                assert_close(gradients[x], passes * reference.grad)


OPTIONS = {"SGD": {"momentum": 0.9}, "Adagrad": {"initial_accumulator_value": 0.5}}


@pytest.mark.parametrize("name", ["SGD", "Adam", "Adagrad", "NAdam", "Adafactor"])
@driver
def test_distributed_optimizer(name):
    from torch.distributed.optim import DistributedOptimizer

    kind, options = getattr(torch.optim, name), OPTIONS.get(name, {})
    remote, reference = rpc.remote("w1", new_layer), Layer(masked(ring()))
    parameters = rpc.rpc_sync("w1", parameter_rrefs, (remote,))
    optimizer = DistributedOptimizer(kind, parameters, lr=0.1, **options)
    local = kind(reference.parameters(), lr=0.1, **options)

    def remote_step():
        rpc.rpc_sync("w1", gc.collect)  # The optimizer there must outlive this.
        with autograd.context() as context:
            autograd.backward(context, [remote.rpc_sync().forward(X).square().sum()])
            optimizer.step(context)

    for _ in range(3):
        remote_step()
        local.zero_grad()
        reference(X).square().sum().backward()
        local.step()
    assert_holds(parameters[0].to_here(), reference.W.data)
    rpc.rpc_sync("w1", load, (remote, Layer(SparseParameter(ring(shift=2))).state_dict()))
    with pytest.raises((PatternMismatchError, RuntimeError), match="another sparsity pattern"):
        remote_step()


@driver
def test_values_and_indices_travel_in_the_tensor_table():
    W = SparseParameter(scattered(100, 100))
    payload, tensors = _InternalRPCPickler().serialize(W)
    assert len(payload) < 1000
    parts = W.values(), *W._pattern.tensors()
    assert {t.data_ptr() for t in tensors} == {t.data_ptr() for t in parts}
    assert all(type(t) is torch.Tensor for t in tensors)


class SharedMemoryPickler(_InternalRPCPickler):
    """Sends every storage as a handle to shared memory."""

    def __init__(self):
        super().__init__()
        self._dispatch_table = copyreg.dispatch_table.copy()
        for kind in (torch.TypedStorage, *torch._storage_classes):
            self._dispatch_table[kind] = reductions.reduce_storage
        self._dispatch_table[torch.TypedStorage] = reductions.reduce_typed_storage
        self._dispatch_table[torch.Tensor] = reductions.reduce_tensor
        self._dispatch_table[nn.Parameter] = reductions.reduce_tensor


class PlainPickler(_InternalRPCPickler):
    """Knows nothing of the tensor table."""

    def serialize(self, obj):
        pickle.dump(obj, file := io.BytesIO())
        return file.getvalue(), []


def double_in_place(W):
    W.detach().mul_(2)
    return W.detach().to_dense().tolist()


@pytest.mark.skipif(sys.platform != "linux", reason="needs both sharing strategies")
@pytest.mark.parametrize("strategy", ["file_descriptor", "file_system"])
@pytest.mark.parametrize("pickler", [SharedMemoryPickler, PlainPickler])
@driver
def test_pickler_of_a_user(pickler, strategy):
    torch.multiprocessing.set_sharing_strategy(strategy)
    W, changed = SparseParameter(ring()), 2 * ring()
    with api._use_rpc_pickler(pickler()):
        assert rpc.rpc_sync("w1", double_in_place, (W,)) == changed.tolist()
    assert_holds(W, changed if pickler is SharedMemoryPickler else ring())


_buckets = {}


@rpc.functions.async_execution
def average_on_server(key, gradient):
    future, gradients = _buckets.setdefault(key, (torch.futures.Future(), []))
    gradients.append(gradient)
    if len(gradients) == 3 and _buckets.pop(key, None):
        future.set_result(sum(gradients[1:], gradients[0]) / 3)
    return future


@on_ranks(3, with_rpc=True)
def test_communication_hook_to_a_parameter_server():
    def hook(state, bucket):
        state.append(None)
        return rpc.rpc_async("w0", average_on_server, (len(state), bucket.buffer()))

    ddp = nn.parallel.DistributedDataParallel(
        Bags(SparseParameter(ring(shift=1 + dist.get_rank())))
    )
    ddp.register_comm_hook([], hook)
    assert_trains_alike(ddp, reference := Bags(masked(ring())))
    assert_close(ddp.module.bags.weight, reference.bags.weight)


@driver
def test_gradient_flows_back_through_a_row():
    W = SparseParameter(ring())
    with autograd.context() as context:
        (row,), _ = rpc.rpc_sync("w1", echo, (W[2],))
        autograd.backward(context, [row.sum()])
        assert autograd.get_gradients(context)[W].values().tolist() == [0, 0, 1, 0, 0]


@driver
def test_container_that_holds_itself():
    loop = {"W": Sparse(ring())}
    loop["loop"] = loop
    assert rpc.RRef(loop).local_value() is loop
