"""Binding of src/philox.c."""

from puzzle.backends.cpu.library import native, source, target
from puzzle.backends.cpu.threads import threadCount
from puzzle.core.array import GPUArray
from puzzle.core.recording import launch


def philox(words: GPUArray, key: int, stream: GPUArray | int, firstBlock: int = 0) -> None:
    number, pointer = (0, source(stream)) if isinstance(stream, GPUArray) else (stream, None)
    launch(native().philox, target(words), words.size, firstBlock, key, number, pointer, threadCount())
