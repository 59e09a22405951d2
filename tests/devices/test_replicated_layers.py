"""Convolutions and recurrent layers under DataParallel."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from sparsemod import SparseParameter


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 6, 3, padding=1, groups=2)
        self.lstm = nn.LSTM(9, 4, batch_first=True, bidirectional=True)

    def forward(self, x):
        self.lstm.flatten_parameters()
        return self.lstm(self.conv(x).flatten(2))[0]


@pytest.mark.parametrize("density", [0, 0.4])
def test_outputs_and_gradients_equal_one_device(devices, ids, density):
    dense, x = Network().double(), torch.randn(7, 4, 3, 3, dtype=torch.float64)
    sparse = copy.deepcopy(dense)
    for ours, theirs in zip(sparse.children(), dense.children(), strict=True):
        for name, weight in theirs.named_parameters():
            if weight.dim() > 1:
                weight.data *= torch.rand_like(weight) < density
                setattr(ours, name, SparseParameter(weight))
    actual, expected = nn.DataParallel(sparse.to(devices[0]), ids)(x).cpu(), dense(x)
    assert_close(actual, expected)
    (actual + expected).sum().backward()
    for ours, theirs in zip(sparse.parameters(), dense.parameters(), strict=True):
        assert_close(ours.grad.cpu().to_dense(), theirs.grad * (theirs != 0))
