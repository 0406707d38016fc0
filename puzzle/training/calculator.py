from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from puzzle.core.array import GPUArray, Shape
from puzzle.core.nesting import arraysIn, lengthOf, mapArrays
from puzzle.errors import HandlerError
from puzzle.training import samples, streams
from puzzle.training.evaluator import Evaluator
from puzzle.training.handler import Callback
from puzzle.training.indexed import asDataset


@dataclass
class Outputs:
    """Room for all samples' outputs, made when the first batch shows their shapes.

    Where the `count` is not known, it is 0, and the room doubles as needed.
    """

    count: int
    allocate: Callable[[Shape, np.dtype], Any]
    arrays: Any = None
    filled: int = 0
    isRagged: bool = False  # Batches differ in length, so the room starts as zeros and widens as needed.

    def resize(self, count: int) -> None:
        def moved(old: Any) -> Any:
            new = self.allocate((count, *old.shape[1:]), old.dtype)
            new[: self.filled] = old[: self.filled]
            return new

        self.arrays, self.count = mapArrays(moved, self.arrays), count

    def widen(self, result: Any) -> None:
        parts = arraysIn(result)

        def widened(old: Any) -> Any:
            shape = (self.count, *map(max, old.shape[1:], next(parts).shape[1:]))
            if self.filled and shape == old.shape:
                return old
            (new := self.allocate(shape, old.dtype)).fill(0)
            if self.filled:
                new[tuple(map(slice, old.shape))] = old
            return new

        self.arrays = mapArrays(widened, self.arrays)


class Calculator(Evaluator):
    """Runs a net in eval mode, and returns its outputs in the order of the samples.

    With `mixedPrecision="bfloat16"`, products and convolutions round their inputs to it, as in a `Trainer`.
    """

    def calc(self, data: Any) -> Any:
        """Return device arrays."""
        return self._outputsFor(data, GPUArray)

    def calcFromHost(self, data: Any, macroBatchSize: int = 10000, onMacroBatchFinish: Callback | None = None) -> Any:
        """Return NumPy arrays. Data on disk is read one macro-batch at a time."""
        data, outputs = self._begin(data, np.empty)
        self.handleFromHost(data, outputs, macroBatchSize, onMacroBatchFinish, random=False)
        return outputs.arrays

    def handleBatch(self, batch: Any, idx: int, state: Outputs) -> None:
        size = lengthOf(batch)
        result = self._evaluate(batch)
        if state.arrays is None:
            state.arrays = mapArrays(lambda part: state.allocate((state.count, *part.shape[1:]), part.dtype), result)
        if state.filled + size > state.count:
            state.resize(2 * state.filled + size)
        if state.isRagged:
            state.widen(result)
        for whole, part in zip(arraysIn(state.arrays), arraysIn(result), strict=True):
            if state.isRagged:
                whole = whole[:, *map(slice, part.shape[1:])]
            if part.shape != (expected := (size, *whole.shape[1:])):
                fault = f"expected an output of shape {expected} for this batch, got {part.shape}"
                hint = "; axis 0 is that of the samples, so give a single one as x[None]" * (part.shape[:1] != (size,))
                raise HandlerError(f"{self}: {fault}{hint}")
            whole[state.filled : state.filled + size] = part
        state.filled += size

    def _outputsFor(self, data: Any, allocate: Callable[[Shape, np.dtype], Any]) -> Any:
        data, outputs = self._begin(data, allocate)
        self.handle(data, outputs, random=False)
        if outputs.filled < outputs.count:
            outputs.resize(outputs.filled)
        return outputs.arrays

    def _begin(self, data: Any, allocate: Callable[[Shape, np.dtype], Any]) -> tuple[Any, Outputs]:
        data = asDataset(data)
        data, count = (
            (data, 0) if streams.isStream(data) else samples.asSamples(self, self._inTrainedOrder("data", data))
        )
        self._setMode(train=False)
        return data, Outputs(count, allocate, isRagged=samples.isRagged(data))
