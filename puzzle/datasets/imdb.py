"""The IMDB reviews, in the form that Keras publishes."""

import functools
import json
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from puzzle.core.arguments import wholeNumber
from puzzle.datasets.bundles import Npz
from puzzle.datasets.cache import CachingLoader, Dataset, Writer, textsOf
from puzzle.datasets.plain_pickle import integersOf, lengthOf, readNpy
from puzzle.datasets.reading import readFile, reading, requireFile
from puzzle.errors import DatasetError

# Each half of the real set has under 20 MiB, 25,000 reviews and 6 million words. Its index has 88,584, in 1.6 MiB.
MOST_BYTES = 1 << 27
MOST_INDEX_BYTES = 1 << 25
MOST_REVIEWS = 1 << 19
MOST_WORDS = 1 << 25
MOST_VOCABULARY = 1 << 22
MOST_CELLS = 1 << 30  # Padded to its longest review, the real set has 125 million.
BLOCK_CELLS = 1 << 22
SETTINGS = ("numwords", "skiptop", "maxlen", "padchar", "startchar", "oovchar", "indexFrom")


class Reviews(NamedTuple):
    texts: list[np.ndarray]  # Each word is its rank by frequency.
    labels: np.ndarray


class IMDBLoader(CachingLoader):
    """Reads the IMDB reviews from `imdb.npz` and `imdb_word_index.json`. Their pickles cannot run code.

    A word's id is its rank by frequency plus `indexFrom`. Ids below `skiptop`, or from `numwords` up, become
    `oovchar`, or are dropped if that is None. A review starts with `startchar` unless that is None, and is then
    cut, or padded with `padchar`, on the left to `maxlen`: by default the length of the longest.
    """

    def __init__(
        self,
        numwords: int | None = None,
        skiptop: int = 0,
        maxlen: int | None = None,
        padchar: int = 0,
        startchar: int | None = 1,
        oovchar: int | None = 2,
        indexFrom: int = 3,
    ) -> None:
        self.numwords = None if numwords is None else self._checked("numwords", numwords, 1)
        self.skiptop = self._checked("skiptop", skiptop)
        self.maxlen = None if maxlen is None else self._checked("maxlen", maxlen, 1)
        self.padchar = self._checked("padchar", padchar, -1)  # An Embedder gives zeros for -1.
        self.startchar = None if startchar is None else self._checked("startchar", startchar)
        self.oovchar = None if oovchar is None else self._checked("oovchar", oovchar, -1)
        self.indexFrom = self._checked("indexFrom", indexFrom, -1)
        self.cachename = "imdb.hdf"
        if self.numwords is not None and (marker := max(self._markers())) >= self.numwords:
            raise DatasetError(
                f"{self}: numwords must exceed padchar, startchar and oovchar ({marker}), got {numwords}"
            )

    def load(
        self, path: str | os.PathLike[str], compress: str | None = "gzip", log: bool = True
    ) -> tuple[Dataset, Dataset, np.ndarray]:
        """Return int32 ids (N, maxlen) and int32 labels as HDF5 datasets, and an array of each id's word.

        The training set comes first, and `data.attrs["trainSize"]` is where the test set starts. Each is
        shuffled, in the same way every time. The cache is `imdb.hdf`, beside the files.
        """
        folder = Path(path).expanduser()
        files = [requireFile(folder, "imdb.npz"), requireFile(folder, "imdb_word_index.json")]
        settings = ("imdb", *(getattr(self, name) for name in SETTINGS))
        hdf = self._open(folder / self.cachename, files, settings, functools.partial(self._fill, files), compress, log)
        return hdf["data"], hdf["labels"], np.array(textsOf(hdf["vocabulary"]), object)

    def _checked(self, name: str, value: int, least: int = 0) -> int:
        if wholeNumber(self, name, value, least, DatasetError) > MOST_VOCABULARY:
            raise DatasetError(f"{self}: {name} must be at most {MOST_VOCABULARY:,}, got {value}")
        return int(value)

    def _markers(self) -> dict[int, str]:
        markers = {self.oovchar: "<oov>", self.startchar: "<start>", self.padchar: "<pad>"}
        return {index: word for index, word in markers.items() if index is not None}

    def _fill(self, files: list[Path], writer: Writer) -> None:
        reviewFile, indexFile = files
        words = {rank + self.indexFrom: word for rank, word in _readWordIndex(indexFile).items()} | self._markers()
        with Npz(reviewFile, lambda name: name.endswith(".npy"), MOST_BYTES) as npz:
            train, test = _readReviews(npz, "train"), _readReviews(npz, "test")
        shuffler = np.random.RandomState(0)  # Not the global one: a run must not depend on finding a cache.
        order = [(part, row) for part in (train, test) for row in shuffler.permutation(len(part.labels))]
        texts = [self._encoded(part.texts[row]) for part, row in order]

        width = self.maxlen or max(1, *map(len, texts))
        if len(texts) * width > MOST_CELLS:
            raise DatasetError(
                f"{self}: {len(texts):,} reviews of {width:,} words from {reviewFile} are over the limit of "
                f"{MOST_CELLS:,} in all; set a lower maxlen"
            )
        step = max(1, BLOCK_CELLS // width)
        for first in range(0, len(texts), step):
            writer.append("data", self._padded(texts[first : first + step], width))
        labels = np.array([part.labels[row] for part, row in order])
        writer.putLabels(labels, trainSize=len(train.labels))
        size = self.numwords or 1 + max(*words, *(int(text.max(initial=0)) for text in texts))
        writer.putTexts("vocabulary", [words.get(index, "") for index in range(size)])

    def _encoded(self, ranks: np.ndarray) -> np.ndarray:
        ids = ranks + self.indexFrom
        known = (ids >= self.skiptop) & (ids < (self.numwords or np.inf))
        ids = ids[known] if self.oovchar is None else np.where(known, ids, self.oovchar)
        return ids if self.startchar is None else np.concatenate([[self.startchar], ids])

    def _padded(self, texts: list[np.ndarray], width: int) -> np.ndarray:
        block = np.full((len(texts), width), self.padchar, np.int32)
        for row, text in zip(block, texts, strict=True):
            row[max(0, width - len(text)) :] = text[-width:]
        return block


def _readWordIndex(path: Path) -> dict[int, str]:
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


def _readReviews(npz: Npz, part: str) -> Reviews:
    textFile, labelFile = npz[f"x_{part}.npy"], npz[f"y_{part}.npy"]
    rows, answers = readNpy(textFile.read(), textFile), readNpy(labelFile.read(), labelFile)
    if not (isinstance(rows, list) or (isinstance(rows, np.ndarray) and rows.ndim == 2)) or not len(rows):
        raise DatasetError(f"{textFile} is not an array of reviews, each a list of integers")
    if max(len(rows), lengthOf(answers)) > MOST_REVIEWS:
        raise DatasetError(f"{textFile} or its {labelFile.name} is too large: the limit is {MOST_REVIEWS:,} reviews")
    labels = integersOf(answers, labelFile)
    if len(rows) != len(labels):
        raise DatasetError(f"{textFile} has {len(rows)} reviews, but {labelFile.name} has {len(labels)} labels")
    if (stray := labels[(labels < 0) | (labels > 1)]).size:
        raise DatasetError(f"{labelFile} is damaged: expected labels of 0 or 1, got {stray[0]}")
    if sum(map(lengthOf, rows)) > MOST_WORDS:  # A small pickle can name one long list many times.
        raise DatasetError(f"{textFile} is too large: the limit is {MOST_WORDS:,} words")

    texts = [integersOf(row, f"Review {index} of {textFile}") for index, row in enumerate(rows)]
    words = np.concatenate(texts)
    if (stray := words[(words < 0) | (words >= MOST_VOCABULARY)]).size:
        raise DatasetError(f"{textFile} is damaged: expected words from 0 to {MOST_VOCABULARY - 1:,}, got {stray[0]}")
    return Reviews(texts, labels)
