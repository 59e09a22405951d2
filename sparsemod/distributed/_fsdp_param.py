"""Keeps the pattern of one parameter in step with what `fully_shard` does to its values."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sparsemod._errors import unsupported
from sparsemod._pattern.pieces import TransientPattern
from sparsemod._tensor import Sparse
from sparsemod._tensor.sparse import as_leaf
from sparsemod.distributed import _sharded
from sparsemod.distributed._building import of_first_rank
from sparsemod.distributed._meshes import placements
from sparsemod.distributed._sharded import ShardedPattern, from_whole

# By this, newer versions notice a parameter that two calls of `fully_shard` both manage.
_IDENTITY = "_fsdp_orig_uid"
# What a second call of the constructor must not replace. Older versions lack the second group.
_SET_ONCE = ("_module_info", "_param_fqn", "_post_load_hook_handle")
_SET_SINCE = ("_has_sharded_grad_dtype_override", "sharded_grad_dtype", "keep_unsharded_storage")


class SparseParam:
    """For the ``FSDPParam`` of a sparse parameter."""

    sharded_param: Any
    _unsharded_param: Any
    _module_info: Any

    def shard_values(
        self,
        construct: Callable[..., None],
        W: Sparse,
        module_info: Any,
        mesh_info: Any,
        post_forward_mesh_info: Any,
        device: torch.device,
        shard_placement_fn: Any,  # Entries have but one dimension to cut.
        *policies: Any,
        **options: Any,
    ) -> None:
        """It takes the arguments of the constructor, and calls that with plain values."""
        name, mesh = module_info.param_name, mesh_info.mesh
        if W._pattern.is_sharded:
            raise unsupported(
                "fully_shard",
                f"cannot shard the sparse parameter `{name}`, which is sharded already",
                "Pass it in `ignored_params`.",
            )
        self._arguments = mesh_info, post_forward_mesh_info, device, None, *policies
        self._construct = functools.partial(construct, **options)
        values, whole = of_first_rank(name, W, mesh)
        self._pattern = from_whole(whole, mesh)
        self._gathered: TransientPattern | None = None
        stand_in = _trained_like(W, values.to(W.device).contiguous())
        if _IDENTITY in vars(W):
            vars(stand_in)[_IDENTITY] = vars(W)[_IDENTITY]
        self._construct(self, stand_in, module_info, *self._arguments)
        vars(W).update(vars(stand_in))
        if self.sharded_param.placements != placements(mesh, 0):
            way_out = "Use DistributedDataParallel to replicate it."
            raise unsupported("This mesh", f"does not shard the sparse parameter `{name}`", way_out)
        _sharded.relabel(self.sharded_param, self._pattern)._source = W._source

    def init_unsharded_param(self, **options: Any) -> None:
        # FSDP's own extension for gathering drops the indices on a single rank, and when it
        # reshards to a smaller group.
        super().init_unsharded_param(**options)  # type: ignore[misc]
        whole = self._pattern.gather()
        if self._gathered is None:
            self._gathered = TransientPattern(self._pattern, whole.device)
            values = self._unsharded_param
            W = _trained_like(values, as_leaf(values.detach(), self._gathered))
            if not whole.nnz and W.is_floating_point():
                _skip_reduction(W, self)
            self._unsharded_param = W
        self._gathered.fill(whole)
        self._unsharded_param._source = self.sharded_param._source

    def free_unsharded_param(self, **options: Any) -> None:
        super().free_unsharded_param(**options)  # type: ignore[misc]
        if self._gathered is not None:
            self._gathered.clear()
        if (coarser := getattr(self, "_sharded_post_forward_param", None)) is not None:
            _sharded.relabel(coarser, self._pattern)._source = self.sharded_param._source

    def _get_grad_inner_tensor(self, gradient: Tensor, **options: Any) -> Any:
        values = gradient.values() if isinstance(gradient, Sparse) else gradient
        return super()._get_grad_inner_tensor(values, **options)  # type: ignore[misc]

    def reset_sharded_param(self, **options: Any) -> None:
        self._follow_load()
        super().reset_sharded_param(**options)  # type: ignore[misc]

    def _follow_load(self) -> None:
        """Have FSDP work out its sizes again, if a load has brought another pattern."""
        info = self._module_info
        W = getattr(info.module, info.param_name)
        pattern = getattr(W, "_pattern", None)
        if pattern is self._pattern or pattern is self._gathered:
            return
        if not isinstance(pattern, ShardedPattern):
            raise TypeError(
                f"`fully_shard` manages `{info.param_name}` as a sparse parameter, but it has been "
                "replaced. Give it another matrix with `load_state_dict`."
            )
        kept = {name: getattr(self, name) for name in _SET_ONCE}
        kept |= {name: value for name, value in vars(self).items() if name in _SET_SINCE}
        sizes = _trained_like(W, torch.empty(pattern.values_shape, dtype=W.dtype, device="meta"))
        # The constructor registers a parameter and a hook, which the real module has already.
        spare = type(info)(nn.Module(), info.param_name)
        self._construct(self, sizes, spare, *self._arguments)
        vars(self).update(kept, sharded_param=W)
        vars(self).pop("_unsharded_param", None)
        self._pattern, self._gathered = pattern, None


def _trained_like(model: Any, data: Tensor) -> Any:
    """`data` as a parameter that takes the kind of gradient that `model` takes."""
    parameter: Any = nn.Parameter(data, model.requires_grad)
    if getattr(model, "_has_grad_dtype_override", False):  # Where FSDP goes by `grad_dtype`.
        parameter.grad_dtype = model.grad_dtype
    return parameter


def _skip_reduction(W: Tensor, fsdp_param: Any) -> None:
    """FSDP cannot reduce a gradient without elements, but an optimizer is to get one."""

    def hand_over(W: Tensor) -> None:
        W.grad, shards = None, fsdp_param.sharded_param
        shards.grad = torch.zeros_like(shards, dtype=getattr(shards, "grad_dtype", None))

    trains = W.requires_grad
    W.requires_grad_().register_post_accumulate_grad_hook(hand_over)
    W.requires_grad_(trains)
