from typing import Any

from puzzle.cost import Cost
from puzzle.errors import HandlerError
from puzzle.handlers import samples
from puzzle.handlers.handler import Callback, Handler
from puzzle.handlers.precision import FullPrecision, MixedPrecision
from puzzle.modules import Module
from puzzle.nesting import arraysIn, shapesOf
from puzzle.optimizers import Optimizer


class Trainer(Handler):
    """Trains a net, one epoch for each call. `cost.getMeanError()` then gives that epoch's error.

    All labels are checked before the first update, so bad input leaves the net as it was. In a net with
    batch norm, a lone last sample joins the batch before it.

    With `mixedPrecision` a float32 net runs its passes in float16, on copies of its weights, while its own stay
    float32. Gradients carry `lossScale`, which adapts; a step whose gradients overflow changes no weight.
    """

    _runsBackward = True

    def __init__(
        self,
        mod: Module,
        cost: Cost,
        optimizer: Optimizer,
        onBatchFinish: Callback | None = None,
        batchsize: int = 128,
        *,
        fuse: bool = True,
        mixedPrecision: bool = False,
    ) -> None:
        super().__init__(mod, onBatchFinish, batchsize, fuse=fuse)
        if not isinstance(cost, Cost) or not isinstance(optimizer, Optimizer):
            raise HandlerError(f"{self}: expected a Cost and an Optimizer, got {cost!r} and {optimizer!r}")
        self.cost = cost
        self.optimizer = optimizer
        self._uncheckedTargets: Any = None
        self._precision = MixedPrecision() if mixedPrecision else FullPrecision()

    @property
    def lossScale(self) -> float:
        """The factor on the gradients of the next step; 1 without `mixedPrecision`."""
        return self._precision.lossScale()

    @property
    def skippedSteps(self) -> int:
        """How many steps have overflowed under `mixedPrecision`."""
        return self._precision.skippedSteps()

    def train(self, data: Any, target: Any, random: bool = True) -> None:
        """Train for one epoch, with the samples shuffled if `random`."""
        self.handle(self._begin(data, target), random=random)

    def trainFromHost(
        self,
        data: Any,
        target: Any,
        macroBatchSize: int = 10000,
        onMacroBatchFinish: Callback | None = None,
        random: bool = True,
    ) -> None:
        """As `train`, but data on disk, such as an HDF5 dataset, is read one macro-batch at a time."""
        self.handleFromHost(self._begin(data, target), None, macroBatchSize, onMacroBatchFinish, random)

    def handleBatch(self, batch: Any, idx: int, state: Any) -> None:
        accumulates = not self._zeroesOnlyTheNet()
        try:
            with self._precision.passes(self.module):
                self._findGradients(batch, accumulates)
        except BaseException:
            self.module._undoForward()
            raise
        self._precision.update(self.optimizer, accumulates)

    def _findGradients(self, batch: Any, accumulates: bool) -> None:
        (data, target), schedule, precision = batch, self._schedule, self._precision
        pred = schedule.forward(precision.forNet(data))
        grad = self.cost._gradientForNet(pred, self.cost(precision.forCost(pred), target, queryError=False))
        if self._uncheckedTargets is not None:
            # It waits for the first prediction, since only that tells how many classes there are.
            targets, self._uncheckedTargets = self._uncheckedTargets, None
            if next(arraysIn(targets)).shape[0] > len(next(arraysIn(target))):
                self.cost._checkAllTargets(shapesOf(pred), targets)
        overwrites = schedule.canOverwriteGradients and not accumulates
        if not overwrites:
            precision.zeroGradients(self.optimizer)
        schedule.backward(precision.forBackward(grad), momentum=0.0 if overwrites else 1.0)

    def _begin(self, data: Any, target: Any) -> list[Any]:
        pair = samples.asPair(self, data, target)
        if self.optimizer.module is None:
            raise HandlerError(f"{self}: the optimizer has no net; call optimizer.setupOn(net) first")
        other = self.optimizer.module
        if other is not self.module and self.module.getVarTable().keys().isdisjoint(other.getVarTable()):
            raise HandlerError(f"{self}: the optimizer was set up on another net, {other}")

        self.optimizer._checkRates()
        self._uncheckedTargets = pair[1]
        self.cost.resetAccumulator()
        self._setMode(train=True)
        return pair

    def _zeroesOnlyTheNet(self) -> bool:
        zero = getattr(self.optimizer.zeroGradParams, "__func__", None)
        return zero is Optimizer.zeroGradParams and self.optimizer.module is self.module
