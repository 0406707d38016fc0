"""The tuned kernels for NVIDIA GPUs. They take float32 and float16, and compute in float32."""

from puzzle.backends.cuda import matrix
from puzzle.backends.cuda.bindings import sumRuns
from puzzle.backends.cuda.capability import bfloat16Obstacle
from puzzle.backends.cuda.conv import tuneConvolution
from puzzle.backends.cuda.fused import prepareLoop

__all__ = ["bfloat16Obstacle", "matrix", "obstacle", "prepareLoop", "sumRuns", "tuneConvolution"]


def obstacle() -> None:
    """There is none: CuPy brings its own compiler."""
