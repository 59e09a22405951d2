import pytest

from tests.distributed import launch


@pytest.fixture(scope="package", autouse=True)
def shared_processes():
    yield
    launch.close_all()
