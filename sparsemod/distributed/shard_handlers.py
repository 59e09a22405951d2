"""What a sharded sparse tensor covers. All else raises."""

from __future__ import annotations

import importlib
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from sparsemod.distributed import meshes
from sparsemod.distributed.halos import local_matrix, product
from sparsemod.distributed.sharded import COMMUNICATING, SHARED, ShardedSparse
from sparsemod.errors import name_of
from sparsemod.precision import HALF_DTYPES
from sparsemod.tensor import Sparse
from sparsemod.tensor.operands import wrap_dim
from sparsemod.tensor.pointwise import AUTOGRAD, IN_PLACE, QUESTIONS, ZERO_PRESERVING
from sparsemod.tensor.sparse import wrap
from sparsemod.tensor.table import HANDLERS, Handler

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
    return torch.linalg.vector_norm(meshes.as_dtensor(norms, input.device_mesh, 0, count), order)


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
        return wrap(meshes.as_dtensor(values, W.device_mesh, 0, W._pattern.nnz), W._pattern)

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
