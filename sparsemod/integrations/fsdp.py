"""FSDP shards a parameter by its shape, which for a sparse one is not that of its storage."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.fsdp import _init_utils
from torch.distributed.fsdp._fully_shard import _fsdp_init

from sparsemod.integrations import patch
from sparsemod.ops.collectives import require_agreement
from sparsemod.tensor import Sparse, unsupported

_ENTRY = (fsdp.FullyShardedDataParallel, "__init__")


def _cannot_shard(api: str, name: str, option: str) -> NotImplementedError:
    return unsupported(
        api,
        f"cannot shard the sparse parameter `{name}`",
        f"Make it an ignored parameter with `{option}`. It then stays whole on every rank, and "
        "averaging its gradient is up to you: `all_reduce(W.grad)`.",
    )


@patch.wrap(_fsdp_init, "_verify_managed_param", entry=(fsdp, "fully_shard"))
def refuse_to_shard(original: Callable[..., None], name: str, param: Tensor) -> None:
    if isinstance(param, Sparse):
        raise _cannot_shard("fully_shard", name, "ignored_params={W}")
    original(name, param)


@patch.wrap(_init_utils, "_verify_managed_params", entry=_ENTRY)
def refuse_to_flatten(
    original: Callable[..., None], module: nn.Module, params: list[Tensor]
) -> None:
    for param in params:
        if isinstance(param, Sparse):
            name = next(name for name, each in module.named_parameters() if each is param)
            raise _cannot_shard("FullyShardedDataParallel", name, "ignored_states=[W]")
    original(module, params)


@patch.wrap(_init_utils, "_sync_module_params_and_buffers", entry=_ENTRY)
def check_buffers(
    original: Callable[..., None], module: nn.Module, params: list[Tensor], process_group: Any
) -> None:
    buffers = {name: each for name, each in module.named_buffers() if isinstance(each, Sparse)}
    require_agreement(buffers, process_group, "Load one checkpoint on all ranks before wrapping.")
    original(module, params, process_group)
