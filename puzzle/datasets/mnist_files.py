"""Finding and reading the four files of MNIST, and of the sets that copy its format."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from puzzle.datasets.idx import readIdx
from puzzle.errors import DatasetError

# EMNIST and others put their own name first, and say "test" for "t10k".
FILE_NAME = r"(?!\.)(?P<set>.*[-_])?(?:{part})-{content}[-.]idx{ndim}[-.]ubyte(?:\.gz)?"


class Split(NamedTuple):
    images: np.ndarray  # uint8, (N, H, W)
    labels: np.ndarray  # uint8, (N,)


def findFiles(folder: Path) -> list[Path]:
    """The training images and labels, then the test images and labels."""
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise DatasetError(f"{folder} cannot be read as a folder of MNIST files: {error.strerror}") from None
    # Some archives unpack each file into a folder of its own name.
    entries += [
        inner for entry in entries if "ubyte" in entry.name and entry.is_dir() for inner in sorted(entry.glob("*"))
    ]

    found, sets = [], set()
    for part in ("train", "t10k|test"):
        for content, ndim in (("images", 3), ("labels", 1)):
            pattern = re.compile(FILE_NAME.format(part=part, content=content, ndim=ndim), re.IGNORECASE)
            matches = {
                entry: match for entry in entries if (match := pattern.fullmatch(entry.name)) and entry.is_file()
            }
            if not matches:
                name = f"{part.partition('|')[0]}-{content}-idx{ndim}-ubyte"
                raise DatasetError(f"{folder} has no {name} (gzipped or not, with -idx or .idx)")
            found.append(next(iter(matches)))
            sets |= {f"{match['set'] or ''}*" for match in matches.values()}
    if len(sets) > 1:
        raise DatasetError(
            f"{folder} holds several data sets ({', '.join(sorted(sets))}); put one in a folder of its own"
        )
    return found


def readSplits(files: list[Path]) -> tuple[Split, Split]:
    """The training set and the test set."""
    train, test = _readSplit(*files[:2]), _readSplit(*files[2:])
    if train.images.shape[1:] != test.images.shape[1:]:
        raise DatasetError(
            f"{files[0]} has images of {train.images.shape[1:]}, but {files[2]} of {test.images.shape[1:]}"
        )
    return train, test


def scaled(images: np.ndarray) -> np.ndarray:
    """uint8 (N, H, W) -> float32 (N, 1, H, W) from 0 to 1."""
    return images[:, None].astype(np.float32) / 255


def _readSplit(imageFile: Path, labelFile: Path) -> Split:
    images, labels = readIdx(imageFile, 3), readIdx(labelFile, 1)
    if len(images) != len(labels):
        raise DatasetError(f"{imageFile} has {len(images)} images, but {labelFile} has {len(labels)} labels")
    return Split(images, labels)
