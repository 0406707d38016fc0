"""A module in a trace: one with a `forward` applies its ops, and any other runs as a whole, on real arrays."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import operator
import re
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from puzzle.core.array import GPUArray, upload
from puzzle.core.configurable import parametersOf
from puzzle.core.devices import currentDevice
from puzzle.core.nesting import arraysIn, mapArrays, pin, shapesOf
from puzzle.errors import ArrayError, ModuleError
from puzzle.kernels.portable import asType
from puzzle.kernels.random import globalRng
from puzzle.modules.last_call import isNested
from puzzle.modules.ownership import tellOfUnreadVariables
from puzzle.ops.op import Interning, Op, currentTrace
from puzzle.plan.fuse import NOTHING
from puzzle.plan.reverse import Record, Reverse
from puzzle.plan.trace import Array, Trace
from puzzle.variable import Variable, replacements

if TYPE_CHECKING:
    from puzzle.modules.module import Module

PASSES = ("__call__", "updateData", "updateGrad", "accGradParams", "backward")
passesOf = operator.attrgetter(*PASSES)
NEEDING_ARRAYS = ("reset", "checkGradShape", "checkGradType")  # A layer that overrides one is run as a whole.
checksOf = operator.attrgetter("checkDataShape", "checkDataType", "dataShapeFrom")

# The modules that read the arrays of others in mid-step. They are few, and this spares every step a search for them.
watchers: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()


class Everything(set[int]):
    """As a trace's `watched`, it makes every module run as a whole, but for one that is `opened`."""

    def __init__(self, opened: Module | None = None) -> None:
        self._opened = id(opened)

    def __contains__(self, item: object) -> bool:
        return item != self._opened


def settleForward(cls: type[Module], base: type[Module]) -> None:
    """Decide whether a new class's passes follow from a `forward`. `base` is the nearest of our classes.

    Older programs may have a method of that name for some other purpose. It is none of ours beside an `updateData` of
    theirs, nor in a subclass of a layer or of a wired container, unless it builds on that one's or names an op.
    """
    forward = cls.forward
    isNew = inspect.isfunction(forward) and forward is not base.forward
    if cls._builtIn:
        isMeant = "forward" in vars(cls)
    elif base._ownForward is None:
        hasNoPass = (cls.updateData, cls.__call__) == (base.updateData, base.__call__)
        isMeant = isNew and (hasNoPass or cls._ownForward is not None) and base._impliesPasses()
    else:
        isMeant = isNew and (cls._hasUsersForward or _isWrittenForTraces(cls, base))
    isIgnored = isNew and not (isMeant or cls._builtIn) and passesOf(cls) == passesOf(base)
    cls._hasIgnoredForward = isIgnored and not _callsItsModule(forward)
    if isMeant:
        cls._ownForward, cls._hasUsersForward = (forward, False) if cls._builtIn else (_usersForward(forward), True)
    if any(getattr(cls, name) is not getattr(base, name) for name in NEEDING_ARRAYS) and not base._passesDataOn:
        cls._keepsArrays = not cls._hasUsersForward
    names = (*parametersOf(base), *base._parameterNames)
    cls._optionNames = tuple(name for name in names if name != "name" and not base._passesDataOn)
    cls._hasStockChecks = checksOf(cls) == checksOf(base) and not (cls._hasUsersForward or cls._takesIndices)
    if cls._ownForward is not None:
        cls._impliedPasses = passesOf(base)
    cls._hasPlainPass = cls._ownForward is not None and (base._impliesPasses() or cls._hasUsersForward)


def _isWrittenForTraces(cls: type[Module], base: type[Module]) -> bool:
    forward, inherited, *_ = (inspect.unwrap(vars(x)["forward"]) for x in cls.__mro__ if "forward" in vars(x))
    names = set(forward.__code__.co_names)
    named = [forward.__globals__.get(name) for name in names]
    for cell in forward.__closure__ or ():
        with contextlib.suppress(ValueError):  # An enclosed variable that is not set yet.
            named.append(cell.cell_contents)
    buildsOnOurs = inherited is base.forward and {"super", "forward"} <= names
    return buildsOnOurs or any(isinstance(item, Op | Interning) for item in named)


def _callsItsModule(method: Callable[..., Any]) -> bool:
    """Whether it has `self(x)` in it, as an older program's shorthand does. True if its source cannot be had."""
    try:
        return re.search(r"\bself(\.__call__|\.updateData)?\(", inspect.getsource(method)) is not None
    except OSError:
        return True


def _usersForward(forward: Callable[[Module, Any], Any]) -> Callable[[Module, Any], Any]:
    """Unlike ours, it may skip a child, hand a child's variable to an op, or return anything."""

    @functools.wraps(forward)
    def run(module: Module, data: Any) -> Any:
        trace = currentTrace.get()
        for _, inner in itertools.islice(module._walk(), 1, None) if trace.forBackward else ():
            learners = {id(var.data): var for var in inner.vars.values() if inner.train and not var.frozen}
            trace.weights |= learners
            trace.tape.learners += learners.values()
            trace.leavesGradients |= not inner.train
        result = forward(module, _asStandIns(data, trace))
        for item in arraysIn(result):
            if not isinstance(item, Array | GPUArray | np.ndarray):
                raise ModuleError(f"{module}: forward must return its output, an array or a list, got {item!r:.80}")
        result = _asStandIns(result, trace)
        if module.vars and module.train and trace.tape.learners:
            tellOfUnreadVariables(module, lambda: trace.variablesRead(arraysIn(result)))
        return result

    return run


def _asStandIns(data: Any, trace: Trace) -> Any:
    """A variable's own array keeps its gradient."""

    def standIn(array: Any) -> Any:
        if type(array) is Array and array.trace is trace:
            return array
        if id(array) in trace.weights:
            return trace.weight(array)
        return trace.input(array.read() if type(array) is Array else array)

    return mapArrays(standIn, data)


def isOpaque(module: Module) -> bool:
    """Whether its passes are other than those that its `forward` implies."""
    cls = type(module)
    return passesOf(cls) != cls._impliedPasses or not vars(module).keys().isdisjoint(PASSES)


def hasStockHalves(module: Module) -> bool:
    """Whether its `updateGrad` and `accGradParams` are those that its `forward` implies."""
    cls = type(module)
    return passesOf(cls)[2:4] == cls._impliedPasses[2:4] and vars(module).keys().isdisjoint(PASSES[2:4])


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
            got = f"a list of {len(grad)}" if isinstance(grad, list | tuple) else "one array"
            raise ModuleError(f"{net}: expected a list of {len(result)} gradients, got {got}")
        for item, part in zip(result, grad, strict=True):
            _seed(net, reverse, item, part)


def called(trace: Trace, module: Module, data: Any) -> Any:
    cls, state = type(module), module.__dict__
    if trace.weights and type(data) is not Array:  # The caller may be handing it a variable of its own.
        data = mapArrays(lambda array: _asStandIns(array, trace) if id(array) in trace.weights else array, data)
    if passesOf(cls) != cls._impliedPasses or not state.keys().isdisjoint(PASSES):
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
        data = _admitted(module, data, trace)
        state["_checkedForm"] = form if cls._hasStockChecks and given is not None else None
    elif not (isPending or module._passesDataOn):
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
        isFit = data.device is currentDevice() and (module._builtIn or module._passesDataOn)
    else:
        isFit = type(data) is np.ndarray and data.dtype == module.calctype and getattr(module, "modules", True)
    return (data.shape, data.dtype, type(data)) if isFit else None


def _admitted(module: Module, data: Any, trace: Trace) -> Any:
    owner, trace.owner = trace.owner, None  # Checks are no part of any `forward`.
    try:
        data = module._checkInput(data if isinstance(data, Array | GPUArray) else module._fromOutside(data))
    except ArrayError as error:
        raise ModuleError(f"{module}: {error}") from error
    finally:
        trace.owner = owner
    return data if module._passesDataOn else _entered(data, trace)


def _entered(data: Any, trace: Trace) -> Any:
    if isinstance(data, list):
        return [item if type(item) is Array else _entered(item, trace) for item in data]
    return data if type(data) is Array else trace.input(upload(data, data.dtype) if type(data) is np.ndarray else data)


def calledWhole(module: Module, data: Any, trace: Trace) -> Any:
    """It is a read: all that is pending runs first."""
    trace.modules.append(module)
    given = trace.valuesOf(data)
    if module.inplace and trace.owner is not None:  # Something else may yet need what it is given.
        given = mapArrays(lambda array: array.copy() if isinstance(array, GPUArray) else array, given)
    call = WholeCall(module, data, trace)
    nesting = isNested.set(True)
    try:
        outputs = mapArrays(trace.input, trace.runWhole(module, given))
    finally:
        isNested.reset(nesting)
    call.nesting = shapesOf(outputs)
    if trace.forBackward:
        results = tuple(array.slot for array in arraysIn(outputs))
        trace.tape.add(Record(None, call.operands, results, [module], call))
        trace.leavesGradients |= call.isForeign or not module.train
    call.free(module._unreadByBackward if trace.forBackward else module._transients)
    if trace.forBackward:
        call.states = [(inner, dict(vars(inner))) for _, inner in module._walk()]
    return outputs


class WholeCall:
    """A module's own `__call__` and `backward`, as one step."""

    def __init__(self, module: Module, data: Any, trace: Trace) -> None:
        self.module = module
        self.operands = tuple(x.slot if type(x) is Array and x.trace is trace else NOTHING for x in arraysIn(data))
        self.nesting: Any = None
        self.states: list[tuple[Module, dict[str, Any]]] = []  # As the call left them, in case another call follows.
        self._isSingle = len(self.operands) == 1 and not isinstance(data, list | tuple)
        isOurs = module._builtIn and not module._runsUsersCode and vars(module).keys().isdisjoint(PASSES)
        self.isForeign = not isOurs or module._children() is not None
        self._frees = trace.fuses and not (self.isForeign or id(module) in trace.watched or module._keepsArrays)
        self.needsUpdGrad = self.isForeign and any(self.operands)  # A user's `updateGrad` may do more than give it.
        # Another module may count on its backward pass, or on what that leaves.
        self.mustRun = not self._frees or any(not var.frozen for var in module.vars.values())

    def variables(self) -> Iterator[Variable]:
        """Those that its backward pass will write."""
        modules = [self.module] if self._frees else [module for _, module in self.module._walk()]
        return iter({var: None for module in modules if module.train for var in module.vars.values()})

    def backward(self, gradients: list[Any], updGrad: bool, learns: bool, scale: float, momentum: float) -> list[Any]:
        later = [(x, vars(x), state) for x, state in self.states if x._callNumber != state.get("_callNumber", 0)]
        for module, _, state in later:
            module.__dict__ = dict(state)
        try:
            return self._pull(gradients, updGrad, learns, scale, momentum)
        finally:
            for module, latest, state in later:  # What backward has assigned stays, as it would after one call.
                changes = {name: x for name, x in vars(module).items() if x is not state.get(name)}
                latest.update({name: x for name, x in changes.items() if name not in module._transients})
                module.__dict__ = latest

    def _pull(self, gradients: list[Any], updGrad: bool, learns: bool, scale: float, momentum: float) -> list[Any]:
        module, grad = self.module, renested(self.nesting, iter(gradients))
        if module.inplace:
            grad = mapArrays(lambda array: array.copy() if isinstance(array, GPUArray) else array, grad)
        if (learns, scale) == (True, 1):  # A user's method may have only the arguments that a Trainer gives.
            module.backward(grad, updGrad=updGrad, momentum=momentum)
        else:
            module.backward(grad, learns, updGrad, scale, momentum)
        result = module._inputGradient() if updGrad else None
        found = [] if not updGrad else [result] if self._isSingle else list(arraysIn(result))
        if updGrad and len(found) != len(self.operands):
            got = f"a list of {len(result)}" if isinstance(result, list | tuple) else "one array"
            raise ModuleError(f"{module}: expected a list of {len(self.operands)} gradients, got {got}")
        pin(found)
        self.free(module._transients)
        return found

    def free(self, names: tuple[str, ...]) -> None:
        for name in names if self._frees else ():
            vars(self.module).pop(name, None)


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
        self._inputs = mapArrays(lambda array: array.slot, inputs)
        self._outputs = [array.slot for array in arraysIn(outputs)]
        self._tape._guarded = []
        if module.inplace and not isRepeat and self.result._storage is not data._storage:
            self._substitute({id(self.result): data}, before=data)
            data.set(self.result)
            self.result = data
        self._shown = [("data", self.result)]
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
        slots = list(_flat(self._inputs))
        names = {module.vars.get(name): attribute for name, attribute in module._freshGradients.items()}
        shown = {slot: var for slot, var in self._tape.variables.items() if var in names}  # Learning or not.
        wanted = (*slots, *shown) if updGrad else ()
        reverse = Reverse(self._tape, wanted, learns and module._trainsVariables, scale, momentum)
        for slot, gradient in zip(self._outputs, arraysIn(grad), strict=True):
            reverse.seed(slot, gradient)
        reverse.run()
        for slot, var in shown.items():
            if (fresh := reverse.gradientOf(slot) if reverse.hasGradient(slot) else reverse.fresh.get(var)) is not None:
                setattr(module, names[var], asType(fresh, var.data.dtype).reshape(var.data.shape))
        if not updGrad or not any(reverse.hasGradient(x) or self._tape.specs[x][1].kind == "f" for x in slots):
            return None  # Indices have none.
        result = _mapped(reverse.gradientOf, self._inputs)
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


def _settingsOf(module: Module) -> list[Any]:
    state = vars(module)
    weights = [state.get(name, var.data) for name, var in module.vars.items()]
    return [*map(state.get, module._optionNames), *module.vars.values(), *weights]


def _isOther(new: Any, old: Any) -> bool:
    return new is not old and isinstance(new, GPUArray) and isinstance(old, GPUArray) and new.shape == old.shape


def renested(shapes: Any, items: Iterator[Any]) -> Any:
    """The items, in lists as these shapes are."""
    return [renested(shape, items) for shape in shapes] if isinstance(shapes, list) else next(items)


def _flat(slots: Any) -> Iterator[int]:
    yield from (slot for item in slots for slot in _flat(item)) if isinstance(slots, list) else [slots]


def _mapped(function: Any, slots: Any) -> Any:
    return [_mapped(function, item) for item in slots] if isinstance(slots, list) else function(slots)
