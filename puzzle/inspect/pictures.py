"""Arrays as pictures, pictures as arrays, and whitening."""

import io
import math
import os
from typing import Any

import numpy as np

from puzzle.core.arguments import realNumber, wholeNumber
from puzzle.core.array import numbersIn
from puzzle.core.extras import importExtra
from puzzle.core.images import MOST_PIXELS, readImage
from puzzle.core.plotting import PathLike, formatOf, savePicture
from puzzle.errors import PuzzleError
from puzzle.modules import Module

FORMATS = {"png": "PNG", "jpg": "JPEG", "jpeg": "JPEG", "bmp": "BMP", "gif": "GIF", "tif": "TIFF", "tiff": "TIFF"}
FORMATS |= {"webp": "WEBP", "ppm": "PPM", "pgm": "PPM"}
COMFORTABLE_SIDE = 900  # Pixels. Tiles are enlarged until the sheet nears this.
LEAST_TILE, LARGEST_SIDE = 12, 4000  # They are enlarged to the first too, unless the sheet would outgrow the second.


def loadImage(source: PathLike | bytes, size: int | tuple[int, int] | None = None) -> np.ndarray:
    """A picture from a path or from a file's bytes, as float32 (1, C, H, W) from -1 to 1. C is 1 for grey, else 3.

    It is turned upright, and is white where it was transparent. `size` is (height, width), or one number for both.
    """
    pixels = pixelsOf("loadImage", opened("loadImage", source), size)
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32) / np.float32(127.5) - np.float32(1)


def drawImage(image: Any, path: PathLike | None = None) -> Any:
    """An array (H, W), (C, H, W) or (1, C, H, W) as a Pillow image, which is also written to `path` if that is given.

    C is 1, 3 or 4. uint8 is taken as it is, and other numbers are stretched from black to white.
    """
    values = numbersOf("drawImage", image)
    tiles = values.reshape((1,) * (4 - values.ndim) + values.shape)
    if values.ndim < 2 or tiles.ndim != 4 or len(tiles) != 1 or tiles.shape[1] not in (1, 3, 4):
        raise PuzzleError(f"drawImage: expected (H, W), or (C, H, W) with C of 1, 3 or 4, got {values.shape}")
    return sheetOf("drawImage", asBytes(tiles), path, cols=1, gap=0, zoom=1)


def drawImages(
    images: Any,
    path: PathLike | None = None,
    *,
    cols: int | None = None,
    gap: int | None = None,
    zoom: int | None = None,
) -> Any:
    """A batch (N, C, H, W), or one sample's maps (N, H, W), as a sheet of tiles; otherwise like `drawImage`.

    The tiles are `gap` pixels apart, in `cols` columns, and `zoom` times enlarged. By default the sheet is about
    square and fills a window.
    """
    values = numbersOf("drawImages", images)
    tiles = values[:, None] if values.ndim == 3 else values
    if tiles.ndim != 4 or tiles.shape[1] not in (1, 3, 4):
        raise PuzzleError(f"drawImages: expected (N, H, W), or (N, C, H, W) with C of 1, 3 or 4, got {values.shape}")
    return sheetOf("drawImages", asBytes(tiles), path, cols, gap, zoom)


def drawFilters(
    filters: Any,
    path: PathLike | None = None,
    *,
    cols: int | None = None,
    gap: int | None = None,
    zoom: int | None = None,
    normalize: bool = True,
) -> Any:
    """A 2D convolution's filters, or such an array (outmaps, inmaps, H, W), as a sheet like that of `drawImages`.

    Filters over three maps are in colour. Over more maps, or two, each has a row, with a grey tile for each map.
    Zero is middle grey. With `normalize` each filter gets the full contrast; without it they share one scale.
    """
    if isinstance(filters, Module) and "W" not in filters.vars:
        raise PuzzleError(f"drawFilters: {filters} has no filters of its own; give it one convolution")
    values = numbersOf("drawFilters", filters.vars["W"].data if isinstance(filters, Module) else filters)
    if values.ndim != 4:
        raise PuzzleError(f"drawFilters: expected filters of shape (outmaps, inmaps, H, W), got {values.shape}")
    tiles = asBytes(values, each=normalize, aboutZero=True)
    if (maps := values.shape[1]) not in (1, 3):
        tiles, cols = tiles.reshape(-1, 1, *values.shape[2:]), maps if cols is None else cols
    return sheetOf("drawFilters", tiles, path, cols, gap, zoom)


def whiten(batch: Any, epsilon: float = 1e-2, PCA: bool = False) -> np.ndarray:
    """A float32 copy of a batch (N, ...) whose features have mean 0, no correlation, and variance nearly 1.

    `epsilon` is added to each principal component's variance, so that noise is not blown up. By default the
    result is turned back to the original axes (ZCA), and pictures still look like themselves. With `PCA` its
    features are the components, the strongest first.
    """
    values = numbersOf("whiten", batch)
    epsilon = realNumber("whiten", "epsilon", epsilon, error=PuzzleError)
    if values.ndim < 2:
        raise PuzzleError(f"whiten: expected a batch of shape (N, ...), got {values.shape}")
    if not np.isfinite(values).all():
        raise PuzzleError("whiten: the batch holds NaN, infinity or masked values")
    rows = values.reshape(len(values), -1).astype(np.float64)
    rows -= rows.mean(axis=0)

    # Of the samples, not of their covariance, whose size is the square of the number of pixels.
    left, spreads, axes = np.linalg.svd(rows, full_matrices=False)
    isReal = spreads > spreads[0] * max(rows.shape) * np.finfo(np.float64).eps
    gains = np.divide(spreads, np.sqrt(spreads**2 / len(rows) + epsilon), out=np.zeros_like(spreads), where=isReal)
    components = left * gains
    result = np.pad(components, ((0, 0), (0, rows.shape[1] - len(gains)))) if PCA else components @ axes
    return np.asarray(result, np.float32).reshape(values.shape)


def numbersOf(user: str, given: Any) -> np.ndarray:
    """What is masked is drawn black, as NaN is."""
    if isinstance(given, np.ma.MaskedArray) and given.dtype.kind in "biuf":
        given = given.filled(0) if given.dtype == np.uint8 else np.where(given.mask, np.nan, given.data)
    if not (values := numbersIn(user, given, PuzzleError)).size:
        raise PuzzleError(f"{user}: the array is empty, of shape {values.shape}")
    return values


def opened(user: str, source: PathLike | bytes) -> Any:
    if isinstance(source, bytes | bytearray | memoryview):
        return readImage(user, io.BytesIO(source), f"in these {len(source):,} bytes")
    if not isinstance(source, str | os.PathLike):
        raise PuzzleError(f"{user}: expected a path or a file's bytes, got {type(source).__name__}")
    return readImage(user, source)


def pixelsOf(user: str, image: Any, size: Any) -> np.ndarray:
    """A Pillow image of mode L or RGB as uint8 (H, W, C), or a `DeepImage` as float32."""
    if size is not None:
        sides = size if isinstance(size, tuple | list) else (size, size)
        if len(sides) != 2:
            raise PuzzleError(f"{user}: expected two sides, or one number for both, got {size!r}")
        height, width = (wholeNumber(user, "each side", side, error=PuzzleError) for side in sides)
        image = image.resize((width, height), importExtra("PIL.Image", user).Resampling.LANCZOS)
    return np.atleast_3d(np.array(image))


def asBytes(tiles: np.ndarray, each: bool = True, aboutZero: bool = False) -> np.ndarray:
    """(N, C, H, W) stretched over uint8, by `each` tile's own finite range or by that of all. NaN is black."""
    if tiles.dtype == np.uint8:
        return tiles
    values = tiles.astype(np.promote_types(tiles.dtype, np.float32))
    over: dict[str, Any] = {"axis": (1, 2, 3) if each else None, "keepdims": True, "where": np.isfinite(values)}
    low, high = values.min(initial=np.inf, **over), values.max(initial=-np.inf, **over)
    if aboutZero:
        high = np.maximum(high, -low)
        low = -high
    with np.errstate(all="ignore"):
        levels = np.where(values == low, np.where(high == low, 0.5, 0), (values - low) / (high - low))
    return np.asarray(np.rint(255 * np.nan_to_num(levels).clip(0, 1)), np.uint8)


def sheetOf(
    user: str, tiles: np.ndarray, path: PathLike | None, cols: int | None, gap: int | None, zoom: int | None
) -> Any:
    """Tiles of uint8 (N, C, H, W) on white, as a Pillow image."""
    Image = importExtra("PIL.Image", user)
    count, maps, height, width = tiles.shape
    cols = math.ceil(math.sqrt(count * height / width)) if cols is None else cols
    cols = min(count, wholeNumber(user, "cols", cols, error=PuzzleError))
    rows = math.ceil(count / cols)
    if zoom is None:
        side = max(rows * height, cols * width) * 7 / 6  # With the gaps.
        legible = min(math.ceil(LEAST_TILE / max(height, width)), LARGEST_SIDE / side)
        zoom = int(max(1, legible, min(32, COMFORTABLE_SIDE / side)))
    zoom = wholeNumber(user, "zoom", zoom, error=PuzzleError)
    gap = wholeNumber(user, "gap", min(16, zoom * max(height, width) // 6 + 1) if gap is None else gap, 0, PuzzleError)
    down, across = height * zoom + gap, width * zoom + gap
    if (pixels := (rows * down + gap) * (cols * across + gap)) > MOST_PIXELS:
        raise PuzzleError(f"{user}: the picture would have {pixels:,} pixels, over {MOST_PIXELS:,}; draw a part")

    cells = np.full((rows * cols, down, across, maps), 255, np.uint8)
    cells[:count, gap:, gap:] = tiles.transpose(0, 2, 3, 1).repeat(zoom, axis=1).repeat(zoom, axis=2)
    sheet = cells.reshape(rows, cols, down, across, maps).swapaxes(1, 2).reshape(rows * down, cols * across, maps)
    sheet = np.pad(sheet, ((0, gap), (0, gap), (0, 0)), constant_values=255)
    image = Image.fromarray(sheet[..., 0] if maps == 1 else sheet)
    if path is not None:
        kind, content = FORMATS[formatOf(user, path, FORMATS)], io.BytesIO()
        try:
            image.save(content, kind)
        except (OSError, ValueError) as error:
            raise PuzzleError(f"{user}: cannot write this picture as {kind}: {error}") from error
        savePicture(user, path, content.getvalue())
    return image
