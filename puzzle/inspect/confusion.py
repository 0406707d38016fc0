"""The confusion matrix, with precision and recall."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from puzzle.core.arguments import wholeNumber
from puzzle.core.array import valuesOf
from puzzle.core.extras import importExtra
from puzzle.core.plotting import AS_TEXT, PathLike, newFigure, saveFigure
from puzzle.core.row_labels import columnsOf, reordered, warnOfOtherOrder
from puzzle.core.tables import plain, table
from puzzle.errors import PuzzleError

MOST_CLASSES = 1 << 15  # Beyond this the matrix takes over 8 GB, and a stray label is the likelier cause.
MOST_PRINTED = 16
MOST_NUMBERED = 20  # In a plot, with a count in each cell.
MOST_NAMED = 60


@dataclass(frozen=True, eq=False, repr=False)
class Confusion:
    """What `confusion` found: `counts[true, predicted]`, and the names of the `classes`. Print it for a table."""

    counts: np.ndarray
    classes: tuple[str, ...]

    @property
    def precision(self) -> np.ndarray:
        """For each class, the share of its predictions that were right; NaN if it was never predicted."""
        return _shares(self.counts.diagonal(), self.counts.sum(axis=0))

    @property
    def recall(self) -> np.ndarray:
        """For each class, the share of its samples that were found; NaN if it has none."""
        return _shares(self.counts.diagonal(), self.counts.sum(axis=1))

    @property
    def accuracy(self) -> float:
        """The share of all predictions that were right."""
        return float(_shares(self.counts.trace(), self.counts.sum()))

    def __repr__(self) -> str:
        body = self._matrix() if len(self.classes) <= MOST_PRINTED else self._worstClasses()
        return f"{body}\n{self._verdict()}"

    def plot(self, path: PathLike | None = None) -> Any:
        """The matrix as a matplotlib Figure, which is also written to `path` if that is given.

        A cell's colour is its share of its row, so that rare classes show as clearly as common ones.
        """
        count, names = len(self.classes), [plain(name, 28) for name in self.classes]
        longest = max(map(len, names)) if count <= MOST_NAMED else 4
        side, margin = min(10.0, max(3.6, 0.52 * count + 0.8)), 0.075 * longest
        slanted = 0.085 * longest > side / count
        size = side + margin + 2.0, side + 0.7 * margin * slanted + 1.2
        figure = newFigure("Confusion.plot", figsize=size, layout="compressed")  # The default clips a square's labels.
        axes = figure.add_subplot()
        shares = np.nan_to_num(_shares(self.counts, self.counts.sum(axis=1, keepdims=True)))
        pixels = _pooled(shares, 400)
        extent = (-0.5, count - 0.5, count - 0.5, -0.5)
        image = axes.imshow(pixels, "Blues", _squareRootScale(), interpolation="nearest", extent=extent)
        axes.set(xlabel="Predicted class", ylabel="True class")
        axes.set_title(self._verdict(), pad=12, **AS_TEXT)

        if count <= MOST_NAMED:
            style = {"fontsize": 9 if count <= 40 else 7, **AS_TEXT}
            slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if slanted else {}
            axes.set_xticks(range(count), names, **style, **slant)
            axes.set_yticks(range(count), names, **style)
            axes.tick_params(length=0)
            self._writeMargins(axes, style)
        if count <= MOST_NUMBERED:
            self._writeNumbers(axes, shares, min(10.0, 95 * side / count / len(f"{self.counts.max():,}")))
        ticks = [0, 0.01, 0.1, 0.25, 0.5, 0.75, 1]
        bar = figure.colorbar(image, shrink=0.75, aspect=30, ticks=ticks, format="{x:.0%}")
        bar.set_label("Share of the true class")
        if path is not None:
            saveFigure("Confusion.plot", figure, path)
        return figure

    def _writeNumbers(self, axes: Any, shares: np.ndarray, size: float) -> None:
        for row, column in np.argwhere(self.counts):
            colour = "white" if shares[row, column] > 0.4 else "black"
            axes.text(column, row, f"{self.counts[row, column]:,}", ha="center", va="center", color=colour, size=size)

    def _writeMargins(self, axes: Any, style: dict[str, Any]) -> None:
        places = range(len(self.classes))
        right, top = axes.secondary_yaxis("right"), axes.secondary_xaxis("top")
        for edge, values in ((right, self.recall), (top, self.precision)):
            edge.set_ticks(places, [_percent(value, 0) for value in values], **style)
            edge.tick_params(length=0)
        top.tick_params(labelrotation=90 if len(places) > MOST_NUMBERED else 0)
        right.set_ylabel("Recall")
        top.set_xlabel("Precision")

    def _verdict(self) -> str:
        return f"Accuracy {_percent(self.accuracy, 2)} ({self.counts.trace():,} of {self.counts.sum():,})"

    def _matrix(self) -> str:
        names = [plain(name, 32) for name in self.classes]
        heads = names
        if sum(max(len(name), 6) + 2 for name in names) > 72 and names != list(map(str, range(len(names)))):
            heads = [f"[{index}]" for index in range(len(names))]
            names = [f"{head} {name}" for head, name in zip(heads, names, strict=True)]
        rows = [
            [name, *(f"{count:,}" if count else "." for count in counts), _percent(recall)]
            for name, counts, recall in zip(names, self.counts, self.recall, strict=True)
        ]
        return table(["True \\ predicted", *heads, "Recall"], rows, [["Precision", *map(_percent, self.precision), ""]])

    def _worstClasses(self) -> str:
        precision, recall, rows = self.precision, self.recall, []
        for index in np.argsort(recall, kind="stable")[:MOST_PRINTED]:
            wrong = np.where(np.arange(len(recall)) == index, 0, self.counts[index])
            other = f"{plain(self.classes[wrong.argmax()], 32)} ({wrong.max():,})" if wrong.any() else ""
            numbers = f"{self.counts[index].sum():,}", _percent(precision[index]), _percent(recall[index])
            rows.append([plain(self.classes[index], 32), other, *numbers])
        headings = "Class", "Most often taken for", "Samples", "Precision", "Recall"
        mean = [f"Mean of {len(recall):,} classes", "", "", *(_percent(_knownMean(x)) for x in (precision, recall))]
        return f"The {len(rows)} classes of lowest recall:\n{table(headings, rows, [mean], textColumns=2)}"


def confusion(labels: Any, predictions: Any, classes: int | Iterable[object] | None = None) -> Confusion:
    """Count how often each class was taken for each other, and return a `Confusion`.

    `labels` are class numbers (N,). `predictions` are class numbers too, or scores (N, C), whose largest wins; both
    may have more axes after those, as in segmentation. `classes` is their count or a list of their names. Without
    it there are as many as the scores have, or as the largest number needs.
    """
    names, scored = _names(classes), None
    warnOfOtherOrder("confusion", labels, predictions)
    truth, guesses = _numbers("labels", labels), _numbers("predictions", _inClassOrder(predictions, names))
    if truth.shape[1:] == (1,):
        truth = truth[:, 0]
    if guesses.ndim == truth.ndim + 1 and guesses.shape[:1] + guesses.shape[2:] == truth.shape:
        if guesses.shape[1] == 1:
            guesses = guesses[:, 0]
        elif np.isnan(guesses).any():
            raise PuzzleError("confusion: the scores hold NaN")
        elif guesses.size:
            guesses, scored = guesses.argmax(axis=1), guesses.shape[1]
    if guesses.shape != truth.shape or not truth.size:
        raise PuzzleError(
            "confusion: expected labels (N,) and predictions (N,) or (N, C), with N at least 1; "
            f"got {np.shape(labels)} and {np.shape(predictions)}"
        )
    if names is not None and scored not in (None, len(names)):
        raise PuzzleError(f"confusion: the scores are for {scored} classes, but `classes` has {len(names)}")

    count = _checkedCount(len(names) if names else scored) if names or scored else None
    truth, guesses = _classNumbers("labels", truth, count), _classNumbers("predictions", guesses, count)
    count = count or int(max(truth.max(), guesses.max())) + 1
    counts = np.bincount(truth * count + guesses, minlength=count * count).reshape(count, count)
    return Confusion(counts, names or tuple(map(str, range(count))))


def _numbers(name: str, values: Any) -> np.ndarray:
    try:
        array = valuesOf(values)
    except ValueError as error:
        raise PuzzleError(f"confusion: {name} must be an array of numbers: {error}") from error
    if not array.ndim:
        raise PuzzleError(f"confusion: {name} must be an array of numbers, got {values!r:.60}")
    return array


def _inClassOrder(scores: Any, names: tuple[str, ...] | None) -> Any:
    """A frame whose columns are the classes' names, or their numbers, is read by those."""
    for order in (names or (), range(scores.shape[1])) if columnsOf(scores) else ():
        if (ordered := reordered(scores, order, 1)) is not None:
            return ordered
    return scores


def _names(classes: int | Iterable[object] | None) -> tuple[str, ...] | None:
    if classes is None:
        return None
    if not isinstance(classes, Iterable):
        return tuple(map(str, range(_checkedCount(classes))))
    if isinstance(classes, str | bytes | set | Mapping) or not (names := tuple(map(str, classes))):
        raise PuzzleError(f"confusion: classes must be a count, or a list of names in order, got {classes!r:.60}")
    return names


def _checkedCount(count: Any) -> int:
    if wholeNumber("confusion", "classes", count, error=PuzzleError) > MOST_CLASSES:
        raise PuzzleError(f"confusion: a matrix of {count:,} classes is too large; the limit is {MOST_CLASSES:,}")
    return int(count)


def _classNumbers(name: str, values: np.ndarray, count: int | None) -> np.ndarray:
    if values.dtype.kind == "f" and (broken := values[values != np.floor(values)]).size:
        hint = "; compare a single score with its threshold first" if name == "predictions" else ""
        raise PuzzleError(f"confusion: {name} must be whole class numbers, got {broken[0]:g}{hint}")
    limit = count or MOST_CLASSES
    for extreme in (values.min().item(), values.max().item()):
        if not 0 <= extreme < limit:
            raise PuzzleError(f"confusion: {name} must be class numbers from 0 to {limit - 1}, got {extreme:g}")
    return values.astype(np.int64).ravel()


def _shares(parts: Any, wholes: Any) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.asarray(parts / wholes)


def _knownMean(values: np.ndarray) -> float:
    return float(_shares(np.nansum(values), np.isfinite(values).sum()))


def _percent(share: float, digits: int = 1) -> str:
    return "-" if np.isnan(share) else f"{share:.{digits}%}"


def _pooled(shares: np.ndarray, most: int) -> np.ndarray:
    """At most so many cells a side, each the largest of a block, since resampling would lose lone cells."""
    starts = np.unique(np.arange(most) * len(shares) // most)
    return np.asarray(np.maximum.reduceat(np.maximum.reduceat(shares, starts, axis=0), starts, axis=1))


def _squareRootScale() -> Any:
    """Mistakes are mostly a few per cent, which a linear scale would leave white."""
    return importExtra("matplotlib.colors", "Confusion.plot").PowerNorm(0.5, 0, 1)
