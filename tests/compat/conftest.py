import pytest

from tests.compat.support import gpuarray, installed


@pytest.fixture(autouse=True)
def puzzleLib():
    with installed():
        yield


@pytest.fixture(params=[dtype for dtype, _ in gpuarray.dtypesSupported()])
def dtype(request):
    return request.param


@pytest.fixture
def atol(dtype):
    return dict(gpuarray.dtypesSupported())[dtype]
