"""The binding of src/sequence.c. A call through ctypes takes longer than many a small kernel."""

import ctypes
import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from puzzle.backends.cpu.library import INDEX, POINTER, function

MOST_ARGUMENTS = 7
Call = POINTER * (1 + MOST_ARGUMENTS)
NativeFunction = ctypes._CFuncPtr  # type: ignore[attr-defined]


def joinedCalls(calls: list[Any]) -> Iterator[tuple[Callable[[], object], int]]:
    """The recorded calls, with each stretch of native ones as one, and how many each stands for.

    The originals must be kept, as they own what their arguments point to.
    """
    for isNative, group in itertools.groupby(map(_natively, calls), lambda call: isinstance(call.func, NativeFunction)):
        if not isNative:
            yield from ((np.errstate(all="ignore")(call), 1) for call in group)
            continue
        rows = [Call(*(ctypes.cast(item, POINTER) for item in (call.func, *call.args))) for call in group]
        table = (Call * len(rows))(*rows)
        yield functools.partial(function("runSequence", None, POINTER, INDEX), table, len(rows)), len(rows)


def _natively(call: Any) -> Any:
    """A plain copy need not interrupt a stretch."""
    if call.func is operator.setitem:
        out, _, source = call.args
        if (out.shape, out.dtype) == (source.shape, source.dtype) and out.flags.carray and source.flags.carray:
            return functools.partial(ctypes.memmove, out.ctypes.data, source.ctypes.data, out.nbytes)
    return call
