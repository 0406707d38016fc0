"""Telling one set of data from another, to notice a checkpoint of the wrong run or ranks that disagree."""

import math
import zlib
from typing import Any

import numpy as np

from puzzle.core.configurable import parametersOf
from puzzle.core.nesting import arraysIn
from puzzle.cost import Cost
from puzzle.training import samples

PIECE_VALUES = 1 << 18
MOST_PIECES = 256  # Larger data is sampled evenly, so that a run starts at once.


def checksumOfLabels(pair: Any) -> int | None:
    """Of what `streams.labelled` returned, if they are in the host's memory. It tells one random split from another."""
    labels = next(arraysIn(pair[1])) if isinstance(pair, list) else None
    return zlib.crc32(np.ascontiguousarray(labels).data) if type(labels) is np.ndarray else None


def fingerprintOfCost(cost: Cost) -> str:
    """The classes and the options of it and its parts."""
    options = [[getattr(part, name) for name in parametersOf(type(part)) if part._builtIn] for part in cost._walk()]
    shown = [[np.asarray(x).tolist() for x in row if not callable(x)] for row in options]
    return repr(
        [(type(part).__name__, zlib.crc32(repr(row).encode())) for part, row in zip(cost._walk(), shown, strict=True)]
    )


def fingerprintOf(pair: Any) -> int | None:
    """Of all the arrays' values, wherever and in whichever type they are held. Batches from an iterable have none."""
    if not isinstance(pair, list):
        return None
    checksum = 0
    for array in arraysIn(pair):
        checksum = zlib.crc32(repr(tuple(array.shape)).encode(), checksum)
        if samples.isLazy(array):  # The folder may have moved.
            pictures = [(file.name, file.stat().st_size if file.exists() else 0) for file in array.files]
            checksum = zlib.crc32(repr((array.mean, array.std, pictures)).encode(), checksum)
            continue
        rows = max(1, PIECE_VALUES // max(1, math.prod(array.shape[1:])))
        for first in range(0, array.shape[0], rows * math.ceil(array.shape[0] / rows / MOST_PIECES)):
            with np.errstate(all="ignore"):
                checksum = zlib.crc32(np.ascontiguousarray(array[first : first + rows], np.float32).data, checksum)
    return checksum
