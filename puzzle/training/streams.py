"""Batches from data that is not in memory, fetched ahead of the net's work."""

import contextlib
import contextvars
import itertools
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from puzzle.core.ctrl_c import awaited
from puzzle.core.nesting import arraysIn, mapArrays
from puzzle.errors import HandlerError
from puzzle.training import samples
from puzzle.training.indexed import Samples, asDataset

T = TypeVar("T")

MOST_LOADED_BYTES = 128 << 20  # Less than this is read whole, and shuffled as a whole.
WINDOW_BYTES = 64 << 20
PIECE_BYTES = 256 << 10  # Long enough to repay a read, and short enough that a window mixes hundreds.
FEWEST_PIECES = 4


def prefetched(items: Iterable[T]) -> Generator[T, None, None]:
    """The same items, with each next one made by another thread while the caller works on the last."""
    from concurrent.futures import ThreadPoolExecutor

    iterator, context, worker = iter(items), contextvars.copy_context(), ThreadPoolExecutor(1, "puzzle-prefetch")
    end: Any = object()
    try:
        coming = worker.submit(context.run, lambda: next(iterator, end))
        while (item := awaited(coming).result()) is not end:
            coming = worker.submit(context.run, lambda: next(iterator, end))
            yield item
    finally:
        worker.shutdown(wait=False, cancel_futures=True)  # A source that blocks must not hold up Ctrl-C.


class Batches:
    """An iterable of ready batches, or a function that returns one. With `paired`, each is (data, target).

    `convert` makes arrays of a batch, given its name for an error and then the data, or the data and the target.
    """

    def __init__(self, owner: object, source: Any, convert: Callable[..., Any], paired: bool = False) -> None:
        self._owner, self._source, self._convert, self._paired = owner, source, convert, paired
        self.count = 0  # While it is not known.
        with contextlib.suppress(TypeError):  # Even one with a `__len__` may answer so, as a DataLoader over a stream.
            self.count = len(source)

    @property
    def runsOnce(self) -> bool:
        return isinstance(self._source, Iterator)

    def __iter__(self) -> Iterator[Any]:
        number, source = 0, self._source
        if not isinstance(source, Iterable) and not isinstance(source := source(), Iterable):
            raise HandlerError(f"{self._owner}: expected the function to return batches, got {type(source).__name__}")
        for number, batch in enumerate(source, 1):
            owner = f"{self._owner}, batch {number}"
            if not self._paired:
                batch = self._convert(owner, batch)
            elif isinstance(batch, list | tuple) and len(batch) >= 2:
                if getattr(batch[-1], "ndim", None) == 0 or isinstance(batch[-1], int | float):
                    cure = "if these are samples, give them as puzzle.datasets.Samples(source)"
                    raise HandlerError(f"{owner}: expected labels for a batch, got one number; {cure}")
                batch = self._convert(owner, batch[0] if len(batch) == 2 else list(batch[:-1]), batch[-1])
            else:
                got = f"{len(batch)} items" if isinstance(batch, list | tuple) else type(batch).__name__
                raise HandlerError(f"{owner}: without labels, expected each batch to be (data, labels), got {got}")
            # The source may refill its arrays for the next batch, which it is asked for early.
            yield mapArrays(lambda x: x.copy() if samples.isInMemory(x) else np.asarray(x[:]).copy(), batch)
        if not number:
            raise HandlerError(f"{self._owner}: got no batches" + "; an iterator runs only once" * self.runsOnce)


def isStream(data: Any) -> bool:
    """Whether it can only be meant as batches. A list holds the several inputs of a net."""
    if isinstance(data, Sequence) or hasattr(data, "shape") or hasattr(data, "__array__"):
        return False
    return isinstance(data, Iterable) or callable(data)


def labelled(owner: object, data: Any, target: Any, convert: Callable[..., Any]) -> Any:
    """[data, target], `Samples` or `Batches`. Without a target, the data must bring its own."""
    if isinstance(data := asDataset(data), Samples) and target is None:
        return samples.asSamples(owner, data._labelled())[0]
    if target is None and samples.isLazy(data):
        target = data.labels
    if target is not None:
        if isStream(data):
            raise HandlerError(f"{owner}: an iterable of batches brings its own labels, as (data, labels) each")
        return convert(owner, data, target)
    if not isStream(data) and not isinstance(data, list | tuple):
        raise HandlerError(f"{owner}: expected labels beside the data, or an iterable of (data, labels) batches")
    return Batches(owner, data, convert, paired=True)


def bytesOnDisk(data: Any) -> int:
    onDisk = filter(samples.isOnDisk, arraysIn(data))
    return sum(math.prod(array.shape) * getattr(array.dtype, "itemsize", 4) for array in onDisk)


def inWindows(
    data: Any,
    runs: list[tuple[int, int]],
    skipped: int,
    random: bool,
    training: bool,
    ahead: Callable[[Iterable[Any]], Iterator[Any]],
) -> Iterator[tuple[Any, np.ndarray]]:
    """For each batch after the `skipped` ones, a window of data on disk that has been read, and the batch's rows.

    With `random` a window is made of pieces from all over the data, and is then shuffled. All that is drawn here,
    before any other thread starts.
    """
    count = runs[-1][1]
    sampleBytes = max(1, bytesOnDisk(data) // count)
    size = max(1, WINDOW_BYTES // sampleBytes // (runs[0][1] - runs[0][0]))
    windows = [runs[start : start + size] for start in range(0, len(runs), size)]
    order = _scatteredPieces(data, count, sampleBytes) if random else np.arange(count)
    if random:
        for window in windows:
            np.random.shuffle(order[window[0][0] : window[-1][1]])
    readers = samples.readersOf(data, training)
    windows = [rest for number, window in enumerate(windows) if (rest := window[max(0, skipped - number * size) :])]

    def read(window: list[tuple[int, int]]) -> tuple[Any, Any]:
        rows = np.sort(order[window[0][0] : window[-1][1]])
        return window, mapArrays(lambda array: Buffer(array, rows) if samples.isOnDisk(array) else array, readers)

    loaded = ahead(map(read, windows))
    return ((held, order[first:end]) for window, held in loaded for first, end in window)


def _scatteredPieces(data: Any, count: int, sampleBytes: int) -> np.ndarray:
    """Every row, in runs of neighbours. A run covers whole chunks of an HDF5 dataset, which are unpacked whole."""
    largest = max(filter(samples.isOnDisk, arraysIn(data)), key=bytesOnDisk)
    chunk = (getattr(largest, "chunks", None) or (1,))[0]
    chunk = chunk if isinstance(chunk, int) else 1
    piece = chunk * math.ceil(PIECE_BYTES / sampleBytes / chunk)
    piece = max(1, min(piece, WINDOW_BYTES // FEWEST_PIECES // sampleBytes))
    rows = (np.int64(piece) * np.random.permutation(math.ceil(count / piece))[:, None] + np.arange(piece)).ravel()
    return rows[rows < count]


class Buffer:
    """Some rows of an array on disk, indexed by their numbers there. `rows` are sorted."""

    def __init__(self, array: Any, rows: np.ndarray) -> None:
        self.shape, self._rows = array.shape, rows
        self._values = np.empty((len(rows), *array.shape[1:]), np.asarray(array[:1]).dtype)
        spans = list(itertools.pairwise([0, *(np.flatnonzero(np.diff(rows) > 1) + 1).tolist(), len(rows)]))
        if hasattr(getattr(array, "id", None), "get_space"):
            _readAtOnce(array, [(int(rows[first]), end - first) for first, end in spans], self._values)
        else:
            for first, end in spans:
                self._values[first:end] = array[int(rows[first]) : int(rows[end - 1]) + 1]

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        values: np.ndarray = self._values[np.searchsorted(self._rows, rows)]
        return values


def _readAtOnce(dataset: Any, runs: list[tuple[int, int]], out: np.ndarray) -> None:
    """Runs of (first row, count) of an HDF5 dataset. A read for each would keep taking the interpreter from the net."""
    from h5py import h5s

    selection, rest = dataset.id.get_space(), out.shape[1:]
    selection.select_none()
    for first, count in runs:
        selection.select_hyperslab((first, *[0] * len(rest)), (1,) * out.ndim, block=(count, *rest), op=h5s.SELECT_OR)
    dataset.id.read(h5s.create_simple(out.shape), selection, out)
