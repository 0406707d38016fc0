"""Arrays that a `forward` makes to fit a free axis: repeated values, counts and triangular masks."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from puzzle.onnx.varying import CannotFollowError, merged

if TYPE_CHECKING:
    from puzzle.onnx.builder import Builder


def patterned(graph: "Builder", arrays: Sequence[np.ndarray], dtype: type) -> str:
    """Given the array of each trace. The largest suggests a pattern, which all must then have."""
    largest, shape = max(arrays, key=np.size), merged([array.shape for array in arrays])
    axes = [axis for axis in range(largest.ndim) if np.any(largest != largest.take([0], axis))]
    core = largest[tuple(slice(None if axis in axes else 1) for axis in range(largest.ndim))]
    firsts = [(array if array.size else largest).flat[0].item() for array in arrays]

    def places(axis: int) -> str:
        counted = graph.countTo(graph.integers(shape[axis]))
        return graph.reshape(counted, [-1, *[1] * (largest.ndim - 1 - axis)])

    def pattern() -> str | None:
        if not axes and all(np.all(array == first) for array, first in zip(arrays, firsts, strict=True)):
            return graph.constant(merged(firsts), dtype)
        if all(isinstance(shape[axis], int) for axis in axes) and all(np.all(array == core) for array in arrays):
            return graph.constant(core, dtype)
        grids = [np.indices(array.shape, sparse=True) for array in arrays]
        if len(axes) == 1 and dtype is not np.bool_:
            step = (core.flat[-1] - core.flat[0]).item() / (core.size - 1)
            lines = (first + step * grid[axes[0]] for first, grid in zip(firsts, grids, strict=True))
            if all(np.allclose(array, line, rtol=1e-6, atol=0) for array, line in zip(arrays, lines, strict=True)):
                steps = graph.op("Mul", graph.op("Cast", places(axes[0]), to=dtype), graph.constant(step, dtype))
                return graph.op("Add", steps, graph.constant(merged(firsts), dtype))
        if len(axes) == 2:
            square = core.squeeze()
            below, above = square[-1, 0], square[0, -1]
            diagonal = int(np.sum(square[0] == below) - np.sum(square[:, 0] == above)) - int(square[0, 0] == below)
            masks = (np.where(grid[axes[1]] - grid[axes[0]] <= diagonal, below, above) for grid in grids)
            if all(np.all(array == mask) for array, mask in zip(arrays, masks, strict=True)):
                isBelow = graph.op("LessOrEqual", graph.op("Sub", *map(places, axes[::-1])), graph.integers(diagonal))
                return graph.op("Cast", graph.op("Where", isBelow, float(below), float(above)), to=dtype)
        return None

    if (found := pattern()) is None:
        cause = "it makes an array that is another at each size or call, and no repetition, count or triangle"
        raise CannotFollowError(cause, [(array.shape, array.tobytes()) for array in arrays])
    return graph.op("Expand", found, graph.integers(shape))
