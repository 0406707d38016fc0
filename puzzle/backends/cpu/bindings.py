"""The twins that only lay out their arrays and call C. Each struct is explained in the source that is named."""

import ctypes
import itertools
import math
from collections.abc import Sequence
from typing import Any

from puzzle.backends.cpu.fused import loopOverFloats
from puzzle.backends.cpu.library import INDEX, POINTER, Binding, function, target
from puzzle.backends.cpu.products import rounds
from puzzle.backends.cpu.threads import threadCount
from puzzle.core.access import addressOf, isContiguous, overlap
from puzzle.core.array import GPUArray, Shape, allocate
from puzzle.core.recording import keep, launch
from puzzle.kernels import group_norm, layout, norm, pool, random, rearrange, recurrent, softmax
from puzzle.kernels.dispatch import SINGLE
from puzzle.kernels.layout import channelsLast, emptyChannelsLast, isChannelsLast
from puzzle.kernels.norm import Clamp, Norm
from puzzle.kernels.pool import MASK_TYPE, Mask, Mode, Tilted
from puzzle.kernels.resample import Taps, resampleMaps, tapsOf
from puzzle.kernels.sums import LONGEST_RUN
from puzzle.kernels.window import Window

# pool.c

POOL = Binding(
    "images maps inH inW outH outW sizeH sizeW strideH strideW padH padW endH endW includePad",
    "input output mask gains x mean tilt offset",
    images="input output mask x",
    workspace=False,
)


@pool.poolImages.onCpu
def poolImages(
    x: GPUArray, window: Window, outShape: Shape, mode: Mode, gains: GPUArray | None
) -> tuple[GPUArray, Mask]:
    y = emptyChannelsLast(outShape, SINGLE)
    mask = emptyChannelsLast(outShape, MASK_TYPE) if mode == "max" else None
    POOL("poolForward", *_poolSizes(x, y, window, mode), input=x, output=target(y), mask=target(mask), gains=gains)
    return y, mask


@pool.poolImagesBackward.onCpu
def poolImagesBackward(
    dy: GPUArray, mask: Mask, window: Window, inShape: Shape, mode: Mode, onto: Tilted | None
) -> GPUArray:
    dx, base = emptyChannelsLast(inShape, SINGLE), {} if onto is None else onto._asdict()
    POOL("poolBackward", *_poolSizes(dx, dy, window, mode), input=target(dx), output=dy, mask=mask, **base)
    return dx


def _poolSizes(x: GPUArray, y: GPUArray, window: Window, mode: Mode) -> Shape:
    return *x.shape[:2], *pool.nativeGeometry(x.shape, y.shape, window), mode == "meanWithPad"


# resample.c

RESAMPLE = Binding("samples maps", "x y axes", images="x")


class Axis(ctypes.Structure):
    _fields_ = ("inputs", INDEX), ("outputs", INDEX), ("starts", POINTER), ("sources", POINTER), ("weights", POINTER)


@resampleMaps.onCpu
def _resampleMaps(x: GPUArray, axes: Sequence[Taps], outShape: Shape) -> Any:
    axes = [tapsOf("mean", "", 1, 1)] * (3 - len(axes)) + [*axes]
    if max(axes[0].most * axes[1].most, axes[2].most) > LONGEST_RUN or 0 in outShape:
        return NotImplemented
    y, table = emptyChannelsLast(outShape, SINGLE), (Axis * 3)(*map(_axisOf, axes))
    keep(table, axes)
    RESAMPLE("resample", *x.shape[:2], x=x, y=target(y), axes=ctypes.addressof(table))
    return y


def _axisOf(taps: Taps) -> Axis:
    return Axis(*taps.shape[::-1], *(table.ctypes.data for table in (taps.starts, taps.sources, taps.singleWeights)))


# batch_norm.c and group_norm.c

BATCH_NORM = Binding(
    "rows maps clamps smooth",
    "x shortcut dy invStd scale bias mean variance y passed dx dscale dbias",
    "low high slope",
    images="x shortcut dy y",
)
GROUP_ARRAYS = "x dy scale bias mean invStd out dscale dbias"
GROUP_NORM = Binding("samples groups maps centred", GROUP_ARRAYS, "epsilon")
GROUP_NORM_OF_IMAGES = Binding("samples groups maps positions", GROUP_ARRAYS, "epsilon", images="x dy")


@norm.measureMoments.onCpu
def measureMoments(x: GPUArray, mean: GPUArray, variance: GPUArray) -> None:
    BATCH_NORM("batchMoments", *_rowsAndMaps(x), False, False, x=x, mean=target(mean), variance=target(variance))


@norm.normalize.onCpu
def normalize(x: GPUArray, norm: Norm, shortcut: GPUArray | None) -> GPUArray:
    y = emptyChannelsLast(x.shape, SINGLE)
    _runNorm("batchNormalize", x, norm, shortcut=shortcut, y=target(y))
    return y


@norm.normalizeBackward.onCpu
def normalizeBackward(
    x: GPUArray, y: GPUArray | None, dy: GPUArray, norm: Norm, dscale: GPUArray, dbias: GPUArray, mayOverwriteDy: bool
) -> tuple[GPUArray, GPUArray | None]:
    x, gradient = channelsLast(x), channelsLast(dy)
    spare = gradient if mayOverwriteDy or gradient is not dy else emptyChannelsLast(x.shape, SINGLE)
    # dy, taken back through the clamp, is the shortcut's gradient; and a SiLU's is too dear to work out twice.
    passed = spare if norm.clamp and (norm.adds or norm.clamp.smooth) else None
    written = {"passed": target(passed), "dscale": target(dscale), "dbias": target(dbias)}
    _runNorm("batchNormSums", x, norm, y=y, dy=gradient, **written)

    if passed is not None:
        dy, gradient, y, norm = passed, passed, None, norm._replace(clamp=None)
    dx = emptyChannelsLast(x.shape, SINGLE) if norm.adds and spare is gradient else spare
    sums = {"dscale": dscale, "dbias": dbias} if norm.measured else {}
    _runNorm("batchNormBackward", x, norm, y=y, dy=gradient, dx=target(dx), **sums)
    return dx, dy if norm.adds else None


def _runNorm(name: str, x: GPUArray, norm: Norm, **fields: GPUArray | int | None) -> None:
    perMap = {"mean": norm.mean, "invStd": norm.invStd, "scale": norm.scale, "bias": norm.bias}
    low, high, slope, smooth = norm.clamp or Clamp()
    sizes = *_rowsAndMaps(x), norm.clamp is not None, smooth
    BATCH_NORM(name, *sizes, x=x, low=low, high=high, slope=slope, **perMap, **fields)


def _rowsAndMaps(x: GPUArray) -> Shape:
    """Channels-last, the maps of each position are one row."""
    return x.size // x.shape[1], x.shape[1]


@group_norm.normalizeGroups.onCpu
def normalizeGroups(
    x: GPUArray, scale: GPUArray, bias: GPUArray, mean: GPUArray, invStd: GPUArray, epsilon: float, centred: bool
) -> Any:
    written = {"mean": target(mean), "invStd": target(invStd)}
    return _runGroupNorm("", centred, x, scale=scale, bias=bias, epsilon=epsilon, **written)


@group_norm.normalizeGroupsBackward.onCpu
def normalizeGroupsBackward(
    x: GPUArray,
    dy: GPUArray,
    scale: GPUArray,
    mean: GPUArray,
    invStd: GPUArray,
    dscale: GPUArray,
    dbias: GPUArray,
    centred: bool,
) -> Any:
    written = {"dscale": target(dscale), "dbias": target(dbias)}
    return _runGroupNorm("Backward", centred, x, dy=_byMap(dy), scale=scale, mean=mean, invStd=invStd, **written)


def _runGroupNorm(suffix: str, centred: bool, x: GPUArray, **fields: Any) -> Any:
    if x.shape[3] > 1 and not centred:
        return NotImplemented
    out = emptyChannelsLast((maps := _byMap(x)).shape, SINGLE)
    if x.shape[3] > 1:
        GROUP_NORM_OF_IMAGES(f"groupNormOfImages{suffix}", *x.shape, x=maps, out=target(out), **fields)
    else:
        GROUP_NORM(f"groupNorm{suffix}", *x.shape[:3], centred, x=x, out=target(out), **fields)
    return out.reshape(x.shape)


def _byMap(x: GPUArray) -> GPUArray:
    return layout.reshaped(x, (len(x), -1, x.shape[3]))


# softmax.c

SOFTMAX = Binding(
    "rows classes", "x dy weights factors labels y dx losses", "scale smoothing", images="x dy y", workspace=False
)


@softmax.normalizeExponents.onCpu
def normalizeExponents(x: GPUArray) -> GPUArray:
    y = emptyChannelsLast(x.shape, SINGLE)
    SOFTMAX("softmax", *_rowsAndMaps(x), x=x, y=target(y))
    return y


@softmax.normalizeExponentsBackward.onCpu
def normalizeExponentsBackward(y: GPUArray, dy: GPUArray) -> GPUArray:
    dx = emptyChannelsLast(y.shape, SINGLE)
    SOFTMAX("softmaxBackward", *_rowsAndMaps(y), y=y, dy=dy, dx=target(dx))
    return dx


@softmax.scoreLabels.onCpu
def scoreLabels(
    x: GPUArray, labels: GPUArray, weights: GPUArray | None, factors: GPUArray | None, scale: float, smoothing: float
) -> tuple[GPUArray, GPUArray]:
    losses, dx = allocate(labels.shape, SINGLE), emptyChannelsLast(x.shape, SINGLE)
    written = {"losses": target(losses), "dx": target(dx)}
    options = {"weights": weights, "factors": factors, "scale": scale, "smoothing": smoothing}
    SOFTMAX("crossEntropy", *_rowsAndMaps(x), x=x, labels=labels, **options, **written)
    return losses, dx


# recurrence.c

RECURRENCE = Binding("steps rows units gates depth transposed operands bfloat16", "weights sequences loop")


class Steps(ctypes.Structure):
    _fields_ = ("step", INDEX), ("row", INDEX), ("data", POINTER)


@recurrent.recur.onCpu
def recur(weights: GPUArray, transposed: bool, loop: recurrent.Loop) -> None:
    states, sums, formula, inputs, outputs = loop
    arrays, compiled = [states, sums, *inputs, *outputs], loopOverFloats(formula)
    if compiled is None or any(array.strides[1] != SINGLE.itemsize and array.shape[1] > 1 for array in arrays):
        return NotImplemented
    for array in (sums, *outputs):
        target(array)
    keep(table := (Steps * len(arrays))(*map(_stepsOf, arrays)))
    (steps, features, rows), units = sums.shape, outputs[0].shape[1]
    sizes = steps, rows, units, features // units, states.shape[1], transposed, len(arrays) - 2, rounds(rows)
    RECURRENCE("recur", *sizes, weights=weights, sequences=ctypes.addressof(table), loop=ctypes.cast(compiled, POINTER))


def _stepsOf(array: GPUArray) -> Steps:
    step, _, row = (stride // SINGLE.itemsize for stride in array.strides)
    return Steps(step if len(array) > 1 else 0, row, addressOf(array))


# join.c, transpose.c and philox.c

JOIN = Binding("rows width count splits", "whole parts widths", workspace=False)


@rearrange.joinOrSplit.onCpu
def joinOrSplit(whole: GPUArray, parts: Sequence[GPUArray], axis: int, splits: bool) -> None:
    arrays = whole, *parts
    byMaps = axis == 1 and all(map(isChannelsLast, arrays))
    if any(overlap(whole, part) for part in parts):
        return NotImplemented
    rows = whole.size // whole.shape[1] if byMaps else math.prod(whole.shape[:axis])
    isInterleaved = whole.size == rows * len(parts)  # Rows of one element are quicker to copy column by column.
    if isInterleaved or not (byMaps or all(map(isContiguous, arrays))):
        for part, end in zip(parts, itertools.accumulate(part.shape[axis] for part in parts), strict=True):
            place = whole[*[slice(None)] * axis, end - part.shape[axis] : end]
            layout.copyStrided(part, place) if splits else layout.copyStrided(place, part)
        return None
    pointers = (POINTER * len(parts))(*map(target if splits else addressOf, parts))
    widths = (INDEX * len(parts))(*(part.size // rows for part in parts))
    keep(pointers, widths)
    tables = {"parts": ctypes.addressof(pointers), "widths": ctypes.addressof(widths)}
    address = addressOf(whole) if splits else target(whole)
    JOIN("joinOrSplit", rows, whole.size // rows, len(parts), splits, whole=address, **tables)


@layout.transposeMatrices.onCpu
def transposeMatrices(out: GPUArray, array: GPUArray, matrices: int, rows: int, columns: int) -> None:
    kernel = function("transpose", None, POINTER, POINTER, INDEX, INDEX, INDEX, INDEX)
    launch(kernel, target(out), addressOf(array), matrices, rows, columns, threadCount())


@random.philox.onCpu
def philox(words: GPUArray, key: int, stream: GPUArray | int, firstBlock: int = 0) -> None:
    kernel = function("philox", None, POINTER, INDEX, INDEX, ctypes.c_uint64, ctypes.c_uint64, POINTER, INDEX)
    number, pointer = (0, addressOf(stream)) if isinstance(stream, GPUArray) else (stream, None)
    launch(kernel, target(words), words.size, firstBlock, key, number, pointer, threadCount())
