"""Telling one run from another, to notice the checkpoint of the wrong one, or ranks that disagree."""

from __future__ import annotations

import math
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from puzzle.core.configurable import parametersOf, signatureOf
from puzzle.core.nesting import arraysIn
from puzzle.core.notices import warn
from puzzle.cost import Cost
from puzzle.errors import CheckpointError
from puzzle.training import samples, streams
from puzzle.training.indexed import Samples
from puzzle.training.precision import Bfloat16Precision

if TYPE_CHECKING:
    from puzzle.training.trainer import Trainer

LABELS = "labelChecksum"
SEED_FIRST = "call puzzle.seed before any random split"
PIECE_VALUES = 1 << 18
MOST_PIECES = 256  # Larger data is sampled evenly, so that a run starts at once.


class Fingerprint:
    """A resumed run must have the same `settings`; and within an epoch, the same `batching` too.

    It may go on in other `circumstances`, but says so.
    """

    def __init__(
        self, trainer: Trainer, data: Any, validation: Any, random: bool, columns: list[str], monitor: str, rises: bool
    ) -> None:
        self.settings: dict[str, Any] = {
            "optimizer": type(trainer.optimizer).__name__,
            "mixedPrecision": bool(trainer._precision.state().size),
            "columns": columns,
            "monitor": monitor,
        }
        count = None if isinstance(data, streams.Batches) else next(arraysIn(data)).shape[0]
        self.batching: dict[str, Any] = {"samples": count, "batchsize": int(trainer.batchsize), "random": random}
        self.batching[LABELS] = checksumOfLabels(data)
        self._data = data
        self.circumstances = {
            "data": _checksumOfData(data),
            "validation data": _checksumOfData(validation),
            "cost": _checksumsOfCost(trainer.cost),
            "layers": zlib.crc32(" ".join(module._kind() for _, module in trainer.module._walk()).encode()),
            "precision": isinstance(trainer._precision, Bfloat16Precision),
            "higherIsBetter": rises,
        }

    def check(self, stored: dict[str, Any], isMidway: bool) -> None:
        for name, value in (self.settings | self.batching if isMidway else self.settings).items():
            if not (self._hasLabelsOf(stored) if name == LABELS else stored.get(name) == value):
                cure = f"{SEED_FIRST if name == LABELS else 'run it as before'}, or delete the file to start afresh"
                raise CheckpointError(f"that run has {name}={stored.get(name)!r:.200}, and this one {value!r}; {cure}")

    def tellOfChanges(self, owner: str, stored: dict[str, Any], path: Path) -> None:
        changed = [name for name, value in self.circumstances.items() if stored.get(name, value) != value]
        if not self._hasLabelsOf(stored) and ("data" in changed or "data" not in stored):
            changed = ["labels", *(name for name in changed if name != "data")]
        if changed:
            done = f"the run goes on with other {' and '.join(changed)} than it was saved with"
            cure = f"delete {path} to start afresh" + f", or {SEED_FIRST}" * (changed[0] in ("labels", "data"))
            warn(owner, f"{done}; if that is not meant, {cure}")

    def _hasLabelsOf(self, stored: dict[str, Any]) -> bool:
        """Labels that are int64 elsewhere may be int32 on Windows, as those from `np.random.randint` are."""
        return any(stored.get(LABELS) == checksumOfLabels(self._data, width) for width in (None, np.int32, np.int64))


def checksumOfLabels(pair: Any, integers: type | None = None) -> int | None:
    """Of what `streams.labelled` returned, if they are in the host's memory. It tells one random split from another.

    Signed integers are taken in the type `integers`, if it is given.
    """
    labels = next(arraysIn(pair[1])) if isinstance(pair, list) else None
    if type(labels) is not np.ndarray:
        return None
    return zlib.crc32(np.ascontiguousarray(labels, integers if labels.dtype.kind == "i" else None).data)


def _checksumsOfCost(cost: Cost) -> str:
    """The classes and the options of it and its parts."""
    checksums = []
    for part in cost._walk():
        options = [getattr(part, name) for name in parametersOf(type(part)) if part._builtIn and _tells(part, name)]
        shown = repr([np.asarray(value).tolist() for value in options if not callable(value)])
        checksums.append((type(part).__name__, zlib.crc32(shown.encode())))
    return repr(checksums)


def _tells(cost: Cost, name: str) -> bool:
    """A sum's costs have checksums of their own, and older files know nothing of keyword-only options."""
    option = signatureOf(type(cost).__init__).parameters[name]
    return name != "costs" and (option.kind != option.KEYWORD_ONLY or getattr(cost, name) != option.default)


def _checksumOfData(pair: Any) -> int | None:
    """Of all the arrays' values, wherever and in whichever type they are held. Batches from an iterable have none."""
    if not isinstance(pair, list | Samples):
        return None
    checksum = 0
    for array in arraysIn(pair):
        checksum = zlib.crc32(repr(tuple(array.shape)).encode(), checksum)
        if isinstance(array, Samples):
            checksum = zlib.crc32(repr(array._digest()).encode(), checksum)
            continue
        if samples.isFolder(array):  # The folder may have moved.
            pictures = [(file.name, file.stat().st_size if file.exists() else 0) for file in array.files]
            checksum = zlib.crc32(repr((array.mean, array.std, pictures)).encode(), checksum)
            continue
        rows = max(1, PIECE_VALUES // max(1, math.prod(array.shape[1:])))
        for first in range(0, array.shape[0], rows * math.ceil(array.shape[0] / rows / MOST_PIECES)):
            with np.errstate(all="ignore"):
                checksum = zlib.crc32(np.ascontiguousarray(array[first : first + rows], np.float32).data, checksum)
    return checksum
