"""Timing each step of the plan by which a handler would run a net."""

import statistics
from collections.abc import Callable
from typing import Any

import numpy as np

from puzzle.core.arguments import wholeNumber
from puzzle.core.array import GPUArray, allocate, numbersIn, to_gpu
from puzzle.core.devices import CPU, currentDevice
from puzzle.core.nesting import arraysIn, mapArrays, shapesOf
from puzzle.errors import PuzzleError
from puzzle.inspect.profiling.arithmetic import operationsOf
from puzzle.inspect.profiling.report import LayerProfile, Profile
from puzzle.kernels.dispatch import backendOf, tunedPathIsOn
from puzzle.kernels.layout import emptyLike
from puzzle.modules import Activation, Module
from puzzle.modules.conv import ConvND, FilterBank
from puzzle.modules.passes import backwardThrough, capture
from puzzle.modules.sandbox import Sandbox
from puzzle.ops.conv import Conv
from puzzle.ops.op import Op
from puzzle.plan.reverse import Record
from puzzle.plan.trace import Trace


def profile(net: Module, data: Any, *, train: bool = True, fuse: bool = True, rounds: int = 5) -> Profile:
    """Time each layer's passes on one batch, and return a `Profile`, which prints as a table.

    `data` is a batch, or its shape as a tuple, for random numbers; or a list of those. The net runs in train mode,
    or without `train` in eval mode and forward only. With `fuse`, layers that a handler runs as one share a row.
    Times are medians of `rounds` passes, after one that is not timed. The net and the random generators are left as
    they were.
    """
    if not isinstance(net, Module):
        raise PuzzleError(f"profile: expected a module, got {type(net).__name__}")
    rounds = wholeNumber("profile", "rounds", rounds, error=PuzzleError)
    net.getVarTable()  # Refuses a faulty net.
    paths, data = {id(module): path for path, module in net._walk()}, _batchOf(data, net)
    with Sandbox(module for _, module in net._walk()):
        net.trainMode() if train else net.evalMode()
        rows: dict[Any, Stopwatch] = {}
        for _ in range(rounds + 1):
            trace = TimedTrace(train, fuse, rows)
            result = trace.capture(net, data)
            output = trace.valuesOf(result)
            if train:
                backwardThrough(net, trace, result, mapArrays(_gradientFor, output), 0.0, trace.timeBackward)
            net.reset()
        watches = rows.values() or [Stopwatch([net], None, output)]
        return Profile(tuple(watch.row(paths.get(id(watch.modules[0]), "")) for watch in watches))


class Stopwatch:
    """The times of one step of the plan, which stands for these modules."""

    def __init__(self, modules: list[Module], op: Op | None, result: Any) -> None:
        self.modules, self._op = modules, op
        self.describe(result)
        self.seconds: tuple[list[float], list[float]] = [], []
        self.updGrad = False

    def describe(self, result: Any) -> None:
        self._shape = shapesOf(result)
        self._bytes = 0 if self.modules[0].movesData else sum(array.nbytes for array in arraysIn(result))

    def row(self, path: str) -> LayerProfile:
        first = self.modules[0]
        forward, backward = (statistics.median(times[1:] or [0.0]) for times in self.seconds)
        operations = operationsOf(first, self.updGrad)
        return LayerProfile(
            path or str(first.name or ""),
            "+".join(str(x.activation) if isinstance(x, Activation) else type(x).__name__ for x in self.modules),
            self._shape,
            _algorithmOf(first, self._op, bool(backward)),
            *(forward, backward, operations[0], operations[1] if backward else 0, self._bytes),
            sum(int(module.paramSize()) for module in self.modules),
        )


class TimedTrace(Trace):
    """It adds each step's time to the row of its module. Without `fuse`, every layer runs as a whole."""

    def __init__(self, train: bool, fuse: bool, rows: dict[Any, Stopwatch]) -> None:
        super().__init__(train, fuse)
        self._rows = rows
        self._timed: set[tuple[int, bool]] = set()
        self._places: dict[int, int] = {}

    def capture(self, net: Module, data: Any) -> Any:
        self._members = {id(module) for _, module in net._walk()}
        if not self.fuses:
            self.watched.update(id(module) for _, module in net._walk() if not module._isContainer)
        return capture(net, mapArrays(lambda array: array.copy(), data), self, opens=True)

    def runWhole(self, module: Module, data: Any) -> Any:
        return self._time([module], None, lambda: Trace.runWhole(self, module, data))

    def timeBackward(self, record: Record, work: Callable[[], None]) -> None:
        self._time(record.owners, record.op, work, isBackward=True)
        self._rows[self._keyOf(record.owners[0])].updGrad |= record.operands[0] in self.tape.tracked

    def _forward(self, record: Record, operands: list[Any]) -> Any:
        results = self._time(record.owners, record.op, lambda: Trace._forward(self, record, operands))
        self._rows[self._keyOf(record.owners[0])].describe(results if record.givesList else results[0])
        return results

    def _keyOf(self, module: Module) -> int:
        """One that a `forward` makes anew at each pass is known by its place among those."""
        return id(module) if id(module) in self._members else self._places.setdefault(id(module), len(self._places))

    def _time(self, modules: list[Module], op: Op | None, work: Callable[[], Any], isBackward: bool = False) -> Any:
        """A layer may apply several ops, whose times add up."""
        results, key = [], self._keyOf(modules[0])
        seconds = currentDevice()._seconds(lambda: results.append(work()))
        if key not in self._rows:
            self._rows[key] = Stopwatch(modules, op, results[0])
        times = self._rows[key].seconds[isBackward]
        times.append(seconds + (times.pop() if (key, isBackward) in self._timed else 0))
        self._timed.add((key, isBackward))
        return results[0]


def _batchOf(data: Any, net: Module) -> Any:
    if isinstance(data, tuple) and all(isinstance(size, int | np.integer) for size in data):
        shape = [wholeNumber("profile", "each size in a shape", size, error=PuzzleError) for size in data]
        return to_gpu(np.random.default_rng(0).standard_normal(shape).astype(net.calctype))
    if isinstance(data, list | tuple) and all(map(_isInput, data)):
        return [_batchOf(item, net) for item in data]
    return data if isinstance(data, GPUArray) else numbersIn("profile", data, PuzzleError)


def _isInput(item: Any) -> bool:
    """A shape, an array or a list of such, rather than a row of numbers."""
    if isinstance(item, list):
        return all(map(_isInput, item))
    return isinstance(item, tuple) or (hasattr(item, "shape") and not isinstance(item, np.generic))


def _gradientFor(result: Any) -> GPUArray:
    gradient = emptyLike(result, result.dtype) if isinstance(result, GPUArray) else allocate(result.shape, result.dtype)
    return gradient.fill(1 / max(1, result.size))


def _algorithmOf(layer: Module, op: Op | None, backward: bool) -> str:
    if not isinstance(layer, FilterBank):
        return ""
    if layer.calctype == np.float64 or not tunedPathIsOn():
        return "portable"
    if currentDevice() is not CPU:
        return "cuDNN"
    isPlain, conv = isinstance(layer, ConvND), layer._convolution()
    shape = conv.imagesShape(layer._inShapes if isPlain else layer.dataShapeFrom(layer._inShapes))
    problem = shape, len(layer.W), (op.fused if isinstance(op, Conv) else conv).planar
    passes = [(layer.fwdAlgo, not isPlain), (layer.bwdFilterAlgo, True)][: 1 + backward]
    return ", ".join(dict.fromkeys(str(backendOf(CPU).algorithmName(*problem, *x)) for x in passes))
