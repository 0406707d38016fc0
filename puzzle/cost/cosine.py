import numpy as np

from puzzle.core.array import GPUArray, Shape
from puzzle.cost.array_cost import OnePassCost
from puzzle.errors import CostError
from puzzle.kernels.portable import asType, widened
from puzzle.kernels.similarity import cosineLoss


class Cosine(OnePassCost):
    """The mean of 1 - cos(pred, target), between vectors along the last axis. It is its own validation measure.

    Shapes: pred and target (N, ..., C). For two predictions and whether they are alike, see `CosineEmbedding`.
    """

    _weighsElements = True

    def _run(self, pred: GPUArray, target: GPUArray) -> tuple[GPUArray, GPUArray]:
        losses, descent, _ = cosineLoss(widened(pred), target, None, 0.0)
        return losses[..., None], asType(descent, pred.dtype)

    def _checkShapes(self, predShape: Shape, targetShape: Shape) -> None:
        if len(predShape) < 2:
            raise CostError(f"{self}: expected a prediction of vectors, of shape (N, ..., C), got {predShape}")
        super()._checkShapes(predShape, targetShape)

    def _weightsFor(self, shape: Shape, given: object) -> np.ndarray:
        return super()._weightsFor(shape[:-1], given)[..., None]
