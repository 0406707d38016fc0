"""Binding of src/philox.c."""

from puzzle.device.array import GPUArray
from puzzle.kernels.cpu.library import native, target
from puzzle.kernels.cpu.threads import threadCount


def philox(words: GPUArray, key: int, stream: int, firstBlock: int = 0) -> None:
    native().philox(target(words), words.size, firstBlock, key, stream, threadCount())
