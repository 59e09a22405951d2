"""PyG's loaders that sample neighbors, for which it would need pyg-lib or torch-sparse."""

from __future__ import annotations

import functools
import importlib
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsemod._errors import PatternMismatchError, unsupported
from sparsemod._extensions.pyg_layers import view_of
from sparsemod._pattern.caches import lasting
from sparsemod._pattern.indices import check_range, expand_pointers, index_dtype
from sparsemod._pattern.neighbors import Block, Graph, draw
from sparsemod._tensor import Sparse
from sparsemod._torch_sparse import sources
from sparsemod._torch_sparse.views import unviewed

# A type of edge as PyG names it, and the types of node. A homogeneous graph has one, unnamed.
Relation = tuple[Any, Any, Any]
_UNNAMED: Relation = (None, None, None)


def _matrices(data: Any) -> list[Sparse]:
    found = (store.get("adj_t") for store in getattr(data, "edge_stores", ()))
    return [each for each in found if isinstance(each, Sparse)]


def has_matrices(arguments: Sequence[Any]) -> bool:
    return bool(_matrices(arguments[1]))


def construct_sampler(original: Any, sampler: Any, data: Any, *args: Any, **kwargs: Any) -> None:
    """Lets `NeighborLoader` and `LinkNeighborLoader` draw with our kernels, whatever else is
    installed."""
    for matrix in _matrices(data):
        sources.require_distinct(matrix, "NeighborLoader")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Using '.*' without a 'pyg-lib'")
        original(sampler, data, *args, **kwargs)
    if getattr(sampler, "sample_direction", "forward") != "forward":
        way_out = "Sample forward on `adj_t.t()`, or pass an `edge_index`."
        raise unsupported("NeighborSampler", "cannot follow an `adj_t` backward", way_out)
    if not sampler.is_temporal and sampler.edge_weight is None:  # Only pyg-lib draws by those.
        digests = [(matrix, matrix._pattern.digest()) for matrix in _matrices(data)]
        sampler._sample = functools.partial(_sample, sampler, _graphs(sampler), digests)


def _graphs(sampler: Any) -> dict[Relation, Graph]:
    sizes = sampler.num_nodes
    if not sampler.is_hetero:
        return {_UNNAMED: _checked(sampler.colptr, sampler.row, sizes, sizes)}
    return {
        kind: _checked(
            sampler.colptr_dict[key], sampler.row_dict[key], sizes[kind[-1]], sizes[kind[0]]
        )
        for kind, key in sampler.to_rel_type.items()
    }


def _checked(pointers: Tensor, columns: Tensor, height: int, width: int) -> Graph:
    """Copies, for kernels to trust. Other types of edge may have come as a raw `edge_index`."""
    expand_pointers(pointers, len(pointers) - 1, len(columns))
    check_range(columns, width, f"the {width} source nodes of a graph")
    # A matrix whose sizes were inferred has no rows for the last nodes if they have no edges.
    pointers = F.pad(pointers, (0, max(0, height + 1 - len(pointers))), value=len(columns))
    dtype = index_dtype(width, len(columns))
    pointers, columns = (
        torch.empty(len(each), dtype=dtype, device="cpu").copy_(each)
        for each in (pointers, columns)
    )
    return Graph(pointers, columns, (len(pointers) - 1, width))


class _Drawn(NamedTuple):
    nodes: dict[Any, Tensor]
    node_counts: dict[Any, list[int]]  # The seeds, and those that each hop has added.
    edges: dict[Relation, list[Tensor]]  # For each hop: the targets, the sources and the entries.


def _sample(
    sampler: Any,
    graphs: Mapping[Relation, Graph],
    digests: Sequence[tuple[Sparse, bytes]],
    seed: Any,
    seed_time: Any = None,
    **kwargs: Any,
) -> Any:
    """Stands in for PyG's method. The edges come in the order of the batch's `values()`."""
    if any(matrix._pattern.digest() != digest for matrix, digest in digests):
        raise PatternMismatchError(
            "A graph has taken another pattern since its loader was made, so the edges that this "
            "draws are no longer its own. Make a new loader."
        )
    if sampler.is_hetero:
        limits, sizes = sampler.num_neighbors.get_values([*graphs]), sampler.num_nodes
    else:
        limits = {_UNNAMED: sampler.num_neighbors.get_values()}
        seed, sizes = {None: seed}, {None: sampler.num_nodes}
    stride = max(1, *sizes.values()) if sampler.disjoint else None
    is_induced = sampler.subgraph_type.value == "induced"
    with lasting():
        seeds = _seeds(seed, sizes, stride)
        nodes, node_counts, edges = _hops(graphs, seeds, limits, sampler.replace, stride)
        for kind in graphs if is_induced else ():
            among = nodes[kind[-1]], nodes[kind[0]]
            edges[kind] = [_edges(draw(graphs[kind], *among, is_closed=True, stride=stride), 0)]
        joined = {kind: torch.cat([_no_edges(), *hops], dim=1) for kind, hops in edges.items()}

    fields: dict[str, dict[Any, Any]] = {
        name: {kind: each[at] for kind, each in joined.items()}
        for at, name in enumerate(("col", "row", "edge"))
    }
    fields["node"] = {kind: each % stride if stride else each for kind, each in nodes.items()}
    if stride:
        fields["batch"] = {kind: each // stride for kind, each in nodes.items()}
    if not is_induced:
        fields["num_sampled_nodes"] = node_counts
        fields["num_sampled_edges"] = {k: [e.shape[1] for e in hops] for k, hops in edges.items()}
    outputs = importlib.import_module("torch_geometric.sampler")
    if sampler.is_hetero:
        return outputs.HeteroSamplerOutput(**fields)
    return outputs.SamplerOutput(**{name: each.popitem()[1] for name, each in fields.items()})


def _seeds(
    given: Mapping[Any, Tensor], sizes: Mapping[Any, int], stride: int | None
) -> dict[Any, Tensor]:
    """The first nodes of each type. With a `stride`, each is in a copy of the graph of its own."""
    seeds = {kind: torch.empty(0, dtype=torch.int64, device="cpu") for kind in sizes}
    first = 0
    for kind, nodes in given.items():
        seeds[kind] = nodes = nodes.to("cpu", torch.int64, copy=True)
        check_range(nodes, sizes[kind], f"the {sizes[kind]} nodes that a loader can start from")
        if stride:
            nodes += torch.arange(first, first := first + len(nodes), device="cpu") * stride
    return seeds


def _hops(
    graphs: Mapping[Relation, Graph],
    nodes: dict[Any, Tensor],
    limits: Mapping[Relation, Sequence[int]],
    replace: bool,
    stride: int | None,
) -> _Drawn:
    """In each hop, the nodes that the one before has added draw their neighbors."""
    counts = {kind: [len(each)] for kind, each in nodes.items()}
    edges: dict[Relation, list[Tensor]] = {kind: [] for kind in graphs}
    for hop in range(max(map(len, limits.values()))):
        before = dict(nodes)
        for kind, graph in graphs.items():
            source, _, target = kind
            first = len(before[target]) - counts[target][-1]
            targets, limit = before[target][first:], limits[kind][hop]
            block = draw(graph, targets, nodes[source], limit, replace=replace, stride=stride)
            nodes[source] = block.nodes
            edges[kind].append(_edges(block, first))
        for name, each in nodes.items():
            counts[name].append(len(each) - len(before[name]))
    return _Drawn(nodes, counts, edges)


def _edges(block: Block, first_target: int) -> Tensor:
    edges = torch.cat([block.indices(), block.entries[None]])
    edges[0] += first_target
    return edges


def _no_edges() -> Tensor:
    return torch.empty(3, 0, dtype=torch.int64, device="cpu")


def has_matrix(arguments: Sequence[Any]) -> bool:
    return isinstance(arguments[1], Sparse)


def construct_loader(
    original: Any, loader: Any, edge_index: Sparse, *args: Any, **kwargs: Any
) -> None:
    """Gives the older `NeighborSampler` a sparse `adj_t`, which it would take for a list of
    edges."""
    if edge_index.requires_grad and kwargs.get("num_workers"):
        raise RuntimeError(
            "`NeighborSampler` got workers and a sparse tensor that requires gradients, but "
            "autograd does not cross processes. Give it `W.detach()`, or pass `num_workers=0`."
        )
    sources.require_distinct(edge_index, "NeighborSampler")
    graph, is_matrix = edge_index, edge_index._source is None
    if is_matrix:  # The results of a view are views only for a graph.
        graph = Sparse(edge_index)
        graph._source = sources.Source()
    original(loader, view_of(graph), *args, **kwargs)
    loader.edge_index, loader.adj_t = unviewed((loader.edge_index, loader.adj_t))
    if is_matrix:
        loader.edge_index._source = loader.adj_t._source = None
    if loader.return_e_id and sources.form_of(edge_index) == sources.EDGE_INDEX:
        # PyG leaves the numbers of the edges in a block without values, where they would weigh.
        loader.__val__ = loader.edge_index.values()
