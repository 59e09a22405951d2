import numpy as np
import pytest

from sparsemod import SparseParameter, spy
from tests.helpers import coo, each_matrix

plt = pytest.importorskip("matplotlib.pyplot")
plt.switch_backend("agg")


@pytest.fixture(autouse=True)
def closed():
    yield
    plt.close("all")


@each_matrix
def test_each_entry_is_a_cell_with_its_magnitude(matrix):
    _, ax = plt.subplots()
    assert spy(SparseParameter(matrix()), ax) is ax
    image = ax.images[0].get_array()
    assert np.array_equal(np.ma.getmaskarray(image), matrix() == 0)
    assert np.allclose(image.filled(0), matrix().abs())


def test_large_matrix_is_binned():
    size = 10**9
    ax = spy(SparseParameter(coo([[0, 1, size - 1], [0, 0, 0]], [1.0, -3.0, 2.0], (size, size))))
    image = ax.images[0].get_array()
    assert (image[0, 0], image[-1, 0], image.count()) == (3, 2, 2)
    assert ax.get_xlim()[1] == size - 0.5
