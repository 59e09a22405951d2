"""The GCN of gcn.py on a graph that is sharded over ranks. Run it again, on any number, to resume.

torchrun --nproc-per-node 3 --master-addr 127.0.0.1 examples/sharded_gcn.py [graph.npz]
"""

import argparse
import gc
import os
import zipfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.distributed.nn  # Imported later, it would keep the group and gloo's threads alive.
import torch.nn.functional as F
from gcn import built_in_graph
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

from sparsemod.distributed import from_local

SPLITS = ("train", "val", "test")


def read_part(path, part):
    """Some edges and some features, and all labels. A large graph would have a file per rank."""
    if path is None:
        graph = built_in_graph()
        edges, x = graph.adjacency.indices(), graph.features
        return (
            edges[:, part],
            x.indices()[:, part],
            x.values()[part],
            x.shape,
            graph.labels,
            graph[3:],
        )
    with np.load(path) as file:
        arrays = {name: torch.from_numpy(file[name]) for name in file.files}
    nodes = torch.repeat_interleave(arrays["x_indptr"].diff().long())[part]
    places = torch.stack([nodes, arrays["x_indices"][part].long()])
    splits = [arrays[f"{name}_idx"].long() for name in SPLITS]
    features = places, arrays["x_data"][part].float(), arrays["x_shape"].tolist()
    return arrays["edges"][:, part].long(), *features, arrays["labels"].long(), splits


def dropout(x, salt):
    """An element's fate follows from its number, so any number of ranks takes the same steps."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    local = x.to_local()
    first = rank * -(-len(x) // ranks) * (x.numel() // len(x))
    mixed = torch.arange(local.numel(), device=local.device) + first + (salt << 40)
    for _ in range(3):
        mixed = (mixed ^ mixed >> 29) * 6364136223846793005
    kept = local * (mixed < 0).view(local.shape) * 2
    return DTensor.from_local(kept, x.device_mesh, x.placements, shape=x.shape, stride=x.stride())


class GCN(nn.Module):
    def __init__(self, adjacency, sizes, train_edges):
        super().__init__()
        self.adjacency = nn.Parameter(adjacency, requires_grad=train_edges)
        self.hidden, self.output = (
            nn.Parameter(distribute_tensor(nn.init.xavier_uniform_(each), adjacency.device_mesh))
            for each in (torch.empty(sizes[:2]), torch.empty(sizes[1:]))
        )

    def forward(self, features, epoch=None):
        weights = self.adjacency.abs()
        scale = weights.sum(dim=1).rsqrt()
        normalized = scale[:, None] * weights * scale[None, :]
        if epoch is not None:
            features = features.with_values(dropout(features.values(), 2 * epoch))
        x = (normalized @ (features @ self.hidden)).relu()
        x = x if epoch is None else dropout(x, 2 * epoch + 1)
        # The backward pass of this adds up the ranks' parts of the gradient.
        return normalized @ (x @ self.output.redistribute(placements=[Replicate()]))


def train(options, mesh):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    part = slice(rank, None, ranks)
    edges, places, counts, shape, labels, splits = read_part(options.graph, part)
    edges = torch.cat([edges, torch.arange(shape[0])[part].expand(2, -1)], dim=1)  # Self-loops.
    adjacency = from_local(edges, torch.ones(edges.shape[1]), (shape[0], shape[0]), mesh)
    features = from_local(places, counts, shape, mesh)
    features = features / features.sum(dim=1, keepdim=True).clamp(min=1)
    held = len(adjacency.values().to_local())
    print(
        f"rank {rank} read {edges.shape[1]} of {adjacency.nnz()} edges and holds {held}\n", end=""
    )

    torch.manual_seed(options.seed)
    model = GCN(adjacency, (shape[1], 16, int(labels.max()) + 1), options.train_edges)
    others = [each for each in (model.output, model.adjacency) if each.requires_grad]
    groups = [{"params": [model.hidden], "weight_decay": 5e-4}, {"params": others}]
    optimizer = torch.optim.Adam(groups, 0.01)
    # The epochs done, the lowest validation loss, and the test accuracy at that.
    progress = torch.tensor([0, torch.inf, 0], dtype=torch.float64)

    def state():
        parts = get_state_dict(model, optimizer)
        return {"model": parts[0], "optimizer": parts[1], "progress": progress}

    if complete := sorted(options.checkpoint.glob("epoch_*/.metadata")):
        dcp.load(saved := state(), checkpoint_id=complete[-1].parent)
        set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )
        if rank == 0:
            print(f"resuming after epoch {int(progress[0])} on {ranks} rank(s)")

    step = -(-len(labels) // ranks)
    mine = torch.arange(len(labels))[rank * step : (rank + 1) * step]
    labels = labels[mine].to(adjacency.device)
    shares = [torch.isin(mine, nodes).to(adjacency.device) / len(nodes) for nodes in splits]
    for epoch in range(int(progress[0]), int(progress[0]) + options.epochs):
        optimizer.zero_grad()
        losses = F.cross_entropy(model(features, epoch).to_local(), labels, reduction="none")
        (losses @ shares[0]).backward()
        optimizer.step()
        with torch.no_grad():
            logits = model(features).to_local()
        loss = F.cross_entropy(logits, labels, reduction="none") @ shares[1]
        dist.all_reduce(
            scores := torch.stack([loss, (logits.argmax(1) == labels).float() @ shares[2]])
        )
        progress[0] += 1
        if scores[0].item() < progress[1]:
            progress[1:] = scores
        if rank == 0 and (epoch + 1) % 20 == 0:
            print(f"epoch {epoch + 1}: validation loss {scores[0]:.4f}", flush=True)
    folder = options.checkpoint / f"epoch_{int(progress[0]):06}"
    dcp.save(state(), checkpoint_id=folder)
    if rank == 0:
        print(f"Test accuracy: {progress[2]:.1%}\nSaved {folder}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graph", nargs="?", help="as for gcn.py (default: a small built-in graph)")
    parser.add_argument("--checkpoint", type=Path, default="sharded_gcn")
    parser.add_argument("--epochs", type=int, default=200, help="how many more to train")
    parser.add_argument("--train-edges", action="store_true", help="learn the edge weights too")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start this with `torchrun --nproc-per-node 3`")
    if options.graph and not zipfile.is_zipfile(options.graph):
        parser.error(f"{options.graph} is no .npz file; see `gcn.py --help` for the format")
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if has_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if has_gpus else "gloo")
    mesh = init_device_mesh("cuda" if has_gpus else "cpu", (dist.get_world_size(),))
    train(options, mesh)
    dist.barrier()
    getattr(mesh, "_pg_registry", {}).clear()  # DTensor's caches keep the mesh, and it the group.
    gc.collect()  # A wrapper that outlives the group keeps its threads, which can abort the exit.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
