import json

import pytest

from tests.helpers import run_python


@pytest.mark.slow
def test_many_of_pytorchs_operators_give_the_dense_answer_and_none_another():
    pytest.importorskip("expecttest")  # PyTorch's samples import it.
    found = json.loads(run_python("-m", "tests.ops.opinfo_sweep").splitlines()[-1])
    assert not found["wrong"]
    assert len(found["answered"]) >= 220 and len(found["for_matrices"]) >= 160
