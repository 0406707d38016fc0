"""Whether a module's passes follow from a `forward`, or are its own."""

from __future__ import annotations

import functools
import inspect
import itertools
import operator
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from puzzle.core.array import GPUArray, hostWatcher
from puzzle.core.introspection import namedBy
from puzzle.core.nesting import arraysIn, mapArrays
from puzzle.core.notices import isFirstTime, warn
from puzzle.errors import ModuleError
from puzzle.modules.round_trips import RoundTrips
from puzzle.ops.op import Interning, Op, currentTrace
from puzzle.plan.trace import Array, Trace
from puzzle.variable import Variable

if TYPE_CHECKING:
    from puzzle.modules.module import Module

PASSES = ("__call__", "updateData", "updateGrad", "accGradParams", "backward")
passesOf = operator.attrgetter(*PASSES)
_checksOf = operator.attrgetter("checkDataShape", "checkDataType", "dataShapeFrom")
_arrayReadersOf = operator.attrgetter("reset", "checkGradShape", "checkGradType")


def settleForward(cls: type[Module], baseHasPasses: bool) -> None:
    """For a new class. Its `_builtInBase` may have passes of its own, whether or not it has a `forward`."""
    base = cls._builtInBase
    if cls._builtIn and "forward" in vars(cls):
        cls._ownForward = cls.forward
    elif _hasNewForward(cls) and _isMeantAsForward(cls, baseHasPasses):
        cls._ownForward, cls._hasUsersForward = usersForward(cls.forward), True
    if cls._ownForward is not None:
        cls._impliedPasses = passesOf(base)
        cls._hasPlainPass = cls._hasUsersForward or not baseHasPasses
    if _arrayReadersOf(cls) != _arrayReadersOf(base) and not base._isContainer:
        cls._keepsArrays = not cls._hasUsersForward
    cls._checksByForm = base._checksByForm and hasStockChecks(cls) and not cls._hasUsersForward


def hasStockChecks(cls: type[Module]) -> bool:
    return _checksOf(cls) == _checksOf(cls._builtInBase)


def isOpaque(module: Module) -> bool:
    """Whether its passes are other than those that its `forward` implies."""
    cls = type(module)
    return passesOf(cls) != cls._impliedPasses or not vars(module).keys().isdisjoint(PASSES)


def hasStockHalves(module: Module) -> bool:
    """Whether its `updateGrad` and `accGradParams` are those that its `forward` implies."""
    cls = type(module)
    return passesOf(cls)[2:4] == cls._impliedPasses[2:4] and vars(module).keys().isdisjoint(PASSES[2:4])


def hasIgnoredForward(cls: type[Module]) -> bool:
    """Whether it has a method of that name which is taken for an older program's, but may not be."""
    isIgnored = _hasNewForward(cls) and not cls._hasUsersForward and passesOf(cls) == passesOf(cls._builtInBase)
    return isIgnored and not _callsItsModule(cls.forward)


def _hasNewForward(cls: type[Module]) -> bool:
    return inspect.isfunction(cls.forward) and cls.forward is not cls._builtInBase.forward


def _isMeantAsForward(cls: type[Module], baseHasPasses: bool) -> bool:
    """Older programs may have a method of that name for some other purpose.

    It is none of ours beside an `updateData` of theirs, nor in a subclass of a layer or of a wired container, unless it
    builds on that one's or names an op.
    """
    base = cls._builtInBase
    if cls._hasUsersForward:
        return True
    if base._ownForward is None:
        return (cls.updateData, cls.__call__) == (base.updateData, base.__call__) and not baseHasPasses
    return _isWrittenForTraces(cls, base)


def _isWrittenForTraces(cls: type[Module], base: type[Module]) -> bool:
    forward, inherited, *_ = (inspect.unwrap(vars(x)["forward"]) for x in cls.__mro__ if "forward" in vars(x))
    buildsOnOurs = inherited is base.forward and {"super", "forward"} <= set(forward.__code__.co_names)
    return buildsOnOurs or any(isinstance(item, Op | Interning) for item in namedBy(forward))


def _callsItsModule(method: Callable[..., Any]) -> bool:
    """Whether it has `self(x)` in it, as an older program's shorthand does. True if its source cannot be had."""
    try:
        return re.search(r"\bself(\.__call__|\.updateData)?\(", inspect.getsource(method)) is not None
    except OSError:
        return True


def usersForward(forward: Callable[[Module, Any], Any]) -> Callable[[Module, Any], Any]:
    """Unlike ours, it may skip a child, hand a child's variable to an op, or return anything."""
    return functools.partial(_runUsers, forward)  # Not a closure: joblib sends a script's classes by value.


def _runUsers(forward: Callable[[Module, Any], Any], module: Module, data: Any) -> Any:
    trace = currentTrace.get()
    for _, inner in itertools.islice(module._walk(), 1, None) if trace.forBackward else ():
        for var in inner.vars.values() if inner.train else ():
            if not var.frozen:
                trace.weights[id(var.data)] = var
                trace.tape.learners.append(var)
        trace.leavesGradients |= not inner.train
    token = hostWatcher.set(trips := RoundTrips(module, trace))
    try:
        result = forward(module, asStandIns(data, trace))
    finally:
        hostWatcher.reset(token)
    for item in () if type(result) is Array else arraysIn(result):
        if not isinstance(item, Array | GPUArray | np.ndarray):
            raise ModuleError(f"{module}: forward must return its output, an array or a list, got {item!r:.80}")
    trips.checkResult(result := asStandIns(result, trace))
    if module.vars and module.train and trace.tape.learners and isFirstTime(module, "gradients"):
        _tellOfUnreadVariables(module, trace.variablesRead(arraysIn(result)), trace)
    return result


def asStandIns(data: Any, trace: Trace) -> Any:
    """A variable's own array keeps its gradient."""
    if type(data) is Array and data.trace is trace:
        return data

    def standIn(array: Any) -> Any:
        if type(array) is Array and array.trace is trace:
            return array
        if id(array) in trace.weights:
            return trace.weight(array)
        return trace.input(array.read() if type(array) is Array else array)

    return mapArrays(standIn, data)


def _tellOfUnreadVariables(module: Module, read: set[Variable], trace: Trace) -> None:
    """A Model may leave one to a branch that it has not taken yet."""
    for name, var in module.vars.items():
        if var._learns and var not in read and (var in trace.tape.variables.values() or not module._isModel):
            cure = f"compute with self.{name} itself, and not with values that were read from it"
            warn(module, f"its variable {name} gets no gradient from this pass; {cure}")
