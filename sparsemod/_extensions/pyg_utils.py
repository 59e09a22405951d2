"""PyG's functions that take an `edge_index`, and would read two rows of a matrix as one.

They get the edges of a graph that was made from an ``EdgeIndex``. Where they have no branch for
another form, they refuse it.
"""

from __future__ import annotations

import inspect
import itertools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from sparsemod._errors import unsupported
from sparsemod._extensions.pyg_guard import AS_LIST, is_graph, takes_lists, watch
from sparsemod._extensions.pyg_layers import check_order, edge_list, has_graph, view_of
from sparsemod._patches import patch
from sparsemod._tensor import Sparse
from sparsemod._tensor.tracing import uncompiled
from sparsemod._torch_sparse.sources import EDGE_INDEX, SPARSE_TENSOR, form_of, lacks_values
from sparsemod._torch_sparse.views import unviewed

_MODULES = ("utils", "nn.pool.pool", "nn.pool.connect.filter_edges")
_OF_BASES = ("get_edge_offset_dict", "get_edge_type", "group_edge_placeholder")
_OF_STORES = ("has_self_loops", "is_coalesced", "is_sorted")
_CUTS = ("subgraph", "edge_subgraph")

# The results of these say nothing of single edges, and those of the next do not follow their order.
_MEASURES = """
    assortativity contains_isolated_nodes contains_self_loops homophily is_undirected
    structured_negative_sampling_feasible
""".split()
_IN_ANY_ORDER = """
    batched_negative_sampling coalesce get_ppr get_self_loop_attr negative_sampling pool_edge
    sort_edge_index to_dense_adj to_scipy_sparse_matrix to_undirected
""".split()
# Transforms that index the `edge_index` themselves, and those that pass over an `adj_t`.
_MISREAD = "HalfHop OneHotDegree RemoveIsolatedNodes TargetIndegree TwoHop".split()
_SKIP = """
    AddRemainingSelfLoops AddSelfLoops Pad RemoveDuplicatedEdges RemoveIsolatedNodes
    RemoveSelfLoops ToUndirected
""".split()


def wrap_all(feature: patch.Feature) -> None:
    """Wrap each function of the family that has no wrap of its own."""
    wraps = {}
    for path in _MODULES:
        for name, function in _functions(path):
            takes_edges = "edge_index" in inspect.signature(function).parameters
            if takes_edges and name != "trim_to_layer":  # That one has `trim_adj`.
                wraps[function] = patch.Wrap(name, _on_edges, has_graph)
    for name, function in _functions("nn.to_hetero_with_bases_transformer"):
        if name in _OF_BASES:
            wraps[function] = patch.Wrap(name, _on_relations, _has_graphs)
    patch.wrap_functions(wraps, feature)
    watch([*wraps, *(getattr(*patch.locate(each.target)) for each in feature.wraps)])
    stores = sys.modules["torch_geometric.data.storage"].EdgeStorage
    for name in _OF_STORES:
        if patch.is_unwrapped(vars(stores).get(name)):
            patch.wrap_method(stores, name, patch.Wrap(name, _on_store, _has_no_list), feature)
    kinds = sys.modules["torch_geometric.data"]
    for kind, name in itertools.product((kinds.Data, kinds.HeteroData), _CUTS):
        if patch.is_unwrapped(vars(kind).get(name)):
            patch.wrap_method(kind, name, patch.Wrap(name, _on_cut, _has_hidden_list), feature)


def _functions(path: str) -> list[tuple[str, Any]]:
    """Those that this part of PyG defines. It has been imported, if this version has it."""
    path = f"torch_geometric.{path}"
    members = inspect.getmembers(sys.modules.get(path), patch.is_unwrapped)
    return [(name, each) for name, each in members if each.__module__.startswith(path)]


@uncompiled
def _on_edges(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    signature, name = inspect.signature(original), original.__name__
    call = signature.bind(*args, **kwargs)
    call.apply_defaults()
    given, graph = call.arguments, unviewed(call.arguments["edge_index"])
    if form_of(graph) == EDGE_INDEX:
        _put_list(name, given, graph)
    elif isinstance(graph, Sparse):
        if "SparseTensor" not in str(signature.parameters["edge_index"].annotation):
            raise takes_lists(name)
        given["edge_index"] = view_of(graph)
    return original(*call.args, **call.kwargs)


def _put_list(name: str, given: dict[str, Any], graph: Sparse) -> None:
    """Enter the edges of `graph`, its values and its size among the arguments `given`."""
    given["edge_index"], values = edge_list(graph)
    if given.get("num_nodes", 0) is None:
        given["num_nodes"] = max(graph.shape[:2])
    key = "edge_weight" if "edge_weight" in given else "edge_attr"
    # A string is PyG's mark for a call that is to return no values.
    if not isinstance(given.get(key), (str, type(None))):
        check_order(name, graph, key)
    elif values is not None and given.get(key, "") is None:
        given[key] = values
    elif values is not None and name not in _MEASURES:
        raise _drops_values(name)
    if name not in (*_MEASURES, *_IN_ANY_ORDER):
        _require_order(name, graph)


def _has_graphs(arguments: Sequence[Any]) -> bool:
    return has_graph([*arguments[0].values()])


def _on_relations(original: Any, input_dict: Mapping[Any, Any], *args: Any, **kwargs: Any) -> Any:
    """`to_hetero_with_bases` joins the graphs of all relations before any layer sees them."""
    return original({key: _relation(each) for key, each in input_dict.items()}, *args, **kwargs)


def _relation(graph: Any) -> Any:
    name, graph = "to_hetero_with_bases", unviewed(graph)
    if not isinstance(graph, Sparse):
        return graph
    if form_of(graph) is None:
        raise takes_lists(name)
    if not lacks_values(graph):
        raise _drops_values(name)
    if form_of(graph) == SPARSE_TENSOR:
        return view_of(graph)
    _require_order(name, graph)
    return edge_list(graph)[0]


def _has_no_list(arguments: Sequence[Any]) -> bool:
    return is_graph(arguments[0].get("edge_index"))


def _on_store(original: Any, /, *args: Any, **kwargs: Any) -> None:
    way_out = "Store the graph as `adj_t`."
    raise unsupported(original.__name__, "of PyG takes `edge_index` for a list of edges", way_out)


def _hides_list(store: Any) -> bool:
    """Whether code that passes over an `adj_t` would have acted on its source."""
    return "edge_index" not in store and form_of(store.get("adj_t")) == EDGE_INDEX


def _has_hidden_list(arguments: Sequence[Any]) -> bool:
    return any(map(_hides_list, arguments[0].edge_stores))


def _on_cut(original: Any, /, *args: Any, **kwargs: Any) -> None:
    way_out = "Cut the data first, and make the graph from its `edge_index` then."
    raise unsupported(original.__name__, "of PyG would leave an `adj_t` whole", way_out)


def check_transform(name: str, store: Any) -> None:
    """Raise if this transform would do to the graph in `store` other than to its source."""
    if (name in _SKIP and _hides_list(store)) or (name in _MISREAD and _has_no_list([store])):
        way_out = "Transform the data first, and make the graph from its `edge_index` then."
        raise unsupported(name, "of PyG takes a list of edges, and no matrix", way_out)


def _drops_values(name: str) -> NotImplementedError:
    return unsupported(name, "of PyG would drop the values of this graph", AS_LIST)


def _require_order(name: str, graph: Any) -> None:
    if graph._source.is_reordered:
        raise unsupported(
            name,
            "of PyG goes by the order of the edges, and this graph has not kept that of the "
            "EdgeIndex that it was made from",
            AS_LIST,
        )
