"""What the built-in costs share."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np

from puzzle.core.arguments import integer, wholeNumber
from puzzle.core.array import GPUArray, Shape, numbersIn, permuted, upload, wrapForeign
from puzzle.core.configurable import NUMBERS, parametersOf
from puzzle.core.host_copy import hostValues
from puzzle.core.nesting import LISTS, isNest, mapArrays, shapesOf
from puzzle.core.notices import warnOnce
from puzzle.cost.cost import Cost, Weighing
from puzzle.errors import CostError, DivergenceError
from puzzle.kernels.broadcast import weigh
from puzzle.kernels.dispatch import SINGLE
from puzzle.kernels.fused import ElementwiseKernel
from puzzle.kernels.portable import asType
from puzzle.kernels.softmax import LABEL_TYPE
from puzzle.kernels.vector import bestClasses, findMistakes

TARGETS_CHECKED_AT_ONCE = 1 << 22
FEW_LABELS = 128  # Python finds the extremes of these sooner than NumPy.
PADDINGS = (-100, 255)  # The labels that data sets usually mean to be ignored.
METHODS = ("calcGrad", "calcError", "checkDataShape", "getBatchsize", "reset")

_optionsOf: Callable[[type], list[str]] = functools.cache(parametersOf)


class MissingTargetError(CostError, DivergenceError):
    """A bad label, and also what would make the loss diverge: a program may catch it as either."""


class ArrayCost(Cost):
    """A cost of floats against targets, or [targets, weights]. A float16 prediction meets them in float32."""

    _weighsGradient = False  # Whether `calcGrad` applies the weights itself.
    _weighsElements = False  # Whether there may be more weights than one for each sample.

    def _admit(self, pred: Any, target: Any) -> tuple[Any, Any]:
        self._checkNesting(pred)
        pred = mapArrays(self._admitPrediction, pred)
        return pred, self._admitTarget(pred[0] if type(pred) is list else pred, target)

    def _checkNesting(self, pred: Any) -> None:
        if isNest(pred):
            raise CostError(f"{self}: expected one array as the prediction, got a list of arrays; Multi takes several")

    def _computeBatch(self, pred: Any, target: Any) -> None:
        super()._computeBatch(pred, target)
        if (weighing := self._weighing) is not None and not self._weighsGradient:
            self.grad = mapArrays(lambda grad: asType(weigh(grad, weighing.factors), grad.dtype), self.grad)

    def _inputsFor(self, pred: Any, target: Any) -> list[GPUArray]:
        self._checkNesting(pred)
        target = self._admitTarget(pred[0] if type(pred) is list else pred, target)
        self.checkDataShape(pred, target)
        return [target] if self._weighing is None else [target, self._weighing.factors]

    def _computeFrom(self, pred: Any, inputs: Iterator[GPUArray]) -> None:
        target = next(inputs)
        if self._weighing is not None:
            self._weighing = self._weighing._replace(factors=next(inputs))
        self._computeBatch(pred, target)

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
        target, weights = self._splitTarget(target) if isinstance(target, LISTS) else (target, None)
        target, dtype = wrapForeign(target), self._targetType(pred)
        isOnDevice = isinstance(target, GPUArray)
        target = target if isOnDevice else numbersIn(self, target, CostError)
        self._checkShapes(pred.shape, target.shape)
        if self._restrictsTargets():
            self._checkTargets(pred.shape, hostValues(target) if isOnDevice else target)
        target = self._admitWeights(pred, target, None if weights is None else self._weightsFor(target.shape, weights))
        return asType(self._onDevice(target), dtype) if isinstance(target, GPUArray) else upload(target, dtype)

    def _admitWeights(self, pred: GPUArray, target: Any, weights: np.ndarray | None) -> Any:
        """Set the batch's `_weighing`. Returns the target as the kernels need it."""
        if weights is None:
            vars(self)["_weighing"] = None
        elif weights.size == len(weights):
            self._weighBy(pred, weights.reshape(-1, *[1] * (pred.ndim - 1)))
        elif target.shape == pred.shape:
            self._weighBy(pred, weights)
        else:
            self._weighBy(pred, np.broadcast_to(weights, target.shape).reshape(pred.shape), weights)
        return target

    def _weightsFor(self, shape: Shape, given: Any) -> np.ndarray:
        """Checked, and with as many axes as targets of that shape."""
        weights = self._values(given)
        most = shape if self._weighsElements else shape[:1]
        sizes = list(itertools.zip_longest(weights.shape, most, fillvalue=1))
        if weights.shape[:1] != shape[:1] or any(size not in (1, full) for size, full in sizes):
            wanted = f"{shape[:1]}" + f", or with more of the first axes of {shape}" * (len(most) > 1)
            raise CostError(f"{self}: expected [labels, weights] with weights of shape {wanted}, got {weights.shape}")
        self._refuse(weights, (weights >= 0) & (weights < np.inf), "weights that are finite and at least 0")
        return weights.reshape((*weights.shape, *[1] * len(shape))[: len(shape)])

    def _countsIn(self, target: Any) -> list[float]:
        labels, weights = self._splitTarget(target)
        return super()._countsIn(labels) if weights is None else [_totalOf(self._values(weights))]

    def _weighBy(self, pred: GPUArray, weights: np.ndarray, given: np.ndarray | None = None) -> None:
        """The weights may have been spread from the `given` ones."""
        if self._hasUsersFormula():
            raise CostError(f"{self}: weights and ignored labels need the built-in calcGrad, calcError and calcVal")
        weights, dtype = weights.astype(np.float64), np.promote_types(pred.dtype, SINGLE)
        factors = weights / (weights.sum() or 1) * weights.size
        self._weighing = Weighing(_totalOf(weights if given is None else given), upload(factors, dtype))

    def _hasUsersFormula(self) -> bool:
        methods = (self.calcGrad, self.calcError, self.calcVal)
        return not self._builtIn and not all(method.__module__.startswith("puzzle.") for method in methods)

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
        targets, weights = self._splitTarget(targets)
        step = TARGETS_CHECKED_AT_ONCE // max(1, math.prod(targets.shape[1:])) + 1
        for first in range(0, targets.shape[0], step):
            values = self._values(targets[first : first + step])
            if weights is not None:
                self._weightsFor(values.shape, weights[first : first + step])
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
    _weighsElements = True

    def calcGrad(self, pred: GPUArray, target: GPUArray) -> GPUArray:
        return asType(self._descent(pred, target.reshape(pred.shape), 1 / pred.size), pred.dtype)

    def calcError(self, pred: GPUArray, target: GPUArray) -> None:
        self._recordSum(self._loss(pred, target.reshape(pred.shape)), pred.size // len(pred))

    def calcVal(self, pred: GPUArray, target: GPUArray) -> float:
        return self._meanOf(self._loss(pred, target.reshape(pred.shape)))

    def _checkShapes(self, predShape: Shape, targetShape: Shape) -> None:
        if predShape != (*targetShape, 1) or not targetShape:  # A column may come without its last axis.
            super()._checkShapes(predShape, targetShape)


class OnePassCost(ArrayCost):
    """Its losses and their gradient come from one computation. Their mean is the validation measure too."""

    _losses: GPUArray | None = None

    def calcGrad(self, pred: Any, target: Any) -> Any:
        self._losses, grad = self._run(pred, target)
        return grad

    def calcError(self, pred: Any, target: Any) -> None:
        losses = (
            self._run(pred, target)[0] if self._losses is None else self._losses
        )  # A subclass has its own calcGrad.
        self._recordSum(losses, losses.size // len(losses))
        self._losses = None

    def calcVal(self, pred: Any, target: Any) -> float:
        return self._meanOf(self._run(pred, target)[0])

    def _run(self, pred: Any, target: Any) -> tuple[GPUArray, Any]:
        """The losses, with the samples along axis 0, and minus the gradient of their mean."""
        raise NotImplementedError


class ClassCost(ArrayCost):
    """Scores (N, C, *spatial) against labels (N, *spatial), validated by the share of wrong ones.

    Its means are over labels, so a batch of longer samples weighs more.
    """

    ignore: int | None = None  # The label that counts for nothing.
    axis = 1  # That of the classes, in the scores. It may be negative.

    _takesLogits = _validatesByRank = _weighsElements = True

    def __init__(self, maxlabels: int | None = None, *, ignore: int | None = None, axis: int = 1) -> None:
        super().__init__()
        self.maxlabels = None if maxlabels is None else wholeNumber(self, "maxlabels", maxlabels, error=CostError)
        self.ignore = None if ignore is None else integer(self, "ignore", ignore, CostError)
        self.axis = integer(self, "axis", axis, CostError)
        if not axis:
            raise CostError(f"{self}: axis 0 is that of the samples, so it cannot be that of the classes")
        self.mostProb: GPUArray | None = None

    def calcVal(self, pred: GPUArray, target: GPUArray) -> float:
        self.mostProb = bestClasses(scores := self._classesSecond(pred))
        return self._meanOf(findMistakes(scores, self.mostProb, target))

    def _classesSecond(self, array: GPUArray) -> GPUArray:
        """A view. With the classes last it is channels-last, as the kernels want it, so nothing is transposed."""
        return array if self.axis == 1 else permuted(array, _orderOfAxes(self.axis, array.ndim))

    def _classesInPlace(self, array: GPUArray) -> GPUArray:
        """The reverse of `_classesSecond`."""
        return array if self.axis == 1 else permuted(array, np.argsort(_orderOfAxes(self.axis, array.ndim)).tolist())

    def _admitWeights(self, pred: GPUArray, target: Any, weights: np.ndarray | None) -> Any:
        if weights is None and self.ignore is None:
            length = 1 if self._hasUsersFormula() else target.size // target.shape[0]
            vars(self).update(_weighing=None, _weightOfSample=length)
            return target
        target, weights = self._counted(target, weights)
        self._weighBy(pred, np.expand_dims(weights, self.axis))
        return target

    def _countsIn(self, target: Any) -> list[float]:
        labels, weights = self._splitTarget(target)
        return [
            _totalOf(self._counted(labels, None if weights is None else self._weightsFor(labels.shape, weights))[1])
        ]

    def _counted(self, target: Any, given: np.ndarray | None) -> tuple[Any, np.ndarray]:
        """The labels, with 0 for those that are ignored, and a weight for each."""
        weights = np.broadcast_to(1.0 if given is None else given, target.shape)
        if self.ignore is None:
            return target, weights
        counts = (labels := self._values(target)) != self.ignore
        return np.where(counts, labels, 0), weights * counts

    def _targetType(self, pred: GPUArray) -> np.dtype:
        return LABEL_TYPE

    def _checkShapes(self, predShape: Shape, targetShape: Shape) -> None:
        checkClasses(self, predShape, self.maxlabels, self.axis)
        axis = self.axis % len(predShape)
        if targetShape != (expected := predShape[:axis] + predShape[axis + 1 :]):
            hint = "; for classes along the last axis, give axis=-1" * (targetShape == predShape[:-1])
            if targetShape == predShape:
                hint = f"; labels are class numbers, so take argmax(axis={self.axis}) of one-hot ones"
            raise CostError(
                f"{self}: scores of shape {predShape} need labels of shape {expected}, got {targetShape}{hint}"
            )

    def _checkTargets(self, predShape: Shape, values: np.ndarray) -> None:
        checkLabels(self, values if self.ignore is None else values[values != self.ignore], predShape[self.axis])


def _totalOf(weights: np.ndarray) -> float:
    return float(weights.sum(dtype=np.float64))


def _orderOfAxes(classAxis: int, ndim: int) -> list[int]:
    return [0, classAxis % ndim, *(axis for axis in range(1, ndim) if axis != classAxis % ndim)]


def upToOne(owner: Cost, name: str, value: Any, least: int = 0) -> float:
    if not isinstance(value, NUMBERS) or not least <= value <= 1:
        raise CostError(f"{owner}: {name} must be a number from {least} to 1, got {value!r}")
    return float(value)


def checkClasses(owner: Cost, shape: Shape, classes: int | None, axis: int = 1) -> None:
    if abs(axis) >= len(shape) or classes not in (None, shape[axis]):
        wanted = (
            f"(N, {classes or 'C'}, ...)" if axis == 1 else f"(N, ...) with {classes or 'C'} along a later axis {axis}"
        )
        raise CostError(f"{owner}: expected scores of shape {wanted}, got {shape}")


def checkLabels(owner: Cost, values: np.ndarray, classes: int) -> None:
    if values.dtype.kind == "f" and (fractions := values[values != np.floor(values)]).size:
        raise CostError(f"{owner}: expected whole numbers as labels, got {fractions[0]}")
    candidates = values.ravel().tolist() if values.size <= FEW_LABELS else [values.min().item(), values.max().item()]
    for extreme in (min(candidates), max(candidates)) if candidates else ():
        if not 0 <= extreme < classes:
            hint = f"; to leave such labels out, give ignore={extreme}" * (
                extreme in PADDINGS and hasattr(owner, "ignore")
            )
            raise CostError(f"{owner}: {classes} classes have labels 0 to {classes - 1}, got {extreme}{hint}")
