"""`Sparse`, the tensor class, and the table of handlers that `_ops` fills.

Note [A vector that is a matrix]

To C++, a sparse tensor is the dense vector of its stored values, so autograd, `replicate`, DDP and
NCCL need to know nothing of it. An immutable `Pattern` rides along in Python, and
``__torch_function__`` presents the pair as a matrix: it sends each call to a handler, which gives
PyTorch plain values. Code that gets around the handlers would take the vector for the matrix, and
ends at the tripwire instead. So make sparse tensors with `wrap` or `own`, which arm it.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, ClassVar
from weakref import WeakSet, ref

import torch
from torch import Tensor
from torch._C import (
    DisableTorchFunctionSubclass,
    DispatchKey,
    DispatchKeySet,
    _DisableTorchDispatch,
)
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad
from torch.autograd.function import BackwardCFunction
from torch.compiler import is_dynamo_compiling

from sparsemod._errors import refuse_recording, refuse_stale_gradient, unsupported
from sparsemod._pattern import Pattern, formats
from sparsemod._pattern.axes import with_vectors
from sparsemod._pattern.caches import graph_under_capture, is_capturing
from sparsemod._pattern.core import exported
from sparsemod._pattern.diagonals import traceable_row_pointers
from sparsemod._pattern.indices import check_coordinates
from sparsemod._tensor.changes import (
    RECOMPUTING,
    UNDER_WAY,
    Change,
    clock,
    disturbed,
    require_undisturbed,
    undisturbed,
)
from sparsemod._tensor.fields import DEFAULTS, Fields
from sparsemod._tensor.graph_methods import GraphMethods
from sparsemod._tensor.tracing import never_compile_alone, stand_in
from sparsemod._tensor.tripwire import Tripwire, concealed
from sparsemod._torch_sparse import sources, views
from sparsemod._torch_sparse.constructors import KEYWORDS, Constructors
from sparsemod._torch_sparse.methods import TorchSparseMethods
from sparsemod._torch_sparse.sampling import Samplers
from sparsemod._torch_sparse.storage import require_every_entry

Handler = Callable[..., Any]

#: By the function that each stands in for.
HANDLERS: dict[Any, Handler] = {}

#: The key in `HANDLERS` of the one that serves ``out=`` for all the others.
WITH_OUT = "out="

#: The key of the one that gets every call first, under Note [Inside an optimizer's step]. That is
#: while `STEPS` has the steps of some thread, or `ANY_ABSENT` an `_absent` that is still alive.
IN_STEP = "Optimizer.step"
STEPS: dict[int, list[Any]] = {}
ANY_ABSENT: dict[int, ref[Tensor]] = {}

#: The key of the one that gets each call on a graph.
ON_GRAPH = "graph"

_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}
_VIEW_TRACKING = DispatchKeySet(DispatchKey.ADInplaceOrView)

_GRAD: Any = Tensor.grad


class Sparse(Fields, GraphMethods, TorchSparseMethods, Samplers, Constructors, Tensor):
    """A sparse tensor that PyTorch's machinery can handle.

    To C++ it is the dense tensor of its stored values; to Python it is the whole matrix. An
    operation gives what the dense matrix would give, or raises `NotImplementedError`.

    Args:
        data: A ``torch_sparse.SparseTensor``, a native sparse tensor of any layout, a SciPy sparse
            matrix, PyG's ``EdgeIndex`` (a one for each edge), a dense tensor or NumPy array (its
            nonzeros) or a `Sparse`. Entries are sorted by row, duplicates are summed and explicit
            zeros stay. Gradients flow back to `data`.
        keywords: In place of `data`, those of ``SparseTensor``: `row` or `rowptr`, `col`, `value`
            and `sparse_sizes`.
    """

    __torch_dispatch__ = Tripwire()  # type: ignore[assignment]

    # The compiler must keep nnz constant. If it made it dynamic, the graph would read it from
    # `size()` at run time, and get the number of rows.
    _dynamo_static_indices: ClassVar[set[int]] = set(range(64))

    def __new__(
        cls, data: Any = None, *, requires_grad: bool | None = None, **keywords: Any
    ) -> Sparse:
        if data is None and keywords and keywords.keys() <= {*KEYWORDS}:
            data, keywords = Sparse._from_keywords(**keywords), {}
            if requires_grad is None:
                return data  # type: ignore[no-any-return]
        if requires_grad is not None:  # Accelerate calls a parameter's type as `nn.Parameter`.
            return torch.nn.Parameter(Sparse(data), requires_grad)  # type: ignore[return-value]
        if keywords:
            raise TypeError(
                f"`Sparse` takes either `data` or the keywords {[*KEYWORDS]}, but got "
                f"{['data'] * (data is not None) + [*keywords]}."
            )
        if isinstance(data := views.unviewed(data), Sparse):
            return _alias(data)
        values, pattern = formats.parse(data)
        tensor = own(values.clone(memory_format=torch.contiguous_format), pattern)
        if (source := sources.source_of(data, pattern)) is not None:
            tensor._source = source
        return tensor

    @classmethod
    def __torch_function__(
        cls,
        func: Any,
        types: Iterable[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        call = HANDLERS[ON_GRAPH] if _has_graph(args, kwargs) else call_handler
        if is_dynamo_compiling():
            if STEPS:
                torch._dynamo.graph_break()
            return call(func, args, kwargs)
        if STEPS or ANY_ABSENT:
            if (result := HANDLERS[IN_STEP](func, args, kwargs or {})) is not NotImplemented:
                return result
        moment = clock.now
        try:
            return call(func, args, kwargs)
        finally:
            if clock.under_way or clock.now != moment:
                require_undisturbed(func, (args, kwargs), moment)

    @property
    def grad(self) -> Tensor | None:
        """The gradient: a sparse tensor with the same pattern."""
        # See Note [Gradients are matrices].
        change, values, gradient = self._change, stored_gradient(self), self._gradient
        if values is None:
            gradient = None
        elif (
            gradient is None
            or gradient._accumulated is not values
            or gradient._pattern is not self._pattern
        ):
            with torch.inference_mode(values.is_inference()), torch.enable_grad():
                gradient = as_gradient(values, self._pattern)
            gradient._accumulated = values
            self._check_unchanged_since(change)
        self._gradient = gradient
        return gradient  # type: ignore[no-any-return]

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        _GRAD.__set__(self, gradient)

    @grad.deleter
    def grad(self) -> None:
        _GRAD.__set__(self, None)

    def nnz(self) -> int:
        """The number of stored entries."""
        require_every_entry(self, "nnz")
        return self._pattern.nnz

    def density(self) -> float:
        """The share of positions that hold a stored entry."""
        positions = 1
        for size in self._pattern.shape[: self._pattern.sparse_dim]:
            positions *= size
        return self.nnz() / positions if positions else 0.0

    def values(self) -> Tensor:
        """The stored values in row order: a plain view that carries autograd."""
        if is_dynamo_compiling():
            return self._unchecked_values()
        change, values = self._change, self._unchecked_values()
        if self._digests or self._change:
            self._check_current()
            self._check_unchanged_since(change)
        return values

    def _check_current(self) -> None:
        """Raise if the values have lost their pattern, or a recomputation expects an older one."""
        if self._digests is not None:
            self._digests.check(self._pattern)
        if self._change is not None and self._change.number in RECOMPUTING.get():
            refuse_stale_gradient()

    def _check_unchanged_since(self, change: Change | None) -> None:
        if change is UNDER_WAY or change is not self._change:
            raise disturbed("values")

    def _unchecked_values(self) -> Tensor:
        """`values()` for what does not relate them to the pattern, such as an optimizer's step."""
        shared = self._shared_values
        if shared is not None and shared.requires_grad and not self.requires_grad:
            return shared.view_as(shared)
        if is_dynamo_compiling():  # It cannot trace `as_subclass(Tensor)`.
            with DisableTorchFunctionSubclass():
                return torch.ops.aten.alias.default(self)  # type: ignore[no-any-return]
        if torch._C._is_tracing():
            raise refuse_recording("torch.jit.trace")
        with _DisableTorchDispatch():
            values = Tensor.as_subclass(self, Tensor)
        if not values.is_cpu and is_capturing(device := self._pattern.device):
            self._cuda_graphs = WeakSet([*(self._cuda_graphs or ()), graph_under_capture(device)])
        if (node := values.grad_fn) is None:
            # Autograd turns forward mode off around the `forward` of a custom function, and tells
            # Python in no other way that this may be the input of one.
            if not torch._C._is_fwd_grad_enabled():
                note_in_graph(self)
            return values
        if isinstance(node.next_functions[0][0], BackwardCFunction):  # It is the output of one.
            note_in_graph(self)
        if self._observers is not None:
            # Its accumulator may outlast the pattern; see Note [Changing a pattern].
            node.register_prehook(partial(check_unchanged, ref(self), self._change))
        return values

    def _share_values(self) -> Tensor:
        """The values as torch_sparse hands them out: if they are made to train, the matrix does."""
        if is_dynamo_compiling() or self.requires_grad:
            return self.values()
        values = self.values()
        if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
            return values
        if self._shared_values is None or not self._shared_values.is_set_to(values):
            self._shared_values = values.detach()
        return self._shared_values

    def _share_history(self) -> None:
        """After a write that autograd has recorded, the shared values have to depend on it too."""
        if self._shared_values is not None and self.grad_fn is not None and torch.is_grad_enabled():
            self._shared_values.copy_(self.values())
            self._shared_values = None

    def with_values(self, values: Tensor) -> Sparse:
        """This pattern with other `values`, one per entry, on their device and in their graph."""
        pattern = self._pattern
        if not is_plain(values) or is_dtensor(values):
            raise TypeError(
                f"`with_values` takes a dense tensor, not {describe(values)}. Pass its `values()`. "
                "A gradient needs no such call: it is the matrix already."
            )
        if values.shape[:1] != (pattern.nnz,):
            raise ValueError(
                f"A sparse tensor of {pattern.describe()} needs one value per entry, but got "
                f"values of shape {tuple(values.shape)}."
            )
        pattern = pattern.replica(values.device) if values.device != pattern.device else pattern
        if values.shape != pattern.values_shape:
            pattern = with_vectors(pattern, values.shape[1:])
        return sources.inherit(wrap(values, pattern), self, has_value=True, is_copy=True)

    def indices(self) -> Tensor:
        """A copy of the COO indices, ``(sparse_dim, nnz)`` in int64, sorted by row."""
        if not is_dynamo_compiling():
            self._check_current()
        return exported(self._pattern.coordinates())

    def crow_indices(self) -> Tensor:
        """A copy of the CSR row pointer, in int64."""
        sources.require_distinct(self, "crow_indices")
        return exported(traceable_row_pointers(self._by_rows("crow_indices")))

    def col_indices(self) -> Tensor:
        """A copy of the CSR column indices, in int64."""
        sources.require_distinct(self, "col_indices")
        return exported(self._by_rows("col_indices").along(1))

    def index_of(self, indices: Tensor) -> Tensor:
        """Where each column of `indices` is in `values()`; -1 if it is not stored."""
        pattern = self._pattern
        check_indices_for(pattern, indices)
        return pattern.find(indices.to(pattern.device, torch.int64))

    @property
    def digest(self) -> Tensor:
        """The hash of indices and shape, as a checkpoint holds it."""
        return self._pattern.digest_tensor(self.device)

    @undisturbed
    def to_sparse_coo(self) -> Tensor:
        """A differentiable copy as a native COO tensor."""
        return formats.to_native(self.values(), self._pattern, torch.sparse_coo)

    @undisturbed
    def to_sparse_csr(self) -> Tensor:  # type: ignore[override]
        """A differentiable copy as a native CSR tensor."""
        return formats.to_native(self.values(), self._by_rows("to_sparse_csr"), torch.sparse_csr)

    @undisturbed
    def to_torch_sparse(self) -> Any:
        """A differentiable copy as a ``torch_sparse.SparseTensor``."""
        is_bare = sources.lacks_values(self) and not sources.has_duplicates(self)
        values = None if is_bare else self.values()
        return formats.to_torch_sparse(values, self._by_rows("to_torch_sparse"))

    @undisturbed
    def to_scipy(self, layout: str | None = None, dtype: torch.dtype | None = None) -> Any:
        """A copy as a ``scipy.sparse.csr_array``. Half precision becomes float32.

        With a `layout`, it is a ``coo_matrix``, ``csr_matrix`` or ``csc_matrix``, as in
        torch_sparse. For a graph that was made from a ``SparseTensor``, the default is "coo".
        """
        if layout is None and sources.form_of(self) == sources.SPARSE_TENSOR:
            layout = "coo"
        require_matrix(self._pattern, "to_scipy")
        return formats.to_scipy(self._exported_values(dtype), self._pattern, layout)

    def as_subclass(self, cls: type) -> Any:
        # PyTorch does not consult __torch_function__ for this method.
        if cls is not Sparse:
            raise unsupported("as_subclass", "would drop the indices of a sparse tensor")
        return Sparse(self)

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        # `parametrize` needs this method, for which PyTorch does not consult __torch_function__.
        return HANDLERS[Tensor.set_](self, *args, **kwargs)

    @classmethod
    def _from_parts(cls, values: Tensor, pattern: Pattern) -> Sparse:
        return wrap(values, pattern)

    @classmethod
    def _from_result(cls, values: Tensor, pattern: Pattern) -> Sparse:
        return wrap_result(values, pattern)


def _prepare_methods() -> None:
    """Do for the methods what ``__torch_function__``, which does not see them, does for a call."""
    for owner in (GraphMethods, TorchSparseMethods, Samplers):
        for name, member in list(vars(owner).items()):
            if inspect.isfunction(member) and not name.startswith("_"):
                setattr(owner, name, undisturbed(member))
    # What the compiler cannot trace as a whole, such as building a pattern, runs eagerly as one.
    for kind in Sparse.__mro__[: Sparse.__mro__.index(Tensor)]:
        for member in vars(kind).values():
            never_compile_alone(getattr(member, "__func__", member), nor_callees=True)


_prepare_methods()


def call_handler(func: Any, args: Sequence[Any], kwargs: dict[str, Any] | None) -> Any:
    handler = HANDLERS.get(func)
    if handler is None:
        raise unsupported(func)
    if not kwargs:
        return handler(*args)
    kwargs = normalized(kwargs)
    out = kwargs.pop("out", None)
    if out is None:
        return handler(*args, **kwargs)
    return HANDLERS[WITH_OUT](func, args, kwargs, out)


def normalized(kwargs: dict[str, Any]) -> dict[str, Any]:
    """With PyTorch's names for the keywords that it also takes under NumPy's."""
    return {_NUMPY_KEYWORDS.get(name, name): value for name, value in kwargs.items()}


def _has_graph(args: Sequence[Any], kwargs: dict[str, Any] | None) -> bool:
    for each in (*args, *kwargs.values()) if kwargs else args:
        kind = type(each)
        if kind is Sparse:
            if each._source is not None:
                return True
        elif (kind is list or kind is tuple) and _has_graph(each, None):
            return True
    return False


@undisturbed
def _alias(tensor: Sparse) -> Sparse:
    return sources.inherit(wrap(tensor.values(), tensor._pattern), tensor, is_copy=True)


def check_unchanged(reference: ref[Sparse], change: Change | None, gradients: Any) -> None:
    """A hook for a node of the graph that was made when the tensor's last change was `change`."""
    tensor = reference()
    if tensor is not None and tensor._change is not change:
        refuse_stale_gradient()


def wrap(values: Tensor, pattern: Pattern) -> Sparse:
    """A sparse view of `values`, which the caller has matched to `pattern`."""
    if is_dynamo_compiling():
        tensor = values.as_subclass(Sparse)
        for name, default in DEFAULTS.items():  # The compiler does not find those of a class.
            setattr(tensor, name, default)
        tensor._pattern = pattern
        return tensor
    if pattern.is_sharded:
        return pattern.wrap(values)  # type: ignore[attr-defined, no-any-return]
    if type(values) is FakeTensor and torch.compiler.is_exporting():
        return stand_in(Sparse, values, pattern)
    if torch._C._functorch.is_functorch_wrapped_tensor(values):
        return relabel(concealed(values), pattern)
    base = values._base
    if base is not None and base.layout != torch.strided:
        # A view of a tensor with a tripwire needs the strides of its base, and CSR has none.
        return _untracked_alias(values, pattern)
    return _labelled(Tensor.as_subclass(values, Sparse), pattern, values)


def _labelled(alias: Sparse, pattern: Pattern, values: Tensor) -> Sparse:
    alias._pattern = pattern
    if values.requires_grad:
        note_in_graph(alias)
    return alias


def note_in_graph(tensor: Sparse) -> None:
    """Let the backward pass find the pattern of a result. A leaf can be asked for it then."""
    with DisableTorchFunctionSubclass():
        if (node := tensor.grad_fn) is not None:
            # The compiler gives its results their patterns later, so then it is their attributes.
            noted = vars(tensor).get("_pattern", vars(tensor))
            node.metadata["sparsemod", tensor.output_nr] = noted  # type: ignore[index]


def pattern_at(node: Any, output: int) -> Pattern | None:
    """The pattern of the tensor whose gradient arrives at this place in autograd's graph."""
    leaf = getattr(node, "variable", None)
    noted = leaf._pattern if isinstance(leaf, Sparse) else node.metadata.get(("sparsemod", output))
    return noted.get("_pattern") if isinstance(noted, dict) else noted


def _untracked_alias(values: Tensor, pattern: Pattern) -> Sparse:
    """A sparse tensor with the memory and the history of `values`, which is no view to autograd."""
    with torch._C._ExcludeDispatchKeyGuard(_VIEW_TRACKING):
        alias = Tensor.as_subclass(values, Sparse)
    return _labelled(alias, pattern, values)


def own(values: Tensor, pattern: Pattern) -> Sparse:
    """Like `wrap`, for `values` that nobody else refers to: the result is a tensor, not a view."""
    if (
        is_dynamo_compiling()
        or type(values) is not Tensor
        or torch._C._functorch.is_functorch_wrapped_tensor(values)
    ):
        return wrap(values, pattern)
    has_tangent = forward_ad._current_level >= 0 and forward_ad.unpack_dual(values)[1] is not None
    if values.grad_fn is not None or has_tangent:
        with torch.enable_grad():
            return _untracked_alias(values, pattern)
    return as_leaf(values, pattern)


def wrap_result(values: Tensor, pattern: Pattern) -> Sparse:
    """`wrap`, for `values` that are a view or new. The compiler fixes the nnz of a view, so new
    ones give none, and one compiled layer serves all batches of graphs."""
    if is_dynamo_compiling() or pattern.is_sharded or values.requires_grad or values._is_view():
        return wrap(values, pattern)
    return own(values, pattern)


def as_leaf(values: Tensor, pattern: Pattern) -> Sparse:
    """A sparse tensor with the memory of `values`, and without their history."""
    tensor = Tensor._make_subclass(Sparse, values, values.requires_grad)
    tensor._pattern = pattern
    return tensor


def stored_gradient(tensor: Tensor) -> Tensor | None:
    """The values of ``tensor.grad``, as autograd has them."""
    with DisableTorchFunctionSubclass():
        return _GRAD.__get__(tensor)  # type: ignore[no-any-return]


def as_gradient(values: Tensor, pattern: Pattern) -> Sparse:
    """What Python gets for `values` that autograd has computed."""
    gradient = wrap(values, pattern) if values.requires_grad else own(values, pattern)
    gradient._acts_as_state = True
    return gradient


def is_state(tensor: Sparse) -> bool:
    """Whether it is a parameter, a buffer or a gradient, or stands for one, as `data` does."""
    if tensor._acts_as_state or tensor._is_registered:
        return True
    return getattr(tensor, "_is_param", False) or getattr(tensor, "_is_buffer", False)


def relabel(wrapper: Tensor, pattern: Pattern) -> Sparse:
    """Turn a ``torch.func`` wrapper into a sparse tensor. The tripwire is on what it wraps."""
    wrapper.__class__ = Sparse
    wrapper._pattern = pattern  # type: ignore[attr-defined]
    return wrapper  # type: ignore[return-value]


def require_matrix(pattern: Pattern, operation: Any) -> None:
    if not pattern.is_matrix:
        raise unsupported(
            operation,
            f"covers sparse matrices only, but got the shape {tuple(pattern.shape)} with "
            f"{pattern.sparse_dim} sparse dimension(s)",
        )


def check_indices_for(pattern: Pattern, indices: Tensor) -> None:
    """Raise unless `indices` name positions in the sparse dimensions of `pattern`."""
    if isinstance(indices, Tensor) and not is_plain(indices):
        raise TypeError("Indices must be a dense tensor, such as `other.indices()`.")
    check_coordinates(indices, pattern.shape)
    if len(indices) != pattern.sparse_dim:
        raise ValueError(
            f"Indices need one row for each of the {pattern.sparse_dim} sparse dimensions, but "
            f"have the shape {tuple(indices.shape)}."
        )


def is_plain(value: object) -> bool:
    """Whether this is a dense tensor."""
    return (
        isinstance(value, Tensor)
        and not isinstance(value, Sparse)
        and value.layout == torch.strided
    )


def is_dtensor(value: object) -> bool:
    """Told without importing DTensor, which is slow."""
    return type(value) is not Tensor and hasattr(type(value), "device_mesh")


def describe(value: object) -> str:
    """Name an argument in an error message."""
    if isinstance(value, Sparse):
        return f"a sparse tensor of {value._pattern.describe()}"
    if isinstance(value, Tensor):
        kind = "dense" if value.layout == torch.strided else str(value.layout)
        return (
            f"a {kind} {'DTensor' if is_dtensor(value) else 'tensor'} of shape {tuple(value.shape)}"
        )
    return f"a {type(value).__name__}"
