"""Two trainers fit a SparseParameter that lives on a server, over torch.distributed.rpc."""

import os
import sys
import tempfile

import torch
from torch.distributed import autograd, rpc
from torch.distributed.optim import DistributedOptimizer

from sparsemod import Sparse, SparseParameter

NAMES = ["server", "trainer1", "trainer2"]


def train(remote_W, target, seed):
    """Fetch W and multiply here. Distributed autograd takes the gradient back to the server."""
    torch.manual_seed(seed)
    optimizer = DistributedOptimizer(torch.optim.SGD, [remote_W], lr=4.0)
    losses = []
    for _ in range(50):
        x = torch.randn(100, 32)
        with autograd.context() as context:
            loss = (remote_W.to_here() @ x - target @ x).square().mean()
            autograd.backward(context, [loss])
            optimizer.step(context)
        losses.append(loss.item())
    return losses


def serve():
    torch.manual_seed(0)
    target = Sparse(torch.randn(100, 100) * (torch.rand(100, 100) < 0.05))
    W = SparseParameter(target * 0)
    print(f"The server holds {W}")
    runs = {
        name: rpc.rpc_async(name, train, (rpc.RRef(W), target, seed))
        for seed, name in enumerate(NAMES[1:])
    }
    for name, run in runs.items():
        losses = run.wait()
        print(f"{name}: loss {losses[0]:.4f} -> {losses[-1]:.4f}")
    print(f"Largest error left in the server's W: {(W - target).abs().max().item():.1e}")


def work(rank, folder):
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{folder}/rendezvous")
    rpc.init_rpc(NAMES[rank], rank=rank, world_size=len(NAMES), rpc_backend_options=options)
    if rank == 0:
        serve()
    rpc.shutdown()


if __name__ == "__main__":
    for variable in ("GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME"):
        os.environ.setdefault(variable, "lo0" if sys.platform == "darwin" else "lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(work, (folder,), nprocs=len(NAMES))
