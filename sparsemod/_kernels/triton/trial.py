"""The trial on first use: every kernel once, on small integers, whose sums are exact."""

from __future__ import annotations

import torch
from torch import Tensor

from sparsemod._kernels.triton import bitmaps, segments
from sparsemod._pattern import Pattern
from sparsemod._pattern.core import compact

_TOKENS = 16


def run(device: torch.device, dtype: torch.dtype) -> None:
    """Raise unless the kernels compile, and give what the CPU's dense routines give."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randint(-1, 2, shape, generator=generator, device="cpu").double()

    def there(tensor: Tensor) -> Tensor:
        return tensor.to(device, dtype)

    def placed(matrix: Tensor) -> tuple[Pattern, Tensor]:
        return compact(matrix.nonzero().t(), matrix.shape).to(device), there(matrix[matrix != 0])

    matrix, x, grad = draw(96, 160), draw(160, _TOKENS), draw(96, _TOKENS)
    pattern, values = placed(matrix)
    found = bitmaps.few_tokens(pattern, values, there(x[:, 0].clone()), (1, 1), False, [96])
    _compare("few_tokens", found, matrix @ x[:, 0])
    found = bitmaps.few_tokens(pattern, values, there(grad[:, 0].clone()), (1, 1), True, [160])
    _compare("few_tokens_transposed", found, grad[:, 0] @ matrix)
    bitmaps.to_dense_rows(pattern, values, slice(0, 96), found := there(draw(96, 160)))
    _compare("exchange", found, matrix)
    bitmaps.from_dense_rows(pattern, collected := values * 0, slice(0, 96), found)
    _compare("exchange", collected, matrix[matrix != 0])
    bitmaps.mend(pattern, values, there(x).t(), found := there(grad.t() / 0), False)
    _compare("mend", found, (matrix @ x).t())

    matrix[2:, 8:] = 0  # Two rows stay long enough to be cut.
    (pattern, values), is_stored, extent = placed(matrix), matrix != 0, (1, _TOKENS)
    found = segments.product(pattern, values, there(x), extent, False, [96, _TOKENS])
    _compare("product", found, matrix @ x)
    found = segments.sampled(pattern, there(grad), there(x), extent)
    _compare("sampled", found, (grad @ x.t())[is_stored])
    dots, found = segments.gradients(pattern, values, there(x), there(grad), extent, False)
    _compare("product", found, matrix.t() @ grad)
    _compare("product", dots, (grad @ x.t())[is_stored])
    found, _ = segments.extremes(pattern, values, there(x), extent, True, [96, _TOKENS])
    terms = (matrix[..., None] * x).masked_fill(~is_stored[..., None], -torch.inf)
    _compare("extremes", found, terms.amax(1).nan_to_num(neginf=0))


def _compare(kernel: str, found: Tensor, expected: Tensor) -> None:
    if not torch.equal(found.cpu().double(), expected):
        raise ArithmeticError(f"the kernel `{kernel}` gave wrong numbers in its trial")
