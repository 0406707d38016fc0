"""Timing each step of the plan by which a handler would run a net."""

import collections
import statistics
from collections.abc import Callable
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np

from puzzle.core.arguments import wholeNumber
from puzzle.core.array import GPUArray, allocate, numbersIn, to_gpu
from puzzle.core.devices import CPU, currentDevice
from puzzle.core.nesting import arraysIn, mapArrays, shapesOf
from puzzle.core.tables import table
from puzzle.core.tolerance import tolerating
from puzzle.errors import PuzzleError
from puzzle.kernels.dispatch import backendOf, tunedPathIsOn
from puzzle.kernels.layout import emptyLike
from puzzle.modules import Module
from puzzle.modules.conv import ConvND, FilterBank
from puzzle.modules.passes import backwardThrough, capture
from puzzle.modules.sandbox import Sandbox
from puzzle.modules.tracing import untouched
from puzzle.ops.conv import Conv
from puzzle.ops.op import Op
from puzzle.plan.reverse import Record
from puzzle.plan.trace import Trace

TEXT_HEADINGS = ("Layer", "Kind", "Output", "Algorithm")
NUMBER_HEADINGS = ("Forward ms", "GFLOPS", "Backward ms", "GFLOPS", "Output MB", "Weights MB")


@dataclass(frozen=True)
class LayerProfile:
    """One layer, or several that run as one. Operations are those of its matrix products, done the direct way."""

    name: str
    kind: str
    shape: Any
    algorithm: str
    forwardSeconds: float
    backwardSeconds: float
    forwardOperations: int
    backwardOperations: int
    outputBytes: int
    weightBytes: int


@dataclass(frozen=True)
class Profile:
    """What `profile` found. Print it for the table; `layers` has the rows, in the order in which they run."""

    layers: tuple[LayerProfile, ...]

    @property
    def seconds(self) -> float:
        return sum(layer.forwardSeconds + layer.backwardSeconds for layer in self.layers)

    @property
    def operations(self) -> int:
        return sum(layer.forwardOperations + layer.backwardOperations for layer in self.layers)

    def __repr__(self) -> str:
        columns = list(zip(*map(astuple, self.layers), strict=True))[len(TEXT_HEADINGS) :]
        total = LayerProfile("Total", "", "", "", *map(sum, columns))
        return table(TEXT_HEADINGS + NUMBER_HEADINGS, map(_cells, self.layers), [_cells(total)], len(TEXT_HEADINGS))


def profile(net: Module, data: Any, *, train: bool = True, fuse: bool = True, rounds: int = 5) -> Profile:
    """Time each layer's passes on one batch, and return a `Profile`, which prints as a table.

    `data` is a batch, or its shape as a tuple; or a list of those. A shape is filled with random numbers, or with ones
    where the net wants indices, lengths or a mask. The net runs in train mode, or without `train` in eval mode and
    forward only. With `fuse`, layers that a handler runs as one share a row. Times are medians of `rounds` passes,
    after one that is not timed. The net and the random generators are left as they were.
    """
    if not isinstance(net, Module):
        raise PuzzleError(f"profile: expected a module, got {type(net).__name__}")
    rounds = wholeNumber("profile", "rounds", rounds, error=PuzzleError)
    net.getVarTable()  # Refuses a faulty net.
    batch = _batchOf(data, net, _randomFloats)
    try:
        return _measured(net, batch, train, fuse, rounds)
    except PuzzleError:
        if (withIndices := _withIndices(net, batch, _batchOf(data, net, _ones))) is None:
            raise
    return _measured(net, withIndices, train, fuse, rounds)


def _measured(net: Module, data: Any, train: bool, fuse: bool, rounds: int) -> Profile:
    modules = [module for _, module in net._walk()]
    paths = {id(module): path for path, module in net._walk()}
    rows: dict[int, list[Timing]] = collections.defaultdict(list)
    with Sandbox(modules):
        net.trainMode() if train else net.evalMode()
        for _ in range(rounds + 1):
            trace = TimedTrace(train, fuse)
            trace.watched.update(id(module) for module in modules if not (fuse or module._isContainer))
            result = capture(net, mapArrays(lambda array: array.copy(), data), trace, opens=True)
            output = trace.valuesOf(result)
            if train:
                backwardThrough(net, trace, result, mapArrays(_gradientFor, output), 0.0, trace.timeBackward)
            net.reset()
            calls = collections.Counter(map(id, trace.modules))
            for place, (key, timing) in enumerate(trace.timings.items()):
                timing.calls = calls[key]
                rows[key if key in paths else place].append(timing)  # A `forward` may make a module at each pass.
        if not rows:  # The net only hands arrays on.
            rows[id(net)].append(Timing([net], None).describing(output))
        return Profile(tuple(_row(paths.get(key, ""), timings) for key, timings in rows.items()))


@dataclass
class Timing:
    """Of one pass through a layer, or through the `modules` that run as one `op`. A layer's several ops add up."""

    modules: list[Module]
    op: Op | None
    shape: Any = None
    outputBytes: int = 0
    forward: float = 0.0
    backward: float = 0.0
    updGrad: bool = False
    calls: int = 1

    def describing(self, result: Any) -> "Timing":
        self.shape = shapesOf(result)
        self.outputBytes = 0 if self.modules[0].movesData else sum(array.nbytes for array in arraysIn(result))
        return self


class TimedTrace(Trace):
    def __init__(self, train: bool, fuse: bool) -> None:
        super().__init__(train, fuse)
        self.timings: dict[int, Timing] = {}  # By the id of the first module.

    def runWhole(self, module: Module, data: Any) -> Any:
        result, seconds = _timed(super().runWhole, module, data)
        self.timings.setdefault(id(module), Timing([module], None)).describing(result).forward += seconds
        return result

    def timeBackward(self, record: Record, work: Callable[[], None]) -> None:
        timing = self.timings[id(record.owners[0])]
        timing.backward += _timed(work)[1]
        timing.updGrad |= record.operands[0] in self.tape.tracked

    def _forward(self, record: Record, operands: list[Any]) -> Any:
        results, seconds = _timed(super()._forward, record, operands)
        timing = self.timings.setdefault(id(record.owners[0]), Timing(record.owners, record.op))
        timing.describing(results if record.givesList else results[0]).forward += seconds
        return results


def _timed(work: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    results = []
    seconds = currentDevice()._seconds(lambda: results.append(work(*arguments)))
    return results[0], seconds


def _row(path: str, timings: list[Timing]) -> LayerProfile:
    last, first = timings[-1], timings[-1].modules[0]
    forward = statistics.median([timing.forward for timing in timings[1:]] or [0.0])
    backward = statistics.median([timing.backward for timing in timings[1:]] or [0.0])
    modules = list({id(module): module for module in last.modules}.values())  # One may have several of the fused ops.
    counted = modules if last.op else [inner for _, inner in first._walk()]  # Else its children have their own rows.
    operations = [last.calls * count for count in _operationsOf(counted, last.updGrad)]
    return LayerProfile(
        path or str(first.name or ""),
        "+".join(_kindOf(x, isFused=len(modules) > 1) for x in modules),
        last.shape,
        _algorithmOf(first, last.op, bool(backward)),
        *(forward, backward, operations[0], operations[1] if backward else 0, last.outputBytes),
        sum(var.data.nbytes for var in {var for module in counted for var in module.vars.values()}),
    )


def _kindOf(module: Module, isFused: bool) -> str:
    """All of a Model's own arithmetic that fuses with layers is its `+`."""
    return "Add" if module._isModel and isFused else module._kind()


def _operationsOf(modules: list[Module], updGrad: bool) -> tuple[int, int]:
    """Forward and backward, on their last input. A multiply-add counts as two."""
    forward = backward = 0
    for inner in modules:
        if inner._inShapes is not None:
            withInput, withState, betweenArrays = (2 * count for count in inner._multiplyAdds(inner._inShapes))
            learns = any(not var.frozen for var in inner.vars.values())
            forward += withInput + withState + betweenArrays
            backward += withInput * (learns + (updGrad or inner is not modules[0]))
            backward += withState * (learns + 1) + 2 * betweenArrays
    return forward, backward


def _cells(layer: LayerProfile) -> tuple[str, ...]:
    def timing(seconds: float, operations: int) -> tuple[str, str]:
        return (
            f"{1e3 * seconds:,.2f}" if seconds else "",
            f"{operations / seconds / 1e9:,.0f}" if operations and seconds else "",
        )

    return (
        *(" ".join(layer.name.split()), layer.kind, str(layer.shape), layer.algorithm),
        *timing(layer.forwardSeconds, layer.forwardOperations),
        *timing(layer.backwardSeconds, layer.backwardOperations),
        *(f"{count / 1e6:,.2f}" if count else "" for count in (layer.outputBytes, layer.weightBytes)),
    )


def _batchOf(data: Any, net: Module, fill: Callable[[list[int], Module], Any]) -> Any:
    if isinstance(data, tuple) and all(isinstance(size, int | np.integer) for size in data):
        return fill([wholeNumber("profile", "each size in a shape", size, error=PuzzleError) for size in data], net)
    if isinstance(data, list | tuple) and all(map(_isInput, data)):
        return [_batchOf(item, net, fill) for item in data]
    return data if isinstance(data, GPUArray) else numbersIn("profile", data, PuzzleError)


def _randomFloats(shape: list[int], net: Module) -> GPUArray:
    return to_gpu(np.random.default_rng(0).standard_normal(shape).astype(net.calctype))


def _ones(shape: list[int], net: Module) -> np.ndarray:
    """On the host, so that a layer that wants floats takes them too."""
    return np.ones(shape, np.int32)


def _withIndices(net: Module, floats: Any, integers: Any) -> Any:
    """The integers for the inputs that need them, and the floats for the rest. None if that does not help."""
    chosen = list(arraysIn(integers))

    def nested(arrays: list[Any]) -> Any:
        items = iter(arrays)
        return mapArrays(lambda _: next(items).copy(), floats)

    def runs(arrays: list[Any]) -> bool:
        with untouched(net), tolerating() as caught:
            Trace().runWhole(net, nested(arrays))
        return not caught

    if not runs(chosen):
        return None
    for place, array in enumerate(arraysIn(floats)):
        if runs(tried := [*chosen[:place], array, *chosen[place + 1 :]]):
            chosen = tried
    return nested(chosen)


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
    isPlain = isinstance(layer, ConvND)
    shape, conv = layer._problem(layer._inShapes if isPlain else layer.dataShapeFrom(layer._inShapes))
    problem = conv.imagesShape(shape), len(layer.W), (op.fused if isinstance(op, Conv) else conv).planar
    passes = [(layer.fwdAlgo, not isPlain), (layer.bwdFilterAlgo, True)][: 1 + backward]
    return ", ".join(dict.fromkeys(str(backendOf(CPU).algorithmName(*problem, *x)) for x in passes))
