from typing import Any

import numpy as np

from puzzle.core.array import (
    GPUArray,
    misplaced,
    numbersIn,
    to_gpu,
    upload,
    wrapForeign,
)
from puzzle.core.configurable import Configurable
from puzzle.core.devices import currentDevice
from puzzle.core.host_copy import hostValues
from puzzle.core.nesting import arraysIn, lengthOf, mapArrays
from puzzle.core.notices import warnOnce
from puzzle.errors import CostError
from puzzle.gpuarray import zeros
from puzzle.kernels.dispatch import SINGLE
from puzzle.kernels.layout import contiguous
from puzzle.kernels.softmax import LABEL_TYPE
from puzzle.kernels.vector import addUpLosses
from puzzle.modules.last_call import markGradient
from puzzle.ops.ranges import sourceOfProbabilities


class Cost(Configurable):
    """The base of every cost.

    A subclass overrides `calcGrad`, which returns -d(error)/d(pred); `calcError`, which puts error times
    batch size in `devErr` and adds that to `accumErr`; and `calcVal`, which returns the validation measure.
    """

    anyLayout = False  # Set it to get arrays as the last layer left them, rather than C-contiguous.

    _refusal = CostError
    _keepsArguments = True
    _uncheckedNames = frozenset(["grad", "error", "valError", "batchsize", "numOfSamples", "accumErr"])
    _takesLogits = False
    _validatesByRank = False  # Then probabilities give the same measure as logits.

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

    def __call__(self, pred: Any, target: Any, queryError: bool = True) -> Any:
        """Return (error, gradient); or the gradient alone, without waiting for the device, if not `queryError`."""
        pred, target = self._admit(pred, target)
        self.checkDataShape(pred, target)
        self._compute(pred, target)
        self._count(self.getBatchsize(pred))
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
        """The mean over all samples since `resetAccumulator`, which a Trainer calls at the start of an epoch."""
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

    def _compute(self, pred: Any, target: Any) -> None:
        self._tellOfProbabilities(pred)
        self.reset()
        self.grad = self.calcGrad(pred, target)
        self.calcError(pred, target)

    def _count(self, batchsize: int) -> None:
        vars(self).update(batchsize=batchsize, numOfSamples=self.numOfSamples + batchsize)

    def _operands(self) -> list[Any] | None:
        """All that `_compute` reads or writes besides its arguments; None if that is not known."""
        return None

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

    def _splitTarget(self, target: Any) -> tuple[Any, Any]:
        """The labels, and their weights or None. The weights' axes are the first ones of the labels, or of size 1."""
        return target, None

    def _main(self) -> "Cost":
        """The cost that tells what the predictions mean: itself, or for a sum one of its terms."""
        return self

    def _walk(self) -> list["Cost"]:
        """Itself, and the costs that it is made of."""
        return [self]

    def _recordSum(self, losses: GPUArray, perSample: int) -> None:
        """A sample's error is the mean of that many of the losses."""
        addUpLosses(losses, perSample, self.devErr, self.accumErr)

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
