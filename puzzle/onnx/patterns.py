"""Arrays that a `forward` makes to fit a free axis: repeated values, counts, and masks such as a triangle."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from puzzle.onnx.varying import CannotFollowError, merged

if TYPE_CHECKING:
    from puzzle.onnx.builder import Builder


class Pattern:
    """Given the array of each trace. The largest suggests a pattern, which all must then have."""

    def __init__(self, graph: Builder, arrays: Sequence[np.ndarray], dtype: type) -> None:
        self._graph, self._arrays, self._dtype = graph, arrays, dtype
        self._shape = merged([array.shape for array in arrays])
        largest = max(arrays, key=lambda array: (np.prod(np.minimum(array.shape, 33)), array.size))
        self._axes = [
            axis for axis in range(largest.ndim) if largest.size and np.any(largest != largest.take([0], axis))
        ]
        self._core = largest[tuple(slice(None if axis in self._axes else 1) for axis in range(largest.ndim))]
        self._grids = [np.indices(array.shape, sparse=True) for array in arrays]

    def built(self) -> str:
        if (found := self._repetition() or self._band() or self._count()) is None:
            cause = "it makes an array that is another at each size or call, and no repetition, count or band"
            cause += " (a table that is made once and then sliced would do)"
            raise CannotFollowError(cause, [(array.shape, hash(array.tobytes())) for array in self._arrays])
        return self._graph.op("Expand", found, self._graph.integers(self._shape))

    def _repetition(self) -> str | None:
        isFixed = all(isinstance(self._shape[axis], int) for axis in self._axes)
        if isFixed and all(np.all(array == self._core) for array in self._arrays):
            return self._graph.constant(self._core, self._dtype)
        return None

    def _band(self) -> str | None:
        """One value on a run of diagonals, which may be endless on one side, and another everywhere else."""
        if len(self._axes) != 2 or len(values := np.unique(square := self._core.squeeze())) != 2:
            return None
        graph, (down, across) = self._graph, self._axes
        for inside, outside in values, values[::-1]:
            diagonals = np.flatnonzero(np.concatenate([square[:0:-1, 0], square[0]]) == inside) + 1 - len(square)
            low = -(2**62) if square[-1, 0] == inside else diagonals.min(initial=2**62)
            high = 2**62 if square[0, -1] == inside else diagonals.max(initial=-(2**62))
            bands = ((grid[across] >= grid[down] + low) & (grid[across] <= grid[down] + high) for grid in self._grids)
            if all(np.all(x == np.where(band, inside, outside)) for x, band in zip(self._arrays, bands, strict=True)):
                lead = graph.op("Sub", self._places(across), self._places(down))
                ends = (
                    graph.op("LessOrEqual", graph.integers(low), lead),
                    graph.op("Less", lead, graph.integers(high + 1)),
                )
                chosen = graph.op("Where", graph.op("And", *ends), float(inside), float(outside))
                return graph.op("Cast", chosen, to=self._dtype)
        return None

    def _count(self) -> str | None:
        """Even steps along each axis, from a first value that may itself follow a size."""
        graph, core = self._graph, self._core.astype(np.float64)
        firsts = [(array if array.size else core).flat[0].item() for array in self._arrays]
        if self._axes and (self._dtype is np.bool_ or not np.isfinite(core).all()):
            return None
        steps = {axis: np.diff(core, axis=axis).mean() for axis in self._axes}
        for array, first, grid in zip(self._arrays, firsts, self._grids, strict=True):
            line: Any = first + sum(step * grid[axis] for axis, step in steps.items())
            if not np.allclose(array, line, rtol=1e-6 * (self._dtype is np.float32), atol=0):
                return None
        result = graph.constant(merged(firsts), self._dtype)
        for axis, step in steps.items():
            places = graph.op("Cast", self._places(axis), to=self._dtype)
            result = graph.op("Add", result, graph.op("Mul", places, graph.constant(step, self._dtype)))
        return result

    def _places(self, axis: int) -> str:
        counted = self._graph.countTo(self._graph.integers(self._shape[axis]))
        return self._graph.reshape(counted, [-1, *[1] * (self._core.ndim - 1 - axis)])
