from collections.abc import Iterable, Iterator
from typing import Any, Self

from puzzle.cost.composite import Composite
from puzzle.cost.cost import Cost
from puzzle.errors import CostError


class Multi(Composite):
    """One of `costs` for each of a net's outputs. Predictions, targets, errors and gradients are lists.

    Give them to the constructor, or `append` them. `0.5 * cost` gives an output a weight.
    """

    def __init__(self, costs: Iterable[Cost] = ()) -> None:
        self.costs: list[Cost] = []
        super().__init__()
        for cost in costs if isinstance(costs, Iterable) else [costs]:
            self.append(cost)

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

    def _joined(self, pred: Any, grads: list[Any]) -> list[Any]:
        return grads

    def _conclude(self, grad: Any, samples: int) -> None:
        for cost, part in zip(self.costs, grad or [None] * len(self.costs), strict=True):
            cost._conclude(part, samples)
        super()._conclude(grad, self.costs[0].batchsize)

    def _gradientForNet(self, pred: Any, grad: Any) -> list[Any]:
        return [cost._gradientForNet(*pair) for cost, *pair in self._each(pred, grad)]

    def _scaledGradient(self, pred: Any, factors: Iterator[float]) -> list[Any]:
        return [cost._scaledGradient(part, factors) for cost, part, _ in self._each(pred, pred)]

    def _validationCount(self, samples: int) -> list[Any]:
        return [cost._validationCount(samples) for cost in self.costs]

    def _each(self, pred: Any, target: Any) -> Iterator[tuple[Any, Any, Any]]:
        for name, given in (("predictions", pred), ("targets", target)):
            if not isinstance(given, list | tuple) or len(given) != len(self.costs) or not given:
                got = len(given) if isinstance(given, list | tuple) else "one array"
                raise CostError(f"{self}: expected a list of {name} for its {len(self.costs)} costs, got {got}")
        return zip(self.costs, pred, target, strict=True)
