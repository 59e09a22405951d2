"""Train a sparse layer under DistributedDataParallel. Run it again to resume.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/ddp.py
"""

import argparse
import gc
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.nn  # Imported later, it would keep the group and gloo's threads alive.
from torch import nn

from sparsemod import SparseParameter


def train(options, device):
    rank = dist.get_rank()

    torch.manual_seed(rank)  # So each rank draws a pattern of its own.
    model = nn.Linear(200, 200)
    model.weight = SparseParameter(model.weight * (torch.rand(200, 200) < 0.05))
    model.to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    drawn, start = model.weight.nnz(), 0
    if options.checkpoint.exists():
        saved = torch.load(options.checkpoint, map_location=device)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        start = saved["step"]
    ddp = nn.parallel.DistributedDataParallel(model)
    print(f"rank {rank} drew {drawn} entries and trains {model.weight.nnz()}\n", end="", flush=True)

    teacher = model.weight.with_values(torch.ones_like(model.weight.values()))
    for step in range(start, start + options.steps):
        torch.manual_seed(step * dist.get_world_size() + rank)
        x = torch.randn(32, 200).to(device)
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(ddp(x), x @ teacher.T)
        loss.backward()
        optimizer.step()
        if rank == 0 and (step + 1) % 10 == 0:
            print(f"step {step + 1}: loss {loss.item():.4f}")

    if rank == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(state | {"step": start + options.steps}, options.checkpoint)
        print(f"saved {options.checkpoint}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", type=Path, default="ddp.pt")
    parser.add_argument("--steps", type=int, default=40, help="how many more steps to take")
    options = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start this with `torchrun --nproc-per-node 2`")

    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpus else "cpu")
    dist.init_process_group("nccl" if has_gpus else "gloo", device_id=device if has_gpus else None)
    train(options, device)
    dist.barrier()
    gc.collect()  # A wrapper that outlives the group keeps its threads, which can abort the exit.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
