"""The tuned kernels for NVIDIA GPUs. They take float32 and float16, and compute in float32."""

from puzzle.backends.cuda import attention, bindings, matrix, sdpa
from puzzle.backends.cuda.bfloat16 import bfloat16Obstacle
from puzzle.backends.cuda.conv import tuneConvolution
from puzzle.backends.cuda.fused import prepareLoop
from puzzle.backends.cuda.indexing import addToRows, sumRuns

__all__ = [
    "addToRows",
    "attention",
    "bfloat16Obstacle",
    "bindings",
    "matrix",
    "obstacle",
    "prepareLoop",
    "sdpa",
    "sumRuns",
    "tuneConvolution",
]


def obstacle() -> None:
    """There is none: CuPy brings its own compiler."""
