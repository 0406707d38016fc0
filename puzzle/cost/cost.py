import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from puzzle.core.access import misplaced
from puzzle.core.arguments import realNumber
from puzzle.core.array import GPUArray, numbersIn, to_gpu, upload, wrapForeign
from puzzle.core.configurable import Configurable
from puzzle.core.devices import currentDevice
from puzzle.core.host_copy import hostValues
from puzzle.core.nesting import arraysIn, lengthOf, mapArrays
from puzzle.core.notices import warnOnce
from puzzle.errors import CostError
from puzzle.gpuarray import zeros
from puzzle.kernels.broadcast import weigh
from puzzle.kernels.dispatch import SINGLE
from puzzle.kernels.layout import contiguous
from puzzle.kernels.portable import widened
from puzzle.kernels.softmax import LABEL_TYPE
from puzzle.kernels.vector import addUpLosses, multiply, total, weightedAdd
from puzzle.modules.last_call import markGradient
from puzzle.ops.ranges import sourceOfProbabilities


class Weighing(NamedTuple):
    """A batch's weights. The array broadcasts against the prediction."""

    total: float  # Of the weights as they were given.
    factors: GPUArray  # On the terms of the plain mean, so their own mean is 1; unless all are 0.


class Cost(Configurable):
    """The base of every cost.

    A subclass overrides `calcGrad`, which returns -d(error)/d(pred); `calcError`, which puts error times
    batch size in `devErr` and adds that to `accumErr`; and `calcVal`, which returns the validation measure.

    `a + 0.5 * b` is the `Sum` of two costs.
    """

    anyLayout = False  # Set it to get arrays as the last layer left them, rather than C-contiguous.

    _refusal = CostError
    _keepsArguments = True
    _uncheckedNames = frozenset(["grad", "error", "valError", "batchsize", "numOfSamples", "accumErr"])
    _takesLogits = False
    _validatesByRank = False  # Then probabilities give the same measure as logits.
    _weighing: Weighing | None = None  # Of the batch that was last admitted.
    _weightOfSample = 1  # In that batch, if it has no weighing.
    _meanWeight = math.nan  # Of the `numOfSamples`. If it is not known, they weigh as the next ones do.

    def __init__(self) -> None:
        self.devErr = zeros((), np.float64)
        self.accumErr = zeros((), np.float64)
        self.batchsize = 0
        self.numOfSamples = 0
        self.grad: Any = None
        self.error: Any = None
        self.valError: Any = None

    def __str__(self) -> str:
        return f"Cost {type(self).__name__}"

    def __add__(self, other: "Cost") -> "Cost":
        return _sumOf([self, other], 1) if isinstance(other, Cost) else NotImplemented

    def __radd__(self, other: int) -> "Cost":
        return self if other == 0 else NotImplemented  # Python's `sum` starts from 0.

    def __mul__(self, weight: float) -> "Cost":
        return _sumOf([self], weight)

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> "Cost":
        return self * (1 / divisor)

    def __call__(self, pred: Any, target: Any, queryError: bool = True) -> Any:
        """Return (error, gradient); or the gradient alone, without waiting for the device, if not `queryError`."""
        pred, target = self._admit(pred, target)
        self.checkDataShape(pred, target)
        self._computeBatch(pred, target)
        self._countBatch(self.getBatchsize(pred))
        markGradient(self.grad, pred)
        if not queryError:
            return self.grad
        self._explainError(error := self.getError(), target)
        return error, self.grad

    def validate(self, pred: Any, target: Any) -> Any:
        """Return the validation measure of one batch. Nothing is accumulated."""
        pred, target = self._admit(pred, target)
        self.checkValDataShape(pred, target)
        if not self._validatesByRank:
            self._tellOfProbabilities(pred)
        self.valError = self.calcVal(pred, target)
        self._explainError(self.valError, target)
        return self.valError

    def getError(self) -> Any:
        """The last batch's error."""
        if not self.batchsize:
            raise CostError(f"{self}: there is no error before the first batch")
        self.error = float(self.devErr) / self.batchsize
        return self.error

    def getMeanError(self) -> Any:
        """The mean over all that counted since `resetAccumulator`, which a Trainer calls at the start of an epoch."""
        if not self.numOfSamples:
            raise CostError(f"{self}: there is no mean error, as no batch came since the accumulator was reset")
        return float(self.accumErr) / self.numOfSamples

    def getValError(self) -> Any:
        return self.valError

    def resetAccumulator(self) -> None:
        self.accumErr.fill(0)
        self.numOfSamples = 0

    def reset(self) -> None:
        """Forget the last batch's gradient and results."""
        vars(self).update(grad=None, error=None, valError=None)

    def getBatchsize(self, pred: Any) -> int:
        return lengthOf(pred)

    def calcGrad(self, pred: Any, target: Any) -> Any:
        raise NotImplementedError(f"{self} does not define calcGrad")

    def calcError(self, pred: Any, target: Any) -> None:
        raise NotImplementedError(f"{self} does not define calcError")

    def calcVal(self, pred: Any, target: Any) -> Any:
        raise NotImplementedError(f"{self} does not define calcVal")

    def checkDataShape(self, pred: Any, target: Any) -> None:
        """Raise `CostError` if the two do not fit."""

    def checkValDataShape(self, pred: Any, target: Any) -> None:
        self.checkDataShape(pred, target)

    def _computeBatch(self, pred: Any, target: Any) -> None:
        self._tellOfProbabilities(pred)
        self.reset()
        self.grad = self.calcGrad(pred, target)
        self.calcError(pred, target)

    def _countBatch(self, samples: int, weight: float | None = None) -> None:
        """The counts are of samples, whatever those weigh. So `accumErr` is kept as their count times the mean."""
        mean = weight = self._weightIn(samples) if weight is None else weight
        earlier, before = self.numOfSamples, self._meanWeight
        if earlier and samples and before != weight and not math.isnan(before):
            mean = (earlier * before + samples * weight) / (earlier + samples)
            weightedAdd(self.accumErr, before / mean, self.devErr, (weight - before) / mean, out=self.accumErr)
        vars(self).update(batchsize=samples, numOfSamples=earlier + samples, _meanWeight=mean)

    def _weightIn(self, samples: int) -> float:
        """The mean weight of the last batch's samples."""
        return self._weightOfSample if self._weighing is None else self._weighing.total / samples

    def _restoreSums(self, error: float, samples: float, meanWeight: float) -> None:
        self.accumErr.fill(error)
        vars(self).update(numOfSamples=round(samples), _meanWeight=float(meanWeight))

    def _addParts(self, errors: np.ndarray, samples: np.ndarray, weights: np.ndarray) -> None:
        """Count a batch that has run in parts, from the `devErr`, the size and the mean weight of each."""
        weight = float(weights @ samples / (samples.sum() or 1))
        self.devErr.fill(error := errors @ weights / (weight or 1))
        self.accumErr.fill(float(self.accumErr) + error)
        self._countBatch(round(samples.sum()), weight)

    def _countsOfTerms(self, samples: int) -> list[float]:
        """What the last batch weighs beside others, for each of the single costs that it is made of."""
        return [samples * self._weightOfSample if self._weighing is None else self._weighing.total]

    def _countsIn(self, target: Any) -> list[float]:
        """The same for a batch that is yet to come."""
        return [lengthOf(target)]

    def _validationCount(self, samples: int) -> Any:
        """The same for its validation measure, and nested as that is."""
        return self._countsOfTerms(samples)[0]

    def _operands(self) -> list[Any] | None:
        """All that `_computeFrom` reads or writes besides its arguments; None if that is not known.

        Where it is known, a call may be made in the next three parts, of which the second can be replayed.
        """
        return None

    def _inputsFor(self, pred: Any, target: Any) -> list[GPUArray]:
        """Check a batch whose prediction has no values yet, and put all that comes from its target on the device."""
        raise NotImplementedError

    def _computeFrom(self, pred: Any, inputs: Iterator[GPUArray]) -> None:
        raise NotImplementedError

    def _conclude(self, grad: Any, samples: int) -> None:
        vars(self).update(grad=grad, error=None, valError=None)
        self._countBatch(samples)

    def _tellOfProbabilities(self, pred: Any) -> None:
        scores = next(arraysIn(pred)) if self._takesLogits and self._builtIn else None
        if scores is not None and (source := sourceOfProbabilities(scores)):
            fault = f"it takes logits, but is given the probabilities of a {source}, and so has them squashed twice"
            warnOnce(self, "logits", f"{fault}; leave that layer out of the net that it trains")

    def _explainError(self, error: Any, target: Any) -> None:
        """Tell the user if the error is not finite, and the targets are to blame."""

    def _gradientForNet(self, pred: Any, grad: Any) -> Any:
        """The gradient with an array for each of the prediction's, as the net that made it needs."""
        return grad

    def _scaledGradient(self, pred: Any, factors: Iterator[float]) -> Any:
        """`_gradientForNet` of the last batch, with a factor on each single cost."""
        factor, grad = next(factors), mapArrays(self._onDevice, self._gradientForNet(pred, self.grad))
        return grad if factor == 1 else mapArrays(lambda array: scaled(array, factor), grad)

    def _splitTarget(self, target: Any) -> tuple[Any, Any]:
        """The labels, and their weights or None. The weights have the labels' first axes, or 1 in place of some."""
        return target, None

    def _main(self) -> "Cost":
        """The cost that tells what the predictions mean: itself, or for a sum one of its terms."""
        return self

    def _walk(self) -> list["Cost"]:
        """Itself, and the costs that it is made of."""
        return [self]

    def _recordSum(self, losses: GPUArray, perSample: int) -> None:
        """A sample's error is the mean of that many of the losses."""
        if self._weighing is not None:
            weighed = weigh(widened(losses), self._weighing.factors)
            losses, perSample = weighed, perSample * (weighed.size // losses.size)
        addUpLosses(losses, perSample, self.devErr, self.accumErr)

    def _meanOf(self, values: GPUArray) -> float:
        """Over the batch, by its weights."""
        if self._weighing is None:
            return float(total(values)) / values.size
        weights = self._weighing.factors
        values = weigh(widened(values), weights)
        return float(total(values)) / (float(total(weights)) * (values.size // weights.size) or 1)

    def _admit(self, pred: Any, target: Any) -> tuple[Any, Any]:
        return mapArrays(self._onDevice, pred), mapArrays(self._onDevice, target)

    def _onDevice(self, array: Any) -> GPUArray:
        """Host floats become float32, and host integers int32 if they fit."""
        if isinstance(array := wrapForeign(array), GPUArray):
            if array.device is not currentDevice():
                raise CostError(f"{self}: {misplaced(array)}")
            return array if self.anyLayout or self._builtIn else contiguous(array)
        values = self._values(array)
        if values.dtype.kind == "f":
            return upload(values, SINGLE)
        return upload(values, LABEL_TYPE) if np.array_equal(values, values.astype(LABEL_TYPE)) else to_gpu(values)

    def _values(self, array: Any) -> np.ndarray:
        array = wrapForeign(array)
        return hostValues(array) if isinstance(array, GPUArray) else numbersIn(self, array, CostError)

    def _checksEachBatch(self) -> bool:
        """Whether a call refuses all that `_checkAllTargets` would."""
        return True

    def _checkAllTargets(self, predShapes: Any, targets: Any) -> None:
        """Raise `CostError` if any of an epoch's targets, which may be on disk, does not suit such predictions."""


def scaled(array: GPUArray, factor: float) -> GPUArray:
    """Integers in a prediction, such as lengths, have gradients of zero."""
    return multiply(array, factor) if array.dtype.kind == "f" else array


def _sumOf(costs: list[Cost], factor: float) -> Cost:
    """One flat sum, so that its `costs` and `weights` are those that the program wrote."""
    from puzzle.cost.sum import Sum  # Late, as it is a Cost.

    sums = [cost if type(cost) is Sum else Sum([cost]) for cost in costs]
    factor = realNumber(sums[0], "a weight", factor, error=CostError)
    return Sum([cost for part in sums for cost in part.costs], [factor * x for part in sums for x in part.weights])
