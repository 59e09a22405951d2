"""The two-layer graph convolutional network of Kipf and Welling, with edge weights that can train.

The .npz file holds `edges` (2 x E), node features as CSR (`x_data`, `x_indices`, `x_indptr`,
`x_shape`), `labels`, and the node numbers `train_idx`, `val_idx` and `test_idx`.
"""

import argparse
import sys
import zipfile
from typing import NamedTuple

import numpy as np
import scipy.sparse
import torch
import torch.nn.functional as F
from torch import nn
from tqdm import tqdm

from sparsemod import Sparse, SparseParameter


class Graph(NamedTuple):
    adjacency: Sparse
    features: Sparse
    labels: torch.Tensor
    train: torch.Tensor
    validation: torch.Tensor
    test: torch.Tensor


class GCN(nn.Module):
    def __init__(self, graph, train_edges):
        super().__init__()
        self.adjacency = SparseParameter(graph.adjacency.set_diag(), requires_grad=train_edges)
        self.hidden = nn.Linear(graph.features.shape[1], 16, bias=False)
        self.output = nn.Linear(16, int(graph.labels.max()) + 1, bias=False)
        for layer in (self.hidden, self.output):
            nn.init.xavier_uniform_(layer.weight)

    def forward(self, features):
        weights = self.adjacency.abs()
        scale = weights.sum(dim=1).rsqrt()
        normalized = scale[:, None] * weights * scale[None, :]
        x = normalized @ self.hidden(F.dropout(features, 0.5, self.training))
        return normalized @ self.output(F.dropout(x.relu(), 0.5, self.training))


def read_graph(path):
    with np.load(path) as file:
        labels, edges = torch.from_numpy(file["labels"]).long(), file["edges"]
        ones, shape = np.ones(edges.shape[1]), (len(labels), len(labels))
        adjacency = scipy.sparse.coo_array((ones, tuple(edges)), shape)
        parts = file["x_data"], file["x_indices"], file["x_indptr"]
        features = scipy.sparse.csr_array(parts, tuple(file["x_shape"]))
        splits = [torch.from_numpy(file[f"{name}_idx"]).long() for name in ("train", "val", "test")]
    return Graph(Sparse(adjacency).float(), Sparse(features).float(), labels, *splits)


def built_in_graph():
    """Four communities, whose nodes prefer each other and a quarter of the features."""
    torch.manual_seed(0)
    labels = torch.arange(400) % 4
    links = (torch.rand(400, 400) < 0.002 + 0.04 * (labels[:, None] == labels)).triu(1)
    features = torch.rand(400, 100) < 0.05 + 0.07 * (labels[:, None] == torch.arange(100) % 4)
    splits = torch.arange(400).split([40, 80, 280])
    return Graph(Sparse(links | links.T).float(), Sparse(features).float(), labels, *splits)


def run(graph, train_edges, epochs, progress):
    """The model, and its test accuracy at the epoch with the lowest validation loss."""
    features = graph.features / graph.features.sum(dim=1, keepdim=True).clamp(min=1)
    model = GCN(graph, train_edges)
    decayed = {"params": model.hidden.parameters(), "weight_decay": 5e-4}
    optimizer = torch.optim.Adam(
        [decayed, {"params": [model.output.weight, model.adjacency]}], 0.01
    )
    history = []
    for _ in range(epochs):
        optimizer.zero_grad()
        F.cross_entropy(model.train()(features)[graph.train], graph.labels[graph.train]).backward()
        optimizer.step()
        with torch.no_grad():
            logits = model.eval()(features)
        loss = F.cross_entropy(logits[graph.validation], graph.labels[graph.validation])
        is_right = logits.argmax(dim=1) == graph.labels
        history.append((loss.item(), is_right[graph.test].float().mean().item()))
        progress.update()
    return model, min(history)[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graph", nargs="?", help="an .npz file (default: a small built-in graph)")
    parser.add_argument("--train-edges", action="store_true", help="learn the edge weights too")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--epochs", type=int, default=200)
    options = parser.parse_args()
    if min(options.seeds, options.epochs) < 1:
        parser.error("--seeds and --epochs must be at least 1")
    try:
        graph = read_graph(options.graph) if options.graph else built_in_graph()
    except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
        sys.exit(f"Cannot read {options.graph}: {error}\nSee --help for the format.")

    accuracies = []
    with tqdm(total=options.seeds * options.epochs, unit="epoch") as progress:
        for seed in range(options.seeds):
            torch.manual_seed(seed)
            model, accuracy = run(graph, options.train_edges, options.epochs, progress)
            accuracies.append(100 * accuracy)
            progress.set_postfix(accuracy=f"{accuracy:.1%}")
    moved = (model.adjacency - graph.adjacency.set_diag()).abs().max()
    print(f"{model.adjacency}\nEdge weights moved by up to {moved.item():.3f}")
    print(
        f"Test accuracy over {options.seeds} seeds: "
        f"{np.mean(accuracies):.1f}% (standard deviation {np.std(accuracies):.1f})"
    )


if __name__ == "__main__":
    main()
