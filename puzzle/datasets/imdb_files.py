"""Reading the two files of the IMDB reviews, in the form that Keras publishes."""

import contextlib
import io
import json
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from puzzle.datasets.bundles import Zip
from puzzle.datasets.plain_pickle import integersOf, lengthOf, readNpy
from puzzle.datasets.reading import findFile, readFile, reading
from puzzle.errors import DatasetError

# Each half of the real set has under 20 MiB, 25,000 reviews and 6 million words. Its index has 88,584, in 1.6 MiB.
MOST_BYTES = 1 << 27
MOST_INDEX_BYTES = 1 << 25
MOST_REVIEWS = 1 << 19
MOST_WORDS = 1 << 25
MOST_VOCABULARY = 1 << 22


class Reviews(NamedTuple):
    texts: list[np.ndarray]  # Each word is its rank by frequency.
    labels: np.ndarray


class _Npz(Zip):
    kind = "an .npz file"

    def _source(self) -> IO[bytes]:
        return io.BytesIO(readFile(self.path, 2 * MOST_BYTES))


def findFiles(folder: Path) -> list[Path]:
    """The reviews, then the word index."""
    files = []
    for name in ("imdb.npz", "imdb_word_index.json"):
        if (file := findFile(folder, name)) is None:
            raise DatasetError(f"{folder} has no {name} (gzipped or not)")
        files.append(file)
    return files


def readReviews(path: Path) -> tuple[Reviews, Reviews]:
    """The training set and the test set."""
    with contextlib.closing(_Npz(path, lambda name: name.endswith(".npy"), MOST_BYTES)) as npz:
        return _readPart(npz, "x_train.npy", "y_train.npy"), _readPart(npz, "x_test.npy", "y_test.npy")


def readWordIndex(path: Path) -> dict[int, str]:
    """Each rank's word."""
    with reading(path, "JSON"):
        pairs = json.loads(readFile(path, MOST_INDEX_BYTES), object_pairs_hook=tuple)  # A dict would hide repeats.
    if not isinstance(pairs, tuple) or not pairs:
        raise DatasetError(f'{path} is not a word index: expected an object such as {{"the": 1, "and": 2}}')
    words: dict[int, str] = {}
    for word, rank in pairs:
        if type(rank) not in (int, float) or not 0 <= rank < MOST_VOCABULARY or rank % 1:
            got = repr(rank)[:40] if isinstance(rank, str | int | float | None) else "a list or an object"
            raise DatasetError(f"{path}: the rank of {word!r} must be an integer below {MOST_VOCABULARY:,}, got {got}")
        if words.setdefault(int(rank), word) != word:
            raise DatasetError(f"{path}: both {words[rank]!r} and {word!r} have the rank {rank}")
    return words


def _readPart(npz: Zip, textFile: str, labelFile: str) -> Reviews:
    name, labelName = npz.describe(textFile), npz.describe(labelFile)
    rows = readNpy(npz.read(textFile), name)
    answers = readNpy(npz.read(labelFile), labelName)
    if not (isinstance(rows, list) or (isinstance(rows, np.ndarray) and rows.ndim == 2)) or not len(rows):
        raise DatasetError(f"{name} is not an array of reviews, each a list of integers")
    if max(len(rows), lengthOf(answers)) > MOST_REVIEWS:
        raise DatasetError(f"{name} or its {labelFile} is too large: the limit is {MOST_REVIEWS:,} reviews")
    labels = integersOf(answers, labelName)
    if len(rows) != len(labels):
        raise DatasetError(f"{name} has {len(rows)} reviews, but {labelFile} has {len(labels)} labels")
    if (stray := labels[(labels < 0) | (labels > 1)]).size:
        raise DatasetError(f"{labelName} is damaged: expected labels of 0 or 1, got {stray[0]}")
    if sum(map(lengthOf, rows)) > MOST_WORDS:  # A small pickle can name one long list many times.
        raise DatasetError(f"{name} is too large: the limit is {MOST_WORDS:,} words")

    texts = [integersOf(row, f"Review {index} of {name}") for index, row in enumerate(rows)]
    words = np.concatenate(texts)
    if (stray := words[(words < 0) | (words >= MOST_VOCABULARY)]).size:
        raise DatasetError(f"{name} is damaged: expected words from 0 to {MOST_VOCABULARY - 1:,}, got {stray[0]}")
    return Reviews(texts, labels)
