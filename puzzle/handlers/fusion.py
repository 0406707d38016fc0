"""How handlers run a net: built-in neighbours fused, and arrays freed as soon as nothing needs them.

Only our own classes take part, and only as they came: a subclass, or a module with a method replaced,
runs as it is and keeps its arrays. So does a module that a Glue or a MaxUnpool2D looks at.
"""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeGuard

from puzzle.containers import Container, Sequential
from puzzle.device.array import GPUArray
from puzzle.kernels.conv import POOL_WINDOW, conv2d, conv2dBackward
from puzzle.modules import Activation, Conv2D, Glue, Linear, MaxPool2D, Module, relu
from puzzle.modules.activation import reluBackward
from puzzle.nesting import pin, unpinned

METHODS = ("__call__", "updateData", "updateGrad", "accGradParams", "backward", "checkDataShape", "checkGradShape")
methodsOf = operator.attrgetter(*METHODS)
STOCK_METHODS = {cls: methodsOf(cls) for cls in (Activation, Conv2D, Linear, MaxPool2D, Sequential)}


class Place(NamedTuple):
    """A module, and the position that it has in each container on the way to it, innermost first."""

    module: Module
    trail: tuple[tuple[Sequential, int], ...]
    isOurs: bool  # Whether it may be fused, and its arrays freed.


class Stage:
    """One module, or the first of several that run as one."""

    def __init__(self, places: list[Place]) -> None:
        self.places = places
        self.module: Any = places[0].module
        self.frees = places[0].isOurs

    def forward(self, data: Any) -> Any:
        result = self.module(data)
        if self.frees:
            _drop(self.module, self.module._unreadByBackward)
        return result

    def backward(self, grad: Any, updGrad: bool, momentum: float) -> Any:
        self.module.backward(grad, updGrad=updGrad, momentum=momentum)
        return self.module._inputGradient() if updGrad else None

    def free(self) -> None:
        """Drop the pass's arrays, but for what lets batch norm undo a step that fails later."""
        for place in self.places if self.frees else ():
            _drop(place.module, tuple(name for name in place.module._transients if name != "_earlierStatistics"))

    def failure(self, error: Exception) -> Exception:
        for container, index in self.places[0].trail:
            error = container._failure(index, container.graph[index], error)
        return error


class ConvStage(Stage):
    """Conv2D with a ReLU, a 2x2 max pooling, or both in either order: the two commute."""

    def __init__(self, places: list[Place]) -> None:
        super().__init__(places)
        self.pools = [place.module for place in places if type(place.module) is MaxPool2D]
        rectifies = len(places) - len(self.pools) > 1
        self.conv = dataclasses.replace(self.module._convolution().planar, relu=rectifies, pool=bool(self.pools))
        self.input: Any = None
        self.trace: GPUArray | None = None

    def forward(self, data: Any) -> GPUArray:
        layer = self.module
        self.input = layer._admit(data)
        for pool in self.pools:
            pool.checkDataShape(layer.dataShapeFrom(self.input.shape))
        super().free()
        result, self.trace = conv2d(self.input, layer.W, layer.b, self.conv, layer.fwdAlgo)
        self.traceVersion = None if self.trace is None else self.trace.version
        return result

    def backward(self, grad: Any, updGrad: bool, momentum: float) -> GPUArray | None:
        layer = self.module
        if self.trace is not None:
            self.places[-1].module._checkIntact(self.trace, self.traceVersion)
        operands = self.input, layer.W, layer._onDevice(grad), self.conv
        dw, db = (layer._gradientOf(name) if layer.train else None for name in ("W", "b"))
        together = updGrad and layer.bwdDataAlgo == layer.bwdFilterAlgo
        dx = conv2dBackward(
            *operands, layer.bwdFilterAlgo, trace=self.trace, wantInput=together, dw=dw, dbias=db, momentum=momentum
        )
        return conv2dBackward(*operands, layer.bwdDataAlgo, trace=self.trace) if updGrad and not together else dx

    def free(self) -> None:
        self.input = self.trace = None


class LinearStage(Stage):
    """Linear with a ReLU."""

    def forward(self, data: Any) -> Any:
        layer = self.module
        data = layer._admit(data)
        self.output: Any = layer._project(data, relu=True)
        self.outputVersion = self.output.version
        super().free()
        layer.inData, layer._outShapes = data, self.output.shape
        return self.output

    def backward(self, grad: Any, updGrad: bool, momentum: float) -> Any:
        self.places[-1].module._checkIntact(self.output, self.outputVersion)
        return super().backward(reluBackward(self.module._admitGradient(grad), self.output), updGrad, momentum)

    def free(self) -> None:
        self.output = None
        super().free()


class Schedule:
    """The stages of a net. It stands for the net as it is now, and must be made again after a change."""

    def __init__(self, net: Module, fuse: bool) -> None:
        self._net = net
        self._containers: list[Module] = []
        watched = (inner for _, module in net._walk() for other in module._watches() for _, inner in other._walk())
        self._watched = set(map(id, watched))
        if fuse and self._isOpenable(net):
            net._checkChildren()
            self._stages = list(_group(list(self._flatten(net, ()))))
        else:
            self._stages = [Stage([Place(net, (), isOurs=False)])]

    def forward(self, data: Any, forBackward: bool) -> Any:
        for container in self._containers:
            _drop(container, container._transients)
        for stage in self._stages:
            try:
                data = stage.forward(unpinned(data) if stage.module.inplace else data)
            except Exception as error:
                if stage.module is self._net:
                    raise
                raise stage.failure(error) from error
            if not forBackward:
                stage.free()
            elif stage.places[-1].module.gradUsesOutData:
                pin(data)
        return data

    @functools.cached_property
    def canOverwriteGradients(self) -> bool:
        """Whether backward writes each variable's gradient exactly once, so that none needs zeroing first."""
        variables = [var for stage in self._stages for var in stage.module.vars.values()]
        known = all(
            stage.frees and stage.module.train and not isinstance(stage.module, Container | Glue)
            for stage in self._stages
        )
        return known and len(set(variables)) == len(variables)

    def backward(self, grad: Any, momentum: float) -> None:
        """Blend into the variables' gradients. The input's own is not computed."""
        pin(grad)
        for stage in reversed(self._learning):
            try:
                grad = unpinned(grad) if stage.module.inplace else grad
                grad = stage.backward(grad, updGrad=stage is not self._learning[0], momentum=momentum)
            except Exception as error:
                if stage.module is self._net:
                    raise
                raise stage.failure(error) from error
            stage.free()
        for stage in self._stages[: -len(self._learning)]:
            stage.free()

    @functools.cached_property
    def _learning(self) -> list[Stage]:
        """The stages from the first with something to learn: gradients need not go further back, into frozen ones."""

        def isIdle(stage: Stage) -> bool:
            inside = (module for _, module in stage.module._walk())
            return stage.frees and all(_isStock(m) and all(var.frozen for var in m.vars.values()) for m in inside)

        idle = sum(1 for _ in itertools.takewhile(isIdle, self._stages[:-1]))
        hasGlue = any(isinstance(module, Glue) for _, module in self._net._walk())  # It may run any module.
        return self._stages[0 if self._watched or hasGlue else idle :]

    def _isOpenable(self, module: Module) -> TypeGuard[Sequential]:
        return type(module) is Sequential and bool(module.graph) and self._isOurs(module)

    def _isOurs(self, module: Module) -> bool:
        return _isStock(module) and id(module) not in self._watched

    def _flatten(self, container: Sequential, trail: tuple[tuple[Sequential, int], ...]) -> Iterator[Place]:
        self._containers.append(container)
        for index, child in enumerate(container.graph):
            if self._isOpenable(child):
                yield from self._flatten(child, ((container, index), *trail))
            else:
                yield Place(child, ((container, index), *trail), self._isOurs(child))


def _group(places: list[Place]) -> Iterator[Stage]:
    start = 0
    while start < len(places):
        first, _, fuses = places[start]
        wanted = {Conv2D: [_isRelu, _isHalvingPool], Linear: [_isRelu]}.get(type(first), []) if fuses else []
        end = start + 1
        for module, _, isOurs in places[end : end + len(wanted)]:
            fits = [test for test in wanted if test(module) and isOurs and module.calctype == first.calctype]
            if not fits:
                break
            wanted.remove(fits[0])
            end += 1

        if type(first) is Conv2D and fuses:
            yield ConvStage(places[start:end])
        else:
            yield (LinearStage if end > start + 1 else Stage)(places[start:end])
        start = end


def _isStock(module: Module) -> bool:
    cls = type(module)
    patched = cls in STOCK_METHODS and methodsOf(cls) != STOCK_METHODS[cls]
    return module._builtIn and not patched and vars(module).keys().isdisjoint(METHODS)


def _isRelu(module: Module) -> bool:
    return type(module) is Activation and module.activation == relu and module.slc is None


def _isHalvingPool(module: Module) -> bool:
    return type(module) is MaxPool2D and not module.withMask and module._window().plane == POOL_WINDOW


def _drop(module: Module, names: tuple[str, ...]) -> None:
    for name in names:
        vars(module).pop(name, None)
