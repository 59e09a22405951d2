"""The package installs from a wheel or a git URL, and runs outside the checkout."""

import importlib.metadata
import re
import shutil
import subprocess
import sys

import pytest

import sparsemod
from tests.helpers import ROOT, run_python

PIP = "-m", "pip", "--quiet"
OFFLINE = "--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir"
PROGRAM = """
import torch, sparsemod
from sparsemod import _native
dense, x = torch.eye(5).roll(1, 0), torch.randn(5, 3)
torch.testing.assert_close(sparsemod.SparseParameter(dense) @ x, dense @ x)
print(sparsemod.__file__, _native.build)
"""


@pytest.fixture
def source(tmp_path):
    """A copy of what the build needs, without anything that was built here."""
    folder = tmp_path / "source"
    built = shutil.ignore_patterns("*.so", "*.pyd", "__pycache__")
    shutil.copytree(ROOT / "sparsemod", folder / "sparsemod", ignore=built)
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


def install_and_run(requirement, target, **environment):
    """The build of the kernels that the installed package uses."""
    run_python(*PIP, "install", *OFFLINE, "--target", target, requirement, **environment)
    output = run_python("-c", PROGRAM, cwd=target.parent, PYTHONPATH=str(target))
    location, build = output.rsplit(maxsplit=1)
    assert location.startswith(str(target))
    for name in ("py.typed", "testing/backend.cpp"):
        assert (target / "sparsemod" / name).exists()
    return build


@pytest.mark.slow
def test_wheel_has_native_kernels(source, tmp_path):
    run_python(*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, source)
    (wheel,) = tmp_path.glob("*.whl")
    assert install_and_run(wheel, tmp_path / "site") != "portable"
    assert "-py3-none-" in wheel.name
    if sys.platform == "linux":
        report = " ".join(run_python("-m", "auditwheel", "show", wheel).split())
        assert 'consistent with the following platform tag: "manylinux' in report
        assert "omp" not in " ".join(re.findall(r"lib\w+\.so", report))


def test_git_url_installs_without_a_compiler(source, tmp_path):
    author = "-c", "user.name=test", "-c", "user.email=test@localhost"
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Test"]):
        subprocess.run(["git", *command], cwd=source, check=True, capture_output=True)
    missing = dict.fromkeys(["CC", "CXX"], str(tmp_path / "no-compiler"))
    assert install_and_run(f"git+{source.as_uri()}", tmp_path / "site", **missing) == "portable"


def test_version_is_that_of_the_package():
    assert sparsemod.__version__ == importlib.metadata.version("sparsemod")
