import pytest

import puzzle
from puzzle.autodiff import cpu, gpu
from puzzle.device import devices


@pytest.fixture
def useGpu():
    return puzzle.currentDevice() is not puzzle.cpu()


@pytest.fixture
def contexts(useGpu, monkeypatch):
    """What programs call gpu(0) and gpu(1), as far as there are such."""
    monkeypatch.setattr(devices, "_default", devices._default)
    return [gpu(min(n, devices.visibleGpus()[0] - 1)) if useGpu else cpu() for n in (0, 1)]
