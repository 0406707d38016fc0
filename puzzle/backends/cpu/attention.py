"""Bindings of src/attention.c."""

from typing import Any

from puzzle.backends.cpu.library import FLOAT, native, runWithWorkspace, source, structure
from puzzle.backends.cpu.threads import threadCount
from puzzle.core.array import GPUArray, allocate
from puzzle.kernels.layout import contiguous

Attention = structure(
    "samples heads queries keys size hiddenSample hiddenHead hiddenQuery threads",
    "q k v dy kept hidden weights y dq dk dv",
)


def attend(
    q: GPUArray, k: GPUArray, v: GPUArray, heads: int, hidden: GPUArray | None, kept: GPUArray | None
) -> tuple[GPUArray, GPUArray]:
    weights, y = allocate((len(q), heads, q.shape[1], k.shape[1]), FLOAT), allocate(q.shape, FLOAT)
    _run(native().attend, heads, q=q, k=k, v=v, hidden=hidden, kept=kept, weights=weights, y=y)
    return weights, y


def attendBackward(
    q: GPUArray, k: GPUArray, v: GPUArray, weights: GPUArray, kept: GPUArray | None, dy: GPUArray
) -> tuple[GPUArray, GPUArray, GPUArray]:
    dq, dk, dv = (allocate(x.shape, FLOAT) for x in (q, k, v))
    _run(
        native().attendBackward, weights.shape[1], q=q, k=k, v=v, weights=weights, kept=kept, dy=dy, dq=dq, dk=dk, dv=dv
    )
    return dq, dk, dv


def _run(kernel: Any, heads: int, **given: GPUArray | None) -> None:
    arrays = {name: contiguous(array) for name, array in given.items() if array is not None}
    (samples, queries, width), steps = arrays["q"].shape, [0, 0, 0]
    if (hidden := arrays.get("hidden")) is not None:
        steps = [stride if size > 1 else 0 for size, stride in zip(hidden.shape[:3], hidden.strides, strict=False)]
    sizes = samples, heads, queries, arrays["k"].shape[1], width // heads, *steps, threadCount()
    runWithWorkspace(kernel, Attention(*sizes, **{name: source(array) for name, array in arrays.items()}))
