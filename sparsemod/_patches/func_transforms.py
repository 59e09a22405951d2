"""``torch.func``. Its transforms wrap their arguments and unwrap their results in C++."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from sparsemod._errors import unsupported
from sparsemod._ops.autograd import batch_of
from sparsemod._patches import patch
from sparsemod._state.modules import has_sparse, own_sparse
from sparsemod._tensor import Sparse
from sparsemod._tensor.handlers import contains_sparse
from sparsemod._tensor.sparse import as_gradient, describe, is_plain, relabel, wrap
from sparsemod._torch_sparse import sources
from sparsemod.serialization import _format1

_TRANSFORMS, _VMAP = "torch._functorch.eager_transforms", "torch._functorch.vmap"

feature = patch.Feature(
    "torch.func",
    "torch.func",
    [
        *(f"{_TRANSFORMS}:{name}" for name in ("grad_and_value_impl", "_vjp_with_argnums")),
        "torch._functorch.apis:vmap_impl",
        "torch.nn.utils.stateless:_functional_call",
    ],
)


def _refusal(problem: str, tensor: Sparse) -> NotImplementedError:
    return unsupported(
        "torch.func",
        f"cannot {problem} {describe(tensor)}",
        "Pass `W.values()`, and use `W.with_values(...)` inside the function.",
    )


def _sparse_leaves(values: Any) -> list[Sparse]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Sparse)]


@feature.wrap(f"{_TRANSFORMS}:_wrap_tensor_for_grad")
def wrap_for_grad(original: Callable[..., Any], value: Sparse, level: int) -> Sparse:
    """Keeps the pattern on an argument of `grad` and `vjp`."""
    rewrap = wrap if torch.compiler.is_dynamo_compiling() else relabel
    return sources.inherit(rewrap(original(value, level), value._pattern), value, is_copy=True)


@feature.wrap(f"{_TRANSFORMS}:_unwrap_for_grad")
def unwrap_for_grad(original: Callable[..., Any], value: Sparse, level: int) -> Sparse:
    """Keeps it on a result, such as the gradient."""
    return as_gradient(original(value.values(), level), value._pattern)


@feature.wrap(f"{_VMAP}:_create_batched_inputs")
def refuse_mapping(original: Callable[..., Any], dims: Any, inputs: Any, *args: Any) -> Any:
    """Refuses to map over a sparse tensor. `vmap` would take each value for a row, and some of its
    rules call no operator that could trip."""
    for dim, input in zip(dims, inputs, strict=True):
        if dim is not None and isinstance(input, Sparse):
            raise _refusal("map over", input)
    return original(dims, inputs, *args)


@feature.wrap(f"{_VMAP}:_remove_batch_dim")
def stack_results(
    original: Callable[..., Any], result: Sparse, level: int, count: int, dim: int
) -> Tensor:
    """Stacks the sparse results of `vmap`, such as a gradient for each sample, as matrices."""
    return batch_of(original(result.values(), level, count, 0), result._pattern).movedim(0, dim)


def _has_sparse_module(arguments: Sequence[Any]) -> bool:
    module = arguments[0]
    if not isinstance(module, nn.Module):
        return False
    if torch.compiler.is_dynamo_compiling():  # An older one cannot trace the quicker search.
        return contains_sparse([*module.parameters(), *module.buffers()])
    return has_sparse(module)


@feature.wrap("torch.nn.utils.stateless:_functional_call", _has_sparse_module)
def functional_call(
    original: Callable[..., Any],
    module: nn.Module,
    tensors: dict[str, Tensor],
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Joins the four entries that a state dict has for each sparse tensor."""
    joined = {}
    for prefix, owner in module.named_modules(remove_duplicate=False):
        for name, live in own_sparse(owner):
            key = f"{prefix}.{name}" if prefix else name
            if key in tensors:
                joined[key] = _joined(tensors, key, live)
    if not joined:
        return original(module, tensors, *args, **kwargs)
    parts = {f"{key}.{suffix}" for key in joined for suffix in _format1.SUFFIXES}
    whole = {key: joined.get(key, value) for key, value in tensors.items() if key not in parts}
    result = original(module, whole, *args, **kwargs)
    # PyTorch reports buffers that the call replaced by writing them back.
    tensors.update({key: value for key, value in whole.items() if value is not joined.get(key)})
    return result


def _in_place_of(live: Sparse, given: Sparse) -> Sparse:
    given = sources.succeed(given, live)
    return sources.amend(given, has_value=True) if live.requires_grad else given


def _joined(tensors: dict[str, Tensor], key: str, live: Sparse) -> Tensor:
    given = tensors[key]
    if isinstance(given, Sparse) and given._source is None and live._source is not None:
        return _in_place_of(live, Sparse(given))
    if not is_plain(given):
        return given
    if f"{key}.indices" in tensors:
        return _in_place_of(live, wrap(*_format1.read(live._pattern, tensors, key)))
    if given.dim() != live.dim():
        raise ValueError(
            f"`functional_call` got {describe(given)} for `{key}`, which is {describe(live)}. "
            "Pass the whole `state_dict()`, or `W.with_values(values)`."
        )
    return given
