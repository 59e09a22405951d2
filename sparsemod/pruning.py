"""From a pruned dense model to a sparse one, and back."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn
from torch.nn.utils import prune

from sparsemod import state_dict as checkpoints
from sparsemod.errors import warn_caller
from sparsemod.modules import own_sparse
from sparsemod.parameter import SparseBuffer, SparseParameter
from sparsemod.pattern import Pattern, UnknownPattern
from sparsemod.tensor import Sparse, is_plain, own

M = TypeVar("M", bound=nn.Module)
Filter = Callable[[str, Tensor], bool]

# The order in which these layers register their parameters. Pruning moves a weight to the end,
# and an optimizer's state dict goes by position.
_PARAMETER_ORDER = {
    nn.Linear: ["weight", "bias"],
    nn.MultiheadAttention: [
        *("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight"),
        *("in_proj_bias", "bias_k", "bias_v"),
    ],
}


class _Use(NamedTuple):
    """One place where a model holds a tensor. A tied weight has several."""

    key: str
    module: nn.Module
    name: str  # Without the "_orig" that pruning adds.
    mask: Tensor | None


def sparsify(
    model: M, *, filter: Filter | None = None, checkpoint: Mapping[str, Any] | None = None
) -> M:
    """Turn the pruned matrices of `model` into sparse parameters, in place, and return it.

    A weight that ``torch.nn.utils.prune`` manages takes the pattern of its mask. One that its layer
    cannot use in sparse form, such as a convolution's, stays as it is, with a warning. Build the
    optimizer, and wrap the model in DDP, afterwards.

    Args:
        model: The model to convert.
        filter: Given the name and the tensor of a weight without a mask, whether to keep just its
            nonzeros. By default: matrices of linear and attention layers, if half or more are zero.
        checkpoint: A state dict. Just what it holds as sparse is converted, and all of it loaded.
    """
    if checkpoint is not None:
        if filter is not None:
            raise ValueError("`checkpoint` decides what is sparse, so it takes no `filter` too.")
        return _open(model, checkpoint)
    conversions, left_dense = [], []
    for weight, uses in _uses(model).items():
        masks = [use.mask for use in uses if use.mask is not None]
        if not isinstance(weight, nn.Parameter) or not (masks or _is_chosen(weight, uses, filter)):
            continue
        # Tied weights under different masks are different matrices.
        alike = not masks or all(u.mask is not None and u.mask.equal(masks[0]) for u in uses)
        if alike and all(_can_serve(use, weight) for use in uses):
            conversions.append((uses, _from_dense(weight, masks[0] if masks else None)))
        else:
            left_dense += [use.key for use in uses]
    for uses, sparse in conversions:
        _replace(uses, sparse)
    if left_dense:
        warn_caller(
            f"These pruned weights stay dense: {', '.join(left_dense)}. Only matrices can be "
            "sparse, in layers that multiply by them or look up their rows, and tied ones only "
            "under one mask."
        )
    return model


def _uses(model: nn.Module) -> dict[Tensor, list[_Use]]:
    uses = defaultdict(list)
    for prefix, module in model.named_modules():
        pruned = {hook._tensor_name for hook in _pruning_hooks(module).values()}
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if is_plain(tensor) and not nn.parameter.is_lazy(tensor):
                base = name.removesuffix("_orig")
                mask = module._buffers[f"{base}_mask"] if base in pruned else None
                name = name if mask is None else base
                uses[tensor].append(_Use(f"{prefix}.{name}".lstrip("."), module, name, mask))
    return uses  # type: ignore[return-value]


def _pruning_hooks(module: nn.Module) -> dict[int, Any]:
    hooks = module._forward_pre_hooks.items()
    return {key: hook for key, hook in hooks if isinstance(hook, prune.BasePruningMethod)}


def _is_linear(use: _Use) -> bool:
    kinds = [kind for kind in _PARAMETER_ORDER if isinstance(use.module, kind)]
    return bool(kinds) and use.name in _PARAMETER_ORDER[kinds[0]] and use.name.endswith("weight")


def _is_chosen(weight: Tensor, uses: list[_Use], filter: Filter | None) -> bool:
    if weight.is_meta:
        return False
    if filter is not None:
        return any(filter(use.key, weight) for use in uses)
    return any(map(_is_linear, uses)) and 0 < weight.numel() >= 2 * int(weight.count_nonzero())


def _can_serve(use: _Use, weight: Tensor) -> bool:
    if weight.dim() != 2:
        return False
    if isinstance(use.module, nn.Embedding):
        return use.module.max_norm is None and not use.module.sparse
    # A user's own layer gets the benefit of the doubt: what it cannot do raises.
    stock = [kind for kind in type(use.module).__mro__ if kind.__module__.startswith("torch.")]
    return _is_linear(use) or stock[0] in (nn.Module, nn.ParameterList, nn.ParameterDict)


def _from_dense(weight: Tensor, mask: Tensor | None) -> Sparse:
    indices = (weight if mask is None else mask).nonzero().t()
    values = weight.detach()[tuple(indices)]
    if mask is not None:
        values = values * mask[tuple(indices)].to(values.dtype)
    return SparseParameter(own(values, Pattern(indices, weight.shape)), weight.requires_grad)


def _replace(uses: list[_Use], sparse: Sparse) -> None:
    for _, module, name, mask in uses:
        if mask is not None:
            for key, hook in _pruning_hooks(module).items():
                if hook._tensor_name == name:
                    del module._forward_pre_hooks[key]
            for attribute in (name, f"{name}_orig", f"{name}_mask"):
                delattr(module, attribute)
        setattr(module, name, sparse)
        if mask is not None:
            _restore_order(module)


def _restore_order(module: nn.Module) -> None:
    for kind, order in _PARAMETER_ORDER.items():
        if isinstance(module, kind):
            ranks = {name: rank for rank, name in enumerate(order)}
            parameters = module._parameters
            for name in sorted(parameters, key=lambda n: ranks.get(n.removesuffix("_orig"), 99)):
                parameters[name] = parameters.pop(name)


def _open(model: M, checkpoint: Mapping[str, Any]) -> M:
    """Convert what `checkpoint` holds as sparse, after checking all of that, and load it."""
    conversions: list[tuple[list[_Use], Sparse]] = []
    for tensor, uses in _uses(model).items():
        keys = [use.key for use in uses if _is_sparse_in(checkpoint, use.key)]
        if not keys:
            continue
        unknown = UnknownPattern(tensor.shape, tensor.dim(), nnz=0)
        try:
            values, pattern = checkpoints.read(checkpoint, keys[0], unknown)
        except (ValueError, TypeError) as error:
            raise RuntimeError(f'The sparse tensor "{keys[0]}" does not load: {error}') from error
        device = values.device if tensor.is_meta else tensor.device
        sparse = own(values.detach().to(device, tensor.dtype, copy=True), pattern.to(device))
        if isinstance(tensor, nn.Parameter):
            conversions.append((uses, SparseParameter(sparse, tensor.requires_grad)))
        else:
            persistent = uses[0].name not in uses[0].module._non_persistent_buffers_set
            conversions.append((uses, SparseBuffer(sparse, persistent=persistent)))
    on_meta = any(tensor.is_meta for tensor in model.parameters())
    for uses, sparse in conversions:
        _replace(uses, sparse)
    model.load_state_dict(checkpoint, assign=on_meta)
    if on_meta:  # Assigning has untied them.
        for uses, sparse in conversions:
            _replace([use._replace(mask=None) for use in uses], sparse)
    return model


def _is_sparse_in(checkpoint: Mapping[str, Any], key: str) -> bool:
    stored = checkpoint.get(key)
    return isinstance(stored, Tensor) and (f"{key}.indices" in checkpoint or not is_plain(stored))


def dense_state_dict(model: nn.Module) -> dict[str, Any]:
    """The state dict of `model` with each sparse tensor dense, for the original dense model."""
    state = model.state_dict()
    dense: dict[int, Tensor] = {}  # Tied weights share one matrix.
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, tensor in own_sparse(module):
            key = f"{prefix}.{name}".lstrip(".")
            if f"{key}.indices" in state:
                if id(tensor) not in dense:
                    dense[id(tensor)] = tensor.detach().to_dense()
                state[key] = dense[id(tensor)]
                for suffix in checkpoints.SUFFIXES:
                    del state[f"{key}.{suffix}"]
    return state
