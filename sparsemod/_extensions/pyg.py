"""PyTorch Geometric, which takes a `Sparse` for a CSR tensor.

Most of it then works as it is. But it rebuilds a matrix with ``torch.sparse_csr_tensor``, which
consults no subclass, and whose backward pass is dense. The few functions that do so are wrapped.
"""

from __future__ import annotations

import dataclasses
import importlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from sparsemod._errors import unsupported
from sparsemod._ops.operands import colocate
from sparsemod._patches import patch
from sparsemod._patches.processes import refuse_history_in_worker
from sparsemod._pattern import formats
from sparsemod._tensor import Sparse
from sparsemod._tensor.sparse import wrap
from sparsemod._tensor.tracing import uncompiled
from sparsemod._torch_sparse import origins

OLDEST = "2.7"  # Before it, `Data` fails when it asks whether a sparse `adj_t` belongs to nodes.

_LOOPS = "torch_geometric.utils.loop"
_KEPT_LOOP = f"For a SparseTensor, PyG replaces self-loops; here it keeps them. {origins.WAY_OUT}"
_SECOND_LOOP = (
    "For a SparseTensor, PyG replaces the self-loops that exist; here it adds to them, as in "
    f"GCNConv's `gcn_norm`. Call `remove_diag()` first. {origins.WAY_OUT}"
)
Arguments = tuple[tuple[Any, ...], dict[str, Any]]
# These take any tensor for a list of edges. Beside each is the argument that values stand for.
_NEED_EDGE_LIST = {
    "ChebConv": "edge_weight",
    "DirGNNConv": "",
    "FastRGCNConv": "edge_type",
    "FiLMConv": "edge_type",
    "MFConv": "",
    "PDNConv": "edge_attr",
    "RGATConv": "edge_type",
    "RGCNConv": "edge_type",
    "SuperGATConv": "",
    "WLConvContinuous": "edge_weight",
}
_REFUSED = {
    "HypergraphConv": "Pass `H.indices()` of the nodes x hyperedges matrix.",
    "MeshCNNConv": "Pass the `edge_index`: its order matters, and a sparse tensor is sorted.",
}
_SKIP_WEIGHTS = ("GINConv", "SAGEConv", "SignedConv")


class _PyG(patch.Feature):
    """On a version that we cannot serve, each wrap whose target is there refuses instead.

    Without them, PyG would take two rows of a matrix for a list of edges.
    """

    def _find_missing(self) -> list[str]:
        return super()._find_missing() or [f"torch_geometric>={OLDEST}"] * (_version() < OLDEST)

    def _refusals(self) -> list[patch.Wrap]:
        return [dataclasses.replace(wrap, wrapper=self._refuse) for wrap in self.wraps]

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


def _is_graph(value: object) -> bool:
    return isinstance(value, Sparse) and value._pattern.sparse_dim == 2


def _has_graph(arguments: Sequence[Any]) -> bool:
    return any(map(_is_graph, arguments))


def _has_typed_graph(arguments: Sequence[Any]) -> bool:
    """Like `_has_graph`, but also in a dict by the type of edge."""
    for argument in arguments:
        if _has_graph([*argument.values()] if type(argument) is dict else [argument]):
            return True
    return False


def _refuse_edge_attr(name: str, edge_attr: Tensor | None) -> None:
    if edge_attr is not None:
        raise ValueError(
            f"PyG's `{name}` takes no `edge_attr` or `edge_weight` beside a sparse tensor, whose "
            "values stand for them. Pass `adj_t.with_values(edge_attr)` alone."
        )


def _new_loops(graph: Sparse, fill_value: Any) -> Tensor:
    """PyG's own reading of `fill_value`: a number, a tensor or a reduction over each row."""
    indices = graph.indices() if isinstance(fill_value, str) else None
    compute = importlib.import_module(_LOOPS).compute_loop_attr
    return compute(indices, graph.values(), min(graph.sparse_sizes()), True, fill_value)  # type: ignore[no-any-return]


@uncompiled
@feature.wrap(f"{_LOOPS}:add_self_loops", _has_graph)
def add_self_loops(
    original: Any,
    edge_index: Sparse,
    edge_attr: Tensor | None = None,
    fill_value: Any = None,
    num_nodes: Any = None,
) -> tuple[Sparse, None]:
    """Gives a `Sparse`, whose pattern is built once, in place of a native CSR tensor."""
    _refuse_edge_attr("add_self_loops", edge_attr)
    loops, values = _new_loops(edge_index, fill_value), edge_index.values()
    present = formats.diagonal(values, edge_index._pattern)
    origins.compare(edge_index, "add_self_loops", lambda: _SECOND_LOOP if present.any() else None)
    return edge_index.with_values(values).set_diag(present + loops), None


@uncompiled
@feature.wrap(f"{_LOOPS}:add_remaining_self_loops", _has_graph)
def add_remaining_self_loops(
    original: Any,
    edge_index: Sparse,
    edge_attr: Tensor | None = None,
    fill_value: Any = None,
    num_nodes: Any = None,
) -> tuple[Sparse, None]:
    """Takes a sparse tensor as a matrix, where PyG would read two of its rows as indices."""
    _refuse_edge_attr("add_remaining_self_loops", edge_attr)
    loops, values = _new_loops(edge_index, fill_value), edge_index.values()
    rows, columns = edge_index._pattern.coordinates()
    is_loop = rows == columns
    kept = loops.index_put((rows[is_loop],), values[is_loop])
    origins.compare(
        edge_index, "add_remaining_self_loops", lambda: None if kept.equal(loops) else _KEPT_LOOP
    )
    return edge_index.with_values(values).set_diag(kept), None


@uncompiled
@feature.wrap(f"{_LOOPS}:remove_self_loops", _has_graph)
def remove_self_loops(
    original: Any, edge_index: Sparse, edge_attr: Tensor | None = None
) -> tuple[Sparse, None]:
    """Gives a `Sparse`, whose pattern is built once, in place of a native CSR tensor."""
    _refuse_edge_attr("remove_self_loops", edge_attr)
    return edge_index.remove_diag(), None


@feature.wrap("torch_geometric.utils.sparse:set_sparse_value", _has_graph)
def set_sparse_value(original: Any, adj: Sparse, value: Tensor) -> Sparse:
    """Keeps the pattern, and with it the results of `gcn_norm` and of dropout on edges sparse."""
    return adj.with_values(value)


@feature.wrap("torch_geometric.utils.sparse:cat")
def cat(original: Any, tensors: Sequence[Tensor], dim: int | tuple[int, int]) -> Any:
    """Makes the matrix of a `Batch` a `Sparse`, through which gradients reach each graph."""
    parts = colocate(*tensors)
    if dim not in (0, 1, (0, 1)) or not all(map(_is_graph, parts)):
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
    batch = wrap(*formats.from_entries(torch.cat(indices, dim=1), values, shape))
    origins.inherit(batch, tensors)
    return batch


@feature.wrap("torch_geometric.data.separate:_separate", _has_graph)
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
    return any(_is_graph(getattr(argument, "adj_t", None)) for argument in arguments)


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
    original(_WithoutAdjacency(store), out_store, row, col, index, perm)
    values = store.adj_t.values()
    values = values.new_ones(len(row)) if index is None else values[index.to(values.device)]
    refuse_history_in_worker(values, "`filter_per_worker=False`")
    shape = (*out_store.size()[::-1], *values.shape[1:])
    sample = wrap(*formats.from_entries(torch.stack([col, row]).to(values.device), values, shape))
    if sample._pattern.nnz < len(row):
        raise unsupported(
            "NeighborLoader",
            "drew an edge twice, but a sparse tensor holds each once",
            "Sample with `replace=False`, or give the loader `adj_t.to_torch_sparse()`.",
        )
    origins.inherit(sample, [store.adj_t])
    out_store.adj_t = sample


@feature.wrap("torch_geometric.utils._trim_to_layer:trim_adj", _has_graph)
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


@feature.wrap("torch_geometric.transforms.gcn_norm:GCNNorm.forward", _has_store_of_graph)
def normalize_data(original: Any, transform: Any, data: Any) -> Any:
    """Leaves a matrix in `adj_t`, and not the pair that `gcn_norm` returns for a tensor."""
    data = original(transform, data)
    if isinstance(data.adj_t, tuple):
        data.adj_t = data.adj_t[0]
    return data


@feature.wrap("torch_geometric.nn.conv.dir_gnn_conv:DirGNNConv._call_impl", _has_graph)
@feature.wrap("torch_geometric.nn.conv.message_passing:MessagePassing._call_impl", _has_typed_graph)
def call_layer(original: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Gives a list of edges to the layers that take every tensor for one, such as `MFConv`. Warns
    where a former `SparseTensor` gives other numbers."""
    args, kwargs = prepare(layer, args, kwargs)
    return original(layer, *args, **kwargs)


@uncompiled
def prepare(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    """The arguments with which to call `layer`, among which is a sparse tensor."""
    name = _defined_by(type(layer).forward)
    if name in _REFUSED and not isinstance(args[0] if args else kwargs.get("x"), Sparse):
        raise unsupported(name, "takes no sparse tensor as its graph", _REFUSED[name])
    if hasattr(layer, "propagate"):
        for argument in (*args[1:], *kwargs.values()):
            for graph in argument.values() if type(argument) is dict else (argument,):
                if isinstance(graph, Sparse) and origins.has_origin(graph):
                    _compare(layer, graph, len(args) + len(kwargs) > 2)
    if name == "ClusterGCNConv":  # It adds to self-loops, but never looks at their values.
        return tuple(map(_without_origin, args)), {k: _without_origin(v) for k, v in kwargs.items()}
    return _with_edge_list(layer, name, args, kwargs) if name in _NEED_EDGE_LIST else (args, kwargs)


def _defined_by(method: Any) -> str:
    """The class of PyG that has this method; empty for anyone else's."""
    is_of_pyg = str(getattr(method, "__module__", "")).startswith("torch_geometric.")
    return str(method.__qualname__).partition(".")[0] if is_of_pyg else ""


def _without_origin(value: Any) -> Any:
    return wrap(value.values(), value._pattern) if origins.has_origin(value) else value


def _with_edge_list(
    layer: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Arguments:
    call = inspect.signature(layer.forward).bind(*args, **kwargs)
    graph, per_edge = call.arguments["edge_index"], _NEED_EDGE_LIST[name]
    if not isinstance(graph, Sparse) or (per_edge == "edge_attr" and graph.dim() == 2):
        return args, kwargs
    if hasattr(layer, "propagate"):
        layer._check_input(graph, None)
    _check_nodes(layer, call.arguments["x"], graph)
    call.arguments["edge_index"] = graph.indices().flip(0)
    if per_edge == "edge_type" and origins.has_origin(graph) and not origins.lacks_values(graph):
        call.arguments[per_edge] = None  # Beside a SparseTensor, PyG ignores the argument.
    for argument, value in ((per_edge, graph.values()), ("size", graph.sparse_sizes()[::-1])):
        if argument in call.signature.parameters and call.arguments.get(argument) is None:
            call.arguments[argument] = value
    return call.args, call.kwargs


def _check_nodes(layer: Any, x: Any, graph: Sparse) -> None:
    """A list of edges no longer says how many nodes there are."""
    pair, dim = x if isinstance(x, tuple | list) else (x, x), getattr(layer, "node_dim", -2)
    for features, count in zip(pair, graph.sparse_sizes()[::-1], strict=True):
        if features is not None and features.dim() > 1 and features.size(dim) != count:
            raise ValueError(
                f"`{type(layer).__name__}` got features of shape {tuple(features.shape)} for an "
                f"`adj_t` of shape {graph.sparse_sizes()}, which has a column for each source node "
                "and a row for each target."
            )


def _compare(layer: Any, graph: Sparse, gets_more: bool) -> bool:
    origins.compare(graph, type(layer).__name__, lambda: _difference(layer, graph, gets_more))
    return True


# What `torch.compiler.assume_constant_result` does, without importing the compiler: it runs this
# once while it traces, on the real tensor, and so warns without breaking its graph.
_compare._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _difference(layer: Any, graph: Sparse, gets_more: bool) -> str | None:
    """How `layer` would have treated the ``SparseTensor`` that `graph` was made from."""
    name, is_fused = _defined_by(type(layer).forward), layer.fuse and not layer.explain
    has_value = not origins.lacks_values(graph)
    if origins.has_duplicates(graph) and _counts_edges(layer, name, is_fused):
        return origins.DUPLICATES
    skips_weights = _defined_by(type(layer).message_and_aggregate) in _SKIP_WEIGHTS and is_fused
    if (skips_weights or name == "PANConv") and has_value and not origins.is_all_ones(graph):
        return (
            "This layer ignores the values of a SparseTensor, and uses those of any other matrix "
            f"as weights. `W.set_value(None)` drops them. {origins.WAY_OUT}"
        )
    plain = _without_origin(graph)
    if name == "ClusterGCNConv":
        if not origins.is_all_ones(plain.remove_diag() if layer.add_self_loops else plain):
            return (
                f"Degrees are sums of weights there, and numbers of edges here. {origins.WAY_OUT}"
            )
    if name == "PDNConv" and layer.normalize and layer.add_self_loops:
        if plain.remove_diag().nnz() < plain.nnz():
            return f"Self-loops that exist are replaced there, and kept here. {origins.WAY_OUT}"
    # The `propagate` that PyG generates, where it can read a layer's source, treats both alike.
    is_generic = _defined_by(layer.propagate) == "MessagePassing" and not is_fused
    if is_generic and "edge_attr" in layer._user_args and has_value and not gets_more:
        if graph.dim() == 2:
            return f"The values are the `edge_attr` there; here only vectors are. {origins.WAY_OUT}"
    if name == "LabelPropagation" and has_value:
        return f"A SparseTensor with values is used as it is; this is normalized. {origins.WAY_OUT}"
    return None


def _counts_edges(layer: Any, name: str, is_fused: bool) -> bool:
    """Whether two edges between the same nodes are other than one with the sum of their weights.

    The product of a fused layer with a mean or an extreme warns by itself.
    """
    if name in _NEED_EDGE_LIST:
        return _NEED_EDGE_LIST[name] != "edge_weight"
    if is_fused:
        return False
    if "edge_weight" in layer._user_args:
        return layer.aggr not in ("add", "sum")
    return layer.aggr not in ("min", "max")


# Not only at the first pattern: by then, programs have stored its functions where rebinding a name
# does not reach.
patch.after_import("torch_geometric", feature.install)
