"""From a decoded picture to a net's input: crop, resize, flip and normalise."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from puzzle.core.arguments import realNumber, several, wholeNumber
from puzzle.core.extras import importExtra
from puzzle.errors import DatasetError, ModuleError

IMAGENET_MEAN = 0.485, 0.456, 0.406
IMAGENET_STD = 0.229, 0.224, 0.225
LARGEST_SIDE = 16384


class Preparation:
    """The options are those of `ImageFolder`."""

    def __init__(
        self,
        owner: str,
        size: Any,
        resize: int | None,
        randomCrop: bool,
        smallestCrop: float,
        flip: bool,
        grey: bool,
        mean: Any,
        std: Any,
    ) -> None:
        try:
            self.height, self.width = several(owner, "size", size, 2)
            self.resize = 1 if resize is None else wholeNumber(owner, "resize", resize, min(self.height, self.width))
            self.smallestCrop = realNumber(owner, "smallestCrop", smallestCrop)
        except ModuleError as error:
            raise DatasetError(str(error)) from None
        if max(self.height, self.width, self.resize) > LARGEST_SIDE:
            raise DatasetError(f"{owner}: size and resize may be up to {LARGEST_SIDE}, got {size} and {resize}")
        if not 0 < self.smallestCrop <= 1:
            raise DatasetError(f"{owner}: smallestCrop must be above 0 and at most 1, got {smallestCrop}")
        self.owner, self.randomCrop, self.flip, self.maps = owner, bool(randomCrop), bool(flip), 1 if grey else 3
        self.means, self.stds = self._perMap("mean", mean), self._perMap("std", std)
        self.mean, self.std = (np.array(values, np.float32).reshape(-1, 1, 1) for values in (self.means, self.stds))
        if not (self.std > 0).all():
            raise DatasetError(f"{owner}: std must be above 0, got {std!r}")

    def __str__(self) -> str:
        return self.owner

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.maps, self.height, self.width

    @property
    def isRandom(self) -> bool:
        return self.randomCrop or self.flip or self.smallestCrop < 1

    @property
    def enoughPixels(self) -> int:
        """A photograph may be decoded at this size: twice what the closest crop needs, which keeps it smooth."""
        return math.ceil(2 * max(self.height, self.width, self.resize) / math.sqrt(self.smallestCrop))

    def apply(self, image: Any, out: np.ndarray, rng: np.random.Generator | None) -> None:
        """Without a generator, the crop is the whole one in the middle."""
        area, left, top, mirror = (1.0, 0.5, 0.5, 1.0) if rng is None else rng.random(4)
        left, top = (left, top) if self.randomCrop else (0.5, 0.5)
        scale = max(self.resize / min(image.size), self.width / image.width, self.height / image.height)
        scale /= math.sqrt(self.smallestCrop + area * (1 - self.smallestCrop))
        width, height = min(self.width / scale, image.width), min(self.height / scale, image.height)
        left, top = left * (image.width - width), top * (image.height - height)
        box = left, top, min(left + width, image.width), min(top + height, image.height)

        image = image.convert("L") if self.maps == 1 else image
        pixels = np.asarray(image.resize((self.width, self.height), importExtra("PIL.Image", self.owner).BICUBIC, box))
        pixels = np.atleast_3d(pixels[:, ::-1] if self.flip and mirror < 0.5 else pixels).transpose(2, 0, 1)
        np.multiply(pixels, 1 / (255 * self.std), out=out)
        out -= self.mean / self.std

    def _perMap(self, name: str, given: Any) -> tuple[float, ...]:
        try:
            values = np.asarray(given, np.float64).ravel()
        except (TypeError, ValueError):
            values = np.empty(0)
        if len(values) not in (1, 3) or not np.isfinite(values).all():
            raise DatasetError(f"{self.owner}: {name} must be one number or three, got {given!r}")
        return tuple(np.broadcast_to(values.mean() if self.maps == 1 else values, self.maps).tolist())
