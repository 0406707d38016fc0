"""The convolution's two passes as plain functions, and what the tests of bfloat16 share."""

import pytest

from puzzle.backends.cpu.library import INDEX, function
from puzzle.kernels.conv import ConvBackward, ConvForward
from puzzle.kernels.dispatch import tunedPathIsOn


def needBfloat16():
    """Builds for narrower vectors imitate the instruction, so only AVX-512 without it has nothing to test."""
    if not tunedPathIsOn() or not function("bfloat16Support", INDEX)():
        pytest.skip("these kernels cannot multiply in bfloat16")


def conv2d(*args, **options):
    return ConvForward(*args, **options).run()


def conv2dBackward(*args, **options):
    return ConvBackward(*args, **options).run()
