"""The tuned CPU kernels: C sources in `src/`, the machinery that compiles them, and their bindings."""

from puzzle.backends.cpu import bindings, ctc, products, reductions, strided, tokens
from puzzle.backends.cpu.conv import algorithmName
from puzzle.backends.cpu.conv_search import tuneConvolution
from puzzle.backends.cpu.fused import prepareLoop
from puzzle.backends.cpu.library import obstacle
from puzzle.backends.cpu.products import bfloat16Obstacle
from puzzle.backends.cpu.sequence import joinedCalls
from puzzle.backends.cpu.threads import threadCount

__all__ = [
    "algorithmName",
    "bfloat16Obstacle",
    "bindings",
    "ctc",
    "joinedCalls",
    "obstacle",
    "prepareLoop",
    "products",
    "reductions",
    "strided",
    "threadCount",
    "tokens",
    "tuneConvolution",
]
