"""Providers prepare the next chunk of samples in other processes while the last one is used."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from puzzle.core.arguments import realNumber, wholeNumber
from puzzle.core.row_labels import isPandas
from puzzle.datasets.holders import checkConvertible, countSamples, withColumnsAlike
from puzzle.datasets.workers import Workers
from puzzle.errors import DatasetError


class Transformer:
    """A step that a provider's workers apply. Override `__call__`; a function of the same arguments also serves."""

    def __call__(self, batch: Any, threadidx: int) -> Any:
        """Return the batch of worker `threadidx`, changed: an array, or `[data, labels]` if there are labels."""
        return batch


class Provider:
    """The base of `Serial`, `Merger` and `Generator`; a subclass defines `getNextChunk`. Use it in a `with` block.

    Each chunk is shared among `numofthreads` processes, which apply copies of the transformers in turn. There
    `numpy.random`, `random` and `globalRng` differ for every worker and chunk, and repeat under `puzzle.seed`.
    """

    def __init__(self, numofthreads: int = 4) -> None:
        self.numofthreads = self._count("numofthreads", numofthreads)
        self.transformers: list[Callable[[Any, int], Any]] = []
        self._workers = Workers(str(self), self.numofthreads)
        self._wait: Callable[[], Any] | None = None
        self._rng = np.random.default_rng(0)

    def __str__(self) -> str:
        return type(self).__name__

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.closePool()

    def addTransformer(self, transformer: Callable[[Any, int], Any]) -> None:
        if isinstance(transformer, type) or not callable(transformer):
            raise DatasetError(f"{self}: expected a Transformer object or a function, got {transformer!r}")
        self.transformers.append(transformer)

    def getNextChunk(self, chunksize: int, **options: Any) -> Any:
        """The next samples before they are transformed: an array, a tuple of arrays, or None."""
        raise NotImplementedError(f"{self} must define getNextChunk")

    def prepareData(self, chunksize: int = 20000, **options: Any) -> None:
        """Start on the next chunk, and return without waiting for the workers."""
        chunksize = self._count("chunksize", chunksize)
        self._reseed()
        self._wait = self._start(chunksize, options)

    def getData(self) -> Any:
        """Wait for the chunk, and return its data, or (data, labels). A worker's error is raised here."""
        if self._wait is None:
            raise DatasetError(f"{self}: call prepareData before getData")
        return self._wait()

    def batches(
        self, batchsize: int = 128, chunksize: int = 20000, chunks: int | None = None, **options: Any
    ) -> Iterable[Any]:
        """An iterable of batches, data or (data, labels), that gives a new epoch each time it is iterated.

        An epoch is `chunks` chunks, or by default as many samples as the data sets hold, from their start.
        `chunksize` is rounded down to whole batches, and `options` are those of `prepareData`.
        """
        batchsize = self._count("batchsize", batchsize)
        chunksize = max(1, self._count("chunksize", chunksize) // batchsize) * batchsize
        total = self._samples() if chunks is None else self._count("chunks", chunks) * chunksize
        sizes = [min(chunksize, total - first) for first in range(0, total, chunksize)]
        return _Epochs(lambda: self._epoch(batchsize, sizes, chunks is None, options))

    def closePool(self) -> None:
        """End the workers."""
        self._workers.close()

    def _count(self, name: str, value: Any) -> int:
        return wholeNumber(self, name, value, error=DatasetError)

    def _samples(self) -> int:
        raise DatasetError(f"{self}: it has no length, so tell `batches` how many chunks make an epoch")

    def _rewind(self) -> None:
        pass

    def _reseed(self) -> None:
        self._rng = np.random.default_rng(np.random.randint(1 << 32, size=2, dtype=np.uint32))

    def _start(self, chunksize: int, options: dict[str, Any]) -> Callable[[], Any]:
        program = self._workers.programOf(self.transformers)  # First, so that its failure skips no samples.
        chunk = self.getNextChunk(chunksize, **options)
        if self.transformers:
            return self._workers.start(program, chunk, self._rng)
        if chunk is None:
            raise DatasetError(f"{self}: add a transformer that makes the data")
        return lambda: chunk

    def _epoch(self, batchsize: int, sizes: list[int], rewind: bool, options: dict[str, Any]) -> Iterator[Any]:
        self._reseed()  # Once: later chunks are started by a handler's other thread, which must not draw globally.
        if rewind:
            self._rewind()
        wait = self._start(sizes[0], options)
        for following in [*sizes[1:], None]:
            chunk = wait()
            if following is not None:
                wait = self._start(following, options)
            several = isinstance(chunk, list | tuple)
            for first in range(0, len(chunk[0] if several else chunk), batchsize):
                rows = slice(first, first + batchsize)
                yield tuple(part[rows] for part in chunk) if several else chunk[rows]


class Generator(Provider):
    """A provider whose first transformer is given None, and makes each worker's samples; `chunksize` is unused."""

    def getNextChunk(self, chunksize: int) -> None:  # type: ignore[override]
        return None


class Serial(Provider):
    """A provider that reads an array or an HDF5 dataset, and its labels, in order, and wraps around at the end."""

    def __init__(self, dataset: Any, labels: Any = None, numofthreads: int = 4) -> None:
        super().__init__(numofthreads)
        countSamples(self, dataset, labels)
        for source in dataset, labels:
            checkConvertible(self, source)
        self.dataset, self.labels, self.index = dataset, labels, 0

    def getNextChunk(self, chunksize: int) -> Any:  # type: ignore[override]
        data = _run(self.dataset, self.index, chunksize)
        chunk = data if self.labels is None else (data, _run(self.labels, self.index, chunksize))
        self.index = (self.index + chunksize) % len(self.dataset)
        return chunk

    def _samples(self) -> int:
        return len(self.dataset)

    def _rewind(self) -> None:
        self.index = 0


class Merger(Provider):
    """A provider that mixes data sets, each read as by `Serial`. Samples of set i get the label `labelIds[i]`."""

    def __init__(self, datasets: Sequence[Any], labelIds: Sequence[int] | None = None, numofthreads: int = 4) -> None:
        super().__init__(numofthreads)
        self.datasets, self.labelIds = withColumnsAlike(self, list(datasets)), labelIds
        for dataset in self.datasets:
            countSamples(self, dataset)
            checkConvertible(self, dataset)
        if len(shapes := {_run(dataset, 0, 1).shape[1:] for dataset in self.datasets}) != 1:
            raise DatasetError(f"{self}: expected data sets whose samples have one shape, got {sorted(shapes)}")
        if labelIds is not None and (np.ndim(labelIds) == 0 or len(labelIds) != len(self.datasets)):
            raise DatasetError(f"{self}: expected {len(self.datasets)} labelIds, one for each set, got {labelIds!r}")
        self.indices = [0] * len(self.datasets)

    def prepareData(  # type: ignore[override]
        self,
        ratios: Sequence[float] | None = None,
        chunksize: int = 20000,
        randomize: bool = False,
        permutate: bool = True,
    ) -> None:
        """Start on a chunk that the sets share in the proportions `ratios`, by default equally.

        With `randomize` the proportions are each sample's odds. `permutate` shuffles the chunk.
        """
        super().prepareData(chunksize, ratios=ratios, randomize=randomize, permutate=permutate)

    def getNextChunk(  # type: ignore[override]
        self,
        chunksize: int,
        ratios: Sequence[float] | None = None,
        randomize: bool = False,
        permutate: bool = True,
    ) -> Any:
        shares = self._shares(ratios)
        if randomize:
            counts = self._rng.multinomial(chunksize, shares)
        else:
            counts = np.diff(np.rint(shares.cumsum() * chunksize).astype(int), prepend=0)
        runs = list(zip(self.datasets, self.indices, counts.tolist(), strict=True))
        order = self._rng.permutation(chunksize) if permutate else slice(None)
        data = np.concatenate([_run(*run) for run in runs if run[2]])[order]
        self.indices = [(index + count) % len(dataset) for dataset, index, count in runs]
        if self.labelIds is None:
            return data
        labels = np.repeat(np.asarray(self.labelIds), counts, axis=0)[order]
        return data, labels.astype(np.int32) if labels.dtype.kind == "i" else labels

    def _shares(self, ratios: Sequence[float] | None) -> np.ndarray:
        given = [1] * len(self.datasets) if ratios is None else ratios
        if np.shape(given) != (len(self.datasets),):
            raise DatasetError(f"{self}: expected {len(self.datasets)} ratios, one for each set, got {ratios!r}")
        weights = np.array([realNumber(self, "each ratio", ratio, error=DatasetError) for ratio in given])
        if not weights.any():
            raise DatasetError(f"{self}: expected a ratio above 0, got {ratios!r}")
        return np.asarray(weights / weights.sum())

    def _samples(self) -> int:
        return sum(map(len, self.datasets))

    def _rewind(self) -> None:
        self.indices = [0] * len(self.datasets)


class _Epochs:
    def __init__(self, begin: Callable[[], Iterator[Any]]) -> None:
        self._begin = begin

    def __iter__(self) -> Iterator[Any]:
        return self._begin()


def _run(source: Any, first: int, count: int) -> np.ndarray:
    """A copy of `count` samples from `first` on, wrapping around. Only slices are read, which HDF5 does quickly."""
    source = source.iloc if isPandas(source) else source  # An index of floats would take a slice for labels.
    head = np.asarray(source[first : first + count])
    if (rest := count - len(head)) == 0:
        return head.copy()
    start = np.asarray(source[:rest])
    return np.concatenate([head, np.resize(start, (rest, *start.shape[1:]))])
