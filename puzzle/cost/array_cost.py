"""What the built-in costs share."""

import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from puzzle.core.arguments import wholeNumber
from puzzle.core.array import GPUArray, Shape, numbersIn, upload, wrapForeign
from puzzle.core.configurable import parametersOf
from puzzle.core.host_copy import hostValues
from puzzle.core.nesting import isNest, shapesOf
from puzzle.core.notices import warnOnce
from puzzle.cost.cost import Cost
from puzzle.errors import CostError, DivergenceError
from puzzle.kernels.dispatch import SINGLE
from puzzle.kernels.fused import ElementwiseKernel
from puzzle.kernels.portable import asType
from puzzle.kernels.softmax import LABEL_TYPE
from puzzle.kernels.vector import bestClasses, countMistakes, total

TARGETS_CHECKED_AT_ONCE = 1 << 22
FEW_LABELS = 128  # Python finds the extremes of these sooner than NumPy.
METHODS = ("calcGrad", "calcError", "checkDataShape", "getBatchsize", "reset")

_optionsOf: Callable[[type], list[str]] = functools.cache(parametersOf)


class MissingTargetError(CostError, DivergenceError):
    """A bad label, and also what would make the loss diverge: a program may catch it as either."""


class ArrayCost(Cost):
    """A cost of floats against one array of targets. A float16 prediction meets them in float32."""

    def _admit(self, pred: Any, target: Any) -> tuple[Any, Any]:
        if isNest(pred) or isNest(target):
            raise CostError(f"{self}: expected one array each as prediction and target, got a list of arrays")
        pred = self._admitPrediction(pred)
        return pred, self._admitTarget(pred, target)

    def _splitTarget(self, target: Any) -> tuple[Any, Any]:
        if not isNest(target):
            return target, None
        if len(target) != 2 or any(map(isNest, target)):
            raise CostError(f"{self}: expected one array or [labels, weights] as the target, got {shapesOf(target)}")
        return target[0], target[1]

    def _operands(self) -> list[Any] | None:
        state = vars(self)
        if not self._builtIn or type(self)._admit is not ArrayCost._admit or not state.keys().isdisjoint(METHODS):
            return None
        return [state["devErr"], state["accumErr"], *map(state.get, _optionsOf(type(self)))]

    def _admitPrediction(self, pred: Any) -> GPUArray:
        pred = wrapForeign(pred)
        array = self._onDevice(pred) if isinstance(pred, GPUArray) else upload(self._values(pred), SINGLE)
        if array.dtype.kind != "f":
            raise CostError(f"{self}: expected a prediction of floats, got {array.dtype}; use astype(np.float32)")
        if not array.ndim or not array.size:
            raise CostError(f"{self}: expected a prediction with at least one sample, got shape {array.shape}")
        return array

    def _admitTarget(self, pred: GPUArray, target: Any) -> GPUArray:
        target, dtype = wrapForeign(target), self._targetType(pred)
        isOnDevice = isinstance(target, GPUArray)
        target = target if isOnDevice else numbersIn(self, target, CostError)
        self._checkShapes(pred.shape, target.shape)
        if self._restrictsTargets():
            self._checkTargets(pred.shape, hostValues(target) if isOnDevice else target)
        return asType(self._onDevice(target), dtype) if isOnDevice else upload(target, dtype)

    def _restrictsTargets(self) -> bool:
        return type(self)._checkTargets is not ArrayCost._checkTargets

    def _checksEachBatch(self) -> bool:
        return self._restrictsTargets()

    def _targetType(self, pred: GPUArray) -> np.dtype:
        return np.promote_types(pred.dtype, SINGLE)

    def _checkShapes(self, predShape: Shape, targetShape: Shape) -> None:
        if targetShape != predShape:
            raise CostError(f"{self}: expected a target of the prediction's shape {predShape}, got {targetShape}")

    def _checkTargets(self, predShape: Shape, values: np.ndarray) -> None:
        """Raise `CostError` for a value that is no valid target."""

    def _checkAllTargets(self, predShapes: Any, targets: Any) -> None:
        step = 1 if isNest(targets) else TARGETS_CHECKED_AT_ONCE // max(1, math.prod(targets.shape[1:])) + 1
        for first in range(0, 0 if isNest(targets) else targets.shape[0], step):
            values = self._values(targets[first : first + step])
            if self._restrictsTargets():
                self._checkTargets(predShapes, values)
            elif (fault := self._faultIn(values, first)) is not None:
                raise MissingTargetError(f"{self}: {fault}")

    def _explainError(self, error: Any, target: Any) -> None:
        if (
            self._builtIn
            and not math.isfinite(error)
            and not isNest(target)
            and (fault := self._faultIn(self._values(target)))
        ):
            warnOnce(self, "missing", fault)

    def _faultIn(self, values: np.ndarray, firstSample: int = 0) -> str | None:
        """A subclass of the user's may have a meaning for missing targets."""
        if not self._builtIn or values.dtype.kind != "f" or np.isfinite(values).all():
            return None
        misfits = np.argwhere(~np.isfinite(values) & ~(self._takesLogits & (values == -np.inf)))
        if not len(misfits):
            return None
        what = "NaN" if np.isnan(values[tuple(misfits[0])]) else "an infinity"
        place = f"in the labels, at sample {firstSample + misfits[0][0]}"
        return f"there is {what} {place}, which would spoil every weight; fill in or drop such samples"

    def _refuse(self, values: np.ndarray, allowed: np.ndarray, wanted: str) -> None:
        if not allowed.all():
            raise CostError(f"{self}: expected {wanted}, got {values[~allowed].flat[0]}")


class MeanCost(ArrayCost):
    """The mean of a formula over the elements. Unless a subclass says otherwise, that is the validation measure too."""

    _loss: ClassVar[ElementwiseKernel]
    _descent: ClassVar[ElementwiseKernel]

    def calcGrad(self, pred: GPUArray, target: GPUArray) -> GPUArray:
        return asType(self._descent(pred, target.reshape(pred.shape), 1 / pred.size), pred.dtype)

    def calcError(self, pred: GPUArray, target: GPUArray) -> None:
        self._recordSum(self._loss(pred, target.reshape(pred.shape)), pred.size // len(pred))

    def calcVal(self, pred: GPUArray, target: GPUArray) -> float:
        return float(total(self._loss(pred, target.reshape(pred.shape)))) / pred.size


class ClassCost(ArrayCost):
    """Scores (N, C, *spatial) against labels (N, *spatial), validated by the share of wrong ones."""

    ignore: int | None = None  # The label that counts for nothing.
    axis = 1  # That of the classes, in the scores. It may be negative.

    _takesLogits = _validatesByRank = True

    def __init__(self, maxlabels: int | None = None) -> None:
        super().__init__()
        self.maxlabels = None if maxlabels is None else wholeNumber(self, "maxlabels", maxlabels, error=CostError)
        self.mostProb: GPUArray | None = None

    def calcVal(self, pred: GPUArray, target: GPUArray) -> float:
        self.mostProb = bestClasses(pred)
        return countMistakes(pred, self.mostProb, target) / target.size

    def _targetType(self, pred: GPUArray) -> np.dtype:
        return LABEL_TYPE

    def _checkShapes(self, predShape: Shape, targetShape: Shape) -> None:
        checkClasses(self, predShape, self.maxlabels)
        if targetShape != (expected := predShape[:1] + predShape[2:]):
            hint = "; labels are class numbers, so take argmax(axis=1) of one-hot ones" * (targetShape == predShape)
            raise CostError(
                f"{self}: scores of shape {predShape} need labels of shape {expected}, got {targetShape}{hint}"
            )

    def _checkTargets(self, predShape: Shape, values: np.ndarray) -> None:
        checkLabels(self, values, predShape[1])


def checkClasses(owner: Cost, shape: Shape, classes: int | None) -> None:
    if len(shape) < 2 or classes not in (None, shape[1]):
        raise CostError(f"{owner}: expected scores of shape (N, {classes or 'C'}, ...), got {shape}")


def checkLabels(owner: Cost, values: np.ndarray, classes: int) -> None:
    if values.dtype.kind == "f" and (fractions := values[values != np.floor(values)]).size:
        raise CostError(f"{owner}: expected whole numbers as labels, got {fractions[0]}")
    candidates = values.ravel().tolist() if values.size <= FEW_LABELS else [values.min().item(), values.max().item()]
    for extreme in (min(candidates), max(candidates)) if candidates else ():
        if not 0 <= extreme < classes:
            raise CostError(f"{owner}: {classes} classes have labels 0 to {classes - 1}, got {extreme}")
