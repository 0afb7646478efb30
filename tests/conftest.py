import pytest

from graphconv.errors import DeviceError
from graphconv.runtime.discovery import find_gpu


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        try:
            find_gpu(0)
        except DeviceError as error:
            pytest.skip(f"needs a GPU: {error}")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
