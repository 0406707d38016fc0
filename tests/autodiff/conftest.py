import pytest

import puzzle
from puzzle.autodiff import advice, cpu, gpu
from puzzle.core import devices


@pytest.fixture
def useGpu():
    return puzzle.currentDevice() is not puzzle.cpu()


@pytest.fixture
def contexts(useGpu, monkeypatch):
    """What programs call gpu(0) and gpu(1), as far as there are such."""
    monkeypatch.setattr(devices, "_default", devices._default)
    return [gpu(min(n, devices.visibleGpus()[0] - 1)) if useGpu else cpu() for n in (0, 1)]


@pytest.fixture
def told(caplog):
    """A function that gives the warnings since it was last called."""
    advice._warnAt.cache_clear()

    def messages():
        found = list(caplog.messages)
        caplog.clear()
        return found

    return messages
