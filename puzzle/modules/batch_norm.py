import math
from typing import Any

import numpy as np

from puzzle.arguments import realNumber, wholeNumber
from puzzle.device.array import GPUArray, Shape
from puzzle.errors import ModuleError
from puzzle.gpuarray import zeros
from puzzle.kernels.blend import blendInto
from puzzle.kernels.formula import Value, sqrt
from puzzle.kernels.fused import elementwise
from puzzle.kernels.norm import batchMoments, batchNorm, batchNormBackward, batchNormSums, statisticsType
from puzzle.modules.pointwise import SameShapeModule
from puzzle.modules.transient import Transient
from puzzle.variable import Variable


@elementwise
def inverseDeviation(variance: Value, epsilon: Value) -> Value:
    return 1 / sqrt(variance + epsilon)


class BatchNorm2D(SameShapeModule):
    """y = scale * (x - mean) / sqrt(variance + epsilon) + bias, for each map of (N, maps, H, W).

    Train mode uses the batch's mean and biased variance. It also moves the running `mean` and `var`
    (unbiased), which eval mode uses, towards them by max(initFactor / batches so far, minFactor).
    `scale` starts as N(1, sscale^2) and `bias` at zero; without `affine` they stay 1 and 0. All four
    are (1, maps, 1, 1). `inplace` is for eval mode alone.
    """

    savemean: Any = Transient()
    saveinvvar: Any = Transient()
    scalegrad: Any = Transient()
    biasgrad: Any = Transient()
    _summed: Any = Transient()
    _earlierStatistics: Any = Transient()

    _unreadByBackward = ("data",)
    _usesBatchStatistics = True

    def __init__(
        self,
        maps: int,
        epsilon: float = 1e-5,
        initFactor: float = 1.0,
        minFactor: float = 0.1,
        sscale: float = 0.01,
        affine: bool = True,
        name: str | None = None,
        empty: bool = False,
        inplace: bool = False,
    ) -> None:
        super().__init__(name)
        self.registerBlueprint(locals())
        self.maps = wholeNumber(self, "maps", maps)
        self.epsilon = realNumber(self, "epsilon", epsilon)
        self.initFactor = realNumber(self, "initFactor", initFactor)
        self.minFactor = realNumber(self, "minFactor", minFactor)
        self.affine = affine
        self.numOfProps = 0
        self._setInplace(inplace)

        shape = (1, self.maps, 1, 1)
        self.scale: Any = None
        self.bias: Any = None
        self.mean: GPUArray
        self.var: GPUArray
        self.setAttr("mean", zeros(shape))
        self.setAttr("var", zeros(shape).fill(1))
        if not empty:
            scale = np.random.normal(1.0, realNumber(self, "sscale", sscale), shape) if affine else np.ones(shape)
            self.setVar("scale", Variable(scale.astype(np.float32)))
            self.setVar("bias", Variable(zeros(shape)))
            for var in self.vars.values():
                var.learnRate = float(affine)

    def updateData(self, data: GPUArray) -> None:
        self._summed = self._earlierStatistics = None
        self.savemean, variance = batchMoments(data) if self.train else (self.mean, self.var)
        self.saveinvvar = inverseDeviation(variance, self.epsilon)
        self.data = batchNorm(data, self.savemean, self.saveinvvar, self.scale, self.bias)
        if self.train:
            self._track(variance, data.size // self.maps)
        elif self.inplace:
            data.set(self.data)
            self.data = data

    def updateGrad(self, grad: GPUArray) -> None:
        # In eval mode the statistics are constants, and nothing flows back through them.
        sums = self._sums(grad) if self.train else [zeros(self.mean.shape, self.mean.dtype)] * 2
        self.grad = batchNormBackward(self.inData, grad, self.savemean, self.saveinvvar, self.scale, *sums)

    def accGradParams(self, grad: GPUArray, scale: float = 1.0, momentum: float = 0.0) -> None:
        for name, fresh in zip(("scale", "bias"), self._sums(grad), strict=True):
            if self.affine and (total := self.vars[name].grad) is not None:
                blendInto(total, fresh, scale, momentum)

    def checkDataShape(self, shape: Shape) -> None:
        if self.scale is None or self.bias is None:
            raise ModuleError(f"{self}: it was built with empty=True, and needs setVar for 'scale' and 'bias'")
        if len(shape) != 4 or shape[1] != self.maps:
            raise ModuleError(f"{self}: expected data of shape (N, {self.maps}, H, W), got {shape}")
        if self.train and math.prod(shape) < 2 * self.maps:
            raise ModuleError(f"{self}: training needs at least two values of each map, got data of shape {shape}")
        if self.train and self.inplace:
            raise ModuleError(f"{self}: inplace=True works only in eval mode, since backward needs the input")

    def _track(self, variance: GPUArray, count: int) -> None:
        self._earlierStatistics = self.mean.copy(), self.var.copy()
        self.numOfProps += 1
        factor = max(self.initFactor / self.numOfProps, self.minFactor)
        blendInto(self.mean, self.savemean, factor, 1 - factor)
        blendInto(self.var, variance, factor * count / (count - 1), 1 - factor)

    def _undoForward(self) -> None:
        if self._earlierStatistics is not None:
            self.mean.set(self._earlierStatistics[0])
            self.var.set(self._earlierStatistics[1])
            self.numOfProps -= 1
            self._earlierStatistics = None

    def _sums(self, grad: GPUArray) -> list[GPUArray]:
        """The gradients of scale and bias. Both halves of backward need them, and they are computed once."""
        known = self._summed is not None and self._summed[0] is grad and self._summed[1] == grad.version
        if not known or grad.version is None:
            self.scalegrad, self.biasgrad = batchNormSums(self.inData, grad, self.savemean, self.saveinvvar)
            self._summed = grad, grad.version
        return [self.scalegrad, self.biasgrad]

    def _stateType(self) -> np.dtype:
        return statisticsType(np.dtype(self.calctype))
