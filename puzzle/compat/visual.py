"""PuzzleLib's Statistics, Visual and Board, as thin layers over `puzzle.statistics` and `puzzle.visual`.

Unlike PuzzleLib's, every function here also takes GPUArrays, makes the folder that it writes to, and raises a
`PuzzleError` (which is what `VisualError` names) for bad input.
"""

import contextlib
import os
import sys
from typing import Any

import numpy as np

from puzzle import statistics, visual
from puzzle.core.console import Outlet, say
from puzzle.core.deep_images import DIM, DeepImage, deepGrey, isDeepGrey
from puzzle.core.extras import importExtra
from puzzle.core.images import GREY_MODES
from puzzle.core.notices import warn
from puzzle.core.plotting import PathLike, formatOf, savePicture
from puzzle.errors import PuzzleError
from puzzle.inspect import drawing, pictures
from puzzle.modules import Module

Matrix = list[list[int]]


def confusion(labels: Any, predictions: Any, dim: int = 0, log: bool = True) -> Matrix:
    """Differences: the log is puzzle's table; a negative class, unequal lengths or no samples are errors."""
    found = statistics.confusion(labels, predictions, dim if dim > 0 else None)
    if log:
        say(found)
    counts: Matrix = found.counts.tolist()
    return counts


def precision(cm: Matrix, log: bool = True, verbose: bool = True) -> tuple[float, list[float]]:
    """A class that was never predicted counts 1.0, as in PuzzleLib. Difference: the log's wording."""
    return _meanOf("precision", _fromCounts("precision", cm).precision, log, verbose)


def recall(cm: Matrix, log: bool = True, verbose: bool = True) -> tuple[float, list[float]]:
    """A class with no samples counts 1.0, as in PuzzleLib. Difference: the log's wording."""
    return _meanOf("recall", _fromCounts("recall", cm).recall, log, verbose)


def accuracy(cm: Matrix, log: bool = True) -> float:
    """Differences: the log's wording; a matrix of zeros gives NaN."""
    share = _fromCounts("accuracy", cm).accuracy
    if log:
        say(f"Accuracy: {share:.6f}")
    return share


def fullstats(
    labels: Any, predictions: Any, dim: int = 0, printing: bool = True, verbose: bool = True
) -> tuple[Matrix, float, float, list[float], list[float]]:
    cm = confusion(labels, predictions, dim, printing)
    (meanPrecision, precisions), (meanRecall, recalls) = precision(cm, printing, verbose), recall(cm, printing, verbose)
    return cm, meanPrecision, meanRecall, precisions, recalls


def loadImage(
    filename: PathLike, shape: Any = None, normalize: bool = True, mapsToFront: bool = True, contiguous: bool = True
) -> np.ndarray:
    """`shape` is (width, height), and `normalize` gives 2x / max(x) - 1, as in PuzzleLib.

    Differences: the picture is turned upright by its EXIF tag; it is laid over white where it is transparent, not
    stripped of its alpha; palette, CMYK and 16-bit files give their colours; resizing works on current Pillow.
    """
    return imageToArray(pictures.opened("loadImage", filename), shape, normalize, mapsToFront, contiguous)


def loadImageFromBytes(
    bytebuffer: bytes, shape: Any = None, normalize: bool = True, mapsToFront: bool = True, contiguous: bool = True
) -> np.ndarray:
    """As `loadImage`, with its differences."""
    return imageToArray(pictures.opened("loadImageFromBytes", bytebuffer), shape, normalize, mapsToFront, contiguous)


def imageToArray(
    img: Any, shape: Any = None, normalize: bool = True, mapsToFront: bool = True, contiguous: bool = True
) -> np.ndarray:
    """Alpha is dropped, as in PuzzleLib. Difference: palette, CMYK and 16-bit images give their colours."""
    if not isinstance(img, importExtra("PIL.Image", "imageToArray").Image | DeepImage):
        raise PuzzleError(f"imageToArray: expected a Pillow image, got {type(img).__name__}")
    img = img.convert("RGBA") if img.mode == "P" else img  # Pillow warns of the direct way if it has transparency.
    size = shape[::-1] if isinstance(shape, tuple | list) else shape
    mode = "L" if img.mode in GREY_MODES else "RGB"
    pixels = pictures.pixelsOf("imageToArray", (_levelsOf(img) if isDeepGrey(img) else img).convert(mode), size)
    if mapsToFront:
        pixels = pixels.transpose(2, 0, 1)[None]
    if normalize:
        pixels = pixels.astype(np.float32) * 2 / (float(pixels.max()) or 1) - 1
    elif pixels.dtype != np.uint8:
        exact, pixels = pixels, pixels.round().astype(np.uint8)
        if pixels.max() < DIM and not np.allclose(pixels, exact, atol=1e-3):
            warn("imageToArray", "a dim picture loses most of its levels as uint8; normalize=True keeps them")
    return np.ascontiguousarray(pixels) if contiguous else pixels


def _levelsOf(img: Any) -> DeepImage:
    """Numbers from 0 to 255 are taken as they are, whatever their type."""
    if 0 <= (values := np.atleast_3d(img)).min() <= values.max() <= 255:
        return DeepImage(values.astype(np.float32))
    try:
        return deepGrey(img)
    except ValueError as error:
        warn("imageToArray", f"the picture is clipped to 0..255, as {error}")
        return DeepImage(np.nan_to_num(values).clip(0, 255).astype(np.float32))


def showImage(img: Any, filename: PathLike, rollMaps: bool = True) -> None:
    """Differences: every type but uint8 is stretched from black to white; a constant image is grey."""
    values = pictures.numbersOf("showImage", img)
    visual.drawImage(values if rollMaps or values.ndim < 3 else np.moveaxis(values, -1, -3), filename)


def showImageBatch(batch: Any, filebase: PathLike, ext: str = "png", rollMaps: bool = True) -> None:
    """Writes `<filebase>-1.<ext>` and so on, each as `showImage` does."""
    if (values := pictures.numbersOf("showImageBatch", batch)).ndim != 4:
        raise PuzzleError(f"showImageBatch: expected a batch with four axes, got shape {values.shape}")
    for number, image in enumerate(values, 1):
        showImage(image, f"{os.fspath(filebase)}-{number}.{ext.lstrip('.')}", rollMaps)


def showImageBatchInFolder(
    batch: Any, foldername: PathLike, basename: str, ext: str = "png", rollMaps: bool = True
) -> None:
    showImageBatch(batch, os.path.join(foldername, basename), ext, rollMaps)


def normalizeImageInplace(img: np.ndarray) -> None:
    """Stretch it from 0 to 1. A constant one becomes 0."""
    if not isinstance(img, np.ndarray) or img.dtype.kind != "f":
        raise PuzzleError(f"normalizeImageInplace: expected NumPy floats, got {getattr(img, 'dtype', type(img))}")
    img -= img.min()
    img /= img.max() or 1


def imageToInt(img: Any) -> np.ndarray:
    """Difference: values outside 0..1 are clipped, rather than wrapped around."""
    return np.array(pictures.numbersOf("imageToInt", img).clip(0, 1) * 255.0, np.uint8)


def showFilters(filters: Any, filename: PathLike, offset: int = 4, normalize: bool = True) -> None:
    """A row for each filter and a grey tile for each of its maps, with the differences of `showImageBasedFilters`."""
    values = _filters("showFilters", filters)
    showImageBasedFilters(values.reshape(-1, 1, *values.shape[2:]), filename, values.shape[1], offset, normalize)


def showImageBasedFilters(
    filters: Any, filename: PathLike, cols: int = 16, offset: int = 4, normalize: bool = True
) -> None:
    """Differences: the ground is white; without `normalize` the tiles share one scale; 1x1 filters are drawn too."""
    values = _filters("showImageBasedFilters", filters)
    if values.shape[1] not in (1, 3, 4):
        raise PuzzleError(f"showImageBasedFilters: expected 1, 3 or 4 maps, got shape {values.shape}; use showFilters")
    pictures.sheetOf("showImageBasedFilters", pictures.asBytes(values, each=normalize), filename, cols, offset, zoom=1)


def drawBoard(
    net: Module,
    filename: PathLike,
    view: bool = True,
    fmt: str = "svg",
    modulesOnly: bool = False,
    name: str | None = None,
    fontname: str = "Consolas",
    fullnames: bool = True,
) -> None:
    """Writes Graphviz's source to `filename`, and the picture to `<filename>.<fmt>`.

    Differences: the drawing is that of `puzzle.visual.drawNet`, where Identity and Replicate are only arrows;
    `modulesOnly` leaves out the containers' frames; `view` opens a viewer only when the output is a terminal, and
    lacking one is no error.
    """
    target = f"{os.fspath(filename)}.{fmt}"
    kind = formatOf("drawBoard", target, drawing.FORMATS)
    graph = drawing.Drawing("drawBoard", net, title=name, font=fontname, frames=not modulesOnly, fullNames=fullnames)
    savePicture("drawBoard", filename, drawing.rendered("drawBoard", graph.graph, "dot"))
    savePicture("drawBoard", target, drawing.rendered("drawBoard", graph.graph, kind))
    if view and Outlet(sys.stdout).isatty():
        with contextlib.suppress(OSError, RuntimeError):
            importExtra("graphviz", "drawBoard").view(os.path.abspath(target), quiet=True)


def _fromCounts(user: str, cm: Matrix) -> statistics.Confusion:
    counts = pictures.numbersOf(user, cm)
    if counts.shape != counts.shape[:1] * 2 or not counts.ndim:
        raise PuzzleError(f"{user}: expected a square matrix, got shape {counts.shape}")
    return statistics.Confusion(counts, tuple(map(str, range(len(counts)))))


def _meanOf(measure: str, shares: np.ndarray, log: bool, verbose: bool) -> tuple[float, list[float]]:
    values: list[float] = np.nan_to_num(shares, nan=1.0).tolist()
    mean = sum(values) / len(values)
    if log:
        lines = [f"{measure.title()} of class {index}: {value:.6f}" for index, value in enumerate(values) if verbose]
        say("\n".join([*lines, f"Mean {measure}: {mean:.6f}"]))
    return mean, values


def _filters(user: str, filters: Any) -> np.ndarray:
    if (values := pictures.numbersOf(user, filters)).ndim != 4:
        raise PuzzleError(f"{user}: expected filters of shape (outmaps, inmaps, H, W), got {values.shape}")
    return values
