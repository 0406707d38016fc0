"""Decoding a picture as a viewer would show it."""

import contextlib
import os
from typing import IO, Any

import numpy as np

from puzzle.errors import DatasetError
from puzzle.extras import need

__all__: list[str] = []

# Pillow knows more, but hands some of them, such as EPS, to other programs.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
MOST_PIXELS = 1 << 28
GREY_MODES = ("1", "L", "LA", "La", "I", "I;16", "I;16L", "I;16B")
ORIENTATION = 0x0112
TURNS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE"}
TURNS |= {6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"}


def readImage(
    user: object, source: str | os.PathLike[str] | IO[bytes], name: object = None, atLeast: int | None = None
) -> Any:
    """A Pillow image in mode L or RGB: upright, of 8 bits, and over white where it is transparent.

    Errors call it `name`, or by its path. With `atLeast`, a JPEG may come reduced, with no side shorter than that.
    """
    Image = need("PIL.Image", user)
    Image.init()
    try:
        # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles it if it is to be turned.
        with (
            open(source, "rb") if isinstance(source, str | os.PathLike) else contextlib.nullcontext(source) as file,
            Image.open(file, formats=[kind for kind in FORMATS if kind in Image.OPEN]) as image,
        ):
            if image.width * image.height > MOST_PIXELS:
                raise ValueError(f"it has {image.width}x{image.height} pixels, and the limit is {MOST_PIXELS:,}")
            if atLeast is not None:
                image.draft(None, (atLeast, atLeast))
            return _flattened(Image, _upright(Image, image))
    except Exception as error:  # Decoders raise errors of many kinds for damaged data.
        reason = "it is damaged, or not a picture" if isinstance(error, Image.UnidentifiedImageError) else error
        raise DatasetError(f"{user}: cannot read the image {source if name is None else name}: {reason}") from error


def _upright(Image: Any, image: Any) -> Any:
    """Pillow's own function writes the EXIF anew, and so fails on the sloppy fields that viewers overlook."""
    image.load()  # A TIFF turns itself here.
    turn = None
    with contextlib.suppress(Exception):
        turn = TURNS.get(image.getexif().get(ORIENTATION))
    return image.copy() if turn is None else image.transpose(Image.Transpose[turn])


def _flattened(Image: Any, image: Any) -> Any:
    mode = "L" if image.mode in GREY_MODES else "RGB"
    if image.mode == "F":
        raise ValueError("its pixels are floating-point numbers, whose range is not known")
    if image.mode.startswith("I"):  # Pillow's own conversion would clip at 255.
        values = np.asarray(image)
        if values.min() < 0 or values.max() > 65535:
            raise ValueError("its pixels take more than 16 bits, and their range is not known")
        return Image.fromarray((values / 257).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)
