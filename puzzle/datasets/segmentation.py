"""Pictures with a label for each pixel, as data for the handlers."""

import os
import zlib
from collections.abc import Mapping, Sized
from pathlib import Path
from typing import Any

import numpy as np

from puzzle.core.arguments import wholeNumber
from puzzle.core.array import numbersIn
from puzzle.core.deep_images import DeepImage
from puzzle.core.extras import importExtra
from puzzle.core.images import readImage
from puzzle.datasets.image_files import picturesByName
from puzzle.datasets.image_folder import onAllCores
from puzzle.datasets.transforms import IMAGENET_MEAN, IMAGENET_STD, Preparation
from puzzle.errors import DatasetError
from puzzle.kernels.random import RandomGenerator, globalRng
from puzzle.training.indexed import Read, Samples

PATHS = (str, os.PathLike)
COLOUR_CODE = np.array([1 << 16, 1 << 8, 1], np.int32)


class ImagesWithMasks(Samples):
    """Pictures and their masks, which are cropped, resized and flipped alike. Handlers take it as data with labels.

    `images` and `masks` are two folders, whose files pair up by their names without suffixes; two lists of paths; or
    arrays, (N, 1 or 3, H, W) and (N, H, W). Pixels go from 0 to 255 as integers, and from 0 to 1 as floats.

    The other options are `ImageFolder`'s, and so are the pictures that it gives. A mask becomes int32 (*size). It is
    resized by the nearest pixel, so no labels are blended. They are its grey levels or its palette's indices, unless
    `values` maps those, or (r, g, b) colours, to labels: {0: 0, 255: 1}. Indexing gives a pair as it is in eval mode.
    """

    _readsAhead = True

    def __init__(
        self,
        images: Any,
        masks: Any,
        size: int | tuple[int, int] = 224,
        *,
        resize: int | None = None,
        randomCrop: bool = False,
        smallestCrop: float = 1.0,
        flip: bool = False,
        grey: bool = False,
        mean: Any = IMAGENET_MEAN,
        std: Any = IMAGENET_STD,
        values: Mapping[Any, int] | None = None,
        seed: int | None = None,
    ) -> None:
        importExtra("PIL.Image", self)
        options = {"size": size, "resize": resize, "randomCrop": randomCrop, "smallestCrop": smallestCrop}
        self._preparation = Preparation(options | {"flip": flip, "grey": grey, "mean": mean, "std": std}, str(self))
        self._rng = globalRng if seed is None else RandomGenerator(wholeNumber(self, "seed", seed, 0, DatasetError))
        self._values = None if values is None else self._checkedValues(values)
        if isinstance(images, PATHS) and isinstance(masks, PATHS):
            images, masks = self._pairedFiles(Path(images), Path(masks))
        if any(isinstance(given, PATHS) or not isinstance(given, Sized) for given in (images, masks)):
            got = f"{type(images).__name__} and {type(masks).__name__}"
            raise DatasetError(f"{self}: expected two folders, two lists of paths or two arrays, got {got}")
        if len(images) != len(masks) or not len(images):
            raise DatasetError(f"{self}: expected pictures and a mask for each, got {len(images)} and {len(masks)}")
        super().__init__(images)
        self._masks = masks

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        pictures, masks = self._pairReader(training=False)(np.array([index]))
        return pictures[0], masks[0]

    def _pairReader(self, training: bool) -> Read:
        preparation, Image = self._preparation, importExtra("PIL.Image", self)
        generatorFor, size = preparation.drawsFrom(self._rng, training), (preparation.height, preparation.width)

        def read(rows: np.ndarray) -> list[np.ndarray]:
            pictures = np.empty((len(rows), preparation.maps, *size), np.float32)
            masks = np.empty((len(rows), *size), np.int32)

            def fill(index: int) -> None:
                number = int(self._rows[rows[index]])
                picture, mask = self._picture(number), self._mask(number)
                if picture.size != mask.shape[::-1]:
                    sizes = f"is {mask.shape[1]}x{mask.shape[0]}, but its picture {picture.size[0]}x{picture.size[1]}"
                    raise DatasetError(f"{self}: {self._nameOfMask(number)} {sizes}")
                box, isMirrored = preparation.apply(picture, pictures[index], generatorFor(number))
                mask = np.asarray(Image.fromarray(mask).resize(size[::-1], Image.NEAREST, box))
                masks[index] = self._labelsOf(mask[:, ::-1] if isMirrored else mask, number)

            onAllCores(fill, range(len(rows)))
            return [pictures, masks]

        return read

    def _digest(self) -> object:
        def digest(item: Any) -> object:
            if not isinstance(item, PATHS):
                return zlib.crc32(numbersIn(self, item, DatasetError).tobytes())
            return Path(item).name, os.path.exists(item) and os.path.getsize(item)

        pairs = [(digest(self._source[row]), digest(self._masks[row])) for row in self._rows.tolist()]
        return self._preparation.means, self._preparation.stds, self._values, pairs

    def _pairedFiles(self, *roots: Path) -> tuple[list[Path], list[Path]]:
        pictures, masks = (picturesByName(self, root.expanduser().absolute()) for root in roots)
        for found, others, root in ((pictures, masks, roots[1]), (masks, pictures, roots[0])):
            if alone := [file for name, file in found.items() if name not in others]:
                raise DatasetError(f"{self}: {alone[0]} has no file of its name in {root}; or give two lists of paths")
        return list(pictures.values()), [masks[name] for name in pictures]

    def _picture(self, number: int) -> Any:
        if isinstance(item := self._source[number], PATHS):
            return readImage(self._preparation, item)
        pixels = numbersIn(self, item, DatasetError)
        if pixels.ndim != 3 or len(pixels) not in (1, 3) or not pixels.size:
            raise DatasetError(f"{self}: expected pictures of shape (1 or 3, H, W), got {pixels.shape}")
        white = 255 if pixels.dtype.kind in "iu" else 1
        if not 0 <= pixels.min() <= pixels.max() <= white:
            got = f"{pixels.min():g} to {pixels.max():g} in picture {number}"
            raise DatasetError(f"{self}: expected {pixels.dtype} pixels from 0 to {white}, got {got}; scale them")
        return DeepImage(pixels.transpose(1, 2, 0).astype(np.float32) * (255 // white))

    def _mask(self, number: int) -> np.ndarray:
        """int32 (H, W). A colour becomes one number."""
        name, item = self._nameOfMask(number), self._masks[number]
        if not isinstance(item, PATHS):
            mask = numbersIn(self, item, DatasetError)
            mask = mask[0] if mask.ndim == 3 and len(mask) == 1 else mask
        elif (image := readImage(self._preparation, item, isRaw=True)).mode in ("RGB", "RGBA") or self._hasColours():
            colours = np.asarray(image.convert("RGB"))
            if not self._hasColours() and np.ptp(colours, axis=2).any():
                raise DatasetError(f"{self}: {name} is in colour; give values={{(r, g, b): label, ...}}")
            mask = colours @ COLOUR_CODE if self._hasColours() else colours[..., 0]
        else:
            mask = np.atleast_3d(image)[..., 0]
        if mask.ndim != 2 or (mask.dtype.kind == "f" and (mask != np.floor(mask)).any()):
            raise DatasetError(f"{self}: expected whole numbers (H, W) in {name}, got {mask.dtype} {mask.shape}")
        return mask.astype(np.int32)

    def _labelsOf(self, mask: np.ndarray, number: int) -> np.ndarray:
        if self._values is None:
            return mask
        codes, places = np.unique(mask, return_inverse=True)
        found = [tuple(x.to_bytes(3)) if self._hasColours() else x for x in codes.tolist()]
        if strangers := [value for value in found if value not in self._values]:
            raise DatasetError(f"{self}: {self._nameOfMask(number)} has {strangers[0]}, which is not among `values`")
        return np.array([self._values[value] for value in found])[places].reshape(mask.shape)

    def _hasColours(self) -> bool:
        return isinstance(next(iter(self._values or ()), None), tuple)

    def _checkedValues(self, values: Any) -> dict[Any, int]:
        isFit = isinstance(values, Mapping) and {np.shape(key) for key in values} in ({()}, {(3,)})
        if not isFit or not all(isinstance(label, int | np.integer) for label in values.values()):
            raise DatasetError(f"{self}: values must map levels, or (r, g, b) colours, to labels, got {values!r:.80}")
        return dict(values)

    def _nameOfMask(self, number: int) -> str:
        return f"the mask {item if isinstance(item := self._masks[number], PATHS) else number}"
