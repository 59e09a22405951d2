"""Sends CPU tensors through the Triton kernels: on a GPU if there is one, else interpreted."""

import contextlib
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map_only

from sparsemod import _native
from sparsemod._kernels import triton


@contextlib.contextmanager
def triton_on_cpu_tensors(launch=None):
    pytest.importorskip("triton")
    from sparsemod._kernels.triton import bitmaps, segments

    launch = launch or (_on_gpu if torch.cuda.is_available() else _interpreted)
    passed = {(torch.device("cpu"), dtype): True for dtype in _native.DTYPES}
    with (
        mock.patch.object(_native, "library", None),
        mock.patch.multiple(triton, DEVICE_TYPES={"cpu"}, PREFERRED_DTYPES=_native.DTYPES),
        mock.patch.multiple(triton, _verdicts=passed, _warned=set()),
        mock.patch.object(segments, "launch", launch),
        mock.patch.object(bitmaps, "launch", launch),
    ):
        yield


def _on_gpu(kernel, grid, like, *arguments, warps):
    from sparsemod._kernels.triton.launch import launch

    def moved(tensor):
        return torch.empty_like(tensor, device="cuda").copy_(tensor.detach())

    copies = tree_map_only(torch.Tensor, moved, arguments)
    launch(kernel, grid, moved(like), *copies, warps=warps)
    for name, argument, copy in zip(kernel.arg_names, arguments, copies, strict=True):
        if name in _written(kernel, arguments) and argument is not None:
            argument.data.copy_(copy)


def _written(kernel, arguments):
    names = {"result", "partials", "dots", "best", "winners", "partial_winners"}
    is_collecting = dict(zip(kernel.arg_names, arguments, strict=True)).get("COLLECTS")
    return names | {"values" if is_collecting else "panel"}


def _interpreted(kernel, grid, like, *arguments, warps):
    """Fails unless each load or store stays within one of the arrays that the kernel was given."""
    from triton.runtime.interpreter import InterpreterBuilder

    spans = {
        name: (each.data_ptr(), each.data_ptr() + each.nbytes)
        for name, each in zip(kernel.arg_names, arguments, strict=True)
        if isinstance(each, torch.Tensor)
    }

    def checked(access, mask_at, names):
        def check(builder, pointers, *rest):
            used = pointers.data[np.broadcast_to(rest[mask_at].data, pointers.data.shape)]
            assert not used.size or any(
                spans[name][0] <= used.min() and used.max() < spans[name][1] for name in names
            ), f"{kernel.fn.__name__} has left its arrays in {access.__name__}"
            return access(builder, pointers, *rest)

        return check

    written = _written(kernel, arguments) & set(spans)
    with (
        mock.patch.multiple(
            InterpreterBuilder,
            create_masked_load=checked(InterpreterBuilder.create_masked_load, 0, spans),
            create_masked_store=checked(InterpreterBuilder.create_masked_store, 1, written),
        ),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore", RuntimeWarning)  # NumPy remarks on inf and NaN.
        kernel[grid](*arguments)
