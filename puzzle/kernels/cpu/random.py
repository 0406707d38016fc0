"""Binding of src/philox.c."""

from puzzle.device.array import GPUArray
from puzzle.device.recording import launch
from puzzle.kernels.cpu.library import native, source, target
from puzzle.kernels.cpu.threads import threadCount


def philox(words: GPUArray, key: int, stream: GPUArray | int, firstBlock: int = 0) -> None:
    number, pointer = (0, source(stream)) if isinstance(stream, GPUArray) else (stream, None)
    launch(native().philox, target(words), words.size, firstBlock, key, number, pointer, threadCount())
