import copy

import pytest
import torch

from sparsemod import prune_
from tests.test_calibration import convolutions, correlated, encoder, outputs, sparse_weights


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("build", "shape", "dim"), [(convolutions, (8, 8, 9, 9), 1), (encoder, (8, 9, 16), 2)]
)
def test_calibration_does_as_well_as_on_the_cpu(build, shape, dim, dtype, devices):
    model, x = build().to(dtype), correlated(*shape, dim=dim).to(dtype)
    expected, moved = outputs(model, x), copy.deepcopy(model).to(devices[1])
    for sparsity in (0.3, 0.6):
        prune_(model, sparsity, calibration=x.split(4))
        prune_(moved, sparsity, calibration=x.to(devices[1]).split(4))
    assert [(W.nnz(), W.device) for W in sparse_weights(moved)] == [
        (W.nnz(), devices[1]) for W in sparse_weights(model)
    ]
    error = (outputs(moved, x.to(devices[1])).cpu() - expected).norm()
    assert error < 1.3 * (outputs(model, x) - expected).norm()
