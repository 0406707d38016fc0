"""A stage is one module, or several built-in neighbours that run as one."""

import dataclasses
import itertools
from typing import Any

from puzzle.device.array import GPUArray
from puzzle.handlers.dataflow import BATCH_NORMS, Place, Source
from puzzle.kernels.conv import conv2d, conv2dBackward, conv2dOnto
from puzzle.kernels.dense import denseBackward
from puzzle.kernels.formula import Value, where
from puzzle.kernels.fused import elementwise
from puzzle.kernels.layout import channelsLast
from puzzle.kernels.norm_block import Clamp, foldNorm, normBlock, normBlockBackward
from puzzle.kernels.vector import wherePositive
from puzzle.modules import Activation, Add, Concat, GlobalAvgPool, Linear, MaxPool2D, Module
from puzzle.modules.conv import ConvND
from puzzle.modules.linear import asMatrix, likeRows
from puzzle.modules.normalizer import Normalizer
from puzzle.modules.pool import PoolND
from puzzle.nesting import mapArrays, shapesOf

GIVE_FRESH_GRADIENTS = (Concat, ConvND, GlobalAvgPool, Linear, Normalizer, PoolND)


class Stage:
    """It reads `source` and fills `slot`. With `freshGradient`, nothing else holds what its backward returns."""

    def __init__(self, places: list[Place]) -> None:
        self.places = places
        self.module: Any = places[0].module
        self.source: Source = places[0].source
        self.slot, self.frees = places[-1].slot, places[0].isOurs
        self.freshGradient = self.frees and isinstance(self.module, GIVE_FRESH_GRADIENTS) and not self.module.inplace

    def forward(self, data: Any) -> Any:
        result = self.module(data)
        if self.frees:
            drop(self.module, self.module._unreadByBackward)
        return result

    def backward(self, grad: Any, updGrad: bool, momentum: float, isSpare: bool) -> Any:
        """It may write over `grad` if that `isSpare`."""
        self.module.backward(grad, updGrad=updGrad, momentum=momentum)
        return self.module._inputGradient() if updGrad else None

    def free(self) -> None:
        """Drop the pass's arrays, but for what lets batch norm undo a step that fails later."""
        for place in self.places if self.frees else ():
            drop(place.module, place.module._transients, but="_earlierStatistics")

    def failure(self, error: Exception) -> Exception:
        culprit = next((place for place in self.places if str(place.module) in str(error)), self.places[0])
        for container, index, child in culprit.trail:
            error = container._failure(index, child, error)
        return error

    def _member(self, *kinds: type) -> Any:
        return next((place.module for place in self.places if type(place.module) in kinds), None)


class ForkStage(Stage):
    """Replicate. The schedule hands its one array to each reader, and sums their gradients."""

    def forward(self, data: Any) -> Any:
        self.free()
        return self.module._admit(data)

    def backward(self, grad: Any, updGrad: bool, momentum: float, isSpare: bool) -> Any:
        self.freshGradient = isSpare
        return grad


class FusedStage(Stage):
    """`trace` shows backward where the activation let values through. It may be the output itself."""

    input: Any = None
    trace: Any = None

    def _takeShortcut(self) -> Any:
        """The stage's Add, if it has one. Its other term then follows the input in `source`."""
        for before, place in itertools.pairwise(self.places):
            if type(place.module) is Add:
                self.source = [self.source, *(item for item in place.source if item != before.slot)]
                return place.module
        return None

    def free(self) -> None:
        self.input = self.trace = None
        super().free()

    def _keep(self, data: Any, trace: GPUArray | None) -> None:
        self.input, self.trace, self._traceVersion = data, trace, None if trace is None else trace.version

    def _checkTrace(self) -> None:
        if self.trace is not None:
            self.places[-1].module._checkIntact(self.trace, self._traceVersion)


class ConvStage(FusedStage):
    """Conv2D with a ReLU, a 2x2 max pooling, or both in either order: the two commute.

    Where there is no backward pass, a batch norm before those is folded into the filters, and the sum with a
    shortcut may stand for the pooling.
    """

    def __init__(self, places: list[Place]) -> None:
        super().__init__(places)
        self.norm, self.pool, self.add = self._member(*BATCH_NORMS), self._member(MaxPool2D), self._takeShortcut()
        self._checkedShape: Any = None
        self._innerShape: Any = None  # Of the convolution's own output.
        fused = {"relu": self._member(Activation) is not None, "pool": self.pool is not None}
        self.conv = dataclasses.replace(self.module._convolution().planar, **fused)
        if self.conv.pool and self.conv.window.size != (3, 3) and self.module.train:
            self.module._optimizeAs(self.conv)  # Visiting only the winners may now beat Winograd.

    def forward(self, data: Any) -> GPUArray:
        layer, norm = self.module, self.norm
        data, shortcut = (data, None) if self.add is None else data
        data = channelsLast(layer._admit(data))  # Here, or backward would convert it again.
        if data.shape != self._checkedShape:
            shape = layer.dataShapeFrom(data.shape)
            for follower in filter(None, (norm, self.pool)):
                follower.checkDataShape(shape)
            self._checkedShape, self._innerShape = data.shape, shape
        if self.pool is not None:
            self.pool._inShapes = self._innerShape  # For `gradShapeFrom`.
        self.free()
        w, b, cache = layer.W, layer.b, layer._cacheInEvalMode()
        if norm is not None:
            w, b = foldNorm(w, b, norm.mean, norm.var, norm.scale, norm.bias, norm.epsilon, cache)
        if self.add is not None:
            return conv2dOnto(data, w, b, self._admitShortcut(shortcut), self.conv, layer.fwdAlgo, cache)
        result, trace = conv2d(data, w, b, self.conv, layer.fwdAlgo, cache)
        self._keep(data, trace)
        return result

    def backward(self, grad: Any, updGrad: bool, momentum: float, isSpare: bool) -> GPUArray | None:
        self._checkTrace()
        layer = self.module
        operands = self.input, layer.W, layer._onDevice(grad), self.conv
        dw, db = (layer._gradientOf(name) if layer.train else None for name in ("W", "b"))
        together = updGrad and layer.bwdDataAlgo == layer.bwdFilterAlgo
        dx = conv2dBackward(
            *operands, layer.bwdFilterAlgo, trace=self.trace, wantInput=together, dw=dw, dbias=db, momentum=momentum
        )
        return conv2dBackward(*operands, layer.bwdDataAlgo, trace=self.trace) if updGrad and not together else dx

    def _admitShortcut(self, shortcut: Any) -> GPUArray:
        array: GPUArray = mapArrays(self.add._onDevice, shortcut)
        if (shape := shapesOf(array)) != self._innerShape:
            self.add.checkDataShape([self._innerShape, shape])
        self.add.checkDataType(array.dtype)
        self.add._inShapes = [shape, shape]
        return array


class LinearStage(FusedStage):
    """Linear, perhaps with a ReLU."""

    def forward(self, data: Any) -> Any:
        layer, rectifies = self.module, len(self.places) > 1
        data = layer._admit(data)
        result = layer._project(data, rectifies)
        self.free()
        self._keep(data, result if rectifies else None)
        self._shape = result.shape
        return result

    def backward(self, grad: Any, updGrad: bool, momentum: float, isSpare: bool) -> Any:
        self._checkTrace()
        layer = self.module
        if not isinstance(grad, GPUArray) or grad.shape != self._shape:
            layer._outShapes = self._shape
            grad = layer._admitGradient(grad)
        y = None if self.trace is None else asMatrix(self.trace)
        dw, db = (layer._gradientOf("W"), layer._gradientOf("b")) if layer.train else (None, None)
        dx = denseBackward(
            asMatrix(self.input), layer.W, layer.transpose, asMatrix(grad), y, updGrad, dw, db, momentum, isSpare
        )
        return None if dx is None else likeRows(dx, grad)


class NormStage(FusedStage):
    """Batch norm, then perhaps the sum with a shortcut, then perhaps a ReLU, a leaky one or a clip."""

    def __init__(self, places: list[Place]) -> None:
        super().__init__(places)
        self.add, activation = self._takeShortcut(), self._member(Activation)
        self.clamp = None if activation is None else Clamp.of(activation.activation, activation._storedArgs())

    def forward(self, data: Any) -> GPUArray:
        norm = self.module
        x, shortcut = norm._admit(data if self.add is None else data[0]), None
        if self.add is not None:
            _, shortcut = self.add._admit([x, data[1]])
        self.free()
        mean, invStd = norm._statisticsFor(x)
        result = normBlock(x, shortcut, mean, invStd, norm.scale, norm.bias, self.clamp)
        self._keep(x, result if self.clamp and self.add else None)  # Without a shortcut, x tells as much.
        return result

    def backward(self, grad: Any, updGrad: bool, momentum: float, isSpare: bool) -> Any:
        self._checkTrace()
        norm = self.module
        dy = norm._onDevice(grad)
        operands = self.input, self.trace, dy, norm.savemean, norm.saveinvvar, norm.scale, norm.bias, self.clamp
        dx, dShortcut, *sums = normBlockBackward(*operands, norm._usedBatch, self.add is not None, isSpare)
        for name, fresh in zip(("scale", "bias"), sums, strict=True):
            if norm.affine and norm.train:
                norm._blendGradient(name, fresh, 1.0, momentum)
        self.freshGradient = isSpare or dShortcut is not dy
        return dx if self.add is None else [dx, dShortcut]


@elementwise
def rectifiedSum(x: Value, y: Value) -> Value:
    return where(x + y < 0, 0, x + y)


class SumStage(FusedStage):
    """Add of two arrays, with a ReLU."""

    def forward(self, data: Any) -> GPUArray:
        result: GPUArray = rectifiedSum(*self.module._admit(data))
        self.free()
        self._keep(None, result)
        return result

    def backward(self, grad: Any, updGrad: bool, momentum: float, isSpare: bool) -> list[GPUArray]:
        self._checkTrace()
        grad = self.module._onDevice(grad)
        self.module.checkGradType(grad.dtype)
        return [wherePositive(grad, self.trace, out=grad if isSpare else None)] * 2


def drop(module: Module, names: tuple[str, ...], but: str | None = None) -> None:
    attributes = vars(module)
    for name in names:
        if name != but:
            attributes.pop(name, None)
