"""The whole backward pass of a fully connected layer and its ReLU, as one operation: small nets notice each call."""

from puzzle.core.array import GPUArray, allocate
from puzzle.kernels.checks import expect, expectOutput
from puzzle.kernels.dispatch import tunableInAnyType
from puzzle.kernels.matrix import multiplyInto, sumColumnsInto
from puzzle.kernels.vector import wherePositive


def denseBackward(
    x: GPUArray,
    w: GPUArray,
    transposed: bool,
    dy: GPUArray,
    y: GPUArray | None,
    wantInput: bool,
    dw: GPUArray | None,
    db: GPUArray | None,
    scale: float,
    momentum: float,
    mayOverwriteDy: bool,
) -> GPUArray | None:
    """For the matrices y = x w + b, rectified if y is given: return dx if `wantInput`, and blend into dw and db.

    With `transposed`, w and dw are stored so. It may write over a spare dy.
    """
    name, (rows, insize), dtype = "denseBackward", x.shape, x.dtype
    outsize = dy.shape[-1]
    expect(name, "w", w, (outsize, insize) if transposed else (insize, outsize), dtype)
    expect(name, "dy", dy, (rows, outsize), dtype)
    if y is not None:
        expect(name, "y", y, dy.shape, dtype)
    for label, total, shape in ("dw", dw, w.shape), ("db", db, (outsize,)):
        if total is not None:
            expect(name, label, total, shape, dtype)
            expectOutput(name, label, total, w)
    dx = allocate(x.shape, dtype) if wantInput else None
    propagate(x, w, transposed, dy, y, dx, dw, db, scale, momentum, mayOverwriteDy)
    return dx


@tunableInAnyType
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
) -> None:
    if y is not None:
        dy = wherePositive(dy, y, out=dy if mayOverwriteDy else None)
    if db is not None:
        sumColumnsInto(db, dy, scale, momentum)
    if dx is not None:
        multiplyInto(dx, dy, w, False, not transposed, 1.0, 0.0, None, False)
    if dw is not None:
        multiplyInto(dw, *((dy, x) if transposed else (x, dy)), True, False, scale, momentum, None, False)
