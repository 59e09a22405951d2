"""A short use of each piece of PyTorch that has wraps, for `drift`."""

import copy
import functools
import importlib
import itertools
import os
import sys
import tempfile

import torch
import torch._dynamo
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from sparsemod import SparseBuffer, SparseParameter
from tests.helpers import Layer, densify, holder, ring

X = torch.arange(25.0, dtype=torch.float64).sin().view(5, 5)


def parameter(sparse, matrix=None):
    return (SparseParameter if sparse else nn.Parameter)(ring() if matrix is None else matrix)


def join_group():
    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)


def join_rpc():
    rpc = importlib.import_module("torch.distributed.rpc")
    if not rpc.api._is_current_rpc_agent_set():
        file = os.path.join(tempfile.mkdtemp(dir=sys.argv[1]), "rpc")
        options = rpc.TensorPipeRpcBackendOptions(
            init_method=f"file://{file}", num_worker_threads=4
        )
        rpc.init_rpc("self", rank=0, world_size=1, rpc_backend_options=options)
    return rpc


def loss(W, x):
    return (W @ x).sin().sum()


def state_dicts(sparse):
    model = Layer(parameter(sparse, ring(shift=2)))
    model.load_state_dict(Layer(parameter(sparse)).state_dict())
    yield lambda: model.W, ring()


def optimizers(sparse):
    W = parameter(sparse)
    optimizer = torch.optim.SGD([W], 1.0)
    optimizer.load_state_dict(optimizer.state_dict())
    yield lambda: W, ring()
    for kind in (torch.optim.Adagrad, torch.optim.Adafactor):
        yield functools.partial(resumed, sparse, kind), resumed(False, kind) * (ring() != 0)


def resumed(sparse, kind):
    W = parameter(sparse)
    W, optimizer = copy.deepcopy((W, kind([W])))
    W.grad = ring()
    optimizer.step()
    return W


def registration(sparse):
    buffer = holder(W=(SparseBuffer if sparse else nn.Buffer)(ring().float())).double().W
    yield lambda: buffer.add_(1) * (ring() != 0), ring() + (ring() != 0)


def module_hooks(sparse):
    module, seen = nn.Identity(), []
    module.register_full_backward_hook(lambda _, of_inputs, of_outputs: seen.extend(of_outputs))
    yield lambda: (module(parameter(sparse)) * ring()).sum().backward() or seen[0], ring()


def zero_redundancy(sparse, overlap=False):
    join_group()
    module = importlib.import_module("torch.distributed.optim")
    # PyTorch keeps the hook from "gloo", on which several ranks can hang. This is one rank.
    group = dist.new_group(backend="cpu:gloo")
    model = Weighted(parameter(sparse, 5 * ring()))
    ddp = nn.parallel.DistributedDataParallel(model, process_group=group)
    options = {"overlap_with_ddp" if overlap else "parameters_as_bucket_view": True}
    zero = module.ZeroRedundancyOptimizer(
        ddp.parameters(), torch.optim.SGD, group, lr=1.0, **options
    )
    if overlap:
        hooks = importlib.import_module("torch.distributed.algorithms.ddp_comm_hooks.ddp_zero_hook")
        average = dist.algorithms.ddp_comm_hooks.default_hooks.allreduce_hook
        ddp.register_comm_hook(group, hooks.hook_with_zero_step_interleaved(average, ddp, zero))
    for _ in range(4):  # In DDP's hook, the first two passes only prepare.
        zero.zero_grad() if not overlap else ddp.zero_grad()
        ddp(ring()).backward()
        overlap or zero.step()
    yield lambda: ddp.module.W, ring() * (3 if overlap else 1)


def overlapped_optimizer(sparse):
    join_group()
    ddp = nn.parallel.DistributedDataParallel(Weighted(parameter(sparse, 5 * ring())))
    ddp._register_fused_optim(torch.optim.Adam, 1.0)
    expected = 5 * ring() - ring().sign()
    yield lambda: ddp(ring()).backward() or ddp.module.W, expected


def model_averaging(sparse):
    join_group()
    module = importlib.import_module("torch.distributed.algorithms.model_averaging.utils")
    model = Layer(parameter(sparse))
    yield lambda: module.average_parameters(model.parameters(), None) or model.W, ring()


class Weighted(Layer):
    def forward(self, x):
        return (self.W * x).sum() + 0 * self.bias.sum()


def initializers(sparse):
    W = nn.init.trunc_normal_(parameter(sparse), a=1, b=2)
    yield lambda: densify(W) >= 1, ring() != 0 if sparse else torch.ones(5, 5, dtype=torch.bool)


def transforms(sparse):
    W = parameter(sparse)
    gradient = torch.cos(ring() @ X) @ X.T
    yield lambda: torch.func.grad(loss)(W, X), gradient * (ring() != 0) if sparse else gradient
    yield lambda: torch.func.functional_call(Layer(W), {"W": W}, (X,)), Layer(ring())(X)
    yield lambda: torch.vmap(torch.mv, (None, 0))(W, X), X @ ring().T
    yield lambda: torch.vmap(torch.mul, (None, 0))(W, X[0]), ring() * X[0, :, None, None]
    yield lambda: torch.func.jacrev(loss, 1)(W, X), ring().T @ torch.cos(ring() @ X)
    yield lambda: torch.vmap(torch.sum)(W), ring().sum(1)


def custom_functions(sparse):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, W):
            return W @ X

        @staticmethod
        def backward(ctx, gradient):
            return gradient @ X.T

    W = parameter(sparse)
    Product.apply(W).backward(X)
    yield lambda: W.grad, X @ X.T * (ring() != 0) if sparse else X @ X.T


def torchscript(sparse):
    unit = torch.jit.CompilationUnit("def product(W, x):\n    return W @ x\n")
    yield lambda: unit.product(parameter(sparse), X), ring() @ X
    if hasattr(torch.jit, "script"):
        yield lambda: torch.jit.script(Layer(parameter(sparse)))(X), Layer(ring())(X)
        yield lambda: torch.jit.script(loss)(parameter(sparse), X), loss(ring(), X)


def export(sparse):
    yield lambda: torch.export.export(Layer(parameter(sparse)), (X,)).module()(X), Layer(ring())(X)


def compiler(sparse):
    function = torch.compile(lambda W: torch.sparse.mm(W, X) + W.dim(), backend="eager")
    yield lambda: function(parameter(sparse)), ring() @ X + 2


def data_parallel(sparse):
    model = nn.DataParallel(Layer(parameter(sparse)).to("sim:0"))
    yield lambda: model(X).cpu(), Layer(ring())(X)
    yield lambda: nn.DataParallel(nn.Identity())(parameter(sparse).to("sim:0")).cpu(), ring()


def ddp(sparse):
    join_group()
    model = Layer(parameter(sparse))
    model.mask = (SparseBuffer if sparse else nn.Buffer)(ring())
    yield lambda: nn.parallel.DistributedDataParallel(model)(X), Layer(ring())(X)


def fsdp(sparse):
    join_group()
    module, cpu = importlib.import_module("torch.distributed.fsdp"), torch.device("cpu")
    mesh = dist.device_mesh.init_device_mesh("cpu", (1,))
    expected = Layer(ring())(X)
    yield lambda: module.fully_shard(Layer(parameter(sparse)), mesh=mesh)(X), expected
    yield (
        lambda: module.FullyShardedDataParallel(Layer(parameter(sparse)), device_id=cpu)(X),
        expected,
    )


def distributed_checkpoints(sparse):
    module = importlib.import_module("torch.distributed.checkpoint.state_dict")
    model = Layer(parameter(sparse, ring(shift=2)))
    module.set_model_state_dict(model, module.get_model_state_dict(Layer(parameter(sparse))))
    yield lambda: model.W, ring()


def loading_checkpoints(sparse):
    module, folder = (
        importlib.import_module("torch.distributed.checkpoint"),
        tempfile.mkdtemp(dir=sys.argv[1]),
    )
    model = Layer(parameter(sparse, ring(shift=2) + ring(shift=3)))
    module.save(Layer(parameter(sparse)).state_dict(), checkpoint_id=folder)
    yield lambda: module.load(model.state_dict(), checkpoint_id=folder) or model.W, ring()


def tensor_parallel(sparse):
    join_group()
    module, layer = (
        importlib.import_module("torch.distributed.tensor.parallel"),
        nn.Linear(5, 5, bias=False),
    )
    layer.weight, mesh = parameter(sparse), dist.device_mesh.init_device_mesh("cpu", (1,))
    yield lambda: module.parallelize_module(layer, mesh, module.ColwiseParallel())(X), X @ ring().T


def remote_calls(sparse):
    rpc = join_rpc()
    W = parameter(sparse).detach()
    yield lambda: rpc.rpc_sync("self", loss, (W, X)), loss(ring(), X)
    yield lambda: rpc.rpc_sync("self", torch.matmul, (W, X)), ring() @ X
    yield lambda: rpc.remote("self", torch.matmul, (W, X)).to_here(), ring() @ X
    yield lambda: rpc.RRef(W).local_value(), ring()
    if hasattr(torch.jit, "script"):
        yield lambda: rpc.rpc_sync("self", torch.jit.script(loss), (W, X)), loss(ring(), X)


def distributed_optimizer(sparse):
    rpc = join_rpc()
    module, W = importlib.import_module("torch.distributed.optim"), parameter(sparse)
    optimizer = module.DistributedOptimizer(torch.optim.SGD, [rpc.RRef(W)], lr=1.0)
    with dist.autograd.context() as context:
        dist.autograd.backward(context, [(W * ring()).sum()])
        optimizer.step(context)
    yield lambda: W, torch.zeros_like(X)


def freezing(sparse):
    model = Layer(parameter(sparse))
    with torch.no_grad(), importlib.import_module("torch._inductor.config").patch(freezing=True):
        yield lambda: torch.compile(model, backend="eager")(X), Layer(ring())(X)


def saved_tensors(sparse):
    def gradient(use_reentrant):
        x, W = X.clone().requires_grad_(), parameter(sparse)
        checkpoint(loss, W, x, use_reentrant=use_reentrant).backward(
            inputs=None if use_reentrant else [x, W]
        )
        return x.grad

    for use_reentrant in (False, True):
        yield functools.partial(gradient, use_reentrant), ring().T @ torch.cos(ring() @ X)


def gradcheck(sparse):
    yield (
        lambda: torch.tensor(torch.autograd.gradcheck(loss, (parameter(sparse), X))),
        torch.tensor(True),
    )


def collectives(sparse):
    join_group()
    W = parameter(sparse).detach()
    yield lambda: dist._broadcast_coalesced(dist.group.WORLD, [W], 1024, 0) or W, ring()


def dtensor(sparse):
    join_group()
    module, mesh = (
        importlib.import_module("torch.distributed.tensor"),
        dist.device_mesh.init_device_mesh("cpu", (1,)),
    )
    yield (
        lambda: module.DTensor.from_local(parameter(sparse), mesh).sum(0).to_local(),
        ring().sum(0),
    )


def chained(*uses):
    return lambda sparse: itertools.chain.from_iterable(use(sparse) for use in uses)


overlapped_zero = functools.partial(zero_redundancy, overlap=True)  # Before 2.13, it needs NCCL.

USES = {
    "Inputs of torch.compile": freezing,
    "Activation checkpointing": saved_tensors,
    "gradcheck": gradcheck,
    "Collectives": collectives,
    "DTensor": dtensor,
    "State dicts": state_dicts,
    "Optimizers": optimizers,
    "Parameters and buffers": registration,
    "ZeRO": chained(zero_redundancy, *[overlapped_zero] * (torch.__version__ >= "2.13")),
    "Model averaging": model_averaging,
    "nn.init": initializers,
    "torch.func": transforms,
    "Custom autograd functions": chained(custom_functions, saved_tensors),
    "Backward hooks of modules": module_hooks,
    "TorchScript": torchscript,
    "torch.export": export,
    "torch.compile": compiler,
    "DataParallel": data_parallel,
    "DistributedDataParallel": chained(ddp, overlapped_optimizer),
    "FSDP": fsdp,
    "Distributed checkpoints": distributed_checkpoints,
    "Loading distributed checkpoints": loading_checkpoints,
    "Tensor parallelism": tensor_parallel,
    "RPC": remote_calls,
    "DistributedOptimizer": distributed_optimizer,
    "torch.compile for any nnz": compiler,
}
