"""Costs of the overlap between predicted and true regions, which a small region does not lose to its background."""

from puzzle.core.arguments import realNumber
from puzzle.core.array import GPUArray, Shape
from puzzle.cost.array_cost import ClassCost, OnePassCost
from puzzle.cost.bce import BCE
from puzzle.errors import CostError
from puzzle.kernels.formula import Value, exp
from puzzle.kernels.fused import elementwise
from puzzle.kernels.layout import contiguous
from puzzle.kernels.portable import asType, widened
from puzzle.kernels.similarity import diceLoss
from puzzle.kernels.softmax import softmax, softmaxBackward
from puzzle.kernels.vector import affine, labelSigns


@elementwise
def chanceOf(logit: Value) -> Value:
    return 1 / (1 + exp(-logit))


@elementwise
def throughSigmoid(descent: Value, logit: Value) -> Value:
    small = exp(-abs(logit))
    return descent * small / (1 + small) ** 2


class Dice(ClassCost, OnePassCost):
    """The mean over samples and classes of 1 - (2 sum(p t) + smooth) / (sum(p) + sum(t) + smooth).

    p is softmax(pred), t the one-hot labels, and the sums are over a sample's positions. Shapes, `ignore`, `axis` and
    validation are as for `CrossEntropy`. A sample weighs as much as its labels that count.
    """

    _weighsGradient = True

    def __init__(self, smooth: float = 1.0, *, ignore: int | None = None, axis: int = 1) -> None:
        super().__init__(ignore=ignore, axis=axis)
        self.smooth = realNumber(self, "smooth", smooth, error=CostError)

    def _run(self, pred: GPUArray, target: GPUArray) -> tuple[GPUArray, GPUArray]:
        chances = softmax(self._classesSecond(widened(pred)))
        truth = affine(labelSigns(target, chances.shape[1]), 0.5, 0.5)
        weights = None if self._weighing is None else self._classesSecond(self._weighing.factors)
        losses, descent = diceLoss(contiguous(chances), truth, weights, self.smooth)  # Whole maps sum quickest.
        return losses, asType(self._classesInPlace(softmaxBackward(chances, descent)), pred.dtype)

    def _checkShapes(self, predShape: Shape, targetShape: Shape) -> None:
        if len(predShape) < 3:
            raise CostError(f"{self}: expected scores with an axis of positions, such as (N, C, H, W), got {predShape}")
        if abs(self.axis) < len(predShape) and predShape[self.axis] == 1:
            raise CostError(
                f"{self}: a softmax needs two classes, but scores of shape {predShape} have one; use BinaryDice"
            )
        super()._checkShapes(predShape, targetShape)


class BinaryDice(OnePassCost, BCE):
    """As `Dice`, but p is sigmoid(pred), and each map has a mask t of its own.

    Shapes: pred (N, C, *spatial), or (N, P) for one map of P positions. Targets and validation are as for `BCE`.
    """

    calcVal = BCE.calcVal
    _weighsGradient = True

    def __init__(self, smooth: float = 1.0) -> None:
        super().__init__()
        self.smooth = realNumber(self, "smooth", smooth, error=CostError)

    def _run(self, pred: GPUArray, target: GPUArray) -> tuple[GPUArray, GPUArray]:
        logits = contiguous(widened(pred))
        arrays = (
            chanceOf(logits),
            target.reshape(pred.shape),
            None if self._weighing is None else self._weighing.factors,
        )
        maps = [x if x is None or x.ndim > 2 else x.reshape(len(x), 1, -1) for x in arrays]
        losses, descent = diceLoss(*maps, self.smooth)
        return losses, asType(throughSigmoid(descent.reshape(pred.shape), logits), pred.dtype)
