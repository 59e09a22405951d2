import pytest

from sparsemod import _native


@pytest.fixture(params=["portable", "native"])
def backend(request, monkeypatch):
    if request.param == "portable":
        monkeypatch.setattr(_native, "library", None)
    elif _native.library is None:
        pytest.skip("the native kernels are not built, or are turned off")


@pytest.fixture(scope="session", params=_native.runnable())
def build(request):
    """Each build of the native kernels that this processor can run."""
    return _native.load(request.param) or pytest.skip(f"no {request.param} build is installed")
