"""A pytest plugin, `-p tests.cuda.stand_in.plugin`, that gives the tests two GPUs made of NumPy and g++.

The real CuPy, NVRTC and cuDNN frontend must be installed: they say which calls exist, compile every kernel, and
plan every convolution. Only the execution is imitated. It cannot show races between blocks, the order of
streams, or speed.
"""

import os
import sys

from tests.cuda.stand_in import convolutions, library, pycuda

sys.modules.update(library.MODULES | pycuda.MODULES)
convolutions.install()
os.environ["PUZZLE_DEVICE"] = "cuda"
