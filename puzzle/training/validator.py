from collections.abc import Sequence
from typing import Any

import numpy as np

from puzzle.core.nesting import lengthOf
from puzzle.cost import Cost
from puzzle.cost.sum import totalOf
from puzzle.errors import HandlerError
from puzzle.modules import Module
from puzzle.training import streams
from puzzle.training.evaluator import Evaluator
from puzzle.training.handler import Callback


class Validator(Evaluator):
    """Measures a net in eval mode: the mean of `cost.validate` over all that counts, which it also keeps in `error`."""

    def __init__(
        self,
        mod: Module,
        cost: Cost,
        onBatchFinish: Callback | None = None,
        batchsize: int = 128,
        *,
        fuse: bool = True,
        mixedPrecision: bool | str = False,
    ) -> None:
        super().__init__(mod, onBatchFinish, batchsize, fuse=fuse, mixedPrecision=mixedPrecision)
        if not isinstance(cost, Cost):
            raise HandlerError(f"{self}: expected a Cost, got {cost!r}")
        self.cost = cost
        self.error: Any = None

    def validate(self, data: Any, target: Any = None) -> Any:
        """Without `target`, the data is a data set with labels, or an iterable of (data, target) batches."""
        pair, results = self._begin(data, target)
        self.handle(pair, results, random=False)
        return self._finish(results)

    def validateFromHost(
        self, data: Any, target: Any, macroBatchSize: int = 10000, onMacroBatchFinish: Callback | None = None
    ) -> Any:
        """As `validate`, but data on disk is read one macro-batch at a time."""
        pair, results = self._begin(data, target)
        self.handleFromHost(pair, results, macroBatchSize, onMacroBatchFinish, random=False)
        return self._finish(results)

    def handleBatch(self, batch: Any, idx: int, state: list[tuple[Any, Any]]) -> None:
        data, target = batch
        error = self.cost.validate(self._evaluate(data), target)
        state.append((error, self.cost._validationCount(lengthOf(data))))

    def _begin(self, data: Any, target: Any) -> tuple[Any, list[tuple[Any, Any]]]:
        pair = streams.labelled(self, data, target, self._pairOf)
        self._setMode(train=False)
        return pair, []

    def _finish(self, results: list[tuple[Any, Any]]) -> Any:
        errors, sizes = zip(*results, strict=True)
        self.error = _mean(errors, sizes)
        return self.error


def _mean(errors: Sequence[Any], sizes: Sequence[Any]) -> Any:
    """Of numbers, or of lists of them nested as a Multi's costs are. Where nothing counts, each error is 0."""
    if isinstance(errors[0], list | tuple):
        columns = list(zip(*errors, strict=True))
        isEach = isinstance(sizes[0], list) and len(sizes[0]) == len(columns)
        return [_mean(column, [size[n] for size in sizes] if isEach else sizes) for n, column in enumerate(columns)]
    weights = list(map(totalOf, sizes))
    return np.average(np.array(errors, np.float64), axis=0, weights=weights if any(weights) else None).tolist()
