"""``torch.func``. Its transforms wrap their arguments and unwrap their results in C++."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import stateless
from torch.utils._pytree import tree_leaves

from sparsemod import state_dict as checkpoint
from sparsemod.integrations import patch
from sparsemod.modules import own_sparse
from sparsemod.tensor import Sparse, describe, is_plain, own, unsupported, wrap

_transforms = importlib.import_module("torch._functorch.eager_transforms")
_vmap = importlib.import_module("torch._functorch.vmap")


def _refuse(problem: str, values: Any) -> None:
    for leaf in tree_leaves(values):
        if isinstance(leaf, Sparse):
            raise unsupported(
                "torch.func",
                f"cannot {problem} {describe(leaf)}",
                "Pass or return `W.values()`, and use `W.with_values(...)` inside the function.",
            )


@patch.wrap(_transforms, "_wrap_tensor_for_grad", entry=(_transforms, "grad_and_value_impl"))
def wrap_for_grad(original: Callable[..., Any], value: Any, level: int) -> Any:
    """The gradient then is a plain tensor aligned with the values, as ``W.grad`` is."""
    if not isinstance(value, Sparse):
        return original(value, level)
    return own(original(value, level), value._pattern)


@patch.wrap(_transforms, "_undo_create_differentiable")
def unwrap_for_grad(original: Callable[..., Any], inps: Any, level: int | None = None) -> Any:
    _refuse("return", inps)
    return original(inps, level)


@patch.wrap(_vmap, "_create_batched_inputs", entry=(_vmap, "vmap_impl"))
def batch(original: Callable[..., Any], dims: Any, args: Any, level: int, spec: Any) -> Any:
    for dim, arg in zip(dims, args, strict=True):
        if dim is not None and isinstance(arg, Sparse):
            _refuse("map over", arg)
    return original(dims, args, level, spec)


@patch.wrap(_vmap, "_maybe_remove_batch_dim")
def unbatch(original: Callable[..., Any], name: str, output: Any, *args: Any) -> Any:
    if isinstance(output, Sparse):
        _refuse("return", output)
    return original(name, output, *args)


def functionalize(original: Callable[..., Any], value: Any, *args: Any, **kwargs: Any) -> Any:
    _refuse("functionalize", value)
    return original(value, *args, **kwargs)


patch.wrap(_transforms, "_maybe_wrap_functional_tensor")(functionalize)
patch.wrap(_transforms, "_maybe_unwrap_functional_tensor")(functionalize)


@patch.wrap(stateless, "_functional_call", entry=(torch.func, "functional_call"))
def functional_call(
    original: Callable[..., Any],
    module: nn.Module,
    tensors: dict[str, Tensor],
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Join the four entries that a state dict has for each sparse tensor."""
    joined = {}
    for prefix, owner in module.named_modules(remove_duplicate=False):
        for name, live in own_sparse(owner):
            key = f"{prefix}.{name}" if prefix else name
            if key in tensors:
                joined[key] = _joined(tensors, key, live)
    if not joined:
        return original(module, tensors, *args, **kwargs)
    parts = {f"{key}.{suffix}" for key in joined for suffix in checkpoint.SUFFIXES}
    whole = {key: joined.get(key, value) for key, value in tensors.items() if key not in parts}
    result = original(module, whole, *args, **kwargs)
    # PyTorch reports buffers that the call replaced by writing them back.
    tensors.update({key: value for key, value in whole.items() if value is not joined.get(key)})
    return result


def _joined(tensors: dict[str, Tensor], key: str, live: Sparse) -> Tensor:
    given = tensors[key]
    if not is_plain(given):
        return given
    if f"{key}.indices" in tensors:
        return wrap(*checkpoint.read(tensors, key, live._pattern))
    if given.dim() != live.dim():
        raise ValueError(
            f"`functional_call` got {describe(given)} for `{key}`, which is {describe(live)}. "
            "Pass the whole `state_dict()`, or `W.with_values(values)`."
        )
    return given
