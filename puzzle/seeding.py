"""Making a run repeat."""

import numpy as np

from puzzle.errors import PuzzleError
from puzzle.kernels.random import globalRng

__all__ = ["seed"]


def seed(value: int) -> None:
    """Seed NumPy's global generator, which initial weights and shuffling follow, and the one for dropout."""
    if not isinstance(value, int | np.integer) or not 0 <= value < 1 << 32:
        raise PuzzleError(f"a seed must be an integer from 0 to 2**32 - 1, got {value!r}")
    np.random.seed(value)
    globalRng.seed(value)
