"""Costs that ask each score to be on the right side of zero by at least one."""

from enum import StrEnum

import numpy as np

from puzzle.core.arguments import oneOf
from puzzle.core.array import GPUArray, Shape
from puzzle.cost.array_cost import ClassCost, MeanCost
from puzzle.errors import CostError
from puzzle.kernels.formula import Value, maximum
from puzzle.kernels.fused import elementwise
from puzzle.kernels.portable import asType
from puzzle.kernels.vector import labelSigns


@elementwise
def shortfall(pred: Value, sign: Value) -> Value:
    return maximum(1 - sign * pred, 0)


@elementwise
def shortfallDescent(pred: Value, sign: Value, scale: Value) -> Value:
    return (sign * pred <= 1) * sign * scale  # On the margin too, as in PyTorch's margin_ranking_loss.


@elementwise
def squaredShortfall(pred: Value, sign: Value) -> Value:
    return maximum(1 - sign * pred, 0) ** 2


@elementwise
def squaredShortfallDescent(pred: Value, sign: Value, scale: Value) -> Value:
    return 2 * sign * maximum(1 - sign * pred, 0) * scale


class Norm(StrEnum):
    l1 = "l1"
    l2 = "l2"


class Hinge(MeanCost):
    """The mean of max(0, 1 - target * pred), for targets of -1 and 1. It is its own validation measure."""

    _loss, _descent = shortfall, shortfallDescent
    _takesLogits = True

    def _checkTargets(self, predShape: Shape, values: np.ndarray) -> None:
        self._refuse(values, abs(values) == 1, "targets of -1 or 1")


class SVM(ClassCost):
    """One against all: the mean over all scores of max(0, 1 - s * pred), squared for "l2".

    s is 1 for the label's class and -1 for the others. Shapes, options and validation are as for `CrossEntropy`.
    """

    def __init__(self, mode: str = "l1", *, ignore: int | None = None, axis: int = 1) -> None:
        super().__init__(ignore=ignore, axis=axis)
        self.mode = oneOf(self, "mode", mode, Norm, CostError)

    def calcGrad(self, pred: GPUArray, target: GPUArray) -> GPUArray:
        descent = shortfallDescent if self.mode == Norm.l1 else squaredShortfallDescent
        return asType(descent(pred, self._signs(pred, target), 1 / pred.size), pred.dtype)

    def calcError(self, pred: GPUArray, target: GPUArray) -> None:
        loss = shortfall if self.mode == Norm.l1 else squaredShortfall
        self._recordSum(loss(pred, self._signs(pred, target)), pred.size // len(pred))

    def _signs(self, pred: GPUArray, target: GPUArray) -> GPUArray:
        return self._classesInPlace(labelSigns(target, pred.shape[self.axis]))
