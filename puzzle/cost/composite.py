from collections.abc import Iterator
from typing import Any

from puzzle.core.array import GPUArray
from puzzle.cost.array_cost import METHODS
from puzzle.cost.cost import Cost


class Composite(Cost):
    """A cost that is made of `costs`. Each of them keeps its own errors, and counts by its own weights."""

    costs: Any

    def __call__(self, pred: Any, target: Any, queryError: bool = True) -> Any:
        self.checkDataShape(pred, target)
        self.reset()
        self.grad = self._joined(pred, [cost(*pair, queryError=False) for cost, *pair in self._each(pred, target)])
        self._countBatch(self.costs[0].batchsize)
        return (self.getError(), self.grad) if queryError else self.grad

    def resetAccumulator(self) -> None:
        super().resetAccumulator()
        for cost in self.costs:
            cost.resetAccumulator()

    def checkDataShape(self, pred: Any, target: Any) -> None:
        """Asks every cost, so that none has counted a batch that another then refuses."""
        for cost, *pair in self._each(pred, target):
            cost.checkDataShape(*(pair if isinstance(cost, Composite) else cost._admit(*pair)))

    def _countsOfTerms(self, samples: int) -> list[float]:
        return [count for cost in self.costs for count in cost._countsOfTerms(samples)]

    def _countsIn(self, target: Any) -> list[float]:
        return [count for cost, _, part in self._each(self.costs, target) for count in cost._countsIn(part)]

    def _operands(self) -> list[Any] | None:
        parts = [cost._operands() for cost in self.costs]
        if not self._builtIn or None in parts or not vars(self).keys().isdisjoint(METHODS):
            return None
        return [operand for part in parts for operand in part]

    def _inputsFor(self, pred: Any, target: Any) -> list[GPUArray]:
        return [array for cost, *pair in self._each(pred, target) for array in cost._inputsFor(*pair)]

    def _checksEachBatch(self) -> bool:
        return all(cost._checksEachBatch() for cost in self.costs)

    def _checkAllTargets(self, predShapes: Any, targets: Any) -> None:
        for cost, *pair in self._each(predShapes, targets):
            cost._checkAllTargets(*pair)

    def _walk(self) -> list[Cost]:
        return [self, *(inner for cost in self.costs for inner in cost._walk())]

    def _computeFrom(self, pred: Any, inputs: Iterator[GPUArray]) -> None:
        for cost, part, _ in self._each(pred, pred):
            cost._computeFrom(part, inputs)
        self.grad = self._joined(pred, [cost.grad for cost in self.costs])

    def _each(self, pred: Any, target: Any) -> Iterator[tuple[Any, Any, Any]]:
        """Each cost, with its prediction and its target."""
        raise NotImplementedError

    def _joined(self, pred: Any, grads: list[Any]) -> Any:
        """Its gradient, from those of its costs."""
        raise NotImplementedError
