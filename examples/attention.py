"""A two-layer graph transformer: multi-head attention along the edges of a graph.

Each layer is PyG's `TransformerConv` without its skip connection, on a graph with self-loops. With
--compare, the same model also trains in PyG, from the same weights and on the same sparse features.
See gcn.py for the format of the .npz file.
"""

import argparse
import importlib.util
import sys
import time
import zipfile

import numpy as np
import torch
import torch.nn.functional as F
from gcn import built_in_graph, read_graph
from torch import nn
from tqdm import tqdm


class Attention(nn.Module):
    def __init__(self, inputs, width, heads, dropout):
        super().__init__()
        self.heads, self.width, self.dropout = heads, width, dropout
        self.lin_query = nn.Linear(inputs, heads * width)
        self.lin_key = nn.Linear(inputs, heads * width)
        self.lin_value = nn.Linear(inputs, heads * width)

    def forward(self, x, mask):
        """Node i attends to the nodes j for which the sparse `mask[i, j]` is true."""
        q, k, v = (
            project(x).view(-1, self.heads, self.width).transpose(0, 1)
            for project in (self.lin_query, self.lin_key, self.lin_value)
        )
        dropout = self.dropout if self.training else 0.0
        return F.scaled_dot_product_attention(q, k, v, mask, dropout).transpose(0, 1).flatten(1)


def pyg_attention(inputs, width, heads, dropout):
    from torch_geometric.nn import TransformerConv

    return TransformerConv(inputs, width, heads, dropout=dropout, root_weight=False)


class Network(nn.Module):
    def __init__(self, layer, graph, dropout=0.6):
        super().__init__()
        self.dropout = dropout
        self.hidden = layer(graph.features.shape[1], 8, 8, dropout)
        self.output = layer(8 * 8, int(graph.labels.max()) + 1, 1, dropout)

    def forward(self, x, edges):
        x = F.elu(self.hidden(F.dropout(x, self.dropout, self.training), edges))
        return self.output(F.dropout(x, self.dropout, self.training), edges)


def train(model, edges, graph, epochs, progress):
    """The test accuracy at the epoch with the lowest validation loss, and seconds per epoch."""
    features = graph.features / graph.features.sum(dim=1, keepdim=True).clamp(min=1)
    optimizer = torch.optim.Adam(model.parameters(), 0.005, weight_decay=5e-4)
    history, seconds = [], []
    for _ in range(epochs):
        start = time.perf_counter()
        optimizer.zero_grad()
        logits = model.train()(features, edges)
        F.cross_entropy(logits[graph.train], graph.labels[graph.train]).backward()
        optimizer.step()
        with torch.no_grad():
            logits = model.eval()(features, edges)
        seconds.append(time.perf_counter() - start)
        loss = F.cross_entropy(logits[graph.validation], graph.labels[graph.validation])
        is_right = logits.argmax(dim=1) == graph.labels
        history.append((loss.item(), is_right[graph.test].float().mean().item()))
        progress.update()
    return min(history)[1], np.median(seconds)


def contestants(graph, compare):
    """Each system's model, and the graph in the form that it takes."""
    model, adjacency = Network(Attention, graph), graph.adjacency.set_diag().bool()
    systems = {"sparsemod": (model, adjacency)}
    if compare:
        twin = Network(pyg_attention, graph)
        twin.load_state_dict(twin.state_dict() | model.state_dict())
        systems["PyG"] = twin, adjacency.indices().flip(0)  # PyG lists the sources first.
    return systems


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graph", nargs="?", help="an .npz file (default: a small built-in graph)")
    parser.add_argument("--compare", action="store_true", help="train the model in PyG too")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--epochs", type=int, default=200)
    options = parser.parse_args()
    if min(options.seeds, options.epochs) < 1:
        parser.error("--seeds and --epochs must be at least 1")
    if options.compare and not importlib.util.find_spec("torch_geometric"):
        parser.error("--compare needs PyG: pip install torch_geometric")
    try:
        graph = read_graph(options.graph) if options.graph else built_in_graph()
    except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
        sys.exit(f"Cannot read {options.graph}: {error}\nSee gcn.py --help for the format.")

    results = {}
    total = options.seeds * options.epochs * (2 if options.compare else 1)
    with tqdm(total=total, unit="epoch") as progress:
        for seed in range(options.seeds):
            torch.manual_seed(seed)
            for name, (model, edges) in contestants(graph, options.compare).items():
                torch.manual_seed(seed)
                outcome = train(model, edges, graph, options.epochs, progress)
                results.setdefault(name, []).append(outcome)
    for name, outcomes in results.items():
        accuracies, seconds = np.array(outcomes).T
        print(
            f"{name}: test accuracy {accuracies.mean():.1%} over {options.seeds} seeds (standard "
            f"deviation {100 * accuracies.std():.1f}), epoch {1000 * np.median(seconds):.1f} ms"
        )


if __name__ == "__main__":
    main()
