"""From a decoded picture to a net's input: crop, resize, flip and normalise."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from puzzle.core.arguments import realNumber, several, wholeNumber
from puzzle.core.array import allocate
from puzzle.core.extras import importExtra
from puzzle.errors import DatasetError
from puzzle.kernels.random import RandomGenerator

IMAGENET_MEAN = 0.485, 0.456, 0.406
IMAGENET_STD = 0.229, 0.224, 0.225
LARGEST_SIDE = 16384


class Preparation:
    """The options are the arguments of `ImageFolder`."""

    def __init__(self, options: Mapping[str, Any], owner: str) -> None:
        self._owner = owner
        size, resize, smallestCrop = options["size"], options["resize"], options["smallestCrop"]
        self.height, self.width = sides = several(self, "size", size, 2, error=DatasetError)
        self.resize = 1 if resize is None else wholeNumber(self, "resize", resize, min(sides), DatasetError)
        self.smallestCrop = realNumber(self, "smallestCrop", smallestCrop, error=DatasetError)
        if max(self.height, self.width, self.resize) > LARGEST_SIDE:
            raise DatasetError(f"{self}: size and resize may be up to {LARGEST_SIDE}, got {size} and {resize}")
        if not 0 < self.smallestCrop <= 1:
            raise DatasetError(f"{self}: smallestCrop must be above 0 and at most 1, got {smallestCrop}")
        self.randomCrop, self.flip = bool(options["randomCrop"]), bool(options["flip"])
        self.maps = 1 if options["grey"] else 3
        self.means, self.stds = self._perMap("mean", options["mean"]), self._perMap("std", options["std"])
        self.mean, self.std = (np.array(values, np.float32).reshape(-1, 1, 1) for values in (self.means, self.stds))
        if not (self.std > 0).all():
            raise DatasetError(f"{self}: std must be above 0, got {options['std']!r}")

    def __str__(self) -> str:
        return self._owner

    @property
    def isRandom(self) -> bool:
        return self.randomCrop or self.flip or self.smallestCrop < 1

    @property
    def enoughPixels(self) -> int:
        """A photograph may be decoded at this size: twice what the closest crop needs, which keeps it smooth."""
        return math.ceil(2 * max(self.height, self.width, self.resize) / math.sqrt(self.smallestCrop))

    def drawsFrom(self, rng: RandomGenerator, training: bool) -> Callable[[int], np.random.Generator | None]:
        """A generator for each picture of one pass. It depends on the picture's number, not on batches or threads."""
        if not (training and self.isRandom):
            return lambda row: None
        rng.fillInteger(words := allocate((4,), np.dtype(np.uint32)))
        key = words.get().view(np.uint64)
        return lambda row: np.random.Generator(np.random.Philox(counter=[0, 0, 0, row], key=key))

    def apply(self, image: Any, out: np.ndarray, rng: np.random.Generator | None) -> tuple[tuple[float, ...], bool]:
        """Returns the crop's box, and whether it is mirrored. Without a generator, the crop is in the middle."""
        area, left, top, mirror = (1.0, 0.5, 0.5, 1.0) if rng is None else rng.random(4)
        left, top = (left, top) if self.randomCrop else (0.5, 0.5)
        fullWidth, fullHeight = image.size
        scale = max(self.resize / min(image.size), self.width / fullWidth, self.height / fullHeight)
        scale /= math.sqrt(self.smallestCrop + area * (1 - self.smallestCrop))
        width, height = min(self.width / scale, fullWidth), min(self.height / scale, fullHeight)
        left, top = left * (fullWidth - width), top * (fullHeight - height)
        box = left, top, min(left + width, fullWidth), min(top + height, fullHeight)

        image = image.convert("L") if self.maps == 1 else image
        pixels = np.asarray(image.resize((self.width, self.height), importExtra("PIL.Image", self).BICUBIC, box))
        isMirrored = bool(self.flip and mirror < 0.5)
        pixels = np.atleast_3d(pixels[:, ::-1] if isMirrored else pixels).transpose(2, 0, 1)
        np.multiply(pixels, 1 / (255 * self.std), out=out)
        out -= self.mean / self.std
        return box, isMirrored

    def _perMap(self, name: str, given: Any) -> tuple[float, ...]:
        try:
            values = np.asarray(given, np.float64).ravel()
        except (TypeError, ValueError):
            values = np.empty(0)
        if len(values) not in (1, 3) or not np.isfinite(values).all():
            raise DatasetError(f"{self}: {name} must be one number or three, got {given!r}")
        return tuple(np.broadcast_to(values.mean() if self.maps == 1 else values, self.maps).tolist())
