"""A few elements are found by a search, in each encoding."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from sparsemod import PatternMismatchError, Sparse, SparseParameter
from sparsemod._pattern.encodings import BITMAP
from tests.helpers import ring, scattered

# The dense tensor, and the bytes of a column in its encoding.
SOURCES = {
    "ring": (lambda: ring(), None),
    "large ring": (lambda: ring(4096, dtype=torch.float32), None),
    "bitmap": (lambda: scattered(300, 333, 0.5), BITMAP),
    "wide bitmap": (lambda: scattered(7, 4096 * 3 + 70, 0.6), BITMAP),
    "narrow columns": (lambda: scattered(20, 65536, 0.02), 2),
    "wide columns": (lambda: scattered(9, 100_000, 0.03), 4),
    "coordinates": (lambda: scattered(60_000, 9, 0.05), None),
    "three dimensions": (lambda: scattered(40 * 30, 50, 0.4).view(40, 30, 50), None),
    "vector": (lambda: scattered(1, 50_000, 0.4)[0], None),
}


@pytest.fixture(scope="module", params=SOURCES)
def dense(request):
    make, encoding = SOURCES[request.param]
    dense = make()
    if "ring" not in request.param:
        dense[1] = 0  # An empty row.
        assert getattr(Sparse(dense)._pattern.encoding, "column_bytes", None) == encoding
    return dense


def some_positions(dense):
    """The corners, the first and last entries, and others of which about half are stored."""
    stored, last = dense.nonzero(), torch.tensor(dense.shape) - 1
    anywhere = torch.stack([torch.randint(size, (200,)) for size in dense.shape], 1)
    ends = torch.stack([0 * last, last, last.clamp(max=1), stored[0], stored[-1]])
    return torch.cat([ends, anywhere, stored[torch.randint(len(stored), (200,))]]).T


def test_positions_and_elements(dense):
    W, numbers = Sparse(dense), torch.full(dense.shape, -1)
    numbers[dense != 0] = torch.arange(W.nnz())
    for few in some_positions(dense).split(7, 1):
        assert_close(W.index_of(few), numbers[tuple(few)])
        assert_close(W[tuple(few)], dense[tuple(few)])
        assert_close(W[tuple(few[:, 0].tolist())], dense[tuple(few[:, 0].tolist())])


def test_gradient_of_repeated_and_absent_elements(dense):
    W, dense = Sparse(dense), dense.clone().requires_grad_()
    key = tuple(some_positions(dense)[:, [0, 1, 2, 3, 3, 3, -1]])
    values, seed = W.values().requires_grad_(), torch.randn(7, dtype=dense.dtype)
    W.with_values(values)[key].backward(seed)
    dense[key].backward(seed)
    assert_close(values.grad, dense.grad[dense != 0])
    gradient = torch.func.grad(lambda values: W.with_values(values)[key] @ seed)(values.detach())
    assert_close(gradient, values.grad)


def test_assignment(dense):
    W, dense = Sparse(dense), dense.clone()
    stored, absent = (tuple(mask.nonzero()[-3].tolist()) for mask in (dense != 0, dense == 0))
    W[stored] = dense[stored] = 7
    with pytest.raises(PatternMismatchError):
        W[absent] = 7
    assert torch.equal(W.to_dense(), dense)


class LargestResult(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
        if type(result) is torch.Tensor and not (func.is_view or func._schema.is_mutable):
            self.elements = max(self.elements, result.numel())
        return result


def test_no_step_is_as_large_as_the_matrix(dense, monkeypatch):
    W, key = SparseParameter(dense), tuple(dense.nonzero()[3].tolist())
    if W.nnz() > 512:  # Decoding is hidden from modes.
        monkeypatch.setattr(W._pattern, "_decoded", None)
    with LargestResult() as largest:
        W[key], W.index_of(torch.tensor(key)[:, None])
        with torch.no_grad():
            W[key] = 3
    assert largest.elements <= 512
