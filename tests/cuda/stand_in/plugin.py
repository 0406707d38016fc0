"""A pytest plugin, `-p tests.cuda.stand_in.plugin`, that gives the tests two GPUs made of NumPy and g++.

The real CuPy, NVRTC and cuDNN frontend must be installed: they say which calls exist, compile every kernel, and
plan every convolution. Only the execution is imitated. It cannot show races between blocks, the order of
streams, or speed.
"""

import functools
import os
import sys

import pytest

from tests.cuda.stand_in import blas, frontend, library, pycuda

sys.modules.update(library.MODULES | pycuda.MODULES)
frontend.install()
os.environ["PUZZLE_DEVICE"] = "cuda"


def pytest_addoption(parser):
    parser.addoption("--graphs", action="store_true", help="run every test under puzzle.kernels.allowGraphs()")


def pytest_configure(config):
    if config.getoption("--graphs"):  # A test that was not written for graphs may have a layer that gets none.
        config.addinivalue_line("filterwarnings", "ignore:a step cannot be captured:RuntimeWarning")


@pytest.fixture(autouse=True, scope="session")
def ownCublas(request):
    from puzzle.backends.cuda import blas as binding
    from puzzle.kernels import allowGraphs

    load = binding._library
    binding._library = functools.cache(lambda: blas.Library(load()))
    allowGraphs(request.config.getoption("--graphs"))
