from collections.abc import Iterator
from typing import Any, Self

from puzzle.cost.cost import Cost
from puzzle.errors import CostError


class Multi(Cost):
    """One of `costs` for each of a net's outputs. Predictions, targets, errors and gradients are lists."""

    def __init__(self) -> None:
        self.costs: list[Cost] = []
        super().__init__()

    def __call__(self, pred: Any, target: Any, queryError: bool = True) -> Any:
        self.checkDataShape(pred, target)
        self.reset()
        self.grad = [cost(*pair, queryError=False) for cost, *pair in self._each(pred, target)]
        self.batchsize = self.costs[0].batchsize
        self.numOfSamples += self.batchsize
        return (self.getError(), self.grad) if queryError else self.grad

    def append(self, cost: Cost) -> Self:
        if not isinstance(cost, Cost) or cost is self or cost in self.costs:
            raise CostError(f"{self}: expected a cost that it does not have yet, got {cost}")
        self.costs.append(cost)
        return self

    def validate(self, pred: Any, target: Any) -> list[Any]:
        self.valError = [cost.validate(*pair) for cost, *pair in self._each(pred, target)]
        return self.valError  # type: ignore[no-any-return]

    def getError(self) -> list[Any]:
        self.error = [cost.getError() for cost in self.costs]
        return self.error  # type: ignore[no-any-return]

    def getMeanError(self) -> list[Any]:
        return [cost.getMeanError() for cost in self.costs]

    def resetAccumulator(self) -> None:
        super().resetAccumulator()
        for cost in self.costs:
            cost.resetAccumulator()

    def checkDataShape(self, pred: Any, target: Any) -> None:
        """Asks every cost, so that none has counted a batch that another then refuses."""
        for cost, *pair in self._each(pred, target):
            cost.checkDataShape(*(pair if isinstance(cost, Multi) else cost._admit(*pair)))

    def _gradientForNet(self, pred: Any, grad: Any) -> list[Any]:
        return [cost._gradientForNet(*pair) for cost, *pair in self._each(pred, grad)]

    def _checksEachBatch(self) -> bool:
        return all(cost._checksEachBatch() for cost in self.costs)

    def _checkAllTargets(self, predShapes: Any, targets: Any) -> None:
        for cost, *pair in self._each(predShapes, targets):
            cost._checkAllTargets(*pair)

    def _walk(self) -> list[Cost]:
        return [self, *(inner for cost in self.costs for inner in cost._walk())]

    def _each(self, pred: Any, target: Any) -> Iterator[tuple[Any, Any, Any]]:
        for name, given in (("predictions", pred), ("targets", target)):
            if not isinstance(given, list | tuple) or len(given) != len(self.costs) or not given:
                got = len(given) if isinstance(given, list | tuple) else "one array"
                raise CostError(f"{self}: expected a list of {name} for its {len(self.costs)} costs, got {got}")
        return zip(self.costs, pred, target, strict=True)
