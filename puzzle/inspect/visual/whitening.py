"""Taking the correlations out of a batch."""

from typing import Any

import numpy as np

from puzzle.core.arguments import realNumber
from puzzle.errors import PuzzleError
from puzzle.inspect.visual.pictures import numbersOf


def whiten(batch: Any, epsilon: float = 1e-2, PCA: bool = False) -> np.ndarray:
    """A float32 copy of a batch (N, ...) whose features have mean 0, no correlation, and variance nearly 1.

    `epsilon` is added to each principal component's variance, so that noise is not blown up. By default the
    result is turned back to the original axes (ZCA), and pictures still look like themselves. With `PCA` its
    features are the components, the strongest first.
    """
    values = numbersOf("whiten", batch)
    epsilon = realNumber("whiten", "epsilon", epsilon, error=PuzzleError)
    if values.ndim < 2:
        raise PuzzleError(f"whiten: expected a batch of shape (N, ...), got {values.shape}")
    if not np.isfinite(values).all():
        raise PuzzleError("whiten: the batch holds NaN, infinity or masked values")
    rows = values.reshape(len(values), -1).astype(np.float64)
    rows -= rows.mean(axis=0)

    # Of the samples, not of their covariance, whose size is the square of the number of pixels.
    left, spreads, axes = np.linalg.svd(rows, full_matrices=False)
    isReal = spreads > spreads[0] * max(rows.shape) * np.finfo(np.float64).eps
    gains = np.divide(spreads, np.sqrt(spreads**2 / len(rows) + epsilon), out=np.zeros_like(spreads), where=isReal)
    components = left * gains
    result = np.pad(components, ((0, 0), (0, rows.shape[1] - len(gains)))) if PCA else components @ axes
    return np.asarray(result, np.float32).reshape(values.shape)
