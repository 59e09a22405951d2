"""PyTorch's Python functions, run past their own check for ``__torch_function__``."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.overrides import handle_torch_function, has_torch_function
from torch.testing import assert_close

from sparsemod import Sparse, SparseParameter
from sparsemod._tensor.handlers import without_dispatch
from tests.helpers import ring


def scaled_product(W, x, before_check=lambda: None, *, scale=3):
    before_check()
    if has_torch_function((W, x)):
        return handle_torch_function(scaled_product, (W, x), W, x, scale=scale)
    return scale * (W @ x)


def assert_dispatches():
    with pytest.raises(NotImplementedError, match="scaled_product"):
        scaled_product(Sparse(ring()), ring()[0])


def test_the_body_has_its_keyword_defaults_and_sees_the_matrix():
    x = torch.arange(5.0).double()
    assert_close(without_dispatch(scaled_product)(Sparse(ring()), x), 3 * ring() @ x)
    assert_dispatches()
    assert has_torch_function is torch.overrides.has_torch_function


def test_an_error_before_the_check_leaves_the_next_one_in_force():
    with pytest.raises(ZeroDivisionError):
        without_dispatch(scaled_product)(Sparse(ring()), ring()[0], lambda: 1 / 0)
    assert_dispatches()
    assert has_torch_function is torch.overrides.has_torch_function


def test_another_thread_neither_takes_the_pass_nor_loses_its_own():
    W, x, handler = Sparse(ring()), torch.arange(5.0).double(), without_dispatch(scaled_product)
    expected = 3 * ring() @ x

    def meanwhile():
        with ThreadPoolExecutor(1) as other:
            other.submit(assert_dispatches).result()
            other.submit(lambda: assert_close(handler(W, x), expected)).result()

    assert_close(handler(W, x, meanwhile), expected)


@pytest.mark.parametrize(
    "differentiate", [torch.autograd.grad, lambda loss, W: loss.backward(inputs=[W])]
)
def test_a_hook_inside_the_backward_pass_sees_the_matrix(differentiate):
    W, x, seen = SparseParameter(ring()), torch.arange(5.0).double(), []
    y = W @ x
    y.register_hook(lambda gradient: seen.append(W @ gradient))
    differentiate(y.sum(), W)
    assert_close(seen, [ring().sum(1)])
