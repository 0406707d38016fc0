from typing import Any

from puzzle.modules import Module
from puzzle.training.divergence import tellOfOverflow
from puzzle.training.handler import Callback, Handler
from puzzle.training.precision import FullPrecision, precisionFor


class Evaluator(Handler):
    """A handler that only runs its net forward."""

    _precision = FullPrecision()  # For those that 0.1.0 pickled.

    def __init__(
        self,
        mod: Module,
        onBatchFinish: Callback | None = None,
        batchsize: int = 128,
        *,
        fuse: bool = True,
        mixedPrecision: bool | str = False,
    ) -> None:
        super().__init__(mod, onBatchFinish, batchsize, fuse=fuse)
        self._precision = precisionFor(self, mixedPrecision, trains=False)

    def _evaluate(self, data: Any) -> Any:
        with self._precision.passes(self.module):
            result = self._tracedOutputs(data)
        tellOfOverflow(self, result)
        return result
