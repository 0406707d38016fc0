from puzzle.cost.cost import ArrayCost
from puzzle.device.array import GPUArray
from puzzle.kernels.formula import Value
from puzzle.kernels.fused import elementwise
from puzzle.kernels.vector import total


@elementwise
def halfSquare(pred: Value, target: Value) -> Value:
    return (pred - target) ** 2 / 2


@elementwise
def towardsTarget(pred: Value, target: Value, scale: Value) -> Value:
    return (target - pred) * scale


class MSE(ArrayCost):
    """Half the mean of (pred - target)^2 over all elements. The two have the same shape.

    The validation measure is the error itself.
    """

    def calcGrad(self, pred: GPUArray, target: GPUArray) -> GPUArray:
        return self._likePrediction(towardsTarget(pred, target, 1 / pred.size), pred)

    def calcError(self, pred: GPUArray, target: GPUArray) -> None:
        self._record(total(halfSquare(pred, target)) * (len(pred) / pred.size))

    def calcVal(self, pred: GPUArray, target: GPUArray) -> float:
        return float(total(halfSquare(pred, target))) / pred.size
