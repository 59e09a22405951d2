"""RigL (Evci et al., 2020) on two DDP ranks: drop the smallest weights, grow the most wanted."""

import argparse
import gc
import math
import os
import sys
import tempfile

import digits
import matplotlib.pyplot as plt
import torch
import torch.distributed as dist
import torch.distributed.nn  # Imported later, it would keep the group and gloo's threads alive.
from torch import nn

import sparsemod

RANKS = 2


def draw(before, after, path):
    figure, axes = plt.subplots(1, 2, figsize=(9, 6), layout="constrained")
    for ax, title, W in zip(axes, ("before", "after"), (before, after), strict=True):
        sparsemod.spy(W, ax).set(xlabel="pixel", ylabel="unit")
        ax.set_title(f"First layer {title}: {ax.get_title()}", fontsize=10)
    figure.savefig(path)


def train(rank, options):
    (images, labels), test = digits.load()
    torch.manual_seed(rank)
    model = digits.network(128)
    for layer in (model[0], model[2]):
        nn.init.normal_(layer.weight, std=math.sqrt(2 / (0.1 * layer.in_features)))
        layer.weight = sparsemod.SparseParameter(
            layer.weight * (torch.rand_like(layer.weight) < 0.1)
        )
    ddp = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(ddp.parameters(), lr=3e-3)
    before, last_rewiring = model[0].weight.detach().clone(), 0.75 * options.steps

    for step in range(1, options.steps + 1):
        batch = torch.randint(len(images), (64,))

        def loss(batch=batch):
            return nn.functional.cross_entropy(ddp(images[batch]), labels[batch])

        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        if step % 25 == 0 and step < last_rewiring:
            share = 0.15 * (1 + math.cos(math.pi * step / last_rewiring))
            sparsemod.rewire_(ddp, share, closure=loss, optimizer=optimizer)

    patterns = [None] * RANKS
    dist.all_gather_object(patterns, [model[at].weight.indices().tolist() for at in (0, 2)])
    if rank == 0:
        moved = (before.index_of(model[0].weight.indices()) < 0).float().mean()
        print(f"Test accuracy at 90% sparsity: {digits.accuracy(model, *test):.1%}")
        print(f"Entries of the first layer that moved: {moved:.0%}")
        print(f"Patterns identical on both ranks: {patterns[0] == patterns[-1]}")
        draw(before, model[0].weight, options.picture)
        print(f"Saved {options.picture}")


def work(rank, folder, options):
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=RANKS)
    torch.set_num_threads(1)
    train(rank, options)
    dist.barrier()
    gc.collect()  # A wrapper that outlives the group keeps its threads, which can abort the exit.
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--picture", default="rigl.png")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(work, (folder, parser.parse_args()), nprocs=RANKS)
