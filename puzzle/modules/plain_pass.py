"""A module that is called by itself, outside any trace."""

from __future__ import annotations

import functools
import operator
from typing import TYPE_CHECKING, Any

from puzzle.core.array import GPUArray
from puzzle.core.configurable import parametersOf
from puzzle.core.nesting import arraysIn, mapArrays
from puzzle.kernels.portable import asType
from puzzle.kernels.random import globalRng
from puzzle.modules.passes import Everything
from puzzle.ops.op import currentTrace
from puzzle.plan.reverse import Reverse
from puzzle.plan.trace import Array, Trace

if TYPE_CHECKING:
    from puzzle.modules.module import Module


class PlainPass:
    """The ops of a module that was called by itself, unfused, from which it gives `backward` as often as it is asked.

    The modules that its `forward` calls run as wholes, and so keep their arrays.
    """

    def __init__(self, module: Module, data: Any, isRepeat: bool = False) -> None:
        trace = Trace(fuses=False)
        self.generator, self._settings = dict(vars(globalRng)), _settingsOf(module)
        trace.owner, trace.watched, self.given = module, Everything(), data
        for name in set(module._transients) - {"inData", "data", "grad"}:
            vars(module)[name] = None
        trace.weights = {id(vars(module).get(name, var.data)): var for name, var in module.vars.items()}
        trace.tape.learners += trace.weights.values()
        inputs = mapArrays(lambda array: trace.input(array, isTracked=True), data)
        token = currentTrace.set(trace)
        try:
            outputs = type(module)._ownForward(module, inputs)
        finally:
            currentTrace.reset(token)
        outputs = mapArrays(lambda array: array if type(array) is Array else trace.input(array), outputs)
        self.result, self._tape = trace.valuesOf(outputs), trace.tape
        self._inputs = [array.slot for array in arraysIn(inputs)]
        self._outputs = [array.slot for array in arraysIn(outputs)]
        self._tape._guarded = []
        if module.inplace and not isRepeat and self.result._storage is not data._storage:
            self._substitute({id(self.result): data}, before=data)
            data.set(self.result)
            self.result = data
        self._shown = [("data", self.result)]  # The attributes that show what its ops have saved.
        for record in self._tape.records:
            for name, value in getattr(record.saved, "_asdict", dict)().items():
                if name in module._transients:
                    setattr(module, name, value)
                    self._shown.append((name, value))

    def backward(self, module: Module, grad: Any, updGrad: bool, learns: bool, scale: float, momentum: float) -> Any:
        """Returns the input's gradient."""
        if changed := {id(old): new for name, old in self._shown if _isOther(new := getattr(module, name), old)}:
            self._substitute(changed)  # The program has put other arrays in the place of those that it was shown.
            self._shown = [(name, getattr(module, name)) for name, _ in self._shown]
        names = {module.vars.get(name): attribute for name, attribute in module._freshGradients.items()}
        shown = {slot: var for slot, var in self._tape.variables.items() if var in names}  # Learning or not.
        wanted = (*self._inputs, *shown) if updGrad else ()
        reverse = Reverse(self._tape, wanted, learns and module._trainsVariables, scale, momentum)
        for slot, gradient in zip(self._outputs, arraysIn(grad), strict=True):
            reverse.seed(slot, gradient)
        reverse.run()
        for slot, var in shown.items():
            fresh = reverse.gradientOf(slot) if reverse.hasGradient(slot) else reverse.fresh.get(var)
            if fresh is not None:
                setattr(module, names[var], asType(fresh, var.data.dtype).reshape(var.data.shape))
        if not updGrad or not any(reverse.hasGradient(x) or self._tape.specs[x][1].kind == "f" for x in self._inputs):
            return None  # Indices have none.
        gradients = map(reverse.gradientOf, self._inputs)
        result = mapArrays(lambda _: next(gradients), self.given)
        if module.inplace and result._storage is not grad._storage:
            grad.set(result)
            return grad
        return result

    def isOutdated(self, module: Module) -> bool:
        """Whether a layer has had an option or a weight assigned since. Its backward pass goes by the present ones."""
        now = _settingsOf(module)
        return len(now) != len(self._settings) or not all(map(operator.is_, now, self._settings))

    def _substitute(self, arrays: dict[int, GPUArray], before: GPUArray | None = None) -> None:
        """Replace saved arrays, by their ids. What was saved of `before` is copied, as it will be overwritten."""
        for record in self._tape.records:
            if hasattr(record.saved, "_asdict"):
                fields = record.saved._asdict()
                for name, value in fields.items():
                    isLost = before is not None and getattr(value, "_storage", None) is before._storage
                    fields[name] = value.copy() if isLost else arrays.get(id(value), value)
                record.saved = type(record.saved)(**fields)


def repeatedPass(module: Module, data: Any, last: PlainPass | None) -> PlainPass:
    """It draws the random numbers that the last one did, and leaves no mark on the module."""
    own, generator = dict(vars(module)), dict(vars(globalRng))
    try:
        vars(globalRng).update(generator if last is None else last.generator)
        again = PlainPass(module, data, isRepeat=True)
        module._undoForward()
    finally:
        vars(globalRng).update(generator)
        vars(module).update(own)
    return again


def _settingsOf(module: Module) -> list[Any]:
    state = vars(module)
    weights = [state.get(name, var.data) for name, var in module.vars.items()]
    base: type = module._builtInBase
    return [*map(state.get, _optionsOf(base)), *module.vars.values(), *weights]


@functools.cache
def _optionsOf(cls: type[Module]) -> list[str]:
    """Among them are all that a layer's passes read."""
    return [] if cls._isContainer else [name for name in (*parametersOf(cls), *cls._parameterNames) if name != "name"]


def _isOther(new: Any, old: Any) -> bool:
    return new is not old and isinstance(new, GPUArray) and isinstance(old, GPUArray) and new.shape == old.shape
