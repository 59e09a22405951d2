"""PyTorch Geometric: how its layers come to `pyg_layers`, its functions, and its `Data`.

It takes a matrix for a CSR tensor, and most of that works as it is. But it rebuilds a matrix with
``torch.sparse_csr_tensor``, which consults no subclass, and whose backward pass is dense.
"""

from __future__ import annotations

import copy
import dataclasses
import importlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from sparsemod._errors import unsupported
from sparsemod._extensions import pyg_layers, pyg_samplers, pyg_utils, torch_sparse
from sparsemod._extensions.pyg_guard import is_graph
from sparsemod._extensions.pyg_layers import beside, edge_list, has_graph, view_of
from sparsemod._ops.operands import colocate
from sparsemod._patches import patch
from sparsemod._patches.processes import refuse_history_in_worker
from sparsemod._pattern import formats
from sparsemod._tensor import Sparse
from sparsemod._tensor.sparse import wrap_result
from sparsemod._tensor.tracing import uncompiled
from sparsemod._torch_sparse import sources
from sparsemod._torch_sparse.sources import EDGE_INDEX, form_of
from sparsemod._torch_sparse.views import View, unviewed

OLDEST = "2.7"  # Before it, `Data` fails when it asks whether a sparse `adj_t` belongs to nodes.

_LOOPS = "torch_geometric.utils.loop"
_LAYER = "torch_geometric.nn.conv.message_passing:MessagePassing"


class _PyG(patch.Feature):
    """On a version that we cannot serve, each wrap whose target is there refuses instead.

    Without them, PyG would take two rows of a matrix for a list of edges.
    """

    def _find_missing(self) -> list[str]:
        return super()._find_missing() or [f"torch_geometric>={OLDEST}"] * (_version() < OLDEST)

    def _refusals(self) -> list[patch.Wrap]:
        layers = patch.Wrap(f"{_LAYER}._call_impl", self._refuse, patch.has_sparse_leaves)
        others = (wrap for wrap in self.wraps if wrap.when is not patch.always)
        return [layers, *(dataclasses.replace(wrap, wrapper=self._refuse) for wrap in others)]

    def refusal(self, cause: str | None = None) -> NotImplementedError:
        cause = cause or f"`{(self.missing or [''])[0]}` is missing"
        return NotImplementedError(
            f"PyG {_version()} cannot take sparse tensors, since {cause}. Use PyG {OLDEST} or "
            "later and the newest sparsemod, or pass `adj_t.indices().flip(0)` as `edge_index` "
            "and `adj_t.values()` as its weights."
        )


def _version() -> TorchVersion:
    return TorchVersion(importlib.import_module("torch_geometric").__version__)


feature = _PyG("PyG", "torch_geometric")
_loops: Any = None  # The module `_LOOPS`. The compiler cannot trace an import.


def _adapt(kind: type) -> None:
    for owner in kind.__mro__[: kind.__mro__.index(torch.nn.Module)]:
        for name in pyg_layers.ENTRIES:
            if patch.is_unwrapped(vars(owner).get(name)):
                caller = pyg_layers.caller_of(vars(owner)[name], name)
                patch.wrap_method(owner, name, patch.Wrap(name, caller, has_graph), feature)


@feature.wrap(f"{_LAYER}._set_jittable_templates", patch.always)
def adapt_layer(original: Any, layer: Any, /, *args: Any, **kwargs: Any) -> None:
    """Wraps `forward`, `propagate` and `edge_updater` in each class of layer, as PyG generates
    them, so that they get a graph in the form that it was made from. So do the functions of
    `torch_geometric.utils`, of pooling and of `to_hetero_with_bases` that take an `edge_index`, and
    five methods of `Data` that read one."""
    original(layer, *args, **kwargs)
    _adapt(type(layer))


@feature.setup
def _prepare() -> None:
    global _loops
    _loops = importlib.import_module(_LOOPS)
    pyg_layers.prepare_views()
    layers = importlib.import_module("torch_geometric.nn")
    kinds = [layers.MessagePassing]
    for kind in kinds:  # Layers that exist already will not come to `adapt_layer`.
        kinds += kind.__subclasses__()
    for kind in (*kinds, layers.DirGNNConv, layers.models.basic_gnn.BasicGNN):
        _adapt(kind)
    pyg_utils.wrap_all(feature)
    typing = importlib.import_module("torch_geometric.typing")
    if not typing.WITH_TORCH_SPARSE:
        for name in ("fill_diag", "masked_select_nnz", "matmul", "mul", "set_diag", "sum"):
            patch.supply(typing.torch_sparse, name, _filled_in(name, typing.torch_sparse))


def _filled_in(name: str, placeholders: type) -> Any:
    """In place of one of the functions that only raise, where torch-sparse is not installed."""
    placeholder = getattr(placeholders, name)

    def function(src: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(src, (Sparse, View)):
            return placeholder(src, *args, **kwargs)
        if name == "matmul":
            return torch_sparse.matmul(src, *args, **kwargs)
        return getattr(src, name)(*args, **kwargs)

    function.__prepare_scriptable__ = lambda: placeholder  # type: ignore[attr-defined]
    return staticmethod(function)


def _has_tensor_graph(arguments: Sequence[Any]) -> bool:
    return any(map(is_graph, arguments))


def _on_list(original: Any, graph: Sparse, per_edge: Any, *args: Any, **kwargs: Any) -> Any:
    """A function of ``(edge_index, edge_attr, ...)``, for a graph from an `EdgeIndex`."""
    if per_edge is not None:
        pyg_layers.check_order(original.__name__, graph, "edge_attr")
    edges, values = edge_list(graph)
    return original(edges, values if per_edge is None else per_edge, *args, **kwargs)


def _refuse_edge_attr(name: str, edge_attr: Tensor | None) -> None:
    if edge_attr is not None:
        raise ValueError(
            f"PyG's `{name}` takes no `edge_attr` or `edge_weight` beside a sparse tensor, whose "
            "values stand for them. Pass `adj_t.with_values(edge_attr)` alone."
        )


def _new_loops(graph: Sparse, fill_value: Any) -> Tensor:
    """PyG's own reading of `fill_value`: a number, a tensor or a reduction over each row."""
    if isinstance(fill_value, str):
        sources.require_distinct(graph, f"fill_value={fill_value!r}")
    indices = graph.indices() if isinstance(fill_value, str) else None
    count = min(graph.size(0), graph.size(1))
    return _loops.compute_loop_attr(indices, graph.values(), count, True, fill_value)  # type: ignore[no-any-return]


@uncompiled
@feature.wrap("torch_geometric.nn.conv.gcn_conv:gcn_norm", has_graph)
def gcn_norm(
    original: Any,
    edge_index: Any,
    edge_weight: Tensor | None = None,
    num_nodes: int | None = None,
    improved: bool = False,
    add_self_loops: bool = True,
    flow: str = "source_to_target",
    dtype: torch.dtype | None = None,
) -> Any:
    """Gives what it gives for the source of a graph: the matrix alone for a `SparseTensor`, and a
    list of edges with weights for an `EdgeIndex`. Refuses weights that it would drop."""
    graph, options = unviewed(edge_index), (improved, add_self_loops, flow, dtype)
    if form_of(edge_index) == EDGE_INDEX:
        return _on_list(original, graph, edge_weight, num_nodes or max(graph.shape[:2]), *options)
    if edge_weight is not None:
        raise beside("gcn_norm", "edge_weight")
    result = pyg_layers.normalized(graph, improved, add_self_loops, dtype)
    if graph is not edge_index:
        return view_of(result)
    return result if form_of(graph) else (result, None)


@uncompiled
@feature.wrap(f"{_LOOPS}:add_self_loops", _has_tensor_graph)
def add_self_loops(
    original: Any,
    edge_index: Sparse,
    edge_attr: Tensor | None = None,
    fill_value: Any = None,
    num_nodes: Any = None,
) -> Any:
    """Gives a `Sparse`, whose pattern is built once, in place of a native CSR tensor."""
    if form_of(edge_index) == EDGE_INDEX:
        num_nodes = num_nodes or max(edge_index.shape[:2])
        return _on_list(original, edge_index, edge_attr, fill_value, num_nodes)
    _refuse_edge_attr("add_self_loops", edge_attr)
    graph, loops = edge_index.with_values(edge_index.values()), _new_loops(edge_index, fill_value)
    present = pyg_layers.loops_or(graph, torch.zeros_like(loops))
    return graph.set_diag(present + loops), None


@uncompiled
@feature.wrap(f"{_LOOPS}:add_remaining_self_loops", _has_tensor_graph)
def add_remaining_self_loops(
    original: Any,
    edge_index: Sparse,
    edge_attr: Tensor | None = None,
    fill_value: Any = None,
    num_nodes: Any = None,
) -> Any:
    """Takes a sparse tensor as a matrix, where PyG would read two of its rows as indices."""
    if form_of(edge_index) == EDGE_INDEX:
        num_nodes = num_nodes or max(edge_index.shape[:2])
        return _on_list(original, edge_index, edge_attr, fill_value, num_nodes)
    _refuse_edge_attr("add_remaining_self_loops", edge_attr)
    graph = edge_index.with_values(edge_index.values())
    return graph.set_diag(pyg_layers.loops_or(graph, _new_loops(graph, fill_value))), None


@uncompiled
@feature.wrap(f"{_LOOPS}:remove_self_loops", _has_tensor_graph)
def remove_self_loops(original: Any, edge_index: Sparse, edge_attr: Tensor | None = None) -> Any:
    """Gives a `Sparse`, whose pattern is built once, in place of a native CSR tensor."""
    if form_of(edge_index) == EDGE_INDEX:
        return _on_list(original, edge_index, edge_attr)
    _refuse_edge_attr("remove_self_loops", edge_attr)
    return edge_index.remove_diag(), None


@feature.wrap("torch_geometric.utils.sparse:set_sparse_value", _has_tensor_graph)
def set_sparse_value(original: Any, adj: Sparse, value: Tensor) -> Sparse:
    """Keeps the pattern, and with it the results of `gcn_norm` and of dropout on edges sparse."""
    return adj.with_values(value)


@feature.wrap("torch_geometric.utils.sparse:cat")
def cat(original: Any, tensors: Sequence[Tensor], dim: int | tuple[int, int]) -> Any:
    """Makes the matrix of a `Batch` a `Sparse`, through which gradients reach each graph."""
    parts = colocate(*tensors)
    if dim not in (0, 1, (0, 1)) or not all(map(is_graph, parts)):
        return original(tensors, dim)
    sizes = torch.tensor([part.sparse_sizes() for part in parts], device="cpu")
    is_joined = torch.tensor([dim != 1, dim != 0], device="cpu")
    starts = (sizes.cumsum(0) - sizes) * is_joined
    indices = [
        part.indices() + start[:, None]
        for part, start in zip(parts, starts.to(parts[0]._pattern.device), strict=True)
    ]
    values = torch.cat([part.values() for part in parts])
    refuse_history_in_worker(values, "`num_workers=0`")
    shape = (*(starts + sizes).amax(0).tolist(), *values.shape[1:])
    batch = wrap_result(*formats.from_entries(torch.cat(indices, dim=1), values, shape))
    graphs = [part for part in parts if form_of(part)]
    if not graphs:
        return batch
    has_value = len(graphs) < len(parts) or any(part.requires_grad for part in parts)
    batch = sources.inherit(batch, graphs[0], has_value=has_value)
    sources.amend(
        batch,
        has_duplicates=any(map(sources.has_duplicates, graphs)),
        is_reordered=any(part._source.is_reordered for part in graphs) or dim == 1,
    )
    # As in torch_sparse, a batch has values only if each of its graphs has.
    are_bare = [sources.lacks_values(part) for part in graphs]
    is_mixed = len(graphs) == len(parts) and any(are_bare) and not all(are_bare)
    return batch.set_value(None) if is_mixed else batch


@feature.wrap("torch_geometric.data.separate:_separate", _has_tensor_graph)
def separate(
    original: Any,
    key: str,
    values: Any,
    idx: int,
    slices: Tensor,
    incs: Any,
    batch: Any,
    store: Any,
    decrement: bool,
) -> Sparse:
    """Cuts a graph out of a `Batch`, which PyG does along two dimensions for a `SparseTensor`
    only."""
    dims = batch.__cat_dim__(str(key), values, store)
    starts, ends = slices[idx].reshape(-1).tolist(), slices[idx + 1].reshape(-1).tolist()
    for dim, start, end in zip(
        [dims] if isinstance(dims, int) else dims, starts, ends, strict=True
    ):
        values = values.narrow(dim, start, end - start)
    return values.clone()  # type: ignore[no-any-return]  # A slice cannot be written to.


class _WithoutAdjacency:
    """A store of PyG that does not list `adj_t`, but still counts its edges by it."""

    def __init__(self, store: Any) -> None:
        self._store = store

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)

    def items(self) -> Iterator[tuple[str, Any]]:
        return (item for item in self._store.items() if item[0] != "adj_t")


def _has_store_of_graph(arguments: Sequence[Any]) -> bool:
    return any(is_graph(getattr(argument, "adj_t", None)) for argument in arguments)


@feature.wrap("torch_geometric.loader.utils:filter_edge_store_", _has_store_of_graph)
def filter_edge_store(
    original: Any,
    store: Any,
    out_store: Any,
    row: Tensor,
    col: Tensor,
    index: Tensor | None,
    perm: Tensor | None = None,
) -> None:
    """Gives the batches of `NeighborLoader` and its kin a sparse `adj_t`. PyG expects a
    `SparseTensor`."""
    sources.require_distinct(store.adj_t, "NeighborLoader")
    pyg_layers.check_order_of_store("NeighborLoader", store)
    original(_WithoutAdjacency(store), out_store, row, col, index, perm)
    values = store.adj_t.values()
    values = values.new_ones(len(row)) if index is None else values[index.to(values.device)]
    refuse_history_in_worker(values, "`filter_per_worker=False`")
    shape = (*out_store.size()[::-1], *values.shape[1:])
    edges = torch.stack([col, row]).to(values.device)
    sample = wrap_result(*formats.from_entries(edges, values, shape))
    has_duplicates = sample._pattern.nnz < len(row)
    if has_duplicates and form_of(store.adj_t) is None:
        raise unsupported(
            "NeighborLoader",
            "drew an edge twice, but a plain matrix holds each once",
            "Sample with `replace=False`, or from a graph: "
            "`Sparse.from_edge_index(W.indices(), W.values(), W.shape)`.",
        )
    # If the edges came sorted, then so is the batch's `edge_attr`.
    is_in_order = bool((edges[0] * shape[1] + edges[1]).diff().ge(0).all())
    sample = sources.inherit(sample, store.adj_t, is_copy=is_in_order)
    out_store.adj_t = sources.amend(sample, has_duplicates=has_duplicates)


@feature.wrap("torch_geometric.utils._trim_to_layer:trim_adj", _has_tensor_graph)
def trim_adj(
    original: Any,
    edge_index: Sparse,
    layer: int,
    num_sampled_src_nodes_per_hop: list[int],
    num_sampled_dst_nodes_per_hop: list[int],
    num_sampled_edges_per_hop: list[int],
) -> Sparse:
    """Trims a sampled graph for a layer as PyG does a `SparseTensor`. It would cut columns off, as
    if they were a list of edges."""
    if layer <= 0:
        return edge_index
    rows = edge_index.size(0) - num_sampled_dst_nodes_per_hop[-layer]
    columns = edge_index.size(1) - num_sampled_src_nodes_per_hop[-layer]
    targets = rows - num_sampled_dst_nodes_per_hop[-(layer + 1)]
    return edge_index[:targets].clone().sparse_resize((rows, columns))  # type: ignore[attr-defined, no-any-return]


def _has_data_with_graphs(arguments: Sequence[Any]) -> bool:
    stores = getattr(arguments[1], "edge_stores", ())
    return any(is_graph(store.get(key)) for store in stores for key in ("adj_t", "edge_index"))


@feature.wrap(
    "torch_geometric.transforms.base_transform:BaseTransform.__call__", _has_data_with_graphs
)
def transform(original: Any, transform: Any, data: Any) -> Any:
    """Has `GCNNorm` and the like take their branch for a `SparseTensor`, and leave a matrix in
    `adj_t` where `gcn_norm` returns a pair. Refuses those that would skip or misread a graph."""
    name = type(transform).__name__
    for store in data.edge_stores:
        pyg_utils.check_transform(name, store)
    if name in ("FeaturePropagation", "GCNNorm") and form_of(getattr(data, "adj_t", None)):
        for key in ("edge_weight", "edge_attr"):
            if key in data and "edge_index" not in data:
                raise beside(name, key)
        data = copy.copy(data)
        data.adj_t = view_of(data.adj_t)
    data = original(transform, data)
    if isinstance(found := getattr(data, "adj_t", None), (tuple, View)):
        data.adj_t = unviewed(found[0] if isinstance(found, tuple) else found)
    return data


def _has_only_a_graph(arguments: Sequence[Any]) -> bool:
    store = arguments[0]._mapping
    return "edge_index" not in store and is_graph(store.get("adj", store.get("adj_t")))


@feature.wrap("torch_geometric.data.storage:EdgeStorage.edge_index", _has_only_a_graph)
def edge_index_of(original: Any, store: Any) -> Tensor:
    """Lists the edges of `adj_t`, as PyG does those of a `SparseTensor`. Without it,
    `to_homogeneous` drops them all, and `has_self_loops` fails."""
    pyg_layers.check_order_of_store("edge_index", store)
    edges, _ = edge_list(store["adj" if "adj" in store else "adj_t"])
    return edges.flip(0) if "adj" in store else edges


_SAMPLER = "neighbor_sampler:NeighborSampler.__init__"
feature.wrap(f"torch_geometric.sampler.{_SAMPLER}", pyg_samplers.has_matrices)(
    pyg_samplers.construct_sampler
)
feature.wrap(f"torch_geometric.loader.{_SAMPLER}", pyg_samplers.has_matrix)(
    pyg_samplers.construct_loader
)

# Not only at the first pattern: by then, programs have stored its functions where rebinding a name
# does not reach.
patch.after_import("torch_geometric", feature.install)
