"""Under a GPU's autocast, which widens more functions than the CPU's, results have dense dtypes."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

from sparsemod import Sparse
from tests.helpers import densify, ring

FUNCTIONS = {
    **{name: getattr(torch, name) for name in "sum nansum mean norm var std amax".split()},
    **{name: getattr(torch, name) for name in "log1p expm1 sinh tan square tanh".split()},
    "asin": lambda W: (W / 2).asin(),
    "pow": lambda W: W**3,
    "row sums": lambda W: W.sum(1),
    "row norms": lambda W: W.norm(dim=1),
    "vector_norm": lambda W: torch.linalg.vector_norm(W, 1, 0),
    "matrix_norm": torch.linalg.matrix_norm,
    "matrix_norm 1": lambda W: torch.linalg.matrix_norm(W, 1),
    "linalg.norm": torch.linalg.norm,
    "normalize": F.normalize,
    "cosine_similarity": lambda W: F.cosine_similarity(W, W.to_dense() + 1),
    "weight_norm": lambda W: torch._weight_norm(W, W.amax(1, keepdim=True).to_dense(), 0),
    "norm_except_dim": torch.norm_except_dim,
    "mse_loss": lambda W: F.mse_loss(W, -W),
}


# Of the operators that CUDA's autocast runs in float32, those that these functions reach.
WIDENED = """
    asin expm1 log1p sinh tan pow.Tensor_Scalar sum sum.dim_IntList softmax.int log_softmax.int
    linalg_vector_norm linalg_matrix_norm linalg_matrix_norm.str_ord cosine_similarity mse_loss
    norm.Scalar norm.ScalarOpt_dim
""".split()


@pytest.fixture(autouse=True)
def policy_of_cuda(device):
    """Simulated devices have no policy of their own."""

    def widen(operator, *args, **kwargs):
        args = tree_map_only(torch.Tensor, torch.Tensor.float, args)
        with torch.autocast("sim", enabled=False):
            return operator(*args, **kwargs)

    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in WIDENED if device.type == "sim" else ():
            packet, _, overload = name.partition(".")
            operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
            library.impl(name, functools.partial(widen, operator), "AutocastPrivateUse1")
        with torch.autocast(device.type, torch.float16):
            assert torch.ones(2, device=device).half().sum().dtype is torch.float32
        yield


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_follows_the_dense_policy(device, name, dtype):
    dense = ring(dtype=dtype).to(device)
    with torch.autocast(device.type, dtype):
        actual, expected = densify(FUNCTIONS[name](Sparse(dense))), FUNCTIONS[name](dense)
    assert_close(actual, expected, rtol=2 * torch.finfo(dtype).eps, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax_follows_the_dense_policy(device, name, dtype):
    dense = (ring() + ring(shift=2).flip(0).abs()).to(device, dtype)
    with torch.autocast(device.type, dtype):
        actual = getattr(torch.sparse, name)(Sparse(dense), 1).values()
        expected = getattr(torch, name)(dense.masked_fill(dense == 0, -torch.inf), 1)
    assert_close(actual, expected[dense != 0], rtol=2 * torch.finfo(dtype).eps, atol=0)
