"""Choosing the sizes at which a net is traced, to find what follows each free axis."""

import dataclasses
import inspect
import itertools
import math
import operator
import random
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, SimpleNamespace
from typing import Any

from puzzle.core.introspection import namedBy
from puzzle.errors import ExportError
from puzzle.onnx.trace import ExportTrace, Sizes, advice, described

HUGE = 1_000_003  # A prime beyond the bounds of any likely slice.
FEW = (1, 2, 3, 8, 35, 97, 256, HUGE)  # Enough for layers that apply the same ops at each of them.
MANY = (*range(1, 34), 48, 63, 64, 65, 96, 97, 100, 127, 128, 129, 160, 192, 224, 255, 256, 257, 384, 512, 1024, 1031)
MANY += (HUGE, 2**10 * 3 * 5 * 7)
MOST_ELEMENTS = 17_000_000  # Of an array that a `forward` makes to fit its input, which even a trace really makes.
MIXTURES, MOST_PRODUCTS = 24, 40


class Prober:
    """A size at which the net itself fails is passed over. At all others it must apply the same ops."""

    def __init__(self, traceAt: Callable[[Sizes], ExportTrace], axes: Sequence[str]) -> None:
        self._traceAt, self._axes = traceAt, axes
        self._tried: dict[tuple[int, ...], ExportTrace] = {}
        self._working: list[ExportTrace] = []

    def start(self, given: int | None = None) -> ExportTrace:
        """A trace at small sizes that work. Equal ones come first, as they suit a net that needs some to be equal."""
        draws = random.Random(0)
        equal = ([size] * len(self._axes) for size in (given or 2, 8, 32, 64, 224, *MANY[:-2]))
        mixed = ([draws.choice((2, 8, 32, 224)) for _ in self._axes] for _ in range(MIXTURES))
        candidates = (dict(zip(self._axes, sizes, strict=True)) for sizes in (*equal, *mixed))
        if (sizes := next(filter(self._works, candidates), None)) is None:
            trace = max(self._tried.values(), key=_progress)
            raise trace.explained(f"with {described(trace.sizes)}, {{}}" if self._axes else "{}")
        for axis in self._axes if given is None else ():
            sizes = smaller if self._works(smaller := sizes | {axis: 2}) else sizes
        return self._at(sizes)

    def traces(self, base: Sizes, needsEverySize: bool) -> list[ExportTrace]:
        """With each axis changed alone, and then with all changed together."""
        self._working += [self._at(base), self._traceAt(base)]  # A second call may differ too, as by random numbers.
        self._working[0].checkAlike(self._working[1])
        named = list(dict.fromkeys(_numbersIn(self._working[0].usersCode())))
        isPlain = not self._working[0].usersCode() and all(self._sweep(base, axis, FEW[:-1]) for axis in self._axes)
        isPlain = isPlain and all(trace.noted == self._working[0].noted for trace in self._working)
        products = sorted({a * b for a in named for b in named if a * b < 2**16})[:MOST_PRODUCTS]
        sizes = FEW if isPlain else sorted({*MANY, *products, *(n + step for n in named for step in (-1, 0, 1))})
        found = {axis: self._sweep(base, axis, sizes) for axis in self._axes}
        for axis, working in found.items():
            if isPlain and len(working) < len(FEW):
                working = found[axis] = self._sweep(base, axis, MANY)
            self._checkFree(base, axis, working, needsEverySize)
        for mixture in _mixtures(found, named, MIXTURES // 6 if isPlain else MIXTURES):
            self._works(base | mixture)
        return self._working

    def _sweep(self, base: Sizes, axis: str, sizes: Sequence[int]) -> list[int]:
        working: list[int] = []
        for size in sorted(sizes):
            if working and self._largestArray(base, axis, working[-1], size) > MOST_ELEMENTS:
                break
            working += [size] * self._works(base | {axis: size})
        return working

    def _largestArray(self, base: Sizes, axis: str, last: int, size: int) -> float:
        """An estimate, from which of their axes had grown at the `last` size."""
        pairs = zip(self._at(base).constantShapes, self._at(base | {axis: last}).constantShapes, strict=True)
        grown = [(after, sum(map(operator.ne, before, after))) for before, after in pairs if before != after]
        return max((math.prod(shape) * (size / last) ** count for shape, count in grown), default=0)

    def _works(self, sizes: Sizes) -> bool:
        isNew, trace = tuple(sizes.values()) not in self._tried, self._at(sizes)
        if isNew and self._working and not trace.failure:
            self._working[0].checkAlike(trace)  # At once, as a loop over an axis may take long at a large size.
            self._working.append(trace)
        return not trace.failure

    def _at(self, sizes: Sizes) -> ExportTrace:
        if (key := tuple(sizes.values())) not in self._tried:
            self._tried[key] = trace = self._traceAt(sizes)
            if trace.failure and not _mayBeDueToSize(trace.failure[1]):
                raise trace.explained("{}")
        return self._tried[key]

    def _checkFree(self, base: Sizes, axis: str, working: list[int], needsEverySize: bool) -> None:
        failed = [x for x in self._tried.values() if x.failure and x.sizes | {axis: base[axis]} == base]
        if failed and (needsEverySize or len(working) < 3 or working[-1] < 2 * working[0]):
            trace = max(failed, key=_progress)
            cause = f"it ties the axis {axis!r} to certain sizes (with {described(trace.sizes)}: {{}})"
            isTied = any(self._works(dict.fromkeys(base, size)) for size in (3, 8, 64) if size not in working)
            hint = ", or one name if it must equal another" * isTied
            raise trace.explained(f"{cause}; {advice([axis])}{hint}")


def _mixtures(working: dict[str, list[int]], named: list[int], count: int) -> Iterator[Sizes]:
    """Sizes for several axes at once, given those that work for each alone."""
    draws = random.Random(0)
    modest = {axis: [n for n in sizes if n <= 33] or sizes[:4] for axis, sizes in working.items()}
    yield {axis: sizes[0] for axis, sizes in working.items()}
    yield from ({axis: draws.choice(sizes) for axis, sizes in modest.items()} for _ in range(count))
    yield from (dict.fromkeys(working, size) for size in (3, 8, 32, 64))
    pairs = [*zip(named, named, strict=True), *itertools.pairwise(named), *itertools.pairwise(named[::-1])]
    for axes, (a, b) in itertools.product(itertools.pairwise(working), pairs):  # As in `if (h, w) == (480, 640)`.
        if a * b <= 2**22:
            yield dict(zip(axes, (a, b), strict=True))


def _mayBeDueToSize(error: Exception) -> bool:
    """Else the fault may be that of the stand-ins, and the net itself might have run."""
    isLack = isinstance(error, ExportError | TypeError | AttributeError | NotImplementedError)
    return not isLack and "a module's forward" not in str(error)


def _progress(trace: ExportTrace) -> tuple[int, int]:
    return len(trace.modules), len(trace.owners)


def _numbersIn(items: Sequence[Any]) -> Iterator[int]:
    """Those that the user's code names, as it may compare a size with them."""
    pending, seen = list(items), dict[int, Any]()
    while pending:
        if id(item := pending.pop()) in seen:
            continue
        seen[id(item)] = item
        if type(item) is int and 1 < item < HUGE:
            yield item
        elif isinstance(item, tuple | list | set | frozenset) and len(item) <= 16:
            pending += item
        elif isinstance(item, dict) and len(item) <= 64:
            pending += item.values()
        elif isinstance(item, SimpleNamespace) or (dataclasses.is_dataclass(item) and hasattr(item, "__dict__")):
            pending.append(vars(item))
        elif isinstance(item, CodeType):
            pending += item.co_consts
        elif inspect.isfunction(item) and not (item.__module__ or "").startswith("puzzle."):
            pending += [item.__code__, item.__defaults__, *namedBy(item)]
