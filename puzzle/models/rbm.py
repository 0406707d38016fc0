import math
from typing import Any, NoReturn

import numpy as np

from puzzle.core.arguments import realNumber, wholeNumber
from puzzle.core.array import GPUArray
from puzzle.errors import ModuleError
from puzzle.gpuarray import RandomGenerator, empty, globalRng, zeros
from puzzle.kernels.broadcast import addBroadcast
from puzzle.kernels.formula import Value, exp
from puzzle.kernels.fused import elementwise
from puzzle.kernels.matrix import matmul, sumColumns
from puzzle.kernels.portable import asType
from puzzle.modules import Module
from puzzle.ops.activation import RULES
from puzzle.variable import Variable


@elementwise
def sampleUnits(x: Value, uniform: Value) -> Value:
    return uniform < 1 / (1 + exp(-x))


class RBM(Module):
    """A restricted Boltzmann machine with binary units. It has no forward pass.

    A step of training is `calcPCDGrad(batch)` or `calcCDGrad(batch)`, and then an optimizer's `update()`. The gradients
    are summed over the batch, not averaged. Batches are (N, vsize), with values from 0 to 1. W is (vsize, hsize),
    normal with the deviation wscale / sqrt(vsize + hsize). The biases b (vsize,) and c (hsize,) start at zero.
    """

    W: GPUArray

    def __init__(
        self,
        vsize: int,
        hsize: int,
        wscale: float = 1.0,
        rng: RandomGenerator | None = globalRng,
        useBias: bool = True,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        self.registerBlueprint(locals(), exclude=["rng"])
        shape = wholeNumber(self, "vsize", vsize), wholeNumber(self, "hsize", hsize)
        deviation = realNumber(self, "wscale", wscale) / math.sqrt(sum(shape))
        self.rng = rng or globalRng
        self.particles: GPUArray | None = None
        self.setVar("W", Variable(self.createTensorWithScheme("gaussian", shape, deviation)))
        if useBias:
            self.setVar("b", Variable(zeros(vsize)))
            self.setVar("c", Variable(zeros(hsize)))

    @property
    def useBias(self) -> bool:
        return "b" in self.vars

    def activateNeurons(self, neurons: GPUArray) -> None:
        """In place, turn each x into 1 with the probability sigmoid(x), and else into 0."""
        self.rng.fillUniform(uniform := empty(neurons.shape))
        sampleUnits(neurons, uniform, out=neurons)

    def hiddenProbabilities(self, visible: Any) -> GPUArray:
        """sigmoid(visible W + c): the features that it has learned, without the noise of sampling."""
        probabilities: GPUArray = RULES["sigmoid"].forward(self._drive(visible, "c"))
        return probabilities

    def hiddenFromVisible(self, visible: Any) -> GPUArray:
        """A sample of the hidden units."""
        self.activateNeurons(hidden := self._drive(visible, "c"))
        return hidden

    def visibleFromHidden(self, hidden: Any) -> GPUArray:
        """A sample of the visible units."""
        self.activateNeurons(visible := self._drive(hidden, "b"))
        return visible

    def posPhaseGrad(self, data: Any) -> GPUArray:
        """Set the gradients to the statistics of the data and of a hidden sample, which it returns."""
        return self._phase(self._onDevice(data), scale=1.0, momentum=0.0)

    def negPhaseGrad(self, hidden: Any) -> GPUArray:
        """Sample the visible units and then the hidden, which it returns, and subtract their statistics."""
        return self._phase(self.visibleFromHidden(hidden), scale=-1.0, momentum=1.0)

    def calcCDGrad(self, data: Any) -> None:
        """Contrastive divergence: the negative phase starts from the data."""
        self.negPhaseGrad(self.posPhaseGrad(data))

    def calcPCDGrad(self, data: Any) -> None:
        """Persistent contrastive divergence: the negative phase goes on from `particles`, which start as fair bits.

        There are as many as the first batch had samples. Together they weigh as much as each later batch does.
        """
        hidden = self.posPhaseGrad(data)
        start = np.random.binomial(1, 0.5, hidden.shape) if self.particles is None else self.particles
        self._scaleGradients(len(start) / len(hidden))
        self.particles = self.negPhaseGrad(asType(self._onDevice(start), hidden.dtype))
        self._scaleGradients(len(hidden) / len(start))

    def _scaleGradients(self, factor: float) -> None:
        for var in self.vars.values() if factor != 1 else ():
            if (grad := var.grad) is not None:
                grad *= factor

    def _drive(self, units: Any, bias: str) -> GPUArray:
        """What one layer's units give to the layer that has this bias."""
        units, isHidden = self._onDevice(units), bias == "b"
        self.checkDataType(units.dtype)
        if units.shape[1:] != (width := self.W.shape[isHidden],):
            raise ModuleError(f"{self}: expected units of shape (N, {width}), got {units.shape}")
        drive = matmul(units, self.W, transposeB=isHidden)
        return addBroadcast(drive, self.vars[bias].data) if self.useBias else drive

    def _phase(self, visible: GPUArray, scale: float, momentum: float) -> GPUArray:
        if self.vars["W"].grad is None:
            raise ModuleError(f"{self}: it was built without gradients, so it cannot be trained")
        if not visible.size:
            raise ModuleError(f"{self}: expected at least one sample, got the shape {visible.shape}")
        hidden = self.hiddenFromVisible(visible)
        matmul(visible, hidden, self.vars["W"].grad, transposeA=True, alpha=scale, beta=momentum)
        for bias, units in (("b", visible), ("c", hidden)) if self.useBias else ():
            sumColumns(units, self.vars[bias].grad, alpha=scale, beta=momentum)
        return hidden

    def _refusePass(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(f"{self}: it has no passes; call calcPCDGrad to train it, and hiddenProbabilities to use it")

    __call__ = backward = updateData = updateGrad = accGradParams = _refusePass
