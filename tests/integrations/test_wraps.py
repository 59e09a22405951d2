"""Every wrap finds its target, and fails closed on a PyTorch that has changed it."""

import importlib.util
import json

import pytest
import torch

from sparsemod._patches import patch
from tests.distributed.launch import ON_LOOPBACK
from tests.helpers import run_python
from tests.integrations import library_uses

FEATURES = {feature.name: feature for feature in patch.FEATURES}
PACKAGES = {
    name: feature.module.partition(".")[0]
    for name, feature in FEATURES.items()
    if name in library_uses.USES
}
OF_PYTORCH = [name for name in FEATURES if name not in PACKAGES]
OPTIONAL = [name for name in PACKAGES if name != "torch_sparse"]
INSTALLED = [name for name in OPTIONAL if importlib.util.find_spec(PACKAGES[name])]
GROUPS = [
    pytest.param([name for name in OF_PYTORCH if name != "DataParallel"], id="most"),
    pytest.param(["torch_sparse"], id="torch_sparse", marks=pytest.mark.torch_sparse),
    pytest.param(
        INSTALLED, id="libraries", marks=pytest.mark.skipif(not INSTALLED, reason="none is here")
    ),
    pytest.param(
        ["DataParallel"],
        id="DataParallel",
        marks=pytest.mark.skipif(torch.__version__ < "2.13", reason="it needs CUDA there"),
    ),
]


def in_use(names):
    """Older compilers are not wrapped: they break their graphs."""
    unused = () if torch.__version__ >= "2.13" else ("torch.compile", "torch.compile for any nnz")
    return [name for name in names if name not in unused]


def test_every_wrap_finds_its_target():
    for name in in_use(OF_PYTORCH + INSTALLED):
        assert FEATURES[name].install(), FEATURES[name].missing


def test_wraps_are_few_and_have_reasons():
    wraps = [wrap for feature in patch.FEATURES for wrap in feature.wraps]
    of_pytorch = sum(len(FEATURES[name].wraps) for name in OF_PYTORCH)
    assert of_pytorch <= 58 + (torch.__version__ < "2.13")  # There, `inputs=` needs one too.
    assert len(wraps) - of_pytorch <= 32
    assert all(wrap.wrapper.__doc__ for wrap in wraps)


@pytest.mark.slow
@pytest.mark.parametrize("names", GROUPS)
def test_changed_target_spares_dense_programs_and_gives_no_wrong_result(names, tmp_path):
    names = in_use(names)
    arguments = "-m", "tests.integrations.drift", tmp_path, *names
    output = run_python(*arguments, CUDA_VISIBLE_DEVICES="", **ON_LOOPBACK)
    results = [json.loads(line) for line in output.splitlines() if line.startswith('["')]
    assert len(results) == 2 * sum(len(FEATURES[name].targets()) for name in names)
    assert not [row for row in results if row[2] != ["right"] or {*row[3]} - {"right", "refused"}]
