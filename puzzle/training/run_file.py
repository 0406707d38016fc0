"""The whole state of `Trainer.fit` in one file: a net's checkpoint, its optimizer's, and the group `run`."""

from __future__ import annotations

import io
import json
import math
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from puzzle.checkpoint import hdf
from puzzle.checkpoint.former_names import isRenamed
from puzzle.core.files import removeLeftovers, writeAtomically
from puzzle.errors import CheckpointError
from puzzle.kernels.conv import ConvAlgo
from puzzle.modules.conv import FilterBank
from puzzle.training import choices
from puzzle.training.epoch import Position
from puzzle.training.fingerprints import Fingerprint
from puzzle.training.generators import Generators, States, checked
from puzzle.training.history import History
from puzzle.training.measures import Means
from puzzle.training.tallies import Summaries

if TYPE_CHECKING:
    from puzzle.training.trainer import Trainer

OWNER, OPTIMIZER = "Trainer.fit", "optimizer"
PASSES = ("fwdAlgo", "bwdDataAlgo", "bwdFilterAlgo")
BYTE = np.dtype(np.uint8)
MOST_EPOCHS = 1_000_000


@dataclass
class Progress:
    firstStep: int  # The optimizer's count when the run began, from which its schedule goes.
    history: History = field(default_factory=History)
    best: bytes | None = None
    resumed: Position | None = None  # Where the next epoch is to be taken up.
    hasNewChoices: bool = False  # The program has come back with other settings.


class RunFile:
    """Only rank 0 writes the file, or needs to see it."""

    def __init__(self, path: Path, trainer: Trainer, generators: Generators, fingerprint: Fingerprint) -> None:
        self._path, self._trainer, self._generators, self._fingerprint = path, trainer, generators, fingerprint
        self._columns, self._opening = fingerprint.settings["columns"], choices.choicesOf(trainer)

    def save(self, progress: Progress, position: Position | None = None) -> None:
        if self._trainer.comm.rank:
            return
        image = io.BytesIO()
        with hdf.newFile(image) as file:
            self._trainer.module.save(file, compress=None, isRoot=False)
            self._trainer.optimizer.save(file, OPTIMIZER)
            hdf.write(file, [(f"run/{key}", value) for key, value in self._entries(progress, position).items()])
        with hdf.explaining(OWNER, "save", self._path):
            writeAtomically(self._path, image.getbuffer())

    def open(self, means: Means) -> Progress:
        """Restore everything, or nothing. A new run is saved at once, so that a bad path shows before any work."""
        comm, content = self._trainer.comm, None
        with hdf.explaining(OWNER, "resume from", self._path):
            if not comm.rank:
                if self._path.exists() and not self._path.is_file():
                    raise CheckpointError("it exists, and is not a regular file")
                removeLeftovers(self._path)
                content = self._path.read_bytes() if self._path.exists() else None
        if (content := comm.broadcast(content)) is None:
            self.save(progress := Progress(self._trainer.optimizer.t))
            return progress
        with hdf.explaining(OWNER, "resume from", self._path), hdf.reading(content) as file:
            return self._restore(file, content, means)

    def _entries(self, progress: Progress, position: Position | None) -> dict[str, Any]:
        fingerprint, history = self._fingerprint, progress.history
        entries = {
            "settings": _text(fingerprint.settings | fingerprint.batching | fingerprint.circumstances),
            "choices": _text({"opening": self._opening, "latest": choices.choicesOf(self._trainer)}),
            "batchsize": int(self._trainer.batchsize),
            "algorithms": _text([[getattr(layer, name) for name in PASSES] for layer in self._convolutions()]),
            "firstStep": progress.firstStep,
            "history": np.array([*history.values()], float).reshape(len(self._columns), history.epochs),
            "bestEpoch": history.bestEpoch or 0,
            "best": np.frombuffer(progress.best or b"", BYTE),
            **self._figures(),
        }
        generators = {"current": self._generators.states()}
        if position is not None:
            entries |= {"batches": position.batches, "epoch": [position.learnRate, position.seconds, *position.sums]}
            for number, summary in enumerate(position.summaries.values()):
                entries |= {f"metrics/{number}/{place}": array for place, array in enumerate(summary)}
            if position.summaries:
                entries["metrics/checksum"] = _checksumOf(position.summaries)
            generators = {"opening": position.opening, "current": position.current}
        return entries | {f"{when}/{name}": x for when, states in generators.items() for name, x in states.items()}

    def _figures(self) -> dict[str, np.ndarray]:
        """What callbacks may have changed that no other checkpoint holds, and the loss scale."""
        net = self._trainer.module
        rates = [(x.learnRate, x.momRate, math.nan if x._wc is None else x._wc, x.frozen) for x in net.getVarTable()]
        return {
            "variables": np.array(rates, float),
            "frozen": np.array([module.frozen for _, module in net._walk()], bool),
            "lossScale": self._trainer._precision.state(),
        }

    def _restore(self, file: hdf.Reader, content: bytes, means: Means) -> Progress:
        trainer = self._trainer
        if "run/settings" not in file:
            raise CheckpointError("it is not the checkpoint of a run; name another file, or delete this one")
        settings, isMidway = file.json("run/settings"), "run/batches" in file
        self._fingerprint.check(settings, isMidway)
        # A callback's batch size stands, unless the script itself now begins with another.
        given = self._fingerprint.batching["batchsize"]
        batchsize = max(1, file.integer("run/batchsize") if settings.get("batchsize") == given else given)
        progress, generators = self._readProgress(file), self._readGenerators(file, "current")
        if isMidway:
            progress.resumed = self._readPosition(file, means, math.ceil(settings["samples"] / batchsize))
        figures = self._figures()
        rates, scaler = (_like(file, key, figures[key]) for key in ("variables", "lossScale"))
        frozen = self._readFrozen(file, figures["frozen"], rates)
        algorithms = self._readAlgorithms(file)
        stored = choices.checked(file.json("run/choices")) if "run/choices" in file else None
        isSameProcess = trainer.optimizer.t > progress.firstStep

        self._loadWeights(content, progress.best)  # The last that can refuse the file.
        trainer.batchsize = batchsize
        self._generators.restore(generators)
        trainer._precision.restore(scaler)
        for var, (learnRate, momRate, decay, isFrozen) in zip(
            trainer.module.getVarTable(), rates.tolist(), strict=True
        ):
            var.learnRate, var.momRate, var.frozen = learnRate, momRate, bool(isFrozen)
            var._wc = None if math.isnan(decay) else decay
        for (_, module), isFrozen in zip(trainer.module._walk(), frozen.tolist(), strict=True):
            vars(module)["frozen"] = isFrozen
        for layer, chosen in zip(self._convolutions(), algorithms, strict=True):
            vars(layer).update(zip(PASSES, chosen, strict=True))
        self._opening = choices.settle(trainer, self._opening, stored, isSameProcess)
        progress.hasNewChoices = stored is not None and self._opening != stored["opening"]
        if not trainer.comm.rank:
            self._fingerprint.tellOfChanges(OWNER, settings, self._path)
        return progress

    def _readFrozen(self, file: hdf.Reader, current: np.ndarray, rates: np.ndarray) -> np.ndarray:
        """A net that has changed its form since has other containers, so its modules follow their variables."""
        net = self._trainer.module
        if file.form("run/frozen")[0] == current.shape or not isRenamed(net):
            return _like(file, "frozen", current)
        held = {var for var, isFrozen in zip(net.getVarTable(), rates[:, -1], strict=True) if isFrozen}
        return np.array([bool(own := module.getVarTable()) and own.keys() <= held for _, module in net._walk()])

    def _readProgress(self, file: hdf.Reader) -> Progress:
        shape, _ = file.form("run/history")
        epochs, history = min(shape[1], MOST_EPOCHS) if len(shape) == 2 else 0, History()
        for row in _like(file, "history", np.empty((len(self._columns), epochs))).T.tolist():
            history._append(dict(zip(self._columns, row, strict=True)))
        firstStep, bestEpoch = file.integer("run/firstStep"), file.integer("run/bestEpoch")
        if bestEpoch > epochs or firstStep > file.integer(f"{OPTIMIZER}.attrs/t"):
            raise CheckpointError("its counts of steps and epochs do not fit together")
        history.bestEpoch = bestEpoch or None
        best = file.fitting("run/best", file.form("run/best")[0], BYTE, "best").tobytes()
        return Progress(firstStep, history, best or None)

    def _readPosition(self, file: hdf.Reader, means: Means, batchesInEpoch: int) -> Position:
        sizes = [2 + size for size in means.sizesInFiles()]
        figures = _like(file, "epoch", np.empty(sizes[file.form("run/epoch")[0] == (sizes[1],)]))
        (learnRate, seconds), sums = figures[:2].tolist(), means.completed(figures[2:])
        if sums is None or not 0 < (batches := file.integer("run/batches")) <= batchesInEpoch:
            raise CheckpointError("its position lies outside an epoch")
        opening, current = self._readGenerators(file, "opening"), self._readGenerators(file, "current")
        return Position(batches, opening, current, sums, learnRate, seconds, self._readSummaries(file, means))

    def _readSummaries(self, file: hdf.Reader, means: Means) -> Summaries:
        summaries: Summaries = {name: [] for name in means.tallies.metrics}
        for number, summary in enumerate(summaries.values()):
            while (key := f"run/metrics/{number}/{len(summary)}") in file:
                summary.append(file.array(key))
        summaries = {name: summary for name, summary in summaries.items() if summary}
        if "run/metrics/checksum" in file and file.integer("run/metrics/checksum") != _checksumOf(summaries):
            raise CheckpointError("its metrics for the unfinished epoch are damaged, or are not this run's")
        return summaries

    def _readGenerators(self, file: hdf.Reader, when: str) -> States:
        return checked({name: _like(file, f"{when}/{name}", now) for name, now in self._generators.states().items()})

    def _readAlgorithms(self, file: hdf.Reader) -> list[list[ConvAlgo | None]]:
        stored = file.json("run/algorithms", list)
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


def _checksumOf(summaries: Summaries) -> int:
    forms = {name: [(x.shape, zlib.crc32(x.tobytes())) for x in summary] for name, summary in summaries.items()}
    return zlib.crc32(repr(forms).encode())


def _text(tree: Any) -> np.ndarray:
    return np.frombuffer(json.dumps(tree).encode(), BYTE)
