"""Finding how a net works out a number from the sizes of its arrays, given both in each of many traces."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

Column = tuple[int, ...]  # A size, in each trace.

DIVISORS = np.arange(1, 1025)[:, None]
POWERS = (1, -1, 0.5, -0.5)
FEWEST_STEPS = 4  # Rounding can imitate any one threshold, so it must be seen to step more often.
FUNCTIONS: dict[str, Any] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Mod": np.mod,
    "Max": np.maximum,
    "Min": np.minimum,
}


class Term(NamedTuple):
    """An ONNX operator on whole numbers. Each operand is a term, a `Column` or a plain number."""

    kind: str
    left: Any
    right: Any


class Formula(NamedTuple):
    """(slope * term ** power + offset) / divisor, rounded down if it is for a whole number."""

    term: Term | Column
    slope: Any
    offset: Any
    divisor: int = 1
    power: float = 1


def formulaFor(values: Sequence[float], sizes: Sequence[Column], isWhole: bool) -> Formula | None:
    """The simplest that gives every one of the values. Of equally simple ones, that of the earliest sizes."""
    wanted = np.array(values, np.int64 if isWhole else np.float64)
    for term in _terms(sizes, wanted.tolist() if isWhole else []):
        known = _valuesOf(term)
        if np.ptp(known) and (found := (_wholeLine if isWhole else _realCurve)(known, wanted)):
            return Formula(term, *found)
    return None


def _terms(sizes: Sequence[Column], wholes: list[int]) -> Iterator[Term | Column]:
    """`wholes` has the numbers that are sought, if they are whole."""
    yield from sizes
    for a, b in itertools.combinations_with_replacement(sizes, 2):
        yield from (Term(kind, a, b) for kind in ("Mul", "Sub", "Add", "Max", "Min"))
        yield from (Term("Max", Term("Sub", *pair), 0) for pair in ((a, b), (b, a)))
    if not wholes:
        yield from (Term("Div", a, b) for a, b in itertools.permutations(sizes, 2) if all(b))
    for size in sizes:
        bounds = sorted(set(size) & {n + 1 for n in size} & {n - 1 for n in size})  # Both its sides have been seen.
        yield from (Term(kind, size, bound) for bound in bounds for kind in ("Min", "Max"))
    for size in sizes if wholes else ():
        last = wholes[size.index(max(size))]
        yield from (Term("Mod", shift, size) for shift in (last, last - max(size)) if all(size))
        for period in range(2, min(2 * max(map(abs, wholes)) + 3, 257)):  # What is left, and what a multiple lacks.
            yield from (Term("Mod", signed, period) for signed in (size, Term("Sub", 0, size)))
    for a, b, c in itertools.combinations_with_replacement(sizes, 3):
        yield Term("Mul", Term("Mul", a, b), c)
    for a, b, c, d in itertools.combinations(sizes[:12], 4):
        yield Term("Mul", Term("Mul", a, b), Term("Mul", c, d))


def _valuesOf(term: Term | Column | int) -> Any:
    if isinstance(term, Term):
        return FUNCTIONS[term.kind](_valuesOf(term.left), _valuesOf(term.right))
    return np.array(term, np.int64)


def _wholeLine(known: np.ndarray, wanted: np.ndarray) -> tuple[int, int, int] | None:
    """The slope, offset and divisor, if the values leave no doubt about them."""
    low, high = known.argmin(), known.argmax()
    rate = (wanted[high] - wanted[low]) / (known[high] - known[low])
    if np.abs(wanted - wanted[low] - rate * (known - known[low])).max() >= 2:
        return None
    slopes = np.rint(rate * DIVISORS).astype(np.int64)
    least = DIVISORS * wanted - slopes * known  # An offset must be at least this, and less than a divisor more.
    spread = np.ptp(least, axis=1)
    if not (fitting := np.flatnonzero(spread < DIVISORS[:, 0])).size:
        return None
    place = int(fitting[0])
    slope, offset, divisor = int(slopes[place, 0]), int(least[place].max()), place + 1
    if spread[place]:
        isSeen = len(np.unique(wanted)) >= FEWEST_STEPS or len(np.unique(known)) > np.ptp(known)
        counts = np.arange(4096)  # int(size * 0.7) is not always size * 7 // 10, and either may have been meant.
        isAmbiguous = abs(slope) > 1 and np.any(np.floor(counts * (slope / divisor)) != counts * slope // divisor)
        if spread[place] < divisor - 1 or not isSeen or isAmbiguous:
            return None
    return slope, offset, divisor


def _realCurve(known: np.ndarray, wanted: np.ndarray) -> tuple[float, float, int, float] | None:
    for power in POWERS if known.min() > 0 else POWERS[:1]:
        raised = known.astype(np.float64) ** power
        low, high = raised.argmin(), raised.argmax()
        slope = (wanted[high] - wanted[low]) / (raised[high] - raised[low])
        offset = wanted[low] - slope * raised[low]
        if np.allclose(slope * raised + offset, wanted, rtol=5e-7, atol=1e-12 * abs(slope)):
            return slope, offset, 1, power
    return None
