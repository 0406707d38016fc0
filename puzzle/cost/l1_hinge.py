from puzzle.core.array import GPUArray
from puzzle.cost.pairs import PairCost
from puzzle.kernels.broadcast import repeatTo, sumOver
from puzzle.kernels.formula import Value, maximum, sign, where
from puzzle.kernels.fused import elementwise
from puzzle.kernels.portable import asType, widened


@elementwise
def pairLoss(first: Value, second: Value, similar: Value) -> Value:
    gap = abs(first - second)
    return where(similar > 0.5, gap, maximum(1 - gap, 0))


@elementwise
def pairDescent(first: Value, second: Value, similar: Value, scale: Value) -> tuple[Value, Value]:
    apart = sign(first - second) * scale * where(similar > 0.5, -1, abs(first - second) <= 1)
    return apart, -apart


@elementwise
def isMisjudged(meanGap: Value, similar: Value) -> Value:
    return ((meanGap <= 1) != (similar > 0.5)) | (meanGap != meanGap)


class L1Hinge(PairCost):
    """Draws similar pairs together and pushes others apart: the mean of |x1 - x2|, or of max(0, 1 - |x1 - x2|).

    Shapes: pred [x1, x2], each (N, C); labels (N,), 1 for similar and 0 for not. The validation measure is
    the share of pairs misjudged when a mean |x1 - x2| of up to 1 counts as similar.
    """

    def calcGrad(self, pred: list[GPUArray], target: GPUArray) -> list[GPUArray]:
        parts = pairDescent(*pred, repeatTo(target[:, None], pred[0].shape), 1 / pred[0].size)
        return [asType(part, array.dtype) for part, array in zip(parts, pred, strict=True)]

    def calcError(self, pred: list[GPUArray], target: GPUArray) -> None:
        self._recordSum(pairLoss(*pred, repeatTo(target[:, None], pred[0].shape)), pred[0].shape[1])

    def calcVal(self, pred: list[GPUArray], target: GPUArray) -> float:
        gaps = sumOver(pairLoss(widened(pred[0]), pred[1], 1.0), 1, 1 / pred[0].shape[1])
        return self._meanOf(isMisjudged(gaps, target))
