"""``nn.DataParallel``, ``data_parallel`` and ``replicate``."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._utils import _get_device_index
from torch.nn.parallel._functions import Gather, Scatter

from sparsemod._errors import UnregisteredSparseWarning, unsupported, warn_caller
from sparsemod._patches import patch
from sparsemod._pattern import formats
from sparsemod._state.modules import unregistered
from sparsemod._tensor import Sparse
from sparsemod._tensor.handlers import contains_sparse, instances
from sparsemod._tensor.sparse import describe, wrap
from sparsemod._torch_sparse import sources

_PARALLEL = "torch.nn.parallel"

feature = patch.Feature(
    "DataParallel",
    _PARALLEL,
    [
        *(f"{_PARALLEL}:{name}" for name in ("DataParallel.forward", "data_parallel", "replicate")),
        f"{_PARALLEL}.comm:broadcast",
    ],
)

# The models in whose lists and dicts nothing was found. Those may hold a whole vocabulary.
_searched: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def _device(device: Any) -> torch.device:
    index = -1 if device == -1 else _get_device_index(device, optional=True, allow_cpu=True)
    accelerator = torch.accelerator.current_accelerator()
    return (
        torch.device("cpu")
        if index == -1 or not accelerator
        else torch.device(accelerator.type, index)
    )


@feature.wrap(f"{_PARALLEL}.replicate:_broadcast_coalesced_reshape")
def broadcast(
    original: Callable[..., list[list[Tensor]]],
    tensors: Sequence[Tensor],
    devices: Sequence[Any],
    detach: bool = False,
) -> list[list[Tensor]]:
    """Sends the values with the dense tensors, and gives each replica its copy of the pattern."""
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
    if not math.prod(pattern.values_shape):
        values = values[:0].reshape(pattern.values_shape)
    return sources.inherit(wrap(values, pattern.replica(values.device)), source, is_copy=True)


def _unreplicated(model: nn.Module) -> list[str]:
    """Names of the sparse tensors that `replicate` would leave behind."""
    names = [
        name
        for name, owner, attribute, found in unregistered(
            model, in_containers=model not in _searched
        )
        if not (attribute in owner._buffers and found.is_sparse and not found.requires_grad)
    ]
    if names:
        _searched.discard(model)
    else:
        _searched.add(model)
    return names


def _is_outermost_with_unreplicated(arguments: Sequence[Any]) -> bool:
    # The recursion into a child passes the set of the modules that it has seen.
    return set not in map(type, arguments) and bool(_unreplicated(arguments[0]))


@feature.wrap(f"{_PARALLEL}.replicate:_replicatable_module", _is_outermost_with_unreplicated)
def warn_of_unregistered(original: Callable[..., bool], module: nn.Module) -> bool:
    """Warns of sparse attributes that will not reach the replicas."""
    warn_caller(
        f"{type(module).__name__} holds sparse tensors that will not be replicated to the other "
        f"devices: {', '.join(_unreplicated(module))}. Wrap each in `sparsemod.SparseParameter` or "
        "`SparseBuffer`, or call `sparsemod.register_sparse(model)` once.",
        UnregisteredSparseWarning,
    )
    return original(module)


def _has_foreign_inputs(arguments: Sequence[Any]) -> bool:
    kind = formats.torch_sparse_class()
    return kind is not None and bool(instances(kind, arguments))


@feature.wrap(f"{_PARALLEL}.data_parallel:scatter_kwargs", _has_foreign_inputs)
def warn_of_foreign_inputs(
    original: Callable[..., Any],
    inputs: Any,
    keywords: Any,
    devices: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Warns of a `SparseTensor` among the inputs, which is neither split nor moved."""
    if len(devices) > 1:
        warn_caller(
            "A torch_sparse.SparseTensor among the inputs is neither split nor moved: every "
            "replica gets the original. Pass `sparsemod.Sparse(tensor)` to have it split, or make "
            "it a `SparseBuffer` of the module to have it whole on every device.",
            UnregisteredSparseWarning,
        )
    return original(inputs, keywords, devices, *args, **kwargs)


def _is_sparse_call_of(function: type) -> patch.Predicate:
    """A subclass has a `forward` of its own, which has to run."""
    return lambda arguments: arguments[0] is function and contains_sparse(arguments)


@feature.wrap(f"{_PARALLEL}._functions:Scatter.apply", _is_sparse_call_of(Scatter))
def scatter(original: Any, cls: type, devices: Any, sizes: Any, dim: int, input: Sparse) -> Any:
    """Splits a sparse input as a matrix."""
    if not input._pattern.is_matrix:
        way_out = "Pass its `to_dense()`, or make it a `SparseBuffer` of the module."
        raise unsupported("scatter", f"splits only matrices, but got {describe(input)}", way_out)
    chunks = input.chunk(len(devices), dim) if sizes is None else input.split(sizes, dim)
    return tuple(chunk.to(_device(device)) for chunk, device in zip(chunks, devices, strict=False))


@feature.wrap(f"{_PARALLEL}._functions:Gather.apply", _is_sparse_call_of(Gather))
def gather(original: Any, cls: type, device: Any, dim: int, *outputs: Tensor) -> Any:
    """Joins sparse outputs as matrices."""
    return torch.cat([output.to(_device(device)) for output in outputs], dim)


@feature.wrap(f"{_PARALLEL}.comm:_handle_complex")
def refuse_raw_copies(original: Any, tensor: Sparse) -> None:
    """Every primitive of `comm` passes its tensors through here to NCCL, which copies raw memory
    and so gets past the tripwire."""
    way_out = "Use `replicate`, `scatter` and `gather` of `torch.nn.parallel`, or `W.to(device)`."
    raise unsupported("torch.nn.parallel.comm", "would copy the values alone", way_out)
