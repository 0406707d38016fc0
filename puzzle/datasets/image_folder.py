"""A folder of pictures as data for the handlers."""

import contextlib
import copy
import difflib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import numpy as np

from puzzle.core.arguments import realNumber, wholeNumber
from puzzle.core.extras import importExtra
from puzzle.core.images import readImage
from puzzle.datasets.image_files import OWNER, picturesByClass
from puzzle.datasets.transforms import IMAGENET_MEAN, IMAGENET_STD, Preparation
from puzzle.errors import DatasetError
from puzzle.kernels.random import RandomGenerator, globalRng

MOST_LISTED = 20


class ImageFolder:
    """The pictures under `root`, with a subfolder for each class. Handlers take it as data that has its own labels.

    Each is read when it is needed, as float32 (3, *size), or with `grey` (1, *size). It is scaled until it just covers
    `size`, or until its shorter side is `resize`; cropped in the middle; and normalised as (pixel / 255 - mean) / std,
    by default as for ImageNet. In train mode only, `randomCrop` moves the crop, `smallestCrop` lets it shrink to that
    share of its area, and `flip` mirrors half of the pictures. Those draws follow `seed`, or else `puzzle.seed`.

    `classes` has the subfolders' names in sorted order, unless you give it; `labels` and `files` have one item for each
    picture. Indexing gives pictures as they are in eval mode. The options are fixed once the folder is made.
    """

    dtype = np.dtype(np.float32)
    _hasOwnLabels = False

    def __init__(
        self,
        root: str | os.PathLike[str],
        size: int | tuple[int, int] = 224,
        *,
        resize: int | None = None,
        randomCrop: bool = False,
        smallestCrop: float = 1.0,
        flip: bool = False,
        grey: bool = False,
        mean: Any = IMAGENET_MEAN,
        std: Any = IMAGENET_STD,
        classes: Sequence[str] | None = None,
        seed: int | None = None,
    ) -> None:
        importExtra("PIL.Image", OWNER)
        options = {"size": size, "resize": resize, "randomCrop": randomCrop, "smallestCrop": smallestCrop}
        options |= {"flip": flip, "grey": grey, "mean": mean, "std": std, "seed": seed}
        self._preparation = Preparation(options, OWNER)
        self._rng = globalRng if seed is None else RandomGenerator(wholeNumber(OWNER, "seed", seed, 0, DatasetError))
        self.root = Path(root).expanduser().absolute()
        found = picturesByClass(self.root, classes)
        self.classes = list(found)
        self.files = [file for files in found.values() for file in files]
        self.labels = np.arange(len(found), dtype=np.int32).repeat([len(files) for files in found.values()])
        self._options = options  # Last, since assignments are checked from now on.

    def __setattr__(self, name: str, value: Any) -> None:
        """Refuse what would have no effect. A subclass may keep its own copy of an option, or anything else."""
        options = vars(self).get("_options", {})
        if name in options:
            if not np.array_equal(value, options[name]):
                raise DatasetError(f"{OWNER}: {name} is fixed; make a new ImageFolder(root, {name}=...)")
        elif name == "classes" and options:
            self._checkRenaming(list(value))
        elif name == "labels" and options:
            self._hasOwnLabels = True
        elif type(self) is ImageFolder and options and not name.startswith("_") and not hasattr(self, name):
            for meant in difflib.get_close_matches(name.lower(), [*options, "classes", "labels"], 1, 0.75):
                raise DatasetError(f"{OWNER}: there is no setting {name!r}; did you mean {meant!r}?")
        if name not in ("mean", "std"):
            super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"ImageFolder({os.fspath(self.root)!r}): {len(self):,} pictures of {len(self.classes):,} classes"

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: Any) -> np.ndarray:
        rows = np.arange(len(self))[index]
        return self._reader(training=False)(rows.ravel()).reshape(*rows.shape, *self.shape[1:])

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), self._preparation.maps, self._preparation.height, self._preparation.width

    @property
    def mean(self) -> tuple[float, ...]:
        """What is subtracted from each map, on the scale from 0 to 1."""
        return self._preparation.means

    @property
    def std(self) -> tuple[float, ...]:
        """What each map is then divided by."""
        return self._preparation.stds

    def split(self, share: float = 0.2, seed: int = 0) -> tuple[Self, Self]:
        """The pictures to train on, and a `share` of each class, drawn by `seed`, to validate on."""
        share = realNumber(OWNER, "share", share, 1, DatasetError)
        rng = np.random.default_rng(wholeNumber(OWNER, "seed", seed, 0, DatasetError))
        heldOut = np.zeros(len(self), bool)
        for label in range(len(self.classes)):
            rows = rng.permutation(np.flatnonzero(self.labels == label))
            heldOut[rows[: min(max(round(share * len(rows)), share > 0), len(rows) - 1)]] = True
        if not heldOut.any():
            raise DatasetError(f"{OWNER}: a share of {share} leaves nothing to validate on; each class keeps a picture")
        return self._part(~heldOut), self._part(heldOut)

    def read(self, *paths: str | os.PathLike[str]) -> np.ndarray:
        """Any picture files as one batch, prepared as this folder's are in eval mode."""
        if strangers := [path for path in paths if not isinstance(path, str | os.PathLike)]:
            raise DatasetError(f"{OWNER}: read takes paths, as in read(*paths), got {type(strangers[0]).__name__}")
        return self._batchOf(paths, [None] * len(paths))

    def check(self) -> None:
        """Decode every picture now, and raise one error that names those that are damaged."""

        def fault(file: Path) -> str | None:
            try:
                readImage(self._preparation, file, atLeast=1)
            except DatasetError as error:
                return str(error)
            return None

        if faults := list(filter(None, onAllCores(fault, self.files))):
            lines = faults[:MOST_LISTED] + [f"and {len(faults) - MOST_LISTED} more"] * (len(faults) > MOST_LISTED)
            raise DatasetError("\n".join(lines))

    def _checkRenaming(self, names: list[Any]) -> None:
        """The labels keep their numbers, so no class may move or go, unless the program has set those too."""
        moves = any(new != old and old in names for old, new in zip(self.classes, names, strict=False))
        if (moves or len(names) < len(self.classes)) and not self._hasOwnLabels:
            raise DatasetError(
                f"{OWNER}: these classes would not fit the labels; give them as ImageFolder(root, classes=...), "
                "or assign `labels` first"
            )

    def _part(self, chosen: np.ndarray) -> Self:
        part = copy.copy(self)
        vars(part).update(files=[self.files[row] for row in np.flatnonzero(chosen)], labels=self.labels[chosen])
        return part

    def _reader(self, training: bool) -> Callable[[np.ndarray], np.ndarray]:
        generatorFor = self._preparation.drawsFrom(self._rng, training)
        return lambda rows: self._batchOf([self.files[row] for row in rows], list(map(generatorFor, rows)))

    def _batchOf(self, files: Sequence[Any], generators: Sequence[np.random.Generator | None]) -> np.ndarray:
        batch, preparation = np.empty((len(files), *self.shape[1:]), self.dtype), self._preparation

        def fill(index: int) -> None:
            image = readImage(preparation, files[index], atLeast=preparation.enoughPixels)
            preparation.apply(image, batch[index], generators[index])

        onAllCores(fill, range(len(files)))
        return batch


def onAllCores(work: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """Pillow lets go of the interpreter while it decodes and resizes."""
    from puzzle.backends.cpu.threads import threadCount

    pool = ThreadPoolExecutor(threadCount())
    try:
        with contextlib.suppress(RuntimeError):  # The system has no room for another thread.
            return list(pool.map(work, items))
    finally:
        pool.shutdown(cancel_futures=True)
    return list(map(work, items))
