"""Setting a share of the samples aside to validate on."""

from typing import Any

import numpy as np

from puzzle.core.array import GPUArray
from puzzle.core.nesting import arraysIn, mapArrays
from puzzle.errors import HandlerError
from puzzle.training import samples, streams

SEED = 0  # Fixed, so that every rank and every resumed run holds out the same samples, whatever they have drawn.


def heldOut(owner: object, pair: Any, share: float) -> tuple[Any, Any]:
    """What `streams.labelled` returned, as the part to train on and the part to validate on."""
    if isinstance(pair, streams.Batches):
        raise HandlerError(f"{owner}: a share cannot be held out of an iterable of batches; give validation its own")
    count = next(arraysIn(pair)).shape[0]
    if not 0 < share < 1 or count < 2:
        got = f"got {share} of {count} samples"
        raise HandlerError(f"{owner}: validation must be a share above 0 and below 1, of two samples or more, {got}")
    size = min(max(1, round(share * count)), count - 1)
    isHeld = np.random.RandomState(SEED).permutation(count) < size  # The one stream that NumPy promises to keep.
    return mapArrays(lambda array: _part(array, ~isHeld), pair), mapArrays(lambda array: _part(array, isHeld), pair)


def _part(array: Any, chosen: np.ndarray) -> Any:
    if samples.isLazy(array):
        return array._part(chosen)
    rows = np.flatnonzero(chosen)
    return samples.gather(array, rows) if type(array) in (np.ndarray, GPUArray) else RowsOnDisk(array, rows)


class RowsOnDisk:
    """Some rows of an array that stays where it is, and is read in runs. `rows` are sorted."""

    def __init__(self, array: Any, rows: np.ndarray) -> None:
        self.shape, self.dtype, self._array, self._rows = (len(rows), *array.shape[1:]), array.dtype, array, rows
        self._mostAtOnce = max(1, streams.WINDOW_BYTES * len(rows) // max(1, streams.bytesOnDisk(self)))

    def __getitem__(self, span: slice) -> np.ndarray:
        rows = self._rows[span]
        runs = np.split(rows, np.flatnonzero(np.diff(rows // self._mostAtOnce)) + 1)
        return np.concatenate([np.asarray(self._array[int(run[0]) : int(run[-1]) + 1])[run - run[0]] for run in runs])
