"""The binding of src/sequence.c. A call through ctypes takes longer than many a small kernel."""

import ctypes
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from puzzle.backends.cpu.library import INDEX, POINTER, function

MOST_ARGUMENTS = 7
Call = POINTER * (1 + MOST_ARGUMENTS)
NativeFunction = ctypes._CFuncPtr  # type: ignore[attr-defined]


def joinedCalls(calls: list[Any]) -> Iterator[tuple[Callable[[], object], int]]:
    """The recorded calls, with each stretch of native ones as one, and how many each stands for.

    The originals must be kept, as they own what their arguments point to.
    """
    for isNative, group in itertools.groupby(calls, lambda call: isinstance(call.func, NativeFunction)):
        if not isNative:
            yield from ((call, 1) for call in group)
            continue
        rows = [Call(*(ctypes.cast(item, POINTER) for item in (call.func, *call.args))) for call in group]
        table = (Call * len(rows))(*rows)
        yield functools.partial(function("runSequence", None, POINTER, INDEX), table, len(rows)), len(rows)
