"""Telling of a backward pass that does not belong to the forward pass that the modules remember."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from puzzle.core.array import GPUArray, valuesOf
from puzzle.core.nesting import arraysIn, shapesOf
from puzzle.core.notices import warnOnce

if TYPE_CHECKING:
    from puzzle.modules.module import Module

Versions = list[tuple[GPUArray, int | None]]
Marks = dict[int, tuple[weakref.ref[GPUArray], Any]]  # By the id of an array, for as long as that lives.

REMEMBERS_ONE = "a module remembers only its last call, so run each call's backward before the next call"

_makers: Marks = {}  # Which net an output came from.
_outputs: Marks = {}  # Which output a gradient is for.


class LastCall:
    """What a net was like when the program last called it. It serves only warnings, so a copy of the net has none."""

    def __init__(self, net: Module, earlier: LastCall | None) -> None:
        self._number, self._given, self._output = net._callNumber, net.inData, net.data
        self._children = {id(child): (child._callNumber, child.data) for child in _wiredInto(net)}
        self._weights = _versionsOf(var.data for _, x in net._walk() for var in x.vars.values())
        self._gradients: Versions | None = None  # As the last backward pass left them, once there has been one.
        self._maker: object = object() if earlier is None else earlier._maker
        isOwed = earlier is not None and earlier._gradients is None and _areIntact(earlier._weights)
        self._unanswered: Any = earlier._output if earlier is not None and isOwed else None
        for array in arraysIn(self._output):
            _mark(_makers, array, self._maker)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def isCurrent(self, net: Module) -> bool:
        """Not if a container has called it since, or if the program has put an earlier call's arrays back."""
        return net._callNumber == self._number and vars(net).get("inData") is self._given

    def beforeBackward(self, net: Module, grad: Any, updGrad: bool, accumulates: bool) -> None:
        for gradient, output in zip(arraysIn(grad), arraysIn(self._output), strict=False):
            if (source := _outputBehind(gradient, self._maker)) is not None:
                self._unanswered = None  # There is no need to guess.
                if not any(source is x for x in arraysIn(self._output)) and _differ(source, output):
                    warnOnce(net, "other call", f"backward got the gradient of an earlier output, but {REMEMBERS_ONE}")

        isAgain = accumulates and self._gradients and _areIntact(self._gradients)
        if isAgain and self._unanswered is not None and _differ(self._unanswered, self._output):
            fault = "it was called twice and then run backward twice, and both gradients go through the second call"
            warnOnce(net, "other call", f"{fault}; {REMEMBERS_ONE}")

        for child in _wiredInto(net):
            number, output = self._children.get(id(child), (child._callNumber, None))
            if number != child._callNumber and _differ(output, vars(child).get("data")):
                warnOnce(net, "other call", f"its {child} has run on other data since, but {REMEMBERS_ONE}")

        if (updGrad or self._children) and not _areIntact(self._weights):
            fault = "its weights have changed since its forward pass, so backward mixes new weights with old outputs"
            warnOnce(net, "changed weights", f"{fault}; run backward before the update, or call the net again")

    def afterBackward(self, net: Module) -> None:
        self._gradients = _versionsOf(var.grad for _, x in net._walk() for var in x.vars.values())
        markGradient(net.grad, self._given)


def markGradient(gradient: Any, output: Any) -> None:
    for array, of in zip(arraysIn(gradient), arraysIn(output), strict=False) if _makers else ():
        if id(of) in _makers and array is not of:
            _mark(_outputs, array, of)


def _outputBehind(gradient: Any, maker: object) -> GPUArray | None:
    """The output that it is the gradient of, if that is known to be one of this maker's."""
    _, output = _outputs.get(id(gradient), (None, None))
    return output if id(output) in _makers and _makers[id(output)][1] is maker else None


def _mark(marks: Marks, array: Any, value: object) -> None:
    if isinstance(array, GPUArray):
        key = id(array)
        marks[key] = weakref.ref(array, lambda _: marks.pop(key, None)), value


def _wiredInto(net: Module) -> Iterator[Module]:
    """The modules whose last calls its backward pass goes by. A trace, or a user's own passes, may keep others."""
    for child in (net._children() or {}).values() if net._hasStockWiring() else ():
        yield child
        yield from _wiredInto(child)


def _versionsOf(arrays: Iterator[GPUArray | None]) -> Versions:
    return [(array, array.version) for array in arrays if array is not None]


def _areIntact(versions: Versions) -> bool:
    return all(array.version in (version, None) for array, version in versions)


def _differ(first: Any, second: Any) -> bool:
    """Of two outputs. Those of other shapes cannot have been taken for each other without an error."""
    if first is None or second is None or shapesOf(first) != shapesOf(second):
        return False
    pairs = zip(arraysIn(first), arraysIn(second), strict=True)
    return not all(np.array_equal(valuesOf(a), valuesOf(b), equal_nan=True) for a, b in pairs)
