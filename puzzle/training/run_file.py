"""The whole state of `Trainer.fit` in one file: a net's checkpoint, its optimizer's, and the group `run`."""

import io
import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from puzzle.checkpoint import hdf
from puzzle.core.files import removeLeftovers, writeAtomically
from puzzle.core.notices import warn
from puzzle.errors import CheckpointError
from puzzle.kernels.conv import ConvAlgo
from puzzle.modules.conv import FilterBank
from puzzle.training import choices
from puzzle.training.generators import Generators, States, checked
from puzzle.training.history import History
from puzzle.training.measures import Means

OWNER, OPTIMIZER = "Trainer.fit", "optimizer"
LABELS = "labelChecksum"
SEED_FIRST = "call puzzle.seed before any random split"
PASSES = ("fwdAlgo", "bwdDataAlgo", "bwdFilterAlgo")
DOUBLE, BYTE = np.dtype(np.float64), np.dtype(np.uint8)
MOST_EPOCHS = 1_000_000


@dataclass
class Position:
    """A place within an epoch. From its `opening` generators the same order of samples is drawn again."""

    batches: int
    opening: States
    current: States
    sums: np.ndarray
    learnRate: float
    seconds: float


@dataclass
class Progress:
    """`firstStep` is the optimizer's count when the run began, from which its schedule goes."""

    firstStep: int
    history: History = field(default_factory=History)
    best: bytes | None = None
    position: Position | None = None
    hasNewChoices: bool = False  # The program has come back with other settings.


class RunFile:
    """A resumed run must have the same `settings`; and within an epoch, the same `batching` too.

    It may go on in other `circumstances`, but says so.
    """

    def __init__(
        self,
        path: Path,
        trainer: Any,
        generators: Generators,
        settings: dict[str, Any],
        batching: dict[str, Any],
        circumstances: dict[str, Any],
    ) -> None:
        self._path, self._trainer, self._generators = path, trainer, generators
        self._publicSettings, self._batching, self._circumstances = settings, batching, circumstances
        self._opening = choices.choicesOf(trainer)

    def save(self, progress: Progress) -> None:
        """Only rank 0 writes."""
        if self._trainer.comm.rank:
            return
        image = io.BytesIO()
        with hdf.newFile(image) as file:
            self._trainer.module.save(file, compress=None, isRoot=False)
            self._trainer.optimizer.save(file, OPTIMIZER)
            hdf.write(file, self._contentsOf(progress))
        with hdf.explaining(OWNER, "save", self._path):
            writeAtomically(self._path, image.getbuffer())

    def load(self, means: Means) -> Progress | None:
        """Restore everything, or nothing; None if there is no file yet. Only rank 0 needs to see the file."""
        comm, content = self._trainer.comm, None
        with hdf.explaining(OWNER, "resume from", self._path):
            if not comm.rank:
                if self._path.exists() and not self._path.is_file():
                    raise CheckpointError("it exists, and is not a regular file")
                removeLeftovers(self._path)
                content = self._path.read_bytes() if self._path.exists() else None
        if (content := comm.broadcast(content)) is None:
            return None

        with hdf.explaining(OWNER, "resume from", self._path):
            with hdf.reading(content) as file:
                if "run/settings" not in file:
                    raise CheckpointError("it is not the checkpoint of a run; name another file, or delete this one")
                progress, generators = self._readProgress(file, means), self._readGenerators(file, "current")
                rates, frozen, scaler = (_like(file, *pair) for pair in self._figures().items())
                algorithms, batchsize = self._readAlgorithms(file), self._readBatchsize(file)
                stored = choices.checked(_json(file, "choices", dict)) if "run/choices" in file else None
                settings = _json(file, "settings", dict)
            isSameProcess = self._trainer.optimizer.t > progress.firstStep
            self._loadWeights(content, progress.best)

        self._trainer.batchsize = batchsize
        self._generators.restore(generators)
        self._trainer._precision.restore(scaler)
        for var, row in zip(self._trainer.module.getVarTable(), rates.tolist(), strict=True):
            var.learnRate, var.momRate, var.frozen = row[0], row[1], bool(row[3])
            var._wc = None if math.isnan(row[2]) else row[2]
        for (_, module), isFrozen in zip(self._trainer.module._walk(), frozen.tolist(), strict=True):
            vars(module)["frozen"] = isFrozen
        for layer, chosen in zip(self._convolutions(), algorithms, strict=True):
            vars(layer).update(zip(PASSES, chosen, strict=True))
        with hdf.explaining(OWNER, "resume from", self._path):
            self._opening = choices.settle(self._trainer, self._opening, stored, isSameProcess)
        progress.hasNewChoices = stored is not None and self._opening != stored["opening"]
        if not comm.rank:
            self._tellOfChanges(settings)
        return progress

    def _tellOfChanges(self, stored: dict[str, Any]) -> None:
        changed = [name for name, value in self._circumstances.items() if stored.get(name, value) != value]
        if stored.get(LABELS) != self._batching[LABELS] and ("data" in changed or "data" not in stored):
            changed = ["labels", *(name for name in changed if name != "data")]
        if changed:
            done = f"the run goes on with other {' and '.join(changed)} than it was saved with"
            cure = f"delete {self._path} to start afresh" + f", or {SEED_FIRST}" * (changed[0] in ("labels", "data"))
            warn(OWNER, f"{done}; if that is not meant, {cure}")

    def _contentsOf(self, progress: Progress) -> hdf.Contents:
        contents, history, position = hdf.Contents(), progress.history, progress.position
        algorithms = [[getattr(layer, name) for name in PASSES] for layer in self._convolutions()]
        entries = {
            "settings": _text(self._publicSettings | self._batching | self._circumstances),
            "choices": _text({"opening": self._opening, "latest": choices.choicesOf(self._trainer)}),
            "batchsize": int(self._trainer.batchsize),
            "algorithms": _text(algorithms),
            "firstStep": progress.firstStep,
            "history": np.array([*history.values()], DOUBLE).reshape(
                len(self._publicSettings["columns"]), history.epochs
            ),
            "bestEpoch": history.bestEpoch or 0,
            "best": np.frombuffer(progress.best or b"", BYTE),
            **self._figures(),
        }
        generators = {"current": self._generators.states()}
        if position is not None:
            entries |= {"batches": position.batches, "epoch": [position.learnRate, position.seconds, *position.sums]}
            generators = {"opening": position.opening, "current": position.current}
        entries |= {f"{when}/{name}": state for when, states in generators.items() for name, state in states.items()}
        for key, value in entries.items():
            contents.add(f"run/{key}", value)
        return contents

    def _figures(self) -> dict[str, np.ndarray]:
        """What callbacks may have changed that no other checkpoint holds, and the loss scale."""
        net = self._trainer.module
        rates = [(x.learnRate, x.momRate, math.nan if x._wc is None else x._wc, x.frozen) for x in net.getVarTable()]
        return {
            "variables": np.array(rates, DOUBLE),
            "frozen": np.array([module.frozen for _, module in net._walk()], bool),
            "lossScale": self._trainer._precision.state(),
        }

    def _readProgress(self, file: hdf.Reader, means: Means) -> Progress:
        stored, isMidway = _json(file, "settings", dict), "run/batches" in file
        for name, value in (self._publicSettings | self._batching if isMidway else self._publicSettings).items():
            if stored.get(name) != value:
                cure = f"{SEED_FIRST if name == LABELS else 'run it as before'}, or delete the file to start afresh"
                raise CheckpointError(f"that run has {name}={stored.get(name)!r:.200}, and this one {value!r}; {cure}")

        progress, columns = Progress(file.integer("run/firstStep")), self._publicSettings["columns"]
        epochs = min((*file.form("run/history")[0], 0, 0)[1], MOST_EPOCHS)
        for row in file.fitting("run/history", (len(columns), epochs), DOUBLE, "the history").T:
            progress.history._append(dict(zip(columns, map(float, row), strict=True)))
        best, steps = file.integer("run/bestEpoch"), file.integer(f"{OPTIMIZER}.attrs/t")
        if best > epochs or progress.firstStep > steps:
            raise CheckpointError("its counts of steps and epochs do not fit together")
        progress.history.bestEpoch = best or None
        progress.best = _bytes(file, "best") or None

        if isMidway:
            learnRate, seconds, *totals = _like(file, "epoch", np.empty(2 + len(means.read()), DOUBLE)).tolist()
            generators = self._readGenerators(file, "opening"), self._readGenerators(file, "current")
            progress.position = Position(file.integer("run/batches"), *generators, np.array(totals), learnRate, seconds)
            isInside = 0 < progress.position.batches <= math.ceil(stored["samples"] / self._readBatchsize(file))
            if not (isInside and means.couldBe(progress.position.sums)):
                raise CheckpointError("its position lies outside an epoch")
        return progress

    def _readBatchsize(self, file: hdf.Reader) -> int:
        """A callback's choice stands, unless the script itself now begins with another."""
        isSame = _json(file, "settings", dict).get("batchsize") == self._batching["batchsize"]
        return max(1, file.integer("run/batchsize") if isSame else int(self._batching["batchsize"]))

    def _readGenerators(self, file: hdf.Reader, when: str) -> States:
        return checked({name: _like(file, f"{when}/{name}", now) for name, now in self._generators.states().items()})

    def _readAlgorithms(self, file: hdf.Reader) -> list[list[ConvAlgo | None]]:
        stored = _json(file, "algorithms", list)
        if [len(row) for row in stored] != [len(PASSES)] * len(self._convolutions()):
            raise CheckpointError(f"it is of a net with {len(stored)} convolutions, not {len(self._convolutions())}")
        return [[None if name is None else ConvAlgo(name) for name in row] for row in stored]

    def _loadWeights(self, content: bytes, best: bytes | None) -> None:
        net, optimizer = self._trainer.module, self._trainer.optimizer
        earlier = net.save(compress=None, withBlueprint=False)
        try:
            if best is not None:
                net.load(best)  # Damage must show now, and not when the run is over.
            net.load(content)
            optimizer.load(content, OPTIMIZER)
        except BaseException:
            net.load(earlier)
            raise

    def _convolutions(self) -> list[FilterBank]:
        return [module for _, module in self._trainer.module._walk() if isinstance(module, FilterBank)]


def _like(file: hdf.Reader, key: str, current: np.ndarray) -> np.ndarray:
    if file.form(f"run/{key}")[0] != current.shape:
        raise CheckpointError(f"it is of another net or run, as {key!r} does not have the shape {current.shape}")
    return file.fitting(f"run/{key}", current.shape, current.dtype, key).astype(current.dtype)


def _text(tree: Any) -> np.ndarray:
    return np.frombuffer(json.dumps(tree).encode(), BYTE)


def _bytes(file: hdf.Reader, key: str) -> bytes:
    return file.fitting(f"run/{key}", file.form(f"run/{key}")[0], BYTE, key).tobytes()


def _json(file: hdf.Reader, key: str, kind: type) -> Any:
    tree = json.loads(_bytes(file, key))
    if not isinstance(tree, kind):
        raise CheckpointError(f"its {key} are damaged")
    return tree
