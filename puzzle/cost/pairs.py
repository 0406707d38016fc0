"""Costs of two embeddings, such as those of a siamese net, against whether they should be alike."""

from typing import Any

import numpy as np

from puzzle.core.arguments import realNumber
from puzzle.core.array import GPUArray, Shape
from puzzle.core.nesting import isNest, shapesOf
from puzzle.cost.array_cost import ArrayCost, OnePassCost, upToOne
from puzzle.cost.cost import scaled
from puzzle.errors import CostError
from puzzle.kernels.portable import asType, widened
from puzzle.kernels.similarity import contrastiveLoss, cosineLoss


class PairCost(ArrayCost):
    """pred [x1, x2], each (N, C), against labels (N,): 1 for similar and 0 for not."""

    def _checkNesting(self, pred: Any) -> None:
        shapes = shapesOf(pred)
        if not isNest(pred) or len(pred) != 2 or isNest(pred[0]) or shapes[0] != shapes[1] or len(shapes[0]) != 2:
            raise CostError(f"{self}: expected a prediction of two arrays of one shape (N, C), got {shapes}")

    def _checkShapes(self, predShape: Shape, targetShape: Shape) -> None:
        if targetShape != predShape[:1]:
            raise CostError(f"{self}: expected a label for each pair, of shape {predShape[:1]}, got {targetShape}")

    def _checkTargets(self, predShape: Shape, values: np.ndarray) -> None:
        self._refuse(values, (values == 0) | (values == 1), "labels of 0 or 1")


class Contrastive(PairCost, OnePassCost):
    """With d the Euclidean distance of a pair, the mean of d^2 / 2 if it is similar, else of max(0, margin - d)^2 / 2.

    Shapes: pred [x1, x2], each (N, C); labels (N,), 1 for similar and 0 for not. The validation measure is the share
    of pairs misjudged when a distance below half the margin counts as similar.
    """

    def __init__(self, margin: float = 1.0) -> None:
        super().__init__()
        self.margin = realNumber(self, "margin", margin, error=CostError)

    def calcVal(self, pred: list[GPUArray], target: GPUArray) -> float:
        return self._meanOf(contrastiveLoss(widened(pred[0]), pred[1], target, self.margin)[2])

    def _run(self, pred: list[GPUArray], target: GPUArray) -> tuple[GPUArray, list[GPUArray]]:
        losses, descent, _ = contrastiveLoss(widened(pred[0]), pred[1], target, self.margin)
        return losses, [asType(descent, pred[0].dtype), asType(scaled(descent, -1), pred[1].dtype)]


class CosineEmbedding(PairCost, OnePassCost):
    """With c the cosine between a pair, the mean of 1 - c if it is similar, else of max(0, c - margin).

    Shapes: pred [x1, x2], each (N, C); labels (N,), 1 for similar, and 0 or -1 for not.
    It is its own validation measure.
    """

    def __init__(self, margin: float = 0.0) -> None:
        super().__init__()
        self.margin = upToOne(self, "margin", margin, least=-1)

    def _run(self, pred: list[GPUArray], target: GPUArray) -> tuple[GPUArray, list[GPUArray]]:
        losses, *descents = cosineLoss(widened(pred[0]), pred[1], target, self.margin)
        return losses, [asType(descent, array.dtype) for descent, array in zip(descents, pred, strict=True)]

    def _checkTargets(self, predShape: Shape, values: np.ndarray) -> None:
        self._refuse(values, (values == 0) | (abs(values) == 1), "labels of 1, and 0 or -1")
