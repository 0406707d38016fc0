"""Binding of src/philox.cu."""

from puzzle.device.array import GPUArray
from puzzle.kernels.cuda.launch import THREADS, blocksFor, kernel


def philox(words: GPUArray, key: int, stream: GPUArray | int, firstBlock: int = 0) -> None:
    stream = int(float(stream)) if isinstance(stream, GPUArray) else stream
    kernel("philox", "philox")([blocksFor(words.size, 4 * THREADS)], words.size, firstBlock, words, key, stream)
