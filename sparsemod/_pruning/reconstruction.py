"""The sparse matrix whose products come closest to those of a given one.

With G the sum of x xᵀ over a layer's inputs, putting V in place of W costs its outputs the squared
error trace((V - W) G (V - W)ᵀ). ADMM picks the entries that stay, a few less in each step, and
conjugate gradients then fit their values. Both consist of matrix products, and never make the host
wait for the device.
"""

from __future__ import annotations

import torch
from torch import Tensor

from sparsemod._pruning.rewiring import without_smallest

_PICKING_STEPS, _FITTING_STEPS = 8, 4
# For inputs that are scaled to a norm of 1: the pull of each weight to its old value, which keeps
# a few inputs from being learnt by heart.
_DAMPING = 0.05
# ADMM's. With less than the diagonal of G, entries of unrelated inputs would drop out by turns.
_PENALTY = 1 + _DAMPING
_SAMPLE = 1 << 15


def reconstruct(weight: Tensor, present: Tensor, gram: Tensor, kept: int) -> tuple[Tensor, Tensor]:
    """New values for `weight`, and the mask of the `kept` entries that stay of those `present`.

    It is a stack of matrices, ``(groups, outputs, inputs)``, and `gram` has G for each. That is
    overwritten.
    """
    norms = _normalize(gram)
    target = (weight * norms).contiguous()
    size = target.abs().amax().clamp(min=torch.finfo(target.dtype).tiny)
    target /= size  # So that no square overflows or vanishes.
    start, stays = _pick(target, present, gram, kept)
    return _fit(start, target, stays, gram) * size / norms, stays


def _normalize(gram: Tensor) -> Tensor:
    """Scale each input to a norm of 1, and return the norms, relative to the largest.

    An input that is far fainter than the others counts as unrelated to them. Otherwise it could get
    a huge weight to stand in for one, which would do harm as soon as it is not so faint.
    """
    limits, norms = torch.finfo(gram.dtype), gram.diagonal(dim1=1, dim2=2).sqrt().unsqueeze(1)
    faint = (0.1 * norms.mean(2, keepdim=True)).clamp(min=(limits.tiny / limits.eps) ** 0.5)
    scales = (norms.square() + faint.square()).sqrt()
    gram.div_(scales).div_(scales.mT).diagonal(dim1=1, dim2=2).fill_(1 + _DAMPING)
    return (norms / norms.amax().clamp(min=limits.tiny)).clamp(min=1e-6)


def _pick(target: Tensor, present: Tensor, gram: Tensor, kept: int) -> tuple[Tensor, Tensor]:
    """The masked values and their mask. Until the last step, a dropped entry can come back."""
    pull = gram.clone()
    pull.diagonal(dim1=1, dim2=2).add_(_PENALTY)
    pull = torch.cholesky_inverse(torch.linalg.cholesky_ex(pull).L).mul_(_PENALTY)
    dropped, proposal = target.numel() - kept, target
    for step in range(1, _PICKING_STEPS):
        sizes = proposal.abs().where(present, -1)
        share = dropped / target.numel() * (step / _PICKING_STEPS) ** 0.5
        masked = proposal * (present & (sizes >= _rough_quantile(sizes, share)))
        debt = proposal - masked
        proposal = torch.baddbmm(target + debt, masked - debt - target, pull)
    sizes = proposal.abs().where(present, -1)
    stays = without_smallest(sizes.flatten(), dropped).view(target.shape)
    return proposal * stays, stays


def _rough_quantile(sizes: Tensor, share: float) -> Tensor:
    sample = sizes.flatten()[:: sizes.numel() // _SAMPLE | 1].sort().values
    return sample[int(share * len(sample))]


def _fit(values: Tensor, target: Tensor, stays: Tensor, gram: Tensor) -> Tensor:
    """Conjugate gradients on the entries that stay. Each row is a problem of its own."""

    def dot(first: Tensor, second: Tensor) -> Tensor:
        return (first * second).sum(2, keepdim=True)

    tiny = torch.finfo(values.dtype).tiny
    direction = residual = (target - values) @ gram * stays
    error = dot(residual, residual)
    for _ in range(_FITTING_STEPS):
        change = direction @ gram * stays
        length = error / dot(direction, change).clamp(min=tiny)
        values, residual = values + length * direction, residual - length * change
        before, error = error, dot(residual, residual)
        direction = residual + error / before.clamp(min=tiny) * direction
    return values
