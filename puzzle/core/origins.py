"""Which net an output came from, and which output a gradient is for, in programs that run the passes by hand."""

import weakref
from typing import Any

from puzzle.core.array import GPUArray
from puzzle.core.nesting import arraysIn

Marks = dict[int, tuple[weakref.ref[GPUArray], Any]]  # By the id of an array, for as long as that lives.

_makers: Marks = {}
_outputs: Marks = {}


def markOutput(output: Any, maker: object) -> None:
    for array in arraysIn(output):
        _mark(_makers, array, maker)


def markGradient(gradient: Any, output: Any) -> None:
    for array, of in zip(arraysIn(gradient), arraysIn(output), strict=False) if _makers else ():
        if id(of) in _makers and array is not of:
            _mark(_outputs, array, of)


def outputBehind(gradient: Any, maker: object) -> GPUArray | None:
    """The output that it is the gradient of, if that is known to be one of this maker's."""
    _, output = _outputs.get(id(gradient), (None, None))
    return output if id(output) in _makers and _makers[id(output)][1] is maker else None


def _mark(marks: Marks, array: Any, value: object) -> None:
    if isinstance(array, GPUArray):
        key = id(array)
        marks[key] = weakref.ref(array, lambda _: marks.pop(key, None)), value
