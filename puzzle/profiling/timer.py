"""Timing each stage of a net as a handler would run it."""

import statistics
from collections.abc import Callable
from typing import Any

import numpy as np

from puzzle.arguments import wholeNumber
from puzzle.device.array import GPUArray, allocate, numbersIn, to_gpu
from puzzle.device.devices import CPU, currentDevice
from puzzle.errors import PuzzleError
from puzzle.gradient_check.sandbox import Sandbox
from puzzle.handlers.schedule import Schedule
from puzzle.handlers.stages import ConvStage, ForkStage, Stage
from puzzle.kernels.dispatch import tunedPathIsOn, tunedVersion
from puzzle.kernels.layout import emptyLike
from puzzle.modules import Activation, Module
from puzzle.modules.conv import ConvND, FilterBank
from puzzle.nesting import arraysIn, mapArrays, shapesOf
from puzzle.profiling.arithmetic import operationsOf
from puzzle.profiling.report import LayerProfile, Profile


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
        schedule = Schedule(net, opens=True, forBackward=train, fuses=fuse)
        stages = [stage for stage in schedule.stages if not isinstance(stage, ForkStage)]
        watches = [Stopwatch(stage) for stage in stages or schedule.stages]
        for stage in () if fuse else stages:  # As in a handler, every module then keeps its arrays.
            stage.frees = stage.freshGradient = False
        for _ in range(rounds + 1):
            result = schedule.forward(mapArrays(lambda array: array.copy(), data))
            if train:
                schedule.backward(mapArrays(_gradientFor, result), momentum=0.0)
            net.reset()
        return Profile(tuple(watch.row(paths[id(watch.stage.module)]) for watch in watches))


class Stopwatch:
    """Takes the place of a stage's two passes."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self._passes = stage.forward, stage.backward
        self._seconds: tuple[list[float], list[float]] = [], []
        self._updGrad = False
        vars(stage).update(forward=self._forward, backward=self._backward)

    def row(self, path: str) -> LayerProfile:
        modules = [place.module for place in self.stage.places]
        forward, backward = (statistics.median(times[1:] or [0.0]) for times in self._seconds)
        operations = operationsOf(modules[0], self._updGrad)
        return LayerProfile(
            path or str(modules[0].name or ""),
            "+".join(str(x.activation) if isinstance(x, Activation) else type(x).__name__ for x in modules),
            self._shape,
            _algorithmOf(self.stage, bool(backward)),
            *(forward, backward, operations[0], operations[1] if backward else 0, self._bytes),
            sum(int(module.paramSize()) for module in modules),
        )

    def _forward(self, data: Any) -> Any:
        result = _timed(lambda: self._passes[0](data), self._seconds[0])
        self._shape = shapesOf(result)
        self._bytes = 0 if self.stage.module.movesData else sum(array.nbytes for array in arraysIn(result))
        return result

    def _backward(self, grad: Any, updGrad: bool, *options: Any) -> Any:
        self._updGrad = updGrad
        return _timed(lambda: self._passes[1](grad, updGrad, *options), self._seconds[1])


def _timed(work: Callable[[], Any], times: list[float]) -> Any:
    results = []
    times.append(currentDevice()._seconds(lambda: results.append(work())))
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


def _algorithmOf(stage: Stage, backward: bool) -> str:
    layer = stage.module
    if not isinstance(layer, FilterBank):
        return ""
    if layer.calctype == np.float64 or not tunedPathIsOn():
        return "portable"
    if currentDevice() is not CPU:
        return "cuDNN"
    isPlain, conv = isinstance(layer, ConvND), layer._convolution()
    shape = conv.imagesShape(layer._inShapes if isPlain else layer.dataShapeFrom(layer._inShapes))
    problem = shape, len(layer.W), stage.conv if isinstance(stage, ConvStage) else conv.planar
    passes = [(layer.fwdAlgo, not isPlain), (layer.bwdFilterAlgo, True)][: 1 + backward]
    return ", ".join(dict.fromkeys(str(tunedVersion("cpu", "conv", "algorithmName")(*problem, *x)) for x in passes))
