"""Bindings of src/join.c."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

from puzzle.backends.cpu.library import FLOAT, INDEX, POINTER, native, structure
from puzzle.backends.cpu.threads import threadCount
from puzzle.core.array import GPUArray, addressOf, checkPlaced, countWrite, isContiguous, overlap
from puzzle.core.recording import keep, launch
from puzzle.kernels.layout import isChannelsLast

Join = structure("rows width count splits threads", "whole parts widths")


def joinOrSplit(whole: GPUArray, parts: Sequence[GPUArray], axis: int, splits: bool) -> Any:
    arrays = whole, *parts
    if whole.dtype != FLOAT or any(not part.size or overlap(whole, part) for part in parts):
        return NotImplemented
    if axis == 1 and all(map(isChannelsLast, arrays)):
        rows = whole.size // whole.shape[1]
    elif all(map(isContiguous, arrays)):
        rows = math.prod(whole.shape[:axis])
    else:
        return NotImplemented
    for array in arrays:
        checkPlaced(array)
    for array in parts if splits else [whole]:
        countWrite(array)
    pointers = (POINTER * len(parts))(*map(addressOf, parts))
    widths = (INDEX * len(parts))(*(part.size // rows for part in parts))
    sizes = rows, whole.size // rows, len(parts), splits, threadCount()
    tables = ctypes.addressof(pointers), ctypes.addressof(widths)
    keep(pointers, widths)
    return launch(native().joinOrSplit, ctypes.byref(Join(*sizes, addressOf(whole), *tables)))
