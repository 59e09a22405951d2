"""What PyG's layers get in place of a sparse tensor: the form that it was made from.

For a ``SparseTensor`` that is a `View`, which takes PyG's own branch for that class. For an
``EdgeIndex`` it is the list of edges. A matrix stays as it is, and PyG takes it for a CSR tensor.
"""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsemod._errors import unsupported
from sparsemod._extensions.pyg_guard import is_graph, require_wrapped
from sparsemod._pattern.core import exported
from sparsemod._tensor import Sparse
from sparsemod._tensor.sparse import is_plain
from sparsemod._tensor.tracing import never_compile_alone, uncompiled
from sparsemod._torch_sparse import sources, views
from sparsemod._torch_sparse.sources import EDGE_INDEX, SPARSE_TENSOR, form_of, lacks_values

#: The methods of a layer through which a graph comes in. PyG keeps two forms of the last two.
ENTRIES = (
    "forward",
    *(f"{form}{name}" for name in ("propagate", "edge_updater") for form in ("", "_jinja_")),
)

_PER_EDGE = ("edge_weight", "edge_attr", "edge_type")
_REFUSED = {
    "HypergraphConv": "Pass `H.indices()` of the nodes x hyperedges matrix.",
    "MeshCNNConv": "Pass the `edge_index`: its order matters, and a sparse tensor is sorted.",
}
_TAKE_ONLY_LISTS = ("ChebConv", "DirGNNConv")
# These have a branch for a SparseTensor, and take any tensor for a list of edges.
_TAKE_NO_MATRIX = """
    FastRGCNConv FiLMConv MFConv PDNConv RGATConv RGCNConv SuperGATConv WLConvContinuous
""".split()
# These compute by one product what they would from a list, where each edge takes a row of memory.
_ARE_PRODUCTS = """
    APPNP ARMAConv GatedGraphConv GCN2Conv GCNConv GINConv GraphConv LGConv MixHopConv SAGEConv
    SGConv SignedConv SSGConv TAGConv
""".split()
# Beside a sparse graph, these overwrite the argument before `propagate` could see it.
_READ_THE_VALUES = {
    "APPNP": "edge_weight",
    "FiLMConv": "edge_type",
    "PDNConv": "edge_attr",
    "RGCNConv": "edge_type",
}

_view_class: Any = None


def prepare_views() -> None:
    global _view_class
    base = importlib.import_module("torch_geometric.typing").SparseTensor
    _view_class = views.view_class(base, Sparse)


def view_of(graph: Sparse) -> Any:
    """`graph` as an instance of PyG's ``SparseTensor``, with or without torch-sparse."""
    return _view_class(graph)


def has_graph(arguments: Sequence[Any]) -> bool:
    for each in arguments:  # Dense programs pay for this, and `any` is slower.
        if type(each) is not Tensor and (is_graph(each) or isinstance(each, views.View)):
            return True
    return False


def edge_list(graph: Sparse) -> tuple[Tensor, Tensor | None]:
    """The `edge_index` that the `adj_t` stands for, and its values if it has any."""
    require_wrapped()
    edges = exported(graph._pattern.coordinates()).flip(0)
    if not lacks_values(graph):
        sources.require_distinct(graph, "PyG")
        return edges, graph.values()
    if sources.has_duplicates(graph):
        edges = edges.repeat_interleave(graph.values().long(), dim=1)
    return edges, None


def beside(name: str, argument: str) -> NotImplementedError:
    return unsupported(
        name,
        f"would ignore `{argument}` beside a sparse graph",
        f"Leave it out. Where the layer reads the values, pass `adj_t.with_values({argument})`.",
    )


def check_order(name: str, graph: Sparse, argument: str) -> None:
    """Data that comes beside a graph is in the order of the graph's source."""
    source = graph._source
    if source is not None and source.form == EDGE_INDEX and source.is_reordered:
        raise unsupported(
            name,
            f"got `{argument}` beside a graph whose edges are not in the order of the EdgeIndex "
            "that it was made from",
            "Before making the graph, sort both with `coalesce(edge_index, data, "
            "sort_by_row=False)` of `torch_geometric.utils`. Data in the order of `values()` goes "
            "in through `adj_t.with_values(data)`.",
        )


def check_order_of_store(name: str, store: Any) -> None:
    """`check_order` for whatever a store of PyG holds for each edge."""
    if form_of(graph := store.get("adj_t")) == EDGE_INDEX and graph._source.is_reordered:
        for key, value in store.items():
            is_of_edges = "edge" in key or graph._nnz() not in graph.shape
            if is_of_edges and "edge_label" not in key and _has_one_per_edge(value, graph):
                check_order(name, graph, key)


def _has_one_per_edge(value: Any, graph: Sparse) -> bool:
    return is_plain(value) and value.dim() > 0 and len(value) == graph._nnz()


def _for_each_message(layer: Any, given: dict[str, Any], graph: Sparse) -> list[str]:
    """Those of `given` that a layer takes for each edge, under names of its own."""
    taken = (*getattr(layer, "_user_args", ()), *getattr(layer, "_edge_user_args", ()))
    if hasattr(layer, "inspector"):  # What `update` takes is for each node.
        taken = tuple(key for key in taken if key not in layer.inspector.get_param_names("update"))
    return [key for key in given if key in taken and _has_one_per_edge(given[key], graph)]


def _check_own_data(layer: Any, given: dict[str, Any], graph: Sparse) -> None:
    """`check_order` for the arguments and the attributes of a user's layer."""
    if not graph._source.is_reordered:  # type: ignore[union-attr]
        return
    held = {**layer._parameters, **layer._buffers, **layer.__dict__}
    keys = _for_each_message(layer, {**held, **given}, graph)
    keys += [key for key in held if "edge" in key and _has_one_per_edge(held[key], graph)]
    for key, value in given.items():
        items = value if isinstance(value, (tuple, list)) else (value,)
        if any(_has_one_per_edge(each, graph) and len(each) not in graph.shape for each in items):
            keys.append(key)
    for key in keys:
        check_order(type(layer).__name__, graph, key)


def caller_of(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    """What calls this method of a layer, when a sparse tensor is among its arguments."""
    parameters = [*inspect.signature(method).parameters.values()][1:]
    positional = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    names = [each.name for each in parameters]
    kind = _defined_by(method)
    convert = _for_forward if name == "forward" else _for_messages

    @uncompiled
    def prepare(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        taken = positional[: len(args)]
        if any(key in kwargs for key in taken):
            return args, kwargs, False  # Python says that it has come twice.
        given = {**dict(zip(taken, args, strict=False)), **kwargs}
        # A view comes from a layer around this one, which is to get views back.
        is_nested = any(isinstance(value, views.View) for value in given.values())
        for key in list(given):
            graph = views.unviewed(given[key])
            if ("edge_index" in key or "adj" in key) and is_graph(graph):
                given[key] = convert(layer, kind, names, given, key, graph)
        return (*[given.pop(key) for key in taken], *args[len(taken) :]), given, is_nested

    def call(original: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs, is_nested = prepare(layer, args, kwargs)
        try:
            result = original(layer, *args, **kwargs)
        except AssertionError as error:
            if error.args or not kind:
                raise
            raise _not_taken(layer) from error
        return result if is_nested else _unviewed(result)

    never_compile_alone(call, nor_callees=False)
    return call


@uncompiled
def _unviewed(result: Any) -> Any:
    return views.unviewed(result)


def _not_taken(layer: Any) -> NotImplementedError:
    return unsupported(
        type(layer).__name__,
        "does not take these arguments, with this graph or with the form that it was made from",
        "The cause above shows what it asserts. A parameter that trains has values; for a graph "
        "without, use a `SparseBuffer`.",
    )


def _defined_by(member: Any) -> str:
    """The class of PyG that is or has this member; empty for anyone else's."""
    is_of_pyg = str(getattr(member, "__module__", "")).startswith("torch_geometric.")
    return str(member.__qualname__).partition(".")[0] if is_of_pyg else ""


def _for_forward(
    layer: Any, kind: str, names: list[str], given: dict[str, Any], key: str, graph: Sparse
) -> Any:
    """What `forward` gets for `graph`. For a list of edges, this adds the values to `given`."""
    name, form = type(layer).__name__, form_of(graph)
    if kind in _REFUSED:
        raise unsupported(kind, "takes no sparse tensor as its graph", _REFUSED[kind])
    others = [argument for argument in _PER_EDGE if given.get(argument) is not None]
    if form == EDGE_INDEX:
        if not kind:
            _check_own_data(layer, given, graph)
        is_list = "edge_index" in key and not _is_product(layer, kind, given, graph, others)
        if not kind and _argument_for(layer, names, graph) is None and not lacks_values(graph):
            is_list = False  # The user's own layer may well read the values from the graph.
    else:
        is_list = kind in _TAKE_ONLY_LISTS or (form is None and kind in _TAKE_NO_MATRIX)
        is_list = is_list or (kind == "RGATConv" and "edge_type" not in others)
        is_list = is_list and not (kind == "PDNConv" and graph.dim() == 2 and not others)
    for argument in others:
        check_order(name, graph, argument)
        if _is_unused(layer, kind, argument) or (
            not is_list and _READ_THE_VALUES.get(kind) == argument
        ):
            raise beside(name, argument)
    if kind == "BasicGNN":  # Each of its layers chooses for itself.
        return given[key]
    if is_list:
        return _as_list(layer, names, given, graph)
    if kind in ("GATConv", "GATv2Conv") and layer.edge_dim is not None and layer.add_self_loops:
        return graph  # PyG has this for a matrix, and not for a SparseTensor.
    is_viewed = form == SPARSE_TENSOR or (form == EDGE_INDEX and kind)
    return view_of(graph) if is_viewed else graph


def _is_unused(layer: Any, kind: str, argument: str) -> bool:
    """Whether the layer was built without the part that takes this argument, in any form."""
    if kind in ("GATConv", "GATv2Conv", "RGATConv", "ResGatedGraphConv"):
        return argument == "edge_attr" and layer.edge_dim is None
    if kind == "BasicGNN":
        return not getattr(layer, f"supports_{argument}")
    if kind == "GeneralConv":
        return argument == "edge_attr" and layer.in_edge_channels is None
    return kind == "FiLMConv" and layer.num_relations <= 1


def _is_product(
    layer: Any, kind: str, given: dict[str, Any], graph: Sparse, others: list[str]
) -> bool:
    if kind not in _ARE_PRODUCTS or type(layer).__module__ != layer.forward.__module__:
        return False
    is_usual = layer.fuse and not layer.explain and layer.flow == "source_to_target"
    is_simple = graph.dim() == 2 and not others and not sources.has_duplicates(graph)
    return is_usual and is_simple and _fuses_alike(layer) and _fits(layer, given, graph)


def _fuses_alike(layer: Any) -> bool:
    """Whether `message_and_aggregate` does all that the steps on a list of edges would do."""
    for step in ("propagate", "message", "aggregate"):
        if getattr(layer, f"_{step}_forward_hooks") or getattr(layer, f"_{step}_forward_pre_hooks"):
            return False
    for owner in type(layer).__mro__:
        if "message_and_aggregate" in owner.__dict__:
            break
        if "message" in owner.__dict__ or "aggregate" in owner.__dict__:
            return False
    return layer.node_dim == -2  # type: ignore[no-any-return]


def _fits(layer: Any, given: dict[str, Any], graph: Sparse) -> bool:
    """Whether the graph has a column for each source node and a row for each target."""
    x, dim = given.get("x"), getattr(layer, "node_dim", -2)
    pair = x if isinstance(x, (tuple, list)) else (x, x)
    for features, count in zip(pair, (graph.size(1), graph.size(0)), strict=True):
        if isinstance(features, Tensor) and features.dim() > 1 and features.size(dim) != count:
            return False
    return True


def _argument_for(layer: Any, names: list[str], graph: Sparse) -> str | None:
    """The argument that the values stand for."""
    if graph.dim() > 2:
        choices = ["edge_attr"]
    else:
        takes_numbers = getattr(layer, "edge_dim", None) == 1
        choices = ["edge_type", "edge_weight", *["edge_attr"] * takes_numbers]
    return next((choice for choice in choices if choice in names), None)


def _as_list(layer: Any, names: list[str], given: dict[str, Any], graph: Sparse) -> Tensor:
    fits = _fits(layer, given, graph)
    if form_of(graph) != EDGE_INDEX:  # An `EdgeIndex` need not know how many nodes there are.
        if hasattr(layer, "propagate"):
            layer._check_input(graph, None)
        if not fits:
            raise ValueError(
                f"`{type(layer).__name__}` got features that do not fit an `adj_t` of shape "
                f"{graph.sparse_sizes()}, which has a column for each source node and a row for "
                "each target."
            )
    edges, values = edge_list(graph)
    argument = _argument_for(layer, names, graph)
    if argument is not None and values is not None and given.get(argument) is None:
        given[argument] = values
    is_forward = getattr(layer, "flow", "source_to_target") == "source_to_target"
    if fits and is_forward and "size" in names and given.get("size") is None:
        given["size"] = graph.size(1), graph.size(0)
    return edges


def _for_messages(
    layer: Any, kind: str, names: list[str], given: dict[str, Any], key: str, graph: Sparse
) -> Any:
    """What `propagate` and `edge_updater` get for `graph`."""
    name, form = type(layer).__name__, form_of(graph)
    others = [argument for argument in _PER_EDGE if given.get(argument) is not None]
    needs_list = layer.flow != "source_to_target" or sources.has_duplicates(graph)
    if form == EDGE_INDEX and not isinstance(given[key], views.View):
        own = _for_each_message(layer, given, graph)
        is_checked = not (own and graph._source.is_reordered) or _gets_graph(layer, graph)  # type: ignore[union-attr]
        for argument in others if is_checked else (*others, *own):
            check_order(name, graph, argument)
        if layer.fuse and not needs_list:
            needs_list = _prefers_list(layer, graph, own)
    if form == EDGE_INDEX and needs_list:
        edges, values = edge_list(graph)
        if values is not None and "edge_weight" in layer._user_args and not others:
            given["edge_weight"] = values
        return edges
    if others and layer.fuse and not layer.explain:
        _check_fused(layer, others)
    return graph if form is None else view_of(graph)


def _gets_graph(layer: Any, graph: Sparse) -> bool:
    """Whether `forward` gets such a graph as it is. What it then computes is in that order."""
    names = inspect.signature(type(layer).forward).parameters
    return any("adj" in key or ("edge_index" in key and not lacks_values(graph)) for key in names)


def _prefers_list(layer: Any, graph: Sparse, own: list[str]) -> bool:
    """An `EdgeIndex` never takes the fused step, but a user's may be all that reads the values."""
    kind = type(layer)
    if _defined_by(kind.message) == "MessagePassing":  # It has only the fused step.
        return False
    if lacks_values(graph):
        return True
    dropped = [key for key in own if key not in layer._fused_user_args]
    is_stock = _defined_by(kind.message_and_aggregate)
    if is_stock or "edge_weight" in layer._user_args:
        return bool(dropped) or not _fuses_alike(layer)
    if dropped:
        raise beside(kind.__name__, dropped[0])
    return False


def _check_fused(layer: Any, others: list[str]) -> None:
    if _defined_by(type(layer).forward) in ("APPNP", "PDNConv", "ClusterGCNConv"):
        return  # They pass on what they have also made the values.
    for argument in others:
        if _defined_by(type(layer).message_and_aggregate) or argument not in layer._fused_user_args:
            raise beside(type(layer).__name__, argument)


def normalized(graph: Sparse, is_improved: bool, adds_loops: bool, dtype: Any) -> Sparse:
    """What `gcn_norm` computes for the source of `graph`, on patterns that are built once."""
    if graph.dim() != 2 or graph.size(0) != graph.size(1):
        raise ValueError(f"`gcn_norm` takes a square matrix, not the shape {tuple(graph.shape)}.")
    values, form, loop = graph.values(), form_of(graph), 2.0 if is_improved else 1.0
    if dtype not in (None, values.dtype) and lacks_values(graph):
        values = values.to(dtype)
    elif not (values.is_floating_point() or values.is_complex()):
        values = values.to(dtype or torch.get_default_dtype())
    weighted = graph.with_values(values)
    if adds_loops and form == SPARSE_TENSOR:
        weighted = weighted.fill_diag(loop)
    elif adds_loops and form == EDGE_INDEX:  # Loops keep their weights; without any, all weigh 1.
        loop = 1.0 if is_improved and lacks_values(graph) else loop
        weighted = weighted.set_diag(loops_or(weighted, values.new_full((graph.size(0),), loop)))
    elif adds_loops:
        weighted = weighted.set_diag(loops_or(weighted, values.new_zeros(graph.size(0))) + loop)
    scale = weighted.sum(1).pow(-0.5)
    scale = scale.masked_fill(scale == torch.inf, 0)
    return weighted * scale[:, None] * scale[None, :]  # type: ignore[return-value]


def loops_or(graph: Sparse, loops: Tensor) -> Tensor:
    """The diagonal of `graph`, with `loops` wherever nothing is stored there."""
    rows, columns = graph._pattern.coordinates()
    # All other entries go to a spare place at the end, so that no shape depends on the data.
    places = rows.long().masked_fill(rows != columns, len(loops))
    padded = torch.cat([loops, loops.new_zeros(1, *loops.shape[1:])])
    return padded.index_put((places,), graph.values())[:-1]
