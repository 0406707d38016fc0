import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from puzzle.core.arguments import realNumber
from puzzle.core.array import GPUArray
from puzzle.core.nesting import arraysIn, mapArrays
from puzzle.cost.array_cost import ClassCost
from puzzle.cost.bce import BCE
from puzzle.cost.composite import Composite
from puzzle.cost.cost import Cost
from puzzle.cost.l1_hinge import L1Hinge
from puzzle.cost.pairs import Contrastive
from puzzle.errors import CostError
from puzzle.kernels.vector import addAll
from puzzle.modules.last_call import markGradient

COUNT_MISTAKES = (BCE, ClassCost, Contrastive, L1Hinge)  # The costs that validate by the share of wrong labels.


class Sum(Composite):
    """The sum of `costs` of one prediction and one target, each times its weight. `a + 0.5 * b` makes one too.

    Each of them keeps its own errors, without the weight. The validation measure is that of the first cost that
    counts wrong labels; or if none does, the weighted sum of their measures. For several outputs, see `Multi`.
    """

    def __init__(self, costs: Iterable[Cost], weights: Iterable[float] | None = None) -> None:
        super().__init__()
        self.costs = tuple(costs) if isinstance(costs, Iterable) else ()
        if not self.costs or not all(isinstance(cost, Cost) for cost in self.costs):
            raise CostError(f"{self}: expected a list of costs, got {costs!r}")
        if len(set(map(id, self._walk()))) < len(self._walk()):
            raise CostError(f"{self}: a cost keeps its own errors, so it can be only one of the terms; make another")
        given = [1.0] * len(self.costs) if weights is None else list(weights) if isinstance(weights, Iterable) else []
        if len(given) != len(self.costs):
            raise CostError(f"{self}: expected a weight for each of its {len(self.costs)} costs, got {weights!r}")
        self.weights = tuple(realNumber(self, "a weight", weight, error=CostError) for weight in given)

    def validate(self, pred: Any, target: Any) -> Any:
        if isinstance(main := self._main(), COUNT_MISTAKES):
            self.valError = main.validate(pred, target)
        else:
            self.valError = self._total(cost.validate(pred, target) for cost in self.costs)
        return self.valError

    def getError(self) -> float:
        self.error = error = self._total(cost.getError() for cost in self.costs)
        return error

    def getMeanError(self) -> float:
        return self._total(cost.getMeanError() for cost in self.costs)

    def _total(self, errors: Iterable[Any]) -> float:
        return sum(weight * totalOf(error) for weight, error in zip(self.weights, errors, strict=True))

    def _each(self, pred: Any, target: Any) -> Iterator[tuple[Any, Any, Any]]:
        return ((cost, pred, target) for cost in self.costs)

    def _joined(self, pred: Any, grads: list[Any]) -> Any:
        markGradient(grad := self._scaledGradient(pred, itertools.repeat(1.0)), pred)
        return grad

    def _scaledGradient(self, pred: Any, factors: Iterator[float]) -> Any:
        terms = [
            cost._scaledGradient(pred, map(weight.__mul__, factors))
            for cost, weight in zip(self.costs, self.weights, strict=True)
        ]
        sums: Iterator[GPUArray] = map(addAll, zip(*map(arraysIn, terms), strict=True))
        return terms[0] if len(terms) == 1 else mapArrays(lambda _: next(sums), terms[0])

    def _operands(self) -> list[Any] | None:
        return None if (operands := super()._operands()) is None else [*operands, self.weights]

    def _conclude(self, grad: Any, samples: int) -> None:
        for cost in self.costs:
            cost._conclude(None, samples)
        super()._conclude(grad, self.costs[0].batchsize)

    def _main(self) -> Cost:
        mains = [cost._main() for cost in self.costs]
        main: Cost = next((cost for cost in mains if isinstance(cost, COUNT_MISTAKES)), mains[0])
        return main

    def _splitTarget(self, target: Any) -> tuple[Any, Any]:
        return self._main()._splitTarget(target)

    def _validationCount(self, samples: int) -> float:
        return sum(self._main()._countsOfTerms(samples))


def totalOf(error: Any) -> float:
    """A Multi's errors come as a list."""
    return sum(map(totalOf, error)) if isinstance(error, list | tuple) else float(error)
