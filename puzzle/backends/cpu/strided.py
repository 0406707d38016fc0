"""Tables with which src/elementwise.c walks over arrays of any strides, such as slices and broadcasts."""

import functools
import struct
from collections.abc import Sequence
from typing import Any

from puzzle.backends.cpu.library import INDEX, POINTER, function, target
from puzzle.backends.cpu.threads import threadCount
from puzzle.core.access import addressOf, isContiguous
from puzzle.core.array import GPUArray, Shape
from puzzle.core.recording import launch
from puzzle.kernels import layout
from puzzle.kernels.dispatch import SINGLE

MOST_AXES, MOST_ARRAYS, MOST_GATHERED = 8, 32, 8
SHORTEST_TURNED = 8


@layout.moveElements.onCpu
def moveElements(out: GPUArray, array: GPUArray, adds: bool) -> Any:
    if not (_isOfFloats(out) and _isOfFloats(array)) or not (axes := _axesOf(out.shape, out.strides, array.strides)):
        return NotImplemented
    axes = _inCopyingOrder(axes)
    kernel = function("copyStrided", None, POINTER, POINTER, POINTER, INDEX, INDEX, INDEX)
    return launch(kernel, target(out), addressOf(array), _packed(sum(axes, ())), int(adds), out.size, threadCount())


def _inCopyingOrder(axes: list[Shape]) -> list[Shape]:
    """The source's innermost axis goes beside the target's, so that C transposes blocks; or inside a short one."""
    sizes, _, fromSteps = axes
    last, found = MOST_AXES - 1, [n for n, step in enumerate(fromSteps) if step == 1 and sizes[n] > 1]
    if not found or fromSteps[last] in (0, 1):
        return axes
    inner = [last, found[0]] if sizes[last] < min(SHORTEST_TURNED, sizes[found[0]]) else [found[0], last]
    order = [*(n for n in range(MOST_AXES) if n not in inner), *inner]
    return [tuple(row[n] for n in order) for row in axes]


def walkOver(inputs: Sequence[GPUArray], outs: Sequence[GPUArray]) -> tuple[bytes | None, list[bool]]:
    """The table for a loop, if it is to gather any of its inputs; and which. A dense one is quicker to transpose."""
    like = outs[0]
    gathers = [_isOfFloats(x) and not (isContiguous(x) or layout.isChannelsLast(x)) for x in inputs]
    axes = _axesOf(like.shape, like.strides, *(x.strides for x, does in zip(inputs, gathers, strict=True) if does))
    if not (axes and 0 < sum(gathers) <= MOST_GATHERED and len(inputs) + len(outs) <= MOST_ARRAYS):
        return None, [False] * len(inputs)
    table, steps = [len(inputs) + len(outs), *axes[0]], iter(axes[2:])
    for array, isGathered in zip([*inputs, *outs], gathers + [False] * len(outs), strict=True):
        table += (0, *next(steps)) if isGathered else (array.dtype.itemsize, *axes[1])
    return _packed(table), gathers


@functools.lru_cache(maxsize=1024)
def _axesOf(shape: Shape, *strides: Shape) -> list[Shape]:
    """The sizes, and each array's steps, in the first one's memory order and on as few axes as can be; or nothing."""
    axes = [(1, *[0] * len(strides))] * MOST_AXES
    for size, *bytesApart in sorted(zip(shape, *strides, strict=True), key=lambda axis: -abs(axis[1])):
        steps, (outerSize, *outerSteps) = [step // SINGLE.itemsize for step in bytesApart], axes[-1]
        if size > 1:
            joins = outerSteps == [size * step for step in steps]
            axes[len(axes) - joins :] = [(size * outerSize if joins else size, *steps)]
    return list(zip(*axes[-MOST_AXES:], strict=True)) if axes[-MOST_AXES - 1 :][0][0] == 1 else []


def _isOfFloats(array: GPUArray) -> bool:
    return array.dtype == SINGLE and array._data.flags.aligned


def _packed(indices: Sequence[int]) -> bytes:
    return struct.pack(f"{len(indices)}q", *indices)
