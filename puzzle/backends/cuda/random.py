"""Binding of src/philox.cu."""

from puzzle.backends.cuda.launch import THREADS, blocksFor, kernel
from puzzle.core.array import GPUArray


def philox(words: GPUArray, key: int, stream: GPUArray | int, firstBlock: int = 0) -> None:
    draw = (0, stream) if isinstance(stream, GPUArray) else (stream, None)
    kernel("philox", "philox")([blocksFor(words.size, 4 * THREADS)], words.size, firstBlock, words, key, *draw)
