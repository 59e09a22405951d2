"""The places where a model holds each tensor, the masks on them, and putting in another."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.utils import parametrize, prune

from sparsemod._errors import PatternMismatchError
from sparsemod._pattern.caches import lasting
from sparsemod._state import SparseBuffer, SparseParameter, stock_layers
from sparsemod._state.change import Assignments, become
from sparsemod._tensor import Sparse
from sparsemod._tensor.fields import portable
from sparsemod._tensor.sparse import is_plain
from sparsemod.distributed._ddp import note_conversion

# The flags by which PyTorch tells parameters and buffers. A new tensor gets its own.
_ROLE = ("_is_param", "_is_buffer", "persistent", "_is_registered")


class Use(NamedTuple):
    """One place where a model holds a tensor. A tied weight has several."""

    key: str
    module: nn.Module
    name: str  # As the layer reads it, wherever a mask has moved the tensor.
    mask: Tensor | None


def find_uses(model: nn.Module) -> dict[Tensor, list[Use]]:
    """The uses of each dense or sparse parameter and buffer."""
    uses, masks_inside = defaultdict(list), set()
    for prefix, module in model.named_modules():
        if module in masks_inside:
            continue
        for name, tensor, mask in _held_by(module):
            if (is_plain(tensor) or isinstance(tensor, Sparse)) and not nn.parameter.is_lazy(
                tensor
            ):
                uses[tensor].append(Use(f"{prefix}.{name}".lstrip("."), module, name, mask))
        for chain in _mask_parametrizations(module).values():
            masks_inside.update(chain.modules())
    return dict(uses)


def _held_by(module: nn.Module) -> Iterator[tuple[str, Any, Tensor | None]]:
    pruned = {f"{hook._tensor_name}_orig" for hook in _pruning_hooks(module).values()}
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        base = name.removesuffix("_orig") if name in pruned else name
        yield base, tensor, module._buffers[f"{base}_mask"] if name in pruned else None
    for name, (first, *others) in (masked := _mask_parametrizations(module)).items():
        mask = first.mask
        for other in others:
            mask = other(mask)
        yield name, masked[name].original, mask


def _pruning_hooks(module: nn.Module) -> dict[int, Any]:
    """What ``torch.nn.utils.prune`` has put on `module`."""
    hooks = module._forward_pre_hooks.items()
    return {key: hook for key, hook in hooks if isinstance(hook, prune.BasePruningMethod)}


def _mask_parametrizations(module: nn.Module) -> dict[str, Any]:
    """What ``torch.ao.pruning`` has put on `module`, where nothing else computes the weight."""
    kind = getattr(sys.modules.get("torch.ao.pruning.sparsifier.utils"), "FakeSparsity", None)
    if kind is None or not parametrize.is_parametrized(module):
        return {}
    chains = module.parametrizations.items()  # type: ignore[union-attr, operator]
    return {name: chain for name, chain in chains if all(type(step) is kind for step in chain)}


def unmasked_key(key: str, state: Mapping[str, Any]) -> str:
    """A key of `state` without the "_orig" that pruning adds."""
    base = key.removesuffix("_orig")
    return base if f"{base}_mask" in state else key


def keyed_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Each tensor under its key without "_orig". Wrappers make keys differ from module paths."""
    state = model.state_dict(keep_vars=True)
    tensors = ((key, each) for key, each in state.items() if isinstance(each, Tensor))
    return {unmasked_key(key, state): tensor for key, tensor in tensors}


def in_role_of(old: Tensor, new: Tensor, use: Use) -> Tensor:
    """`new` as the parameter or buffer that `old` is, with its attributes."""
    is_sparse = isinstance(new, Sparse)
    is_persistent = use.name not in use.module._non_persistent_buffers_set
    with lasting():
        if isinstance(old, nn.Parameter):
            new = (SparseParameter if is_sparse else nn.Parameter)(new, old.requires_grad)
        elif is_sparse:
            new = SparseBuffer(new, persistent=is_persistent)
    carried = portable(vars(old)) if isinstance(old, Sparse) else vars(old)
    skipped = _ROLE if is_sparse else (*_ROLE, "_source")  # A dense tensor is no graph.
    vars(new).update({name: value for name, value in carried.items() if name not in skipped})
    return new


def replace(uses: list[Use], tensor: Tensor) -> None:
    """Put `tensor` in each of these places, and take their masks off."""
    for _, module, name, mask in uses:
        if mask is None:
            setattr(module, name, tensor)
        else:
            order = [each.removesuffix("_orig") for each in module._parameters]
            _unmask(module, name)
            setattr(module, name, tensor)
            # Pruning moves a weight to the end, and an optimizer's state dict goes by position.
            _reorder(module, [*stock_layers.parameter_order(module), *order, name])
        stock_layers.adapt(module)


def turn_into(old: Tensor, new: Tensor, uses: list[Use], also: Assignments = tuple) -> Tensor:
    """`replace`, but a parameter stays the object that optimizers hold. Returns what is there."""
    if not isinstance(old, nn.Parameter) or old.device != new.device:
        replace(uses, new)
        return new
    memory = old.untyped_storage()
    note_conversion(use.module for use in uses)
    become(old, new, also)
    replace(uses, old)
    # On CUDA, a recurrent layer's biases are views of one buffer with the weights that are gone.
    for other in uses[0].module.parameters(recurse=False):
        if type(other) is nn.Parameter and other.untyped_storage() is memory:
            with lasting():
                other.data = other.detach().clone()
    return old


def refuse_step_in_backward(key: str, weight: Tensor) -> None:
    if "_in_backward_optimizers" in vars(weight):
        raise PatternMismatchError(
            f'"{key}" cannot be converted while an optimizer steps it inside the backward pass: '
            "that optimizer could not follow. Convert the model before applying it."
        )


def _unmask(module: nn.Module, name: str) -> None:
    if name in _mask_parametrizations(module):
        # PyTorch deletes a property of the class, which deep copies of the module share.
        shared = type(module)
        module.__class__ = type(shared.__name__, shared.__bases__, dict(vars(shared)))
        parametrize.remove_parametrizations(module, name, leave_parametrized=False)
        return
    for key, hook in _pruning_hooks(module).items():
        if hook._tensor_name == name:
            del module._forward_pre_hooks[key]
    for attribute in (name, f"{name}_orig", f"{name}_mask"):
        delattr(module, attribute)


def _reorder(module: nn.Module, order: list[str]) -> None:
    parameters = module._parameters
    for name in sorted(parameters, key=lambda name: order.index(name.removesuffix("_orig"))):
        parameters[name] = parameters.pop(name)


def is_under_fsdp(module: nn.Module) -> bool:
    """Its weights are sharded, though they look whole during a pass and after some."""
    return hasattr(module, "_is_fsdp_managed_module")


def refuse_shards(function: str, key: str, tensor: Sparse) -> None:
    if tensor._pattern.is_sharded or tensor._pattern.is_gathered:
        raise NotImplementedError(
            f'`{function}` needs whole matrices, but each rank holds only a shard of "{key}". Save '
            "the model with torch.distributed.checkpoint, and load that into one that is not "
            "sharded."
        )
