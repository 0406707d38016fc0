import logging
import os

import hypothesis
import numpy as np
import pytest
from hypothesis.internal.conjecture import providers

import puzzle
from puzzle.gpuarray import memoryPool
from puzzle.kernels import portableKernels

os.environ.setdefault("PUZZLE_DEVICE", "cpu")  # `make test-cuda` and `make test-gpu` choose otherwise.

hypothesis.settings.register_profile(
    "puzzle",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("PUZZLE_TEST_EXAMPLES", "60")),
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("puzzle")
# It also draws the literals of whichever modules have been imported, so a test's cases would depend on those before it.
providers._get_local_constants = lambda: providers._local_constants

if "-fsanitize=address" in os.environ.get("PUZZLE_CFLAGS", ""):
    memoryPool.limit = 0  # An overrun inside a segment would go unseen.


def pytest_runtest_setup(item):
    if item.get_closest_marker("cpuOnly") and puzzle.currentDevice() is not puzzle.cpu():
        pytest.skip("for the CPU")


@pytest.fixture(autouse=True)
def seeded():
    puzzle.seed(0)


@pytest.fixture(autouse=True)
def noFalseAlarms(request):
    """A test that gets a warning must ask for it, by `caplog` or the mark `warned`."""
    records = []
    listener, logger = logging.Handler(logging.WARNING), logging.getLogger("puzzle")
    listener.emit = records.append
    logger.addHandler(listener)
    yield
    logger.removeHandler(listener)
    if "caplog" not in request.fixturenames and not request.node.get_closest_marker("warned"):
        assert [x.getMessage() for x in records if "works in place" not in x.getMessage()] == []


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=["tuned", "portable"])
def eitherPath(request):
    if request.param == "tuned":
        yield
    else:
        with portableKernels():
            yield
