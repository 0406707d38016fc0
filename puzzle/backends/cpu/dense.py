"""A fully connected layer's backward pass on src/columns.c and src/matmul.c."""

from typing import Any

from puzzle.backends.cpu.library import FLOAT, native, runWithWorkspace, source, target
from puzzle.backends.cpu.matrix import MOST_DEPTH, Columns, Matmul
from puzzle.backends.cpu.threads import threadCount
from puzzle.core.array import GPUArray, addressOf, allocate
from puzzle.kernels.layout import contiguous


def propagate(
    x: GPUArray,
    w: GPUArray,
    transposed: bool,
    dy: GPUArray,
    y: GPUArray | None,
    dx: GPUArray | None,
    dw: GPUArray | None,
    db: GPUArray | None,
    scale: float,
    momentum: float,
    mayOverwriteDy: bool,
) -> Any:
    library, threads, (rows, insize), outsize = native(), threadCount(), x.shape, dy.shape[1]
    if rows > MOST_DEPTH or outsize > MOST_DEPTH:
        return NotImplemented
    x, w, dy, y = contiguous(x), contiguous(w), contiguous(dy), None if y is None else contiguous(y)
    passed = dy if y is None or mayOverwriteDy else allocate(dy.shape, FLOAT)
    gradient = addressOf(passed)

    if y is not None or db is not None:
        arguments = Columns(rows, outsize, threads, addressOf(dy), source(y), gradient, target(db), scale, momentum)
        runWithWorkspace(library.blendColumnSums, arguments)
    if dx is not None:
        sizes = 1, rows, insize, outsize, False, not transposed, False, threads
        runWithWorkspace(library.matmul, Matmul(*sizes, gradient, addressOf(w), None, target(dx), 1, 0))
    if dw is not None:
        operands = (gradient, addressOf(x)) if transposed else (addressOf(x), gradient)
        sizes = 1, w.shape[0], w.shape[1], rows, True, False, False, threads
        runWithWorkspace(library.matmul, Matmul(*sizes, *operands, None, target(dw), scale, momentum))
    return None
