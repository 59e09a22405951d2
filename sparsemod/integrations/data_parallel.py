"""``nn.DataParallel``, ``data_parallel`` and ``replicate``."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._utils import _get_device_index
from torch.nn.parallel import _functions, comm, scatter_gather
from torch.utils._pytree import tree_leaves

from sparsemod import formats
from sparsemod.errors import UnregisteredSparseWarning, warn_caller
from sparsemod.integrations import patch
from sparsemod.modules import unregistered
from sparsemod.tensor import Sparse, contains_sparse, describe, unsupported, wrap

# The package's attribute of this name is the function, not its module.
_replicate = importlib.import_module("torch.nn.parallel.replicate")
_ENTRY = (nn.DataParallel, "forward")


def _device(device: Any) -> torch.device:
    index = -1 if device == -1 else _get_device_index(device, optional=True, allow_cpu=True)
    accelerator = torch.accelerator.current_accelerator()
    return (
        torch.device("cpu")
        if index == -1 or not accelerator
        else torch.device(accelerator.type, index)
    )


@patch.wrap(_replicate, "_broadcast_coalesced_reshape", entry=_ENTRY)
def broadcast(
    original: Callable[..., list[list[Tensor]]],
    tensors: Sequence[Tensor],
    devices: Sequence[Any],
    detach: bool = False,
) -> list[list[Tensor]]:
    """Send the values with the dense tensors. Indices cross once, here on the main thread."""
    if not contains_sparse(tensors):
        return original(tensors, devices, detach)
    plain = [_sendable(tensor) if isinstance(tensor, Sparse) else tensor for tensor in tensors]
    return [
        [
            _received(copy, tensor) if isinstance(tensor, Sparse) else copy
            for copy, tensor in zip(copies, tensors, strict=True)
        ]
        for copies in original(plain, devices, detach)
    ]


def _sendable(tensor: Sparse) -> Tensor:
    values = tensor.values()
    # A coalesced broadcast loses the shape of an empty tensor.
    return values if values.numel() else torch.cat([values.flatten(), values.new_zeros(1)])


def _received(values: Tensor, source: Sparse) -> Sparse:
    pattern = source._pattern
    if not source.numel():
        values = values[:0].reshape(pattern.values_shape)
    return wrap(values, pattern.replica(values.device))


@patch.wrap(_replicate, "_replicatable_module", entry=_ENTRY)
def warn_of_unregistered(
    original: Callable[..., bool], module: nn.Module, memo: Any = None
) -> bool:
    if memo is None:  # Otherwise this is the recursion into a child.
        names = [
            name
            for name, owner, attribute, found in unregistered(module)
            if not (attribute in owner._buffers and found.is_sparse and not found.requires_grad)
        ]
        if names:
            warn_caller(
                f"{type(module).__name__} holds sparse tensors that will not be replicated to the "
                f"other devices: {', '.join(names)}. Wrap each in `sparsemod.SparseParameter` or "
                "`SparseBuffer`, or call `sparsemod.register_sparse(model)` once.",
                UnregisteredSparseWarning,
            )
    return original(module, memo)


@patch.wrap(scatter_gather, "scatter")
def warn_of_foreign_inputs(
    original: Callable[..., Any], inputs: Any, target_gpus: Any, dim: int = 0
) -> Any:
    if len(target_gpus) > 1 and any(map(formats.is_torch_sparse, tree_leaves(inputs))):
        warn_caller(
            "A torch_sparse.SparseTensor among the inputs is neither split nor moved: every "
            "replica gets the original. Pass `sparsemod.Sparse(tensor)` to have it split, or make "
            "it a `SparseBuffer` of the module to have it whole on every device.",
            UnregisteredSparseWarning,
        )
    return original(inputs, target_gpus, dim)


@patch.wrap(_functions.Scatter, "apply")
def scatter(original: Callable[..., Any], devices: Any, sizes: Any, dim: int, input: Tensor) -> Any:
    if not isinstance(input, Sparse):
        return original(devices, sizes, dim, input)
    if not input._pattern.is_matrix:
        way_out = "Pass its `to_dense()`, or make it a `SparseBuffer` of the module."
        raise unsupported("scatter", f"splits only matrices, but got {describe(input)}", way_out)
    chunks = input.chunk(len(devices), dim) if sizes is None else input.split(sizes, dim)
    return tuple(chunk.to(_device(device)) for chunk, device in zip(chunks, devices, strict=False))


@patch.wrap(_functions.Gather, "apply")
def gather(original: Callable[..., Any], device: Any, dim: int, *outputs: Tensor) -> Any:
    if not contains_sparse(outputs):
        return original(device, dim, *outputs)
    return torch.cat([output.to(_device(device)) for output in outputs], dim)


@patch.wrap(comm, "_handle_complex")
def refuse_raw_copies(original: Callable[..., Tensor], tensor: Tensor) -> Tensor:
    """Each primitive in `comm` passes its tensors through here, on their way to C++."""
    if isinstance(tensor, Sparse):
        way_out = (
            "Use `replicate`, `scatter` and `gather` of `torch.nn.parallel`, or `W.to(device)`."
        )
        raise unsupported("torch.nn.parallel.comm", "would copy the values alone", way_out)
    return original(tensor)
