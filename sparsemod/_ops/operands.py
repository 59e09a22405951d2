"""What the handlers share: bringing operands to one device, format, pattern and dtype."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsemod._errors import (
    PER_ENTRY_HINT,
    STATE_DICT_HINT,
    DeviceMismatchWarning,
    PatternMismatchError,
    name_of,
    unsupported,
    warn_caller,
)
from sparsemod._kernels import derivatives
from sparsemod._kernels.derivatives import is_differentiated
from sparsemod._kernels.reductions import spread
from sparsemod._pattern import Pattern, formats
from sparsemod._pattern.caches import lasting
from sparsemod._pattern.core import compact
from sparsemod._pattern.derived import union
from sparsemod._precision import (
    HALF_DTYPES,
    gathered,
    is_any_autocast,
    is_autocast,
    without_autocast,
)
from sparsemod._tensor import Sparse
from sparsemod._tensor.sparse import is_plain, require_matrix, wrap


def matrix_parts(tensor: Sparse, operation: Any) -> tuple[Tensor, Pattern]:
    """Values and pattern, for an operation that covers nothing but matrices of numbers."""
    require_matrix(tensor._pattern, operation)
    return tensor.values(), tensor._pattern


def as_operand(value: Any) -> Any:
    """A native sparse tensor as a `Sparse`; anything else as it is."""
    if type(value) is not Sparse and isinstance(value, Tensor):
        if value.layout is not torch.strided and not isinstance(value, Sparse):
            return wrap(*formats.parse(value))
    return value


def shape_of(tensor: Tensor) -> torch.Size:
    return tensor._pattern.shape if isinstance(tensor, Sparse) else tensor.shape


def is_scalar(value: Any) -> bool:
    return not isinstance(value, Tensor) or len(shape_of(value)) == 0


def may_have_derivative(tensor: Tensor) -> bool:
    """Whether its zeros matter, to autograd, to forward mode or to ``torch.func``."""
    return tensor.requires_grad or is_differentiated(tensor, tensor)


def stored_whole(dense: Tensor) -> Sparse:
    """With an entry at every position."""
    everywhere = torch.ones(dense.shape, dtype=torch.bool, device=dense.device)
    return wrap(dense.flatten(), compact(everywhere.nonzero().t(), dense.shape))


def parts_on(tensor: Sparse, device: torch.device) -> tuple[Tensor, Pattern]:
    """Values and pattern on the device of another operand, with a warning if that takes a copy."""
    values = tensor.values()
    if values.device == device:
        return values, tensor._pattern
    if values.is_meta or device.type == "meta":
        raise RuntimeError(
            f"A sparse tensor on {values.device} met an operand on {device}, and meta tensors "
            "hold no data. Put both on one device, with `to_empty` and a checkpoint if need be."
        )
    warn_caller(
        f"A sparse tensor of {tensor._pattern.describe()} is on {values.device}, but the other "
        f"operand is on {device}, so its values are copied there on every call. Move it once with "
        f"`.to('{device}')`, or make it a SparseParameter or SparseBuffer of the module, so that "
        "`Module.to` and DataParallel move it.",
        DeviceMismatchWarning,
    )
    return values.to(device), tensor._pattern.replica(device)


def colocate(*operands: Any) -> list[Any]:
    """The operands, each sparse one as a `Sparse` on the device of the first dense one."""
    operands = tuple(as_operand(operand) for operand in operands)
    sparse = [operand.values() for operand in operands if isinstance(operand, Sparse)]
    dense = [
        operand
        for operand in operands
        if isinstance(operand, Tensor) and not isinstance(operand, Sparse)
        if operand.dim() or operand.device.type != "cpu"  # A CPU scalar goes with any device.
    ]
    device = (dense or sparse or operands)[0].device
    return [
        wrap(*parts_on(operand, device))
        if isinstance(operand, Sparse) and operand.values().device != device
        else operand
        for operand in operands
    ]


def require_same_pattern(func: Any, target: Pattern, source: Pattern) -> None:
    if not target.matches(source):
        raise PatternMismatchError(
            f"`{name_of(func)}` would put the values of one sparsity pattern ({source.describe()}) "
            f"on another ({target.describe()}). Out of place, `A + B` takes the union, and "
            "`W.data = other` adopts a pattern. If this is an averaged copy of a model whose "
            "pattern has changed, call `set_pattern_` on the copy too, or make a new one."
        )


def broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, full) for size, full in pairs)


def sample(dense: Tensor, pattern: Pattern) -> Tensor:
    """The elements of `dense`, broadcast to the whole shape, that lie under the stored entries."""
    dense = dense.reshape([1] * (len(pattern.shape) - dense.dim()) + list(dense.shape))
    sizes, dense_sizes = dense.shape[: pattern.sparse_dim], dense.shape[pattern.sparse_dim :]
    # Indexing an expanded tensor would build the whole matrix in backward.
    varying = [dim for dim, size in enumerate(sizes) if size != 1]
    if not varying:
        return dense.reshape(1, *dense_sizes).expand(pattern.nnz, *dense_sizes)
    dense = dense.reshape(*[sizes[dim] for dim in varying], *dense_sizes)
    if len(varying) == pattern.sparse_dim:  # No element is taken twice.
        return dense[tuple(pattern.coordinates())]
    if len(varying) == 1:
        return spread(pattern, dense, varying[0])
    return gathered(dense, tuple(pattern.along(dim) for dim in varying))


def wrap_dim(dim: Any, ndim: int) -> int:
    dim = operator.index(dim)
    if not -ndim <= dim < ndim:
        raise IndexError(f"Dimension {dim} is out of range: it must be in [{-ndim}, {ndim - 1}].")
    return int(dim % ndim)


def wrap_dims(name: str, dims: Any, ndim: int) -> list[int]:
    """One dimension or several, which must differ."""
    wrapped = [wrap_dim(dim, ndim) for dim in listed([dims])]
    if len(set(wrapped)) != len(wrapped):
        raise RuntimeError(f"`{name}` got the same dimension twice in {dims}.")
    return wrapped


def listed(arguments: Sequence[Any]) -> list[Any]:
    """What a function got one by one, or in one sequence."""
    is_nested = len(arguments) == 1 and isinstance(arguments[0], (list, tuple, range))
    return list(arguments[0] if is_nested else arguments)


def on_union(left: Sparse, right: Sparse) -> tuple[Sparse, Sparse]:
    """The same two matrices, stored on one pattern."""
    if left._pattern.matches(right._pattern):
        return left, right
    both, slots = union(left._pattern, right._pattern)

    split = left._pattern.nnz
    return (
        wrap(placed(left.values(), slots[:split], both), both),
        wrap(placed(right.values(), slots[split:], both), both),
    )


def placed(values: Tensor, slots: Tensor, pattern: Pattern) -> Tensor:
    """Values for `pattern`: these at `slots`, and zero elsewhere."""
    return values.new_zeros(pattern.values_shape).index_put((slots,), values)


def nonzeros_outside(dense: Tensor, pattern: Pattern) -> int:
    """How many nonzeros `dense`, broadcast to the whole shape, has where nothing is stored."""
    if dense.is_meta or not (count := int(dense.count_nonzero())):
        return 0
    repeats = math.prod(pattern.shape) // dense.numel()
    if dense.numel() == 1:
        return repeats - math.prod(pattern.values_shape)
    inside = sample((dense != 0).expand(shape_within(dense, pattern)), pattern.to(dense.device))
    return count * repeats - int(inside.count_nonzero())


def shape_within(dense: Tensor, pattern: Pattern) -> list[int]:
    """The shape of `dense`, with the whole size in the dense dimensions of `pattern`."""
    shape = [1] * (len(pattern.shape) - dense.dim()) + list(dense.shape)
    return [*shape[: pattern.sparse_dim], *pattern.shape[pattern.sparse_dim :]]


def would_drop(count: int, pattern: Pattern) -> PatternMismatchError:
    return PatternMismatchError(
        f"A dense tensor has {count} nonzeros outside the sparsity pattern "
        f"({pattern.describe()}), which would be lost. To drop them, pass `dense.sparse_mask(W)`; "
        f"to adopt their pattern, set `W.data = Sparse(dense)`. {STATE_DICT_HINT} "
        f"{PER_ENTRY_HINT}"
    )


def values_within(dense: Tensor, pattern: Pattern) -> Tensor:
    """The values of a dense matrix that has no nonzeros outside `pattern`."""
    if outside := nonzeros_outside(dense, pattern):
        raise would_drop(outside, pattern)
    return sample(dense, pattern.to(dense.device))


def densified(tensor: Tensor) -> Tensor:
    """Under ``torch.func``, PyTorch 2.14 fails at `to_dense` of a tensor that is dense already."""
    return tensor if is_plain(tensor) else tensor.to_dense()


def refuse_window(name: str, dense: Any, pattern: Pattern) -> None:
    """Whoever assigns a part of a flat buffer expects to share its memory from then on."""
    if is_plain(dense) and dense.shape == pattern.shape and dense._base is not None:
        if dense._base.numel() > dense.numel():
            raise unsupported(
                f"{name} = x",
                "got a view into a larger dense tensor, whose memory a sparse one cannot share",
                "To copy its numbers, assign `x.clone()`. Code that keeps the parameters in one "
                "buffer needs `sparsemod.densify(model)`.",
            )


def cast_like(
    dense: Callable[..., Tensor], ours: Callable[..., Tensor], *operands: Tensor
) -> Tensor:
    """``ours(*operands)``, in the dtype that autocast gives to ``dense(*operands)``.

    Which functions it lowers or widens depends on the device and on the version, and for some also
    on what they contract. So `dense` is asked, with operands that have no elements.
    """
    if not is_any_autocast():
        return ours(*operands)
    # A sparse operand moves to the device of a dense one.
    placed = next((each for each in operands if not hasattr(each, "_pattern")), operands[0])
    if not is_autocast(placed):
        return ours(*operands)
    dtype = _result_dtype(dense, operands, placed.device)
    with without_autocast(placed):
        if dtype is None or not dtype.is_floating_point:
            return ours(*operands)
        return ours(*[each.to(dtype) if each.is_floating_point() else each for each in operands])


def as_cast_for(dense: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
    """`values` in the dtype that autocast gives to ``dense(values)``."""
    return cast_like(dense, lambda cast: cast, values)


def _result_dtype(
    dense: Callable[..., Tensor], operands: tuple[Tensor, ...], device: torch.device
) -> torch.dtype | None:
    """None if `dense` refuses. Our own error then names the real sizes."""
    shapes = [[1 if size == 1 else 0 for size in each.shape] for each in operands]
    with contextlib.nullcontext() if torch.compiler.is_dynamo_compiling() else lasting():
        samples = [
            torch.zeros(shape, dtype=each.dtype, device=device)
            for shape, each in zip(shapes, operands, strict=True)
        ]
        try:
            return dense(*samples).dtype
        except (RuntimeError, IndexError):
            return None


def sums_bias_unrounded(x: Tensor) -> bool:
    """Whether a layer's product is `unrounded`. In float32, a GPU would lose its tensor cores, so
    there the bias is added to the rounded product, as dense layers do on strided inputs."""
    return x.is_cpu


def unrounded(factor: Tensor) -> Tensor:
    """A dense factor for a product that is added to: in half precision, it would round first."""
    return derivatives.converted(factor, torch.float32) if factor.dtype in HALF_DTYPES else factor
