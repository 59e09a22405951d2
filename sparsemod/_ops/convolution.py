"""Convolutions with a sparse weight, which has the shape that the dense weight would have."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from sparsemod._errors import unsupported
from sparsemod._kernels import derivatives
from sparsemod._kernels.windows import Windows, X, Y
from sparsemod._ops.operands import parts_on, sums_bias_unrounded, unrounded
from sparsemod._pattern import Pattern
from sparsemod._precision import in_one_dtype
from sparsemod._tensor import Sparse
from sparsemod._tensor.handlers import functions_named, implements
from sparsemod._tensor.sparse import Handler, describe, is_plain

Sizes = int | Sequence[int]


def _forward(name: str, dims: int) -> Handler:
    def convolution(
        input: Tensor,
        weight: Sparse,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Tensor:
        values, pattern, x = _operands(name, dims, input, weight, bias, groups)
        _check_channels(name, input, x, weight, pattern.shape[1] * groups, groups)
        stride = _sizes(name, "stride", stride, dims, least=1)
        dilation = _sizes(name, "dilation", dilation, dims, least=1)
        if isinstance(padding, str):
            x, padding = _named_padding(name, padding, x, _reach(pattern, dilation), stride)
        padding = _sizes(name, "padding", padding, dims, least=0)
        windows = Windows(list(x.shape[2:]), stride, padding, dilation, groups)
        return _result(
            name, pattern, values, x, bias, Y, windows, is_batched=input.dim() > dims + 1
        )

    return convolution


def _transposed(name: str, dims: int) -> Handler:
    def transposed_convolution(
        input: Tensor,
        weight: Sparse,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        dilation: Sizes = 1,
    ) -> Tensor:
        values, pattern, y = _operands(name, dims, input, weight, bias, groups)
        _check_channels(name, input, y, weight, pattern.shape[0], groups)
        stride = _sizes(name, "stride", stride, dims, least=1)
        dilation = _sizes(name, "dilation", dilation, dims, least=1)
        padding = _sizes(name, "padding", padding, dims, least=0)
        extra = _sizes(name, "output_padding", output_padding, dims, least=0)
        if any(extra[at] >= stride[at] for at in range(dims)):
            raise unsupported(name, f"needs output_padding {extra} to be below the stride {stride}")
        reach = _reach(pattern, dilation)
        size = [
            (y.shape[at + 2] - 1) * stride[at] - 2 * padding[at] + reach[at] + extra[at] + 1
            for at in range(dims)
        ]
        windows = Windows(size, stride, padding, dilation, groups)
        return _result(
            name, pattern, values, y, bias, X, windows, is_batched=input.dim() > dims + 1
        )

    return transposed_convolution


for _dims in (1, 2, 3):
    implements(*functions_named(f"conv{_dims}d"))(_forward(f"conv{_dims}d", _dims))
    implements(*functions_named(f"conv_transpose{_dims}d"))(
        _transposed(f"conv_transpose{_dims}d", _dims)
    )


def _operands(
    name: str, dims: int, input: Tensor, weight: Sparse, bias: Tensor | None, groups: int
) -> tuple[Tensor, Pattern, Tensor]:
    """Values, pattern and a batch of inputs, on one device and in one dtype."""
    if not (is_plain(input) and isinstance(weight, Sparse) and (bias is None or is_plain(bias))):
        way_out = "Call `to_dense()` on the input and the bias."
        raise unsupported(name, "takes a sparse tensor as its weight only", way_out)
    shape = weight._pattern.shape
    if len(shape) != dims + 2 or input.dim() - dims not in (1, 2):
        raise RuntimeError(
            f"`{name}` takes a weight of {dims + 2} dimensions and an input of {dims + 1} or "
            f"{dims + 2}, but got {describe(weight)} and {describe(input)}."
        )
    if weight._pattern.sparse_dim != len(shape):
        way_out = "Build it from the dense weight, as in `SparseParameter(W.to_dense())`."
        raise unsupported(name, "needs a weight whose dimensions are all sparse", way_out)
    if groups < 1 or shape[0] % groups:
        raise RuntimeError(
            f"`{name}` needs a positive number of groups that divides the first size of its "
            f"weight, but got groups={groups} and {describe(weight)}."
        )
    values, pattern = parts_on(weight, input.device)
    values, input = in_one_dtype(name, values, input)
    return values, pattern, input if input.dim() > dims + 1 else input[None]


def _check_channels(
    name: str, input: Tensor, batch: Tensor, weight: Sparse, channels: int, groups: int
) -> None:
    if batch.shape[1] != channels:
        raise RuntimeError(
            f"`{name}` with groups={groups} and {describe(weight)} expects {channels} channels, "
            f"but got {batch.shape[1]} in {describe(input)}."
        )


def _sizes(name: str, option: str, value: Any, dims: int, least: int) -> list[int]:
    sizes = [
        operator.index(each) for each in (value if isinstance(value, (list, tuple)) else [value])
    ]
    if len(sizes) not in (1, dims) or min(sizes) < least:
        raise RuntimeError(
            f"`{name}` takes as its {option} one number or {dims}, none of them below {least}, "
            f"but got {value}."
        )
    return sizes * (dims // len(sizes))


def _reach(weight: Pattern, dilation: list[int]) -> list[int]:
    """From the first tap of a window to its last."""
    return [step * (taps - 1) for taps, step in zip(weight.shape[2:], dilation, strict=True)]


def _named_padding(
    name: str, padding: str, x: Tensor, reach: list[int], stride: list[int]
) -> tuple[Tensor, Sizes]:
    if padding == "valid":
        return x, 0
    if padding != "same" or max(stride) > 1:
        raise RuntimeError(
            f"`{name}` takes numbers as its padding, or 'valid', or 'same' with a stride of 1, but "
            f"got {padding!r} with the stride {stride}."
        )
    if any(each % 2 for each in reach):  # The odd one goes after the input.
        x = F.pad(x, [side for each in reversed(reach) for side in (0, each % 2)])
    return x, [each // 2 for each in reach]


def _result(
    name: str,
    weight: Pattern,
    values: Tensor,
    batch: Tensor,
    bias: Tensor | None,
    role: int,
    windows: Windows,
    is_batched: bool,
) -> Tensor:
    shape = windows.shape_of(role, weight.shape, 0, batch.shape[0])
    if any(size < 1 for size in shape[2:]):
        raise RuntimeError(
            f"`{name}` would give the size {shape[2:]} for an input of size {list(batch.shape[2:])}"
            f", with a kernel of {list(weight.shape[2:])}, padding {windows.padding} and dilation "
            f"{windows.dilation}. The kernel must fit into the padded image."
        )
    if bias is not None and bias.shape != (shape[1],):
        raise RuntimeError(
            f"`{name}` needs a bias of shape ({shape[1]},), but got {describe(bias)}."
        )
    if bias is not None:
        bias, _ = in_one_dtype(name, bias, batch)
        if sums_bias_unrounded(batch):
            values, batch = unrounded(values), unrounded(batch)
    if values.is_meta:
        result = (values.sum() * batch.sum()).expand(shape).clone()
    else:
        result = derivatives.convolution(weight, values, batch, role, *windows)
    if bias is not None:
        result = (result + bias.view(-1, *[1] * len(windows.size))).to(bias.dtype)
    return result if is_batched else result.squeeze(0)
