"""Decoding a picture as a viewer would show it."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterator
from typing import IO, Any

from puzzle.core.deep_images import deepColour, deepGrey, isDeepGrey, losesLevels
from puzzle.core.extras import importExtra
from puzzle.core.notices import warn, warnOnce
from puzzle.core.tolerance import tolerating
from puzzle.errors import DatasetError

# Pillow knows more, but hands some of them, such as EPS, to other programs.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
MOST_PIXELS = 1 << 28
MOST_PIXELS_A_BYTE = 10_000  # A blank PNG of one bit reaches 8,256.
GREY_MODES = ("1", "L", "LA", "La", "I", "I;16", "I;16L", "I;16B")
ORIENTATION = 0x0112
TURNS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE"}
TURNS |= {6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"}


def readImage(
    user: object,
    source: str | os.PathLike[str] | IO[bytes],
    name: object = None,
    atLeast: int | None = None,
    isRaw: bool = False,
) -> Any:
    """A Pillow image in mode L or RGB, or a `DeepImage`: upright, and over white where it is transparent.

    Messages call it `name`, or by its path. With `atLeast`, a JPEG may come reduced, with no side shorter than that.
    A `user` that is not a mere name is warned once of each kind of loss. With `isRaw` it keeps its mode and values.
    """
    Image = importExtra("PIL.Image", user)
    Image.init()
    name, formats = source if name is None else name, [kind for kind in FORMATS if kind in Image.OPEN]
    try:
        # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles it if it is to be turned.
        with open(source, "rb") if isinstance(source, str | os.PathLike) else contextlib.nullcontext(source) as file:
            size = file.seek(0, os.SEEK_END) if file.seekable() else math.inf
            openAgain = functools.partial(Image.open, file, formats=formats)
            with openAgain() as image, _claimChecked(image, size):
                if atLeast is not None:
                    image.draft(None, (atLeast, atLeast))
                shown = _upright(Image, image, image.copy() if isRaw else _decoded(user, name, image, openAgain))
                if _hasFrames(image):
                    _warn(user, "frames", f"only the first frame of {name} is read; save each as a picture of its own")
                return shown
    except MemoryError:
        raise
    except Exception as error:  # Decoders raise errors of many kinds for damaged data.
        reason = "it is damaged, or not a picture" if isinstance(error, Image.UnidentifiedImageError) else error
        raise DatasetError(f"{user}: cannot read the image {name}: {reason}") from error


@contextlib.contextmanager
def _claimChecked(image: Any, fileSize: float) -> Iterator[None]:
    if (pixels := image.width * image.height) > MOST_PIXELS:
        raise ValueError(f"it has {image.width}x{image.height} pixels, and the limit is {MOST_PIXELS:,}")
    try:
        yield
    except MemoryError:
        if pixels > MOST_PIXELS_A_BYTE * fileSize:
            raise ValueError(f"it claims {image.width}x{image.height} pixels in {fileSize:,} bytes") from None
        raise


def _upright(Image: Any, image: Any, shown: Any) -> Any:
    """Pillow's own function writes the EXIF anew, and so fails on the sloppy fields that viewers overlook."""
    turn = None
    with tolerating():
        turn = TURNS.get(image.getexif().get(ORIENTATION))
    return shown if turn is None else shown.transpose(Image.Transpose[turn])


def _decoded(user: object, name: object, image: Any, openAgain: Callable[[], Any]) -> Any:
    deep = deepColour(openAgain, image)
    image.load()  # A TIFF turns itself here.
    if deep is not None:
        return deep
    if isDeepGrey(image):
        return deepGrey(image)
    if losesLevels(image):
        _warn(user, "levels", f"{name} is dim, and is read at 8 of its 16 bits; save it as plain RGB")
    mode = "L" if image.mode in GREY_MODES else "RGB"
    if image.has_transparency_data:
        Image = importExtra("PIL.Image", user)
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(mode)


def _hasFrames(image: Any) -> bool:
    """Previews are no frames: a camera's JPEG has them, and so do the smaller pages of a TIFF."""
    size = image.size
    with tolerating():
        if image.format != "MPO" and getattr(image, "is_animated", False):
            image.seek(1)
            return sorted(image.size) == sorted(size)
    return False


def _warn(user: object, topic: str, message: str) -> None:
    if isinstance(user, str):
        warn(user, message)
    else:
        warnOnce(user, topic, message)
