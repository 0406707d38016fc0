"""The twins that only lay out their arrays and launch kernels from src/."""

from typing import Any

from puzzle.backends.cuda.columns import FEWEST_TERMS, chunksFor, dense, sumChunks
from puzzle.backends.cuda.launch import THREADS, blocksFor, kernel, valueAndPointer
from puzzle.core.array import GPUArray, Shape, allocate
from puzzle.kernels import group_norm, norm, pool, random, softmax, vector
from puzzle.kernels.dispatch import DOUBLE, SINGLE
from puzzle.kernels.layout import channelsLast, contiguous, emptyChannelsLast
from puzzle.kernels.norm import Norm
from puzzle.kernels.pool import MASK_TYPE, Mask, Mode, Tilted
from puzzle.kernels.window import Window


@pool.poolImages.onCuda
def poolImages(x: GPUArray, window: Window, outShape: Shape, mode: Mode, gains: GPUArray | None) -> Any:
    if gains is not None:
        return NotImplemented
    mask = emptyChannelsLast(outShape, MASK_TYPE) if mode == "max" else None
    return _runPool("poolForward", x, outShape, mask, window, mode), mask


@pool.poolImagesBackward.onCuda
def poolImagesBackward(
    dy: GPUArray, mask: Mask, window: Window, inShape: Shape, mode: Mode, onto: Tilted | None
) -> Any:
    if onto is not None:
        return NotImplemented
    return _runPool("poolBackward", dy, inShape, None if mask is None else channelsLast(mask), window, mode)


def _runPool(name: str, given: GPUArray, shape: Shape, mask: Mask, window: Window, mode: Mode) -> GPUArray:
    result, includePad = emptyChannelsLast(shape, given.dtype), mode == "meanWithPad"
    images, pooled = (given, result) if name == "poolForward" else (result, given)
    geometry = pool.nativeGeometry(images.shape, pooled.shape, window)
    kernel("pool", name).overPacks(result.size, shape[1], channelsLast(given), result, mask, geometry, includePad)
    return result


@norm.measureMoments.onCuda
def measureMoments(x: GPUArray, mean: GPUArray, variance: GPUArray) -> None:
    x, maps = channelsLast(x), x.shape[1]
    rough, rows = allocate((maps,), SINGLE), x.size // maps
    kernel("columns", "sampleMeans").byWarp(maps, x, rows, rough)
    parts = sumChunks(x, None, rough, rough)
    kernel("columns", "finishMoments").byWarp(maps, parts, len(parts), rough, rows, mean, variance)


@norm.normalize.onCuda
def normalize(x: GPUArray, norm: Norm, shortcut: GPUArray | None) -> GPUArray:
    if norm.clamp or shortcut is not None:
        return NotImplemented
    y = emptyChannelsLast(x.shape, x.dtype)
    kernel("columns", "normalize").overPacks(x.size, x.shape[1], channelsLast(x), *map(contiguous, norm[:4]), y)
    return y


@norm.normalizeBackward.onCuda
def normalizeBackward(
    x: GPUArray, y: GPUArray | None, dy: GPUArray, norm: Norm, dscale: GPUArray, dbias: GPUArray, mayOverwriteDy: bool
) -> tuple[GPUArray, GPUArray | None]:
    if norm.clamp or norm.adds:
        return NotImplemented
    x, dy, maps = channelsLast(x), channelsLast(dy), x.shape[1]
    mean, invStd, scale = map(contiguous, norm[:3])
    parts = sumChunks(dy, x, None, mean)
    kernel("columns", "finishGradients").byWarp(maps, parts, len(parts), 1, invStd, dscale, dbias)

    dx = emptyChannelsLast(x.shape, x.dtype)
    sums = (dscale, dbias) if norm.measured else (allocate((maps,), SINGLE).fill(0),) * 2
    kernel("columns", "normalizeBackward").overPacks(x.size, maps, x, dy, mean, invStd, scale, *sums, maps / x.size, dx)
    return dx, None


@group_norm.normalizeGroups.onCuda
def normalizeGroups(
    x: GPUArray, scale: GPUArray, bias: GPUArray, mean: GPUArray, invStd: GPUArray, epsilon: float, centred: bool
) -> GPUArray:
    return _byGroup("groupNorm", contiguous(x), contiguous(scale), contiguous(bias), epsilon, centred, mean, invStd)


@group_norm.normalizeGroupsBackward.onCuda
def normalizeGroupsBackward(
    x: GPUArray,
    dy: GPUArray,
    scale: GPUArray,
    mean: GPUArray,
    invStd: GPUArray,
    dscale: GPUArray,
    dbias: GPUArray,
    centred: bool,
) -> GPUArray:
    x, dy, scale, mean, invStd = map(contiguous, (x, dy, scale, mean, invStd))
    samples, groups, maps, positions = x.shape
    blocks = blocksFor(x.size // samples)
    parts = allocate((chunksFor(samples, blocks), 2, x.size // samples), DOUBLE)
    sizes = samples, groups, maps * positions
    kernel("group_norm", "sumOverSamples")((blocks, len(parts)), *sizes, x, dy, mean, invStd, parts)
    kernel("columns", "finishGradients").byWarp(scale.size, parts, len(parts), positions, None, dscale, dbias)
    return _byGroup("groupNormBackward", x, dy, scale, mean, invStd, centred)


def _byGroup(name: str, x: GPUArray, *args: GPUArray | float) -> GPUArray:
    (samples, groups, maps, positions), out = x.shape, allocate(x.shape, x.dtype)
    count = samples * groups
    kernel("group_norm", name)([blocksFor(count, 1)], count, groups, maps * positions, positions, x, *args, out)
    return out


@softmax.normalizeExponents.onCuda
def normalizeExponents(x: GPUArray) -> GPUArray:
    return _byRow("softmax", x)


@softmax.normalizeExponentsBackward.onCuda
def normalizeExponentsBackward(y: GPUArray, dy: GPUArray) -> GPUArray:
    return _byRow("softmaxBackward", y, channelsLast(dy))


@softmax.scoreLabels.onCuda
def scoreLabels(
    scores: GPUArray,
    labels: GPUArray,
    weights: GPUArray | None,
    factors: GPUArray | None,
    scale: float,
    smoothing: float,
) -> tuple[GPUArray, GPUArray]:
    losses = allocate(labels.shape, scores.dtype)
    options = dense(weights), dense(factors), scale, smoothing
    return losses, _byRow("crossEntropy", scores, contiguous(labels), *options, losses)


def _byRow(name: str, x: GPUArray, *args: GPUArray | float | None) -> GPUArray:
    """Channels-last, the classes of each position are one row."""
    result, classes = emptyChannelsLast(x.shape, x.dtype), x.shape[1]
    kernel("softmax", name).byWarp(x.size // classes, classes, channelsLast(x), *args, result)
    return result


@vector.partialSquares.onCuda
def partialSquares(array: GPUArray) -> GPUArray:
    summer, array = kernel("columns", "sumSquares"), contiguous(array)
    width = summer.widthFor(array.size, [array])
    packs = array.size // width
    parts = allocate((blocksFor(packs, THREADS * FEWEST_TERMS),), DOUBLE)
    summer(parts.shape, packs, packs, array, parts, width=width)
    return parts


@random.philox.onCuda
def philox(words: GPUArray, key: int, stream: GPUArray | int, firstBlock: int = 0) -> None:
    blocks = blocksFor(words.size, 4 * THREADS)
    kernel("philox", "philox")([blocks], words.size, firstBlock, words, key, *valueAndPointer(stream))
