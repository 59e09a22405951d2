"""`Sparse`, and the table of handlers that presents its values as a matrix."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from types import FunctionType
from typing import Any, ClassVar, TypeVar
from weakref import WeakSet, ref

import torch
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass
from torch.utils._pytree import tree_leaves

from sparsemod import formats
from sparsemod.coordinates import check_coordinates
from sparsemod.errors import refuse_stale_gradient
from sparsemod.pattern import Pattern
from sparsemod.torch_sparse_methods import TorchSparseMethods
from sparsemod.tracing import never_compile_alone, refuse_recording

Handler = Callable[..., Any]
H = TypeVar("H", bound=Handler)

HANDLERS: dict[Any, Handler] = {}
ON_READ_IN_FUNCTION: list[Callable[[Sparse], None]] = []  # See integrations.functions.

_GRAD: Any = Tensor.grad

# Keywords that PyTorch accepts under their NumPy names.
_ALIASES = {"axis": "dim", "keepdims": "keepdim"}


class Sparse(TorchSparseMethods, Tensor):
    """A sparse tensor that PyTorch's machinery can handle.

    To C++ it is the dense tensor of its stored values; to Python it is the whole matrix. An
    operation gives what the dense matrix would give, or raises `NotImplementedError`.

    Args:
        data: A ``torch_sparse.SparseTensor``, a native sparse tensor of any layout, a SciPy sparse
            matrix, a dense tensor (its nonzeros) or a `Sparse`. Entries are sorted by row,
            duplicates are summed and explicit zeros stay. Gradients flow back to `data`.
    """

    _pattern: Pattern
    _stands_for_view = False  # See ops.copies.
    # A compiled graph would fetch a dynamic nnz from `size()`, which tells of the matrix.
    _dynamo_static_indices: ClassVar[set[int]] = set(range(64))
    _holders: WeakSet[Any] | None = None  # The DDP wrappers that have this tensor.
    _rewirings = 0  # How often `set_pattern_` changed this tensor.

    def __new__(cls, data: Any) -> Sparse:
        if isinstance(data, Sparse):
            return wrap(data.values(), data._pattern)
        values, pattern = formats.parse(data)
        return own(values.clone(memory_format=torch.contiguous_format), pattern)

    @classmethod
    def __torch_function__(
        cls,
        func: Any,
        types: Iterable[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        handler = HANDLERS.get(func) or _late_handler(func)
        if not kwargs:
            return handler(*args)
        kwargs = {_ALIASES.get(name, name): value for name, value in kwargs.items()}
        out = kwargs.pop("out", None)
        if out is None:
            return handler(*args, **kwargs)
        if not contains_sparse([*args, *kwargs.values()]):
            raise unsupported(func, "cannot write a dense result into a sparse `out`")
        return _store(func, handler(*args, **kwargs), out)

    @property
    def grad(self) -> Tensor | None:
        """The gradient: a plain tensor aligned with `values()`."""
        with DisableTorchFunctionSubclass():  # Optimizers read it too often to dispatch each time.
            return _GRAD.__get__(self)  # type: ignore[no-any-return]

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        _GRAD.__set__(self, gradient)

    @grad.deleter
    def grad(self) -> None:
        _GRAD.__delete__(self)

    def nnz(self) -> int:
        """The number of stored entries."""
        return self._pattern.nnz

    def density(self) -> float:
        """The share of positions that hold a stored entry."""
        positions = 1
        for size in self._pattern.shape[: self._pattern.sparse_dim]:
            positions *= size
        return self._pattern.nnz / positions if positions else 0.0

    def values(self) -> Tensor:
        """The stored values in row order: a plain view that carries autograd."""
        if torch.compiler.is_dynamo_compiling():  # Which cannot trace the quicker spelling.
            with DisableTorchFunctionSubclass():
                return torch.ops.aten.alias.default(self)  # type: ignore[no-any-return]
        if torch._C._is_tracing():
            raise refuse_recording("torch.jit.trace")
        if not torch._C._is_fwd_grad_enabled():  # The one sign of a custom function's `forward`.
            for note in ON_READ_IN_FUNCTION:
                note(self)
        values = Tensor.as_subclass(self, Tensor)
        if self._holders is not None and values.grad_fn is not None:
            # DDP keeps the gradient accumulator through a change of pattern, so that cannot tell.
            values.grad_fn.register_prehook(partial(_check_current, ref(self), self._pattern))
        return values

    def with_values(self, values: Tensor) -> Sparse:
        """This pattern with other `values`, one per entry, on their device and in their graph."""
        pattern = self._pattern
        if not is_plain(values):
            came = describe(values)
            raise TypeError(f"`with_values` takes a dense tensor such as `W.values()`, not {came}.")
        if values.shape[:1] != (pattern.nnz,):
            raise ValueError(
                f"A sparse tensor of {pattern.describe()} needs one value per entry, but got "
                f"values of shape {tuple(values.shape)}."
            )
        pattern = pattern.replica(values.device) if values.device != pattern.device else pattern
        if values.shape != pattern.values_shape:
            sizes = pattern.shape[: pattern.sparse_dim]
            pattern = Pattern(pattern.indices, (*sizes, *values.shape[1:]))
        return wrap(values, pattern)

    def indices(self) -> Tensor:
        """A copy of the COO indices, ``(sparse_dim, nnz)`` in int64, sorted by row."""
        return formats.exported(self._pattern.indices)

    def crow_indices(self) -> Tensor:
        """A copy of the CSR row pointer, in int64."""
        return formats.exported(self._by_rows("crow_indices").row_pointers())

    def col_indices(self) -> Tensor:
        """A copy of the CSR column indices, in int64."""
        return formats.exported(self._by_rows("col_indices").indices[1])

    def index_of(self, indices: Tensor) -> Tensor:
        """Where each column of `indices` is in `values()`; -1 if it is not stored."""
        pattern = self._pattern
        check_indices_for(pattern, indices)
        return pattern.find(indices.to(pattern.device, torch.int64))

    @property
    def digest(self) -> Tensor:
        """The hash of indices and shape that a checkpoint holds, one byte per int64 element."""
        return torch.tensor(self._pattern.stored_digest(), device=self.device)

    def to_sparse_coo(self) -> Tensor:
        """A differentiable copy as a native COO tensor."""
        return formats.to_native(self.values(), self._pattern, torch.sparse_coo)

    def to_sparse_csr(self) -> Tensor:  # type: ignore[override]
        """A differentiable copy as a native CSR tensor."""
        return formats.to_native(self.values(), self._by_rows("to_sparse_csr"), torch.sparse_csr)

    def to_torch_sparse(self) -> Any:
        """A differentiable copy as a ``torch_sparse.SparseTensor``."""
        return formats.to_torch_sparse(self.values(), self._by_rows("to_torch_sparse"))

    def to_scipy(self) -> Any:
        """A copy as a ``scipy.sparse.csr_array``. Half precision becomes float32."""
        return formats.to_scipy(*matrix_parts(self, "to_scipy"))

    def as_subclass(self, cls: type) -> Any:
        # PyTorch does not consult __torch_function__ here.
        if cls is not Sparse:
            raise unsupported("as_subclass", "would drop the indices of a sparse tensor")
        return Sparse(self)

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        # Nor here, and `torch.nn.utils.parametrize` relies on it.
        return HANDLERS[Tensor.set_](self, *args, **kwargs)

    @staticmethod
    def _from_parts(values: Tensor, pattern: Pattern) -> Sparse:
        return wrap(values, pattern)


# What the compiler cannot trace as a whole, such as building a pattern, runs eagerly as a whole.
for _member in (*vars(Sparse).values(), *vars(TorchSparseMethods).values()):
    never_compile_alone(getattr(_member, "__func__", _member), nor_callees=True)


def _check_current(reference: ref[Sparse], pattern: Pattern, gradients: Any) -> None:
    tensor = reference()
    if tensor is not None and not tensor._pattern.matches(pattern):
        refuse_stale_gradient(gradients)


def wrap(values: Tensor, pattern: Pattern) -> Sparse:
    """A sparse view of `values`, which the caller has matched to `pattern`."""
    tensor = values.as_subclass(Sparse)
    tensor._pattern = pattern
    if torch.compiler.is_dynamo_compiling():  # Which does not find the defaults of the class.
        tensor._stands_for_view = False
    return tensor


def own(values: Tensor, pattern: Pattern) -> Sparse:
    """Like `wrap`, for `values` that nobody else refers to: they become the result, not a view."""
    if torch.compiler.is_dynamo_compiling() or type(values) is not Tensor:
        return wrap(values, pattern)
    values.__class__ = Sparse
    values._pattern = pattern  # type: ignore[attr-defined]
    return values  # type: ignore[return-value]


def matrix_parts(tensor: Sparse, operation: Any) -> tuple[Tensor, Pattern]:
    """Values and pattern, for an operation that covers nothing but matrices of numbers."""
    pattern = tensor._pattern
    if not pattern.is_matrix:
        raise unsupported(
            operation,
            f"covers sparse matrices only, but got the shape {tuple(pattern.shape)} with "
            f"{pattern.sparse_dim} sparse dimension(s)",
        )
    return tensor.values(), pattern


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


def contains_sparse(values: Iterable[Any]) -> bool:
    """Whether a `Sparse` is among `values`, or in a list or tuple among them."""
    for value in values:
        if isinstance(value, Sparse) or (
            isinstance(value, (list, tuple)) and contains_sparse(value)
        ):
            return True
    return False


def leaves(value: Any) -> list[Any]:
    """What is in the containers of `value`, which may hold themselves."""
    seen: dict[int, Any] = {}

    def was_seen(node: Any) -> bool:
        count = len(seen)
        seen[id(node)] = node
        return len(seen) == count

    return tree_leaves(value, is_leaf=was_seen)


def sparse_leaves(value: Any) -> list[Sparse]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Sparse)]


def describe(value: object) -> str:
    """Name an argument in an error message."""
    if isinstance(value, Sparse):
        return f"a sparse tensor of {value._pattern.describe()}"
    if isinstance(value, Tensor):
        kind = "dense" if value.layout == torch.strided else str(value.layout)
        return f"a {kind} tensor of shape {tuple(value.shape)}"
    return f"a {type(value).__name__}"


def name_of(func: Any) -> str:
    if isinstance(func, str):
        return func
    name = getattr(func, "__name__", str(func))
    if name in ("__get__", "__set__", "__delete__"):
        descriptor = getattr(func.__self__, "fget", func.__self__)
        return str(descriptor.__name__)
    return str(name)


def unsupported(
    func: Any, problem: str = "does not cover sparse tensors", way_out: str | None = None
) -> NotImplementedError:
    way_out = way_out or (
        "For the stored entries, use `W.values()` and `W.with_values(...)`; for the whole "
        "matrix, `W.to_dense()`."
    )
    return NotImplementedError(f"`{name_of(func)}` {problem}. {way_out}")


def spellings(*names: str) -> list[Any]:
    """The ``torch.*`` functions and `Tensor` methods of these names that this PyTorch has."""
    found = [getattr(owner, name, None) for name in names for owner in (torch, Tensor)]
    return [func for func in found if callable(func) and not isinstance(func, type)]


def implements(*funcs: Any) -> Callable[[H], H]:
    """Register a handler that looks at each of its arguments: any of them may be sparse."""

    def register(handler: H) -> H:
        HANDLERS.update(dict.fromkeys(funcs, handler))
        return handler

    return register


def implements_unary(*funcs: Any) -> Callable[[H], H]:
    """Register a handler whose first argument is sparse. Any other sparse one is refused."""

    def register(handler: H) -> H:
        for func in funcs:
            HANDLERS[func] = _first_argument_only(func, handler)
        return handler

    return register


def _first_argument_only(func: Any, handler: Handler) -> Handler:
    def checked(*args: Any, **kwargs: Any) -> Any:
        for name in () if args else ("input", "tensor", "x", "A"):
            if name in kwargs:
                args = (kwargs.pop(name),)
        if not args or not isinstance(args[0], Sparse):
            raise unsupported(func, "takes a sparse tensor as its first argument only")
        if (len(args) > 1 or kwargs) and contains_sparse([*args[1:], *kwargs.values()]):
            raise unsupported(func, "takes a sparse tensor as its first argument only")
        return handler(*args, **kwargs)

    return checked


def on_storage(func: Any) -> Handler:
    """A handler that runs `func` on the stored values, as C++ would."""

    def handler(*args: Any, **kwargs: Any) -> Any:
        with DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    return handler


def without_dispatch(func: Any) -> Handler:
    """PyTorch's Python function `func`, as if its own check for __torch_function__ said no.

    Unlike under `on_storage`, whatever it calls still sees matrices.
    """
    namespace = {**func.__globals__, "has_torch_function": lambda arguments: False}
    return FunctionType(func.__code__, namespace, None, func.__defaults__, func.__closure__)


# Operators of optional packages do not exist before those are imported, so they go by name.
OPERATOR_HANDLERS: dict[str, Handler] = {}


def _late_handler(func: Any) -> Handler:
    handler = OPERATOR_HANDLERS.get(getattr(func, "_qualified_op_name", ""))
    if handler is None:
        raise unsupported(func)
    return handler


def _store(func: Any, result: Any, out: Any) -> Any:
    """Serve ``out=`` for every handler: the result is copied, if it is the same kind of thing."""
    if not isinstance(result, Tensor) or not isinstance(out, Tensor):
        raise unsupported(func, "takes no `out` with a sparse tensor", "Use its result instead.")
    if isinstance(out, Sparse) and not isinstance(result, Sparse):
        raise unsupported(func, "cannot write a dense result into a sparse `out`")
    if result.requires_grad:
        raise RuntimeError(f"`{name_of(func)}` cannot record gradients with `out`. Leave it out.")
    if not torch.can_cast(result.dtype, out.dtype):
        raise RuntimeError(f"A result of {result.dtype} cannot be cast to `out` of {out.dtype}.")
    if is_plain(out) and out.shape != result.shape:
        if out.numel():
            raise unsupported(
                func,
                f"gives the shape {tuple(result.shape)}, but `out` has {tuple(out.shape)}",
                "Pass an `out` of the result's shape, or apply the function to `W.values()`.",
            )
        out.resize_(result.shape)
    return out.copy_(result)
