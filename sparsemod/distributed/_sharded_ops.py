"""What a sharded sparse tensor covers. All else raises."""

from __future__ import annotations

import importlib
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from sparsemod._errors import name_of, unsupported
from sparsemod._ops.elementwise import AUTOGRAD, IN_PLACE, QUESTIONS, ZERO_PRESERVING
from sparsemod._ops.operands import wrap_dim
from sparsemod._pattern import Pattern
from sparsemod._pattern.core import compact
from sparsemod._pattern.encodings import is_countable
from sparsemod._pattern.indices import index_dtype
from sparsemod._precision import HALF_DTYPES, in_one_dtype, widened, without_autocast
from sparsemod._tensor import Sparse
from sparsemod._tensor.sparse import HANDLERS, Handler, describe, require_matrix, wrap
from sparsemod.distributed import _meshes
from sparsemod.distributed._sharded import COMMUNICATING, SHARED, ShardedPattern, ShardedSparse

_COPIES = """
    to cpu cuda xpu type type_as bfloat16 half float double int long bool clone contiguous
    detach detach_ data empty_like zeros_like view_as_real values module_load __deepcopy__
    constant_ kaiming_uniform_
""".split()
# With a scalar, or with a tensor of the same pattern.
_ARITHMETIC = """
    add sub subtract mul multiply div divide true_divide __add__ __radd__ __sub__ __rsub__ __mul__
    __rmul__ __truediv__ __iadd__ __isub__ __imul__ __itruediv__ __idiv__ __neg__ __abs__
    pow __pow__ clamp clip clamp_min clamp_max dropout
""".split()

SHARED.update(QUESTIONS, AUTOGRAD, _COPIES, _ARITHMETIC, ZERO_PRESERVING)
SHARED.update(f"{name}_" for name in IN_PLACE)
SHARED.update(
    name
    for name in map(name_of, HANDLERS)
    if name.startswith(("is_", "_foreach_", "_fused_", "_amp_"))
)
SHARED.discard("is_nonzero")

for _module in ("torch.optim.optimizer", "torch.utils._foreach_utils"):
    getattr(importlib.import_module(_module), "_foreach_supported_types", []).append(ShardedSparse)


def _register(handler: Handler, *names: str) -> None:
    COMMUNICATING.update(dict.fromkeys(names, handler))


def matmul(input: Any, other: Any) -> DTensor:
    if isinstance(input, ShardedSparse):
        return product("matmul", input, other, -1 if other.dim() == 1 else -2, transpose=False)
    return product("matmul", other, input, -1, transpose=True)


def sparse_mm(sparse: Any, dense: Any, reduce: str = "sum") -> Any:
    return matmul(sparse, dense) if reduce in ("sum", "add") else NotImplemented


def linear(input: Any, weight: Any, bias: Tensor | None = None) -> Any:
    if not isinstance(weight, ShardedSparse):
        return NotImplemented
    return product("linear", weight, input, -1, transpose=False, bias=bias)


def sum_(input: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    dims = [dim] if isinstance(dim, int) else dim or range(input.dim())
    dims = {wrap_dim(each, input.dim()) for each in dims}
    if len(dims) == input.dim():
        total = input.values().sum(dtype=dtype)
        return total.reshape([1] * input.dim()) if keepdim else total  # type: ignore[no-any-return]
    local, *halos = local_matrix("sum", input)
    kept = 1 - dims.pop()
    terms = local if dtype is None else local.to(dtype)
    is_half = terms.dtype in HALF_DTYPES  # It is rounded after the sum over the ranks.
    sums = terms.sum(1 - kept, dtype=torch.float32 if is_half else dtype)
    total = halos[kept].deliver(sums[:, None] if keepdim else sums, kept if keepdim else 0)
    return total.to(terms.dtype) if is_half else total


def norm(input: Any, p: Any = 2, dim: Any = None, keepdim: bool = False, **options: Any) -> Any:
    """That of the whole, which clipping and some optimizers take."""
    order = options.get("ord", 2 if p in ("fro", None) else p)
    if isinstance(order, str) or order <= 0 or dim is not None or keepdim:
        return NotImplemented
    values = input.values()
    # A rank may have no entries, and the largest of nothing is not defined.
    local = torch.cat([values.to_local().flatten(), values.to_local().new_zeros(1)])
    count = input.device_mesh.size(input.device_mesh.ndim - 1)
    norms = torch.linalg.vector_norm(local, order, dtype=options.get("dtype")).reshape(1)
    return torch.linalg.vector_norm(_meshes.as_dtensor(norms, input.device_mesh, 0, count), order)


def _scaling(operation: Any, commutes: bool) -> Handler:
    def scale(input: Any, other: Any, **options: Any) -> Any:
        """By one number for each row or each column."""
        W: Any
        W, vector = (input, other) if isinstance(input, Sparse) else (other, input)
        is_vector = isinstance(vector, Tensor) and not isinstance(vector, Sparse)
        if not is_vector or not (commutes or W is input) or W.dim() != 2:
            return NotImplemented
        rows, columns = W.shape
        dim = {(rows, 1): 0, (1, columns): 1, (columns,): 1}.get(tuple(vector.shape))
        if dim is None:
            return NotImplemented
        local, *halos = local_matrix(operation.__name__, W, vector)
        factors = halos[dim].fetch(vector, min(dim, vector.dim() - 1)).flatten()
        values = operation(local, factors.unsqueeze(1 - dim), **options).values()
        return wrap(_meshes.as_dtensor(values, W.device_mesh, 0, W._pattern.nnz), W._pattern)

    return scale


def view_as(input: Any, other: Any) -> Any:
    """PyTorch finds a leaf's gradient accumulator just one node behind this result."""
    return wrap(input, input._pattern) if input is other else NotImplemented


def refuse_pickling(*args: Any) -> None:
    raise NotImplementedError(
        "A sharded sparse tensor cannot be pickled. Save its module's `state_dict()`, best with "
        "`torch.distributed.checkpoint`, or pickle `W.full_tensor()`."
    )


_register(matmul, "matmul", "__matmul__")
_register(lambda input, mat2: matmul(input, mat2), "mm")
_register(lambda input, vec: matmul(input, vec), "mv")
_register(sparse_mm, "_sparse_mm")
_register(lambda input, other: matmul(other, input), "__rmatmul__")
_register(linear, "linear")
_register(sum_, "sum")
_register(norm, "norm", "linalg_vector_norm")
_register(_scaling(torch.mul, commutes=True), "mul", "multiply", "__mul__", "__rmul__")
_register(_scaling(torch.div, commutes=False), "div", "divide", "true_divide", "__truediv__")
_register(view_as, "view_as")
_register(refuse_pickling, "__reduce_ex__")


class Halo(NamedTuple):
    """The rows or columns that a rank's entries use, and the ranks that hold their numbers.

    A rank numbers them, which gives it a small ordinary matrix, and exchanges no others.
    """

    size: int  # Of the whole dimension.
    used: Tensor  # In rising order.
    asked: list[int]  # How many of those each rank holds.
    requested: Tensor  # What each rank in turn uses of this rank's share, counted from its start.
    served: list[int]  # How many that is for each.
    mesh: DeviceMesh

    def fetch(self, x: DTensor, dim: int) -> Tensor:
        """The slices of `x` along `dim` that this rank uses, along the first dimension."""
        if x.placements[0].is_replicate():
            # Each rank has a part of the gradient, which the first step adds up on the way back.
            whole = x.redistribute(placements=[Replicate()]).to_local(grad_placements=[Partial()])
            return whole.movedim(dim, 0).index_select(0, self.used)
        mine = x.redistribute(placements=[Shard(dim)]).to_local().movedim(dim, 0)
        return _meshes.swap(
            mine.index_select(0, self.requested), self.served, self.asked, self.mesh
        )

    def deliver(self, parts: Tensor, dim: int) -> DTensor:
        """The sum of all ranks' `parts`, one for each of `used`, sharded along `dim`."""
        arrived = widened(_meshes.swap(parts, self.asked, self.served, self.mesh))
        mine = arrived.new_zeros(len(_meshes.share(self.size, self.mesh)), *parts.shape[1:])
        mine = mine.index_add_(0, self.requested, arrived).to(parts.dtype)
        return _meshes.as_dtensor(mine.movedim(0, dim), self.mesh, dim, self.size)


def _halo(used: Tensor, size: int, mesh: DeviceMesh) -> Halo:
    owners = used // _meshes.chunk_size(size, mesh)
    asked = torch.bincount(owners, minlength=mesh.size()).tolist()
    served = _meshes.counts_from_others(asked, mesh)
    requested = _meshes.swap(used, asked, served, mesh) - _meshes.share(size, mesh).start
    return Halo(size, used, asked, requested, served, mesh)


def _renumber(index: Tensor, size: int) -> Tensor:
    """Count only the numbers that are in `index`, in place, and return those."""
    if not is_countable(len(index), size):
        used, numbers = index.unique(return_inverse=True)
        index.copy_(numbers)
        return used.clone()  # type: ignore[no-any-return]
    is_used = index.new_zeros(size, dtype=torch.bool).index_put_(
        (index,), index.new_ones((), dtype=torch.bool)
    )
    index.copy_(is_used.cumsum(0, dtype=index.dtype).index_select(0, index)).sub_(1)
    return is_used.nonzero()[:, 0].to(index.dtype)


def _plan(pattern: ShardedPattern) -> tuple[Pattern, Halo, Halo]:
    indices = pattern.local_indices().to(_meshes.device_of(pattern.mesh))
    halos = []
    for index, size in zip(indices, pattern.shape, strict=True):
        halos.append(_halo(_renumber(index, size), size, pattern.mesh))
    shape = [len(halo.used) for halo in halos]
    return compact(indices.to(index_dtype(*shape)), shape), *halos  # type: ignore[return-value]


def local_matrix(
    name: str, W: ShardedSparse, operand: Tensor | None = None
) -> tuple[Sparse, Halo, Halo]:
    """This rank's matrix, and the halos of its rows and columns. The first call communicates."""
    pattern, mesh = W._pattern, W.device_mesh
    require_matrix(pattern, name)
    if mesh.ndim != 1:
        problem = f"takes a sparse matrix on a mesh of one dimension, but this one is on {mesh}"
        raise unsupported(name, problem, "Under FSDP, use it inside its module's `forward`.")
    if operand is not None and not (type(operand) is DTensor and operand.device_mesh == mesh):
        raise unsupported(
            name,
            f"needs a dense DTensor on {mesh} beside a sharded matrix, but got {describe(operand)}",
            "If all ranks hold that, pass `DTensor.from_local(x, mesh, [Replicate()])`.",
        )
    local, rows, columns = pattern.cached("plan", lambda: _plan(pattern))
    values: DTensor = W.values()  # type: ignore[assignment]
    return wrap(values.to_local().view(-1), local), rows, columns


def product(
    name: str, W: ShardedSparse, x: DTensor, dim: int, transpose: bool, bias: Tensor | None = None
) -> DTensor:
    """The matrix or its transpose, applied along `dim` of `x`, and sharded along it."""
    local, rows, columns = local_matrix(name, W, x)
    source, target = (rows, columns) if transpose else (columns, rows)
    if x.dim() < -dim or x.shape[dim] != source.size:
        raise RuntimeError(
            f"`{name}` cannot multiply {describe(W)} and {describe(x)}: the contracted sizes must "
            "be equal."
        )
    dim += x.dim()
    halo = source.fetch(x, dim)
    flat = halo.reshape(len(halo), math.prod(halo.shape[1:]))
    values, flat = in_one_dtype(name, local.values(), flat)
    local, flat = wrap(widened(values), local._pattern), widened(flat)  # Rounded after all sums.
    with without_autocast(flat):
        parts = (flat.t() @ local).t() if transpose else local @ flat
    result = target.deliver(parts.reshape(len(parts), *halo.shape[1:]), dim)
    return (result if bias is None else result + bias.to(values.dtype)).to(values.dtype)  # type: ignore[return-value]
