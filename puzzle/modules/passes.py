"""A module in a trace: one with a `forward` applies its ops, and any other runs as a whole, on real arrays."""

from __future__ import annotations

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from puzzle.core.array import GPUArray, Shape, upload
from puzzle.core.devices import currentDevice
from puzzle.core.nesting import Nest, arraysIn, mapArrays, mapLeaves, pin, shapesOf, unpinned
from puzzle.errors import ArrayError, ModuleError
from puzzle.modules.forwards import PASSES, asStandIns, passesOf
from puzzle.modules.integers import withFloatsFor
from puzzle.modules.state import inUsersPass
from puzzle.ops.op import currentTrace
from puzzle.plan.fuse import NOTHING
from puzzle.plan.reverse import Record, Reverse
from puzzle.plan.trace import Array, Trace
from puzzle.variable import Variable, replacements

if TYPE_CHECKING:
    from puzzle.modules.module import Module

# The modules that read the arrays of others in mid-step. They are few, and this spares every step a search for them.
watchers: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()


class Everything(set[int]):
    """As a trace's `watched`, it makes every module run as a whole, but for one that is `opened`."""

    def __init__(self, opened: Module | None = None) -> None:
        self._opened = id(opened)

    def __contains__(self, item: object) -> bool:
        return item != self._opened


@contextlib.contextmanager
def intercepting(modules: list[Module], method: str, handler: Callable[..., Any]) -> Iterator[None]:
    """In the block, a call of that method of these modules is handler(module, the method, *arguments)."""
    earlier = [vars(module).get(method) for module in modules]
    for module in modules:
        vars(module)[method] = functools.partial(handler, module, getattr(module, method))
    try:
        yield
    finally:
        for module, own in zip(modules[::-1], earlier[::-1], strict=True):
            vars(module).pop(method, None) if own is None else vars(module).update({method: own})


def capture(net: Module, data: Any, trace: Trace, opens: bool = False) -> Any:
    """Run the net's Python. The result is a nest of stand-ins, which `trace.valuesOf` computes.

    A trace that does not fuse runs the net as a whole, unless it `opens` the containers.
    """
    for watcher in watchers.values() if watchers.data else ():  # type: ignore[attr-defined]
        trace.watched.update(id(module) for other in watcher._modulesRead() for _, module in other._walk())
    token = currentTrace.set(trace)
    try:
        return called(trace, net, data) if trace.fuses or opens else calledWhole(net, data, trace)
    finally:
        currentTrace.reset(token)


def backwardThrough(net: Module, trace: Trace, result: Any, grad: Any, momentum: float, around: Any = None) -> None:
    """Blend into the variables' gradients, and spend the trace. The input's own gradient is not computed."""
    reverse = Reverse(trace.tape, (), True, 1.0, momentum, spends=True)
    reverse.around = around
    _seed(net, reverse, result, grad)
    trace.tape.checkGuarded()
    try:
        reverse.run()
    except Exception as error:
        if (restated := net._blame(reverse.owner, error)) is error:
            raise
        raise restated from error


def _seed(net: Module, reverse: Reverse, result: Any, grad: Any) -> None:
    if type(result) is Array:
        reverse.seed(result.slot, grad)
    elif isinstance(result, list):
        if not isinstance(grad, list | tuple) or len(grad) != len(result):
            raise _miscounted(net, len(result), grad)
        for item, part in zip(result, grad, strict=True):
            _seed(net, reverse, item, part)


def called(trace: Trace, module: Module, data: Any) -> Any:
    """A call of a module in a trace. It runs for every layer at every step, so it makes few calls of its own."""
    cls, state = type(module), module.__dict__
    if trace.weights and type(data) is not Array:  # The caller may be handing it a variable of its own.
        data = mapArrays(lambda array: asStandIns(array, trace) if id(array) in trace.weights else array, data)
    if passesOf(cls) != cls._impliedPasses or not state.keys().isdisjoint(PASSES):  # `isOpaque`, without the call.
        return calledWhole(module, data, trace)
    if id(module) in trace.watched or module._keepsArrays:
        return calledWhole(module, data, trace)

    trace.modules.append(module)
    for name in cls._transients:  # A read in mid-step then gets an explanation, not the last pass's array.
        state.pop(name, None)
    # Our checks depend on no more than this, and on what clears `_checkedForm` when it is assigned.
    isPending = type(data) is Array and data.values is None
    given = data.spec if isPending else _formOf(data, module)
    form = given, module.train, module.frozen, module.calctype, replacements[0]
    if form != state.get("_checkedForm"):
        floats = withFloatsFor(module, data)
        isSettled = cls._checksByForm and given is not None and floats is data
        data = _checked(module, floats, trace)
        state["_checkedForm"] = form if isSettled else None
    elif not isPending and (module._hasUsersForward or not module._isContainer):
        data = _entered(data, trace)

    weights = {}
    if trace.forBackward and module.vars:
        if module.train and module._trainsVariables:
            for name, var in module.vars.items():
                if not var.frozen:
                    weights[id(state.get(name, var.data))] = var
            trace.tape.learners += weights.values()
        trace.leavesGradients |= not module.train

    outer, trace.owner, trace.weights = (trace.owner, trace.weights), module, weights
    try:
        return cls._ownForward(module, data)
    except ArrayError as error:
        raise ModuleError(f"{module}: {error}") from error
    finally:
        trace.owner, trace.weights = outer


def _formOf(data: Any, module: Module) -> Any:
    """None for what may need converting, or checking by its values."""
    if type(data) is list:
        forms = list(map(_formOf, data, itertools.repeat(module)))
        return None if None in forms or not forms else forms
    if type(data) is Array:
        return data.spec if data.values is None or type(data.values) is GPUArray else None
    if type(data) is GPUArray:
        isFit = data.device is currentDevice() and (module._builtIn or module._isContainer)
    else:
        isFit = type(data) is np.ndarray and data.dtype == module.calctype and getattr(module, "modules", True)
    return (data.shape, data.dtype, type(data)) if isFit else None


def _checked(module: Module, data: Any, trace: Trace) -> Any:
    owner, trace.owner = trace.owner, None  # Checks are no part of any `forward`.
    try:
        data = module._checkInput(data if isinstance(data, Array | GPUArray) else module._fromOutside(data))
    except ArrayError as error:
        raise ModuleError(f"{module}: {error}") from error
    finally:
        trace.owner = owner
    return data if module._isContainer else _entered(data, trace)


def _entered(data: Any, trace: Trace) -> Any:
    if isinstance(data, list):
        return [item if type(item) is Array else _entered(item, trace) for item in data]
    return data if type(data) is Array else trace.input(upload(data, data.dtype) if type(data) is np.ndarray else data)


def calledWhole(module: Module, data: Any, trace: Trace) -> Any:
    """It is a read: all that is pending runs first."""
    trace.modules.append(module)
    given = trace.valuesOf(data := withFloatsFor(module, data))
    if module.inplace and trace.owner is not None:  # Something else may yet need what it is given.
        given = mapArrays(_copied, given)
    token = inUsersPass.set(bool(inUsersPass.get()))  # It is not the program that calls.
    try:
        outputs = mapArrays(trace.input, trace.runWhole(module, given))
    finally:
        inUsersPass.reset(token)
    if trace.forBackward:
        operands = tuple(x.slot if type(x) is Array and x.trace is trace else NOTHING for x in arraysIn(data))
        results = tuple(array.slot for array in arraysIn(outputs))
        isOurLayer = module._builtIn and not (module._runsUsersCode or module._isContainer)
        isForeign = not (isOurLayer and vars(module).keys().isdisjoint(PASSES))
        count = len(operands) if isinstance(data, list | tuple) else None
        call = WholeCall(module, count, shapesOf(outputs), needsUpdGrad=isForeign and any(operands))
        trace.tape.add(Record(None, operands, results, [module], call))
        trace.leavesGradients |= isForeign or not module.train
    return outputs


class WholeCall:
    """A module's own `__call__` and `backward`, as one step. It took one array, or a list with `count` of them."""

    def __init__(self, module: Module, count: int | None, outShapes: Nest[Shape], needsUpdGrad: bool) -> None:
        self._module, self._count, self._outShapes = module, count, outShapes
        self.needsUpdGrad = needsUpdGrad  # A user's `updateGrad` may do more than give the gradient.
        self.states = [(inner, dict(vars(inner))) for _, inner in module._walk()]  # Another call may follow.

    def variables(self) -> Iterator[Variable]:
        """Those that its backward pass will write."""
        return iter({var: None for module, _ in self.states if module.train for var in module.vars.values()})

    def backward(self, gradients: list[Any], updGrad: bool, learns: bool, scale: float, momentum: float) -> list[Any]:
        later = [(x, vars(x), state) for x, state in self.states if x._callNumber != state.get("_callNumber", 0)]
        for module, _, state in later:
            module.__dict__ = dict(state)
        try:
            return self._pull(iter(gradients), updGrad, learns, scale, momentum)
        finally:
            for module, latest, state in later:  # What backward has assigned stays, as it would after one call.
                changes = {name: x for name, x in vars(module).items() if x is not state.get(name)}
                latest.update({name: x for name, x in changes.items() if name not in module._transients})
                module.__dict__ = latest

    def _pull(self, gradients: Iterator[Any], updGrad: bool, learns: bool, scale: float, momentum: float) -> list[Any]:
        module, grad = self._module, mapLeaves(lambda _: next(gradients), self._outShapes)
        if module.inplace:
            grad = mapArrays(_copied, grad)
        elif self.needsUpdGrad:  # A user's code may write to what others share.
            grad = unpinned(grad)
        if (learns, scale) == (True, 1):  # A user's method may have only the arguments that a Trainer gives.
            module.backward(grad, updGrad=updGrad, momentum=momentum)
        else:
            module.backward(grad, learns, updGrad, scale, momentum)
        if not updGrad:
            return []
        result = module._inputGradient()
        found = [result] if self._count is None else list(arraysIn(result))
        if self._count not in (None, len(found)):
            raise _miscounted(module, self._count, result)
        pin(found)
        return found


def _miscounted(module: Module, count: int | None, grad: Any) -> ModuleError:
    got = f"a list of {len(grad)}" if isinstance(grad, list | tuple) else "one array"
    return ModuleError(f"{module}: expected a list of {count} gradients, got {got}")


def _copied(array: Any) -> Any:
    return array.copy() if isinstance(array, GPUArray) else array
