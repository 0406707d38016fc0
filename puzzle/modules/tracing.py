"""Following a net's Python on stand-ins, for its shapes and its ops. The net is left as it was."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np

from puzzle.core import settings
from puzzle.core.arguments import wholeNumber
from puzzle.core.array import Shape
from puzzle.core.nesting import Nest, leaves, mapArrays, mapLeaves, shapesOf
from puzzle.core.tolerance import tolerating
from puzzle.errors import ModuleError
from puzzle.modules.forwards import isOpaque
from puzzle.modules.passes import Everything, capture, intercepting
from puzzle.modules.sandbox import Sandbox
from puzzle.ops.op import Op, Spec
from puzzle.plan.trace import NO_SEQUEL, Array, Sequel, Trace

if TYPE_CHECKING:
    from puzzle.modules.module import Module

Shapes = dict[int, tuple[Any, Any]]  # Each module's input and output, by its id.

MOST_ZEROS = 1 << 22  # An input with more values is tried on a few samples instead.
FEW_SAMPLES = (2, 3, 4)


class UnknownShapeError(ModuleError):
    """A module has no rule for its output's shape, and does not run on its own."""


def checkedShapes(user: object, shape: Any) -> Nest[Shape]:
    """A tuple of sizes, or a list of such for several inputs."""
    if not isinstance(shape, list | tuple) or not shape:
        got = f"an array; pass its shape, {shape.shape}" if hasattr(shape, "shape") else f"{shape!r:.80}"
        raise ModuleError(f"{user}: expected a shape with its batch, like (1, 3, 32, 32), or a list of them; got {got}")
    if isinstance(shape[0], list | tuple):
        return [checkedShapes(user, item) for item in shape]
    return tuple(wholeNumber(user, "each size in a shape", size) for size in shape)


def dryRun(net: Module, shape: Nest[Shape], opens: bool = True) -> tuple[Any, DryTrace]:
    """The output's shapes, and the trace that gives them. Unless it `opens` the parts, it asks them for theirs."""
    trace = DryTrace(net, forBackward=True)
    trace.watched = set() if opens else Everything(opened=net)
    with untouched(net):
        return shapesOf(capture(net, trace.inputsOf(shape, net.calctype), trace)), trace


def partsIn(net: Module) -> Iterator[tuple[str, Module]]:
    """The net and all that it runs, with their paths: parents first, and children in running order."""
    pending, seen = [("", net)], set()
    while pending:
        path, module = pending.pop()
        if id(module) in seen:  # The parts of a Model may share it.
            continue
        seen.add(id(module))
        yield path, module
        pending += [(f"{path}.{name}" if path else name, child) for name, child in reversed(module._parts())]


@contextlib.contextmanager
def untouched(net: Module) -> Iterator[None]:
    """In the block its modules are silent, in eval mode, and on copies of their attributes."""
    modules = [module for _, module in partsIn(net)]
    originals, showsWarnings = [vars(module) for module in modules], settings.showWarnings
    try:
        settings.showWarnings = False
        for module, original in zip(modules, originals, strict=True):
            forgotten = dict.fromkeys((*module._transients, "_inShapes", "_outShapes"))
            module.__dict__ = original | forgotten | {"train": False}
        # In eval mode ours write to none of their arrays, so those need no backup.
        with Sandbox([x for x in modules if x._hasUsersPass() and not x._builtIn], shared=modules):
            yield
    finally:
        settings.showWarnings = showsWarnings
        for module, original in zip(modules, originals, strict=True):
            module.__dict__ = original


class DryTrace(Trace):
    """It is never run. Unless `watched` is changed, each call of a module comes to `outputOf`, with no type checked."""

    isDry = True

    def __init__(self, net: Module, forBackward: bool = False) -> None:
        super().__init__(forBackward)
        self.watched, self.wasRead = Everything(), False
        self.paths = {id(module): path for path, module in partsIn(net)}
        self.failure: tuple[Module, Exception] | None = None  # As it was before the containers restated it.

    def inputsOf(self, shapes: Any, dtype: Any) -> Any:
        if len(shapes) and isinstance(shapes[0], list | tuple):
            return [self.inputsOf(shape, dtype) for shape in shapes]
        return Array(self, Spec(tuple(map(int, shapes)), np.dtype(dtype)))

    def input(self, array: Any, isTracked: bool = False) -> Array:
        return array if type(array) is Array else Array(self, Spec(array.shape, array.dtype), array)

    def valuesOf(self, data: Any) -> Any:
        return data

    def run(self, sequel: Sequel = NO_SEQUEL) -> NoReturn:
        self.wasRead = True
        raise ModuleError(f"{self.owner}: its forward reads values, so its shapes are known only by running it")

    def runWhole(self, module: Module, data: Any) -> Any:
        outer, self.owner = self.owner, module
        try:
            data = mapArrays(self.input, data)
            if isinstance(data, list) and module._builtIn and not module._takesLists:
                raise ModuleError(f"{module}: expected one array, got a list of {len(data)}")
            return self.outputOf(module, data)
        except Exception as error:
            self.failure = self.failure or (module, error)
            raise
        finally:
            self.owner = outer

    def outputOf(self, module: Module, data: Any) -> Any:
        return self.inputsOf(module.dataShapeFrom(shapesOf(data)), module.calctype)


class Call(NamedTuple):
    """Of a module or an op, with nests of stand-ins. `steps` are the calls that it made; None if they are unknown."""

    callee: Module | Op
    given: Any
    output: Any
    steps: list[Call] | None = None

    def withInner(self) -> Iterator[Call]:
        yield self
        for step in self.steps or ():
            yield from step.withInner()


class ShapeTrace(DryTrace):
    """A layer has a rule for its shape. A user's module may have a rule or a `forward`, and else runs on zeros."""

    def __init__(self, net: Module) -> None:
        super().__init__(net)
        self.shapes = Shapes()
        self.steps: list[Call] = []  # Of the module that is running; in the end, the call of the net.

    def calls(self) -> list[Call]:
        return [call for step in self.steps for call in step.withInner()]

    def apply(self, op: Op, operands: Sequence[Any]) -> Any:
        self.steps.append(Call(op, list(operands), result := super().apply(op, operands)))
        return result

    def outputOf(self, module: Module, data: Any) -> Any:
        module._inShapes = shape = shapesOf(data)
        if not module._modulesRead():
            module.checkDataShape(shape)
        if module._hasUsersPass():
            call = self._usersCall(module, data)
        elif module._parts():
            call = self._followed(module, data)
        else:
            call = Call(module, data, super().outputOf(module, data))
        self.steps.append(call)
        self.shapes[id(module)] = shape, shapesOf(call.output)
        return call.output

    def _followed(self, module: Module, data: Any) -> Call:
        outer, self.steps = self.steps, []
        try:
            return Call(module, data, type(module)._ownForward(module, data), self.steps)
        finally:
            self.steps = outer

    def _usersCall(self, module: Module, data: Any) -> Call:
        if module._hasUsersForward and not isOpaque(module):
            with tolerating() as caught:
                return self._followed(module, data)
            if module._isModel and not self.wasRead and isinstance(caught[0], ModuleError):
                raise caught[0]  # The shape is wrong, and zeros would only fail in the same way.
            self.failure, self.wasRead = None, False
        return Call(module, data, self._usersOutput(module, data))

    def _usersOutput(self, module: Module, data: Any) -> Any:
        # The rule of a base class knows nothing of a subclass's pass.
        passes = {"dataShapeFrom", "updateData", "__call__", "_ownForward"}
        definer = next(vars(cls) for cls in type(module).__mro__ if vars(cls).keys() & passes)
        if "dataShapeFrom" in definer and not module._isModel:  # A Model's rule is this very trace.
            with tolerating():
                return self._outputByRule(module, shapesOf(data))
        self.shapes |= _shapesByRunning(module, shapesOf(data))
        return self.inputsOf(self.shapes[id(module)][1], module.calctype)

    def _outputByRule(self, module: Module, shape: Nest[Shape]) -> Any:
        def note(part: Module, rule: Callable[[Any], Any], given: Any) -> Any:
            part._inShapes = given
            self.shapes[id(part)] = given, shapesOf(self.inputsOf(rule(given), part.calctype))
            return self.shapes[id(part)][1]

        with intercepting([part for _, part in partsIn(module)], "dataShapeFrom", note):
            result = module.dataShapeFrom(shape)
        if any(id(child) not in self.shapes for _, child in module._parts()):
            raise UnknownShapeError(f"{module}: its rule does not tell the shapes of its children")
        return self.inputsOf(result, module.calctype)


def shapeTraceOf(net: Module, shape: Nest[Shape]) -> ShapeTrace:
    """A module that the data never reaches has no entry in its `shapes`."""
    trace = ShapeTrace(net)
    with untouched(net), tolerating() as caught:
        capture(net, trace.inputsOf(shape, net.calctype), trace)
        return trace
    module, error = trace.failure or (net, caught[0])
    if isinstance(error, UnknownShapeError):  # It may read the modules before it, and they have not run.
        with contextlib.suppress(UnknownShapeError):
            trace.shapes = _shapesByRunning(net, shape)
            return trace
    if isinstance(error, ModuleError) and (path := trace.paths.get(id(module))):
        raise type(error)(f"at {path}, {error}") from error
    raise error


def _shapesByRunning(module: Module, shape: Nest[Shape]) -> Shapes:
    """For a large batch, sizes that grow in step over a few small ones are taken to go on so."""

    def runWith(count: int) -> Shapes:
        return _runOnZeros(module, mapLeaves(lambda sizes: (count, *sizes[1:]), shape))

    batch, *others = {sizes[0] if sizes else 0 for sizes in leaves(shape)}
    if sum(map(math.prod, leaves(shape))) > MOST_ZEROS and not others and batch > sum(FEW_SAMPLES):
        with contextlib.suppress(ValueError, KeyError, TypeError):  # The first axis is more than a batch.
            runs = list(map(runWith, FEW_SAMPLES))
            return {key: _continued([run[key] for run in runs], batch - FEW_SAMPLES[0]) for key in runs[0]}
    return _runOnZeros(module, shape)


def _runOnZeros(module: Module, shape: Nest[Shape]) -> Shapes:
    errors: list[Exception] = []
    for dtype in (module.calctype, np.int32):  # The input may be indices.
        with untouched(module), np.errstate(all="ignore"), tolerating() as caught:
            Trace().runWhole(module, mapLeaves(functools.partial(np.zeros, dtype=dtype), shape))
            return {id(x): (x._inShapes, x._outShapes) for _, x in partsIn(module) if x._outShapes is not None}
        errors += caught
    raise UnknownShapeError(
        f"{module}: the shape of its output is unknown, since no dataShapeFrom gives it, and running it on zeros of "
        f"shape {shape} raised {type(errors[0]).__name__}: {errors[0]}"
    ) from errors[0]


def _continued(series: list[Any], steps: int) -> Any:
    """The term so many steps after the first of three, of sizes or of shapes."""
    if isinstance(series[0], list | tuple):
        return type(series[0])(_continued(list(items), steps) for items in zip(*series, strict=True))
    first, second, third = series
    if not 0 <= second - first == third - second:
        raise ValueError("the sizes do not grow evenly")
    return first + steps * (second - first)
