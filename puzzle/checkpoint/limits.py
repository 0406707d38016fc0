"""How much a file may make us allocate. docs/limits.md states the figures."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from contextvars import ContextVar

from puzzle.errors import CheckpointError, ModuleError

MOST_EXPANSION = 1100  # gzip reaches 1,032 on zeros, so no honest file is refused.
FREE_UNITS = 1 << 24
MOST_BLUEPRINT_WEIGHTS = 1 << 33
MOST_LAYER_WEIGHTS = 1 << 40


class Allowance:
    """A count of bytes or of weights that may still be claimed."""

    def __init__(self, total: int, unit: str, holder: str) -> None:
        self.left, self._limit = total, f"the {total:,} {unit} that {holder} may claim"

    @classmethod
    def ofFile(cls, size: int, unit: str) -> "Allowance":
        return cls(FREE_UNITS + MOST_EXPANSION * size, unit, f"a file of {size:,} bytes")

    def spend(self, amount: int, what: str) -> None:
        if amount > self.left:
            raise CheckpointError(f"{what} takes it past {self._limit}")
        self.left -= amount


_weights = ContextVar[Allowance | None]("weights", default=None)


@contextlib.contextmanager
def weightsWithin(allowance: Allowance) -> Iterator[None]:
    """Layers built in the block draw on the allowance."""
    token = _weights.set(allowance)
    try:
        yield
    finally:
        _weights.reset(token)


def reserveWeights(shape: Iterable[int]) -> None:
    """A layer calls this before it allocates weights, since its sizes may have come from a file."""
    shape = tuple(map(int, shape))
    if (allowance := _weights.get()) is not None:
        allowance.spend(math.prod(shape), f"an array of shape {shape}")
    if math.prod(shape) > MOST_LAYER_WEIGHTS:
        raise ModuleError(f"weights of shape {shape} are past the limit of 2**40 elements")
