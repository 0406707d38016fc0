"""The figures of a run, epoch by epoch."""

import contextlib
import os
from pathlib import Path
from typing import Any

from puzzle.core.extras import importExtra
from puzzle.core.plotting import AS_TEXT, PathLike, newFigure, saveFigure
from puzzle.core.tables import plain, table
from puzzle.errors import HandlerError

BOOKKEEPING = ("learnRate", "seconds")
PANELS_ACROSS = 3


class History(dict[str, list[float]]):
    """What `Trainer.fit` returns: a dict with a list of the epochs' values under each name. It prints as a table.

    The names are "loss" and each metric, over the epoch's batches as they came; the same on the validation data, as
    "valLoss", "valAccuracy" and so on; "learnRate" at the epoch's start; and "seconds". `bestEpoch` counts from 1.
    """

    def __init__(self) -> None:
        super().__init__()
        self.bestEpoch: int | None = None

    def __missing__(self, name: str) -> list[float]:
        raise KeyError(f"the history has no {name!r}, only {', '.join(self)}")

    def __repr__(self) -> str:
        rows = [
            [f"{epoch}{' (best)' * (epoch == self.bestEpoch)}", *(f"{value:.4g}" for value in values)]
            for epoch, values in enumerate(zip(*self.values(), strict=True), 1)
        ]
        return table(["epoch", *self], rows)

    @property
    def epochs(self) -> int:
        return len(self.get("loss", ()))

    def plot(self, path: PathLike | None = None) -> Any:
        """Return a matplotlib Figure with a panel for the loss and for each metric; and save it, if given a path."""
        if not self.epochs:
            raise HandlerError("History.plot: no epoch has finished")
        paired = set(map(ofValidation, self))
        names = [name for name in self if name not in paired and name not in BOOKKEEPING]
        across, down = min(len(names), PANELS_ACROSS), -(-len(names) // PANELS_ACROSS)
        figure, epochs = newFigure("History.plot", figsize=(4.5 * across, 3.4 * down)), range(1, self.epochs + 1)
        for place, name in enumerate(names, 1):
            axes = figure.add_subplot(down, across, place)
            for label, column in (("training", name), ("validation", ofValidation(name))):
                if column in self:
                    axes.plot(epochs, self[column], marker="o" if self.epochs <= 30 else "", markersize=4, label=label)
            if self.bestEpoch is not None:
                axes.axvline(self.bestEpoch, color="grey", linestyle=":", label="best epoch")
            axes.set_title(plain(name, 40), **AS_TEXT)
            axes.set_xlabel("epoch")
            axes.locator_params("x", integer=True, min_n_ticks=1)
            axes.grid(alpha=0.25)
        figure.axes[0].legend()
        if path is not None:
            saveFigure("History.plot", figure, path)
        return figure

    def toTensorBoard(self, logDir: PathLike) -> None:
        """Write every epoch's figures into a folder, for `tensorboard --logdir`."""
        with openLog("History.toTensorBoard", logDir) as log:
            for epoch in range(1, self.epochs + 1):
                self._write(log, epoch)

    def _append(self, row: dict[str, float]) -> None:
        for name, value in row.items():
            self.setdefault(name, []).append(value)

    def _write(self, log: Any, epoch: int) -> None:
        for name, values in self.items():
            log.add_scalar(name, values[epoch - 1], epoch)
        log.flush()


def ofValidation(name: str) -> str:
    return f"val{name[:1].upper()}{name[1:]}"


def openLog(user: str, logDir: PathLike) -> contextlib.AbstractContextManager[Any]:
    writer = importExtra("tensorboardX", user).SummaryWriter
    try:
        folder = Path(logDir).expanduser().absolute()  # Or the writer might take it for a URL.
        folder.mkdir(parents=True, exist_ok=True)
        return contextlib.closing(writer(os.fspath(folder), filename_suffix=f".{os.urandom(4).hex()}"))
    except (OSError, TypeError) as error:
        raise HandlerError(f"{user}: cannot write a log into {logDir!r}: {error}") from error
