"""Pictures of more than 8 bits, whose levels Pillow would clip or cut off."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from puzzle.core.extras import importExtra

BITS_PER_SAMPLE, PHOTOMETRIC, PLANAR = 258, 262, 284  # TIFF's tags.
LUMA = np.array([0.299, 0.587, 0.114], np.float32)
DIM = 64  # A picture whose brightest byte is below this has too few levels in 8 bits.
UNKNOWN_RANGE = "scale them to 0..65535, and save them as uint16"

# Pillow keeps the high byte of 16-bit colour. Told that the bytes are in the other order, it gives the low one.
OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
LOW_BYTES = {
    f"{bands};16{order}": f"{bands};16{other}"
    for bands in ("RGB", "RGBA", "RGBX", "CMYK")
    for order, other in OTHER_ORDER.items()
}


@dataclass(frozen=True)
class DeepImage:
    """float32 `levels` (H, W, C) from 0 to 255, behind as much of a Pillow image in mode L or RGB as puzzle uses."""

    levels: np.ndarray

    @property
    def mode(self) -> str:
        return "L" if self.levels.shape[2] == 1 else "RGB"

    @property
    def size(self) -> tuple[int, int]:
        return self.levels.shape[1], self.levels.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.levels, dtype, copy=copy)

    def convert(self, mode: str) -> "DeepImage":
        if mode == self.mode:
            return self
        return DeepImage(self.levels @ LUMA[:, None] if mode == "L" else self.levels.repeat(3, axis=2))

    def resize(self, *args: Any) -> "DeepImage":
        return self._eachMap(lambda plane: plane.resize(*args))

    def transpose(self, turn: Any) -> "DeepImage":
        return self._eachMap(lambda plane: plane.transpose(turn))

    def _eachMap(self, change: Callable[[Any], Any]) -> "DeepImage":
        planes = map(importExtra("PIL.Image", "DeepImage").fromarray, np.moveaxis(self.levels, 2, 0))
        return DeepImage(np.dstack([change(plane) for plane in planes]).clip(0, 255))


def isDeepGrey(image: Any) -> bool:
    return bool(image.mode == "F" or image.mode.startswith("I"))


def deepGrey(image: Any) -> DeepImage:
    if image.mode == "F":
        raise ValueError(f"its pixels are floating-point numbers, whose range is not known; {UNKNOWN_RANGE}")
    values, tags = np.atleast_3d(image), getattr(image, "tag_v2", {})
    if values.min() < 0 or values.max() > 65535:
        raise ValueError(f"its pixels take more than 16 bits, and their range is not known; {UNKNOWN_RANGE}")
    white = 4095 if tags.get(BITS_PER_SAMPLE) == (12,) else 65535
    return _shown(image, white - values if tags.get(PHOTOMETRIC) == 0 else values, white)


def deepColour(openAgain: Callable[[], Any], image: Any) -> DeepImage | None:
    """None unless the image, which must not be loaded yet, has 16 bits for each of several bands."""
    if not image.tile or len(image.getbands()) == 1:
        return None
    codec, _, _, options = image.tile[0]
    layout, tags = options if isinstance(options, str) else options and options[0], getattr(image, "tag_v2", {})

    def decoded(layout: str, codec: str = codec) -> np.ndarray:
        with openAgain() as twin:
            twin.tile = [_retiled(tile, codec, layout) for tile in twin.tile]
            return np.asarray(twin)

    if codec == "ppm" and options[-1] > 255:
        return _shown(image, _joined(decoded("RGB;16B", "raw"), decoded("RGB;16L", "raw")), options[-1])
    if layout == "LA;16B":
        pairs = decoded("RGBA")
        return _shown(image, _joined(pairs[..., ::2], pairs[..., 1::2])[..., [0, 0, 0, 1]], 65535)
    if 16 in tags.get(BITS_PER_SAMPLE, ()) and tags.get(PLANAR) == 2 and codec == "raw":
        raise ValueError("its 16-bit colours lie in separate planes, which are not read; save them interleaved")
    if layout in LOW_BYTES and tags.get(PLANAR) != 2:
        return _shown(image, _joined(decoded(layout), decoded(LOW_BYTES[layout])), 65535)
    return None


def losesLevels(image: Any) -> bool:
    """Whether a TIFF that `deepColour` has passed over is of 16 bits, and so dim that 8 will not do."""
    return 16 in getattr(image, "tag_v2", {}).get(BITS_PER_SAMPLE, ()) and np.asarray(image)[..., :3].max() < DIM


def _retiled(tile: Any, codec: str, layout: str) -> Any:
    rest = tile[3][1:] if codec == tile[0] and isinstance(tile[3], tuple) else ()
    fields = codec, tile[1], tile[2], (layout, *rest)
    return tile._make(fields) if hasattr(tile, "_make") else fields


def _joined(high: np.ndarray, low: np.ndarray) -> np.ndarray:
    return np.asarray(high.astype(np.uint16) << 8 | low)


def _shown(image: Any, values: np.ndarray, white: int) -> DeepImage:
    """Over white where it is transparent."""
    shares = values.astype(np.float32) / white
    if image.mode == "CMYK":
        shares = (1 - shares[..., :3]) * (1 - shares[..., 3:])
    elif image.mode == "RGBA":
        shares = shares[..., :3] * shares[..., 3:] + (1 - shares[..., 3:])
    elif "transparency" in image.info:
        shares[(values == image.info["transparency"]).all(axis=2)] = 1
    return DeepImage(255 * shares[..., :3])
