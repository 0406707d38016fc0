"""Rules that make shapes and constants, and that move elements about."""

import itertools
import math
from typing import Any

import numpy as np

from puzzle.onnx.importing.values import (
    Integers,
    Rules,
    Value,
    along,
    axesOf,
    axisOf,
    filled,
    integers,
    number,
    require,
)
from puzzle.ops.arrange import Cut, Join
from puzzle.plan.trace import Array


def constantOfShape(shape: Value, *, value: np.ndarray | None = None, net: Any) -> Value:
    value = np.zeros(1, np.float32) if value is None else value
    return filled(integers(shape), value.item(), net._typeFor(value.dtype.name))


def counted(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    return np.arange(number(start), number(limit), number(delta)).astype(start.dtype, copy=False)


def reshape(x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    return x.reshape([x.shape[n] if size == 0 and not allowzero else size for n, size in enumerate(integers(shape))])


def flatten(x: Value, *, axis: int = 1) -> Value:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def concatenate(first: Value, *others: Value, axis: int) -> Value:
    parts = [first, *others]
    if first.dtype.kind == "f" and all(isinstance(part, Array) for part in parts):
        return Join(axisOf(axis, first.ndim))(*parts)
    return np.concatenate(parts, axis)


def _cut(x: Value, sizes: Integers, axis: int) -> list[Value]:
    require(sum(sizes) == x.shape[axis] and min(sizes) >= 0, f"cannot cut {x.shape[axis]} elements into {sizes}")
    if isinstance(x, Array) and x.dtype.kind == "f" and not x.trace.servesAnySize:
        return list(Cut(axis, tuple(sizes))(x))
    return [x[along(axis, slice(*ends))] for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def split(x: Value, split: Value = None, *, axis: int = 0, num_outputs: int = 0, outputs: int) -> Value:
    require(num_outputs in (0, outputs), f"it has {outputs} outputs, but num_outputs is {num_outputs}")
    size = x.shape[axis := axisOf(axis, x.ndim)]
    each = -(-size // outputs)
    return tuple(_cut(x, integers(split) or [*[each] * (outputs - 1), size - each * (outputs - 1)], axis))


def splitToSequence(x: Value, split: Value = None, *, axis: int = 0, keepdims: int = 1) -> list[Value]:
    size = x.shape[axis := axisOf(axis, x.ndim)]
    if split is not None and split.ndim:
        return _cut(x, integers(split), axis)
    each = 1 if split is None else number(split)
    parts = _cut(x, [min(each, size - start) for start in range(0, size, each)], axis)
    return parts if keepdims or split is not None else [np.squeeze(part, axis) for part in parts]


def sliced(x: Value, starts: Value, ends: Value, axes: Value = None, steps: Value = None) -> Value:
    starts, index = integers(starts), [slice(None)] * x.ndim
    chosen, strides = axesOf(axes, x.ndim) or range(len(starts)), integers(steps) or [1] * len(starts)
    for axis, start, end, step in zip(chosen, starts, integers(ends), strides, strict=True):
        # Going backwards from before the first element, Python takes nothing, and ONNX takes that element.
        index[axis] = slice(max(start, -x.shape[axis]) if step < 0 else start, end, step)
    return x[tuple(index)]


def pad(x: Value, pads: Value, value: Value = None, axes: Value = None, *, mode: Any = "constant") -> Value:
    require(mode in ("constant", "edge", "reflect", "wrap"), f"mode cannot be {mode!r}")
    pads, chosen, widths = integers(pads), axesOf(axes, x.ndim) or range(x.ndim), [(0, 0)] * x.ndim
    for axis, before, after in zip(chosen, pads[: len(chosen)], pads[len(chosen) :], strict=True):
        widths[axis] = before, after
    added, isCut = [(max(before, 0), max(after, 0)) for before, after in widths], min(pads, default=0) < 0
    kept = tuple(slice(max(-before, 0), min(after, 0) or None) for before, after in widths)
    if mode != "constant":
        return np.pad(x[kept] if isCut else x, added, mode)
    padded = np.pad(x, added, constant_values=number(value) if value is not None and value.size else 0)
    return padded[kept] if isCut else padded  # A cut may reach into the other end's padding.


def triangle(x: Value, k: Value = None, *, upper: int = 1) -> Value:
    return (np.triu if upper else np.tril)(x, 0 if k is None else number(k))


def depthToSpace(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    (count, _, height, width), block = x.shape, (blocksize, blocksize)
    runs, order = {"DCR": ((*block, -1), (0, 3, 4, 1, 5, 2)), "CRD": ((-1, *block), (0, 1, 4, 2, 5, 3))}[mode]
    return (
        x.reshape(count, *runs, height, width)
        .transpose(order)
        .reshape(count, -1, height * blocksize, width * blocksize)
    )


def spaceToDepth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    count, maps, height, width = x.shape
    height, width = height // blocksize, width // blocksize
    order = {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}[mode]
    return (
        x.reshape(count, maps, height, blocksize, width, blocksize).transpose(order).reshape(count, -1, height, width)
    )


RULES: Rules = {
    "Identity": lambda x: x,
    "Shape": lambda x, *, start=0, end=None: np.array(x.shape[start:end], np.int64),
    "Size": lambda x: np.array(x.size, np.int64),
    "ConstantOfShape": constantOfShape,
    "Range": counted,
    "Reshape": reshape,
    "Flatten": flatten,
    "Squeeze": lambda x, axes=None: np.squeeze(x, tuple(integers(axes)) or None),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(integers(axes))),
    "Transpose": lambda x, *, perm=None: x.transpose(perm),
    "Expand": lambda x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(integers(shape)))),
    "Tile": lambda x, repeats: np.tile(x, integers(repeats)),
    "Concat": concatenate,
    "Split": split,
    "SplitToSequence": splitToSequence,
    "SequenceAt": lambda sequence, position: sequence[number(position)],
    "Slice": sliced,
    "Pad": pad,
    "Trilu": triangle,
    "DepthToSpace": depthToSpace,
    "SpaceToDepth": spaceToDepth,
}
