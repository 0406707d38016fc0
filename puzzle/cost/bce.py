import math

import numpy as np

from puzzle.core.array import GPUArray, Shape
from puzzle.cost.array_cost import MeanCost
from puzzle.errors import CostError
from puzzle.kernels.formula import Value, exp, log1p, maximum
from puzzle.kernels.fused import elementwise


@elementwise
def binaryLoss(logit: Value, target: Value) -> Value:
    return maximum(logit, 0) - logit * target + log1p(exp(-abs(logit)))


@elementwise
def binaryDescent(logit: Value, target: Value, scale: Value) -> Value:
    return (target - 1 / (1 + exp(-logit))) * scale


@elementwise
def isWrong(logit: Value, target: Value) -> Value:
    return ((logit > 0) != (target > 0.5)) | (logit != logit)


class BCE(MeanCost):
    """The mean binary cross-entropy of sigmoid(pred): predictions are logits.

    Targets are from 0 to 1, as many for each sample as there are predictions, so (N,) suits (N, 1).
    The validation measure is the share of elements on the wrong side.
    """

    _loss, _descent = binaryLoss, binaryDescent
    _takesLogits = True

    def calcVal(self, pred: GPUArray, target: GPUArray) -> float:
        return self._meanOf(isWrong(pred, target.reshape(pred.shape)))

    def _checkShapes(self, predShape: Shape, targetShape: Shape) -> None:
        if targetShape[:1] != predShape[:1] or math.prod(targetShape) != math.prod(predShape):
            raise CostError(f"{self}: expected a target for each element of shape {predShape}, got {targetShape}")

    def _checkTargets(self, predShape: Shape, values: np.ndarray) -> None:
        self._refuse(values, (values >= 0) & (values <= 1), "targets from 0 to 1")
