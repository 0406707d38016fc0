"""What np.matrix and pandas' objects mean beyond their values. An `Array` has only the values, so the user is told."""

from typing import Any

from puzzle.autodiff.advice import warnCaller

MATRIX = (
    "an np.matrix is taken as a plain array, so * and ** work on each element; "
    "convert it with np.asarray, and write @ for the product"
)


def isLabelled(data: Any) -> bool:
    return hasattr(data, "iloc")


def checkLabels(data: Any, seen: list[Any]) -> None:
    """Warn if pandas would pair its elements otherwise with those of the data before it, whose axes are `seen`."""
    if isLabelled(data):
        fresh = [axis for axis in data.axes if not any(map(axis.equals, seen))]
        if any(len(axis) == len(other) < 2 * axis.isin(other).sum() for axis in fresh for other in seen):
            warnCaller(
                "two pandas objects have their labels in different places, but are paired by position; "
                "align them with reindex, or use to_numpy() if positions are meant"
            )
        seen += fresh
