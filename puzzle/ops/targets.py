"""Handing over the gradients that one kernel gives together."""

from collections.abc import Iterable

from puzzle.core.array import GPUArray
from puzzle.ops.op import Target


def putEach(targets: Iterable[Target | None], gradients: Iterable[GPUArray | None]) -> None:
    """Operands beyond the last gradient have none."""
    for target, gradient in zip(targets, gradients, strict=False):
        if target is not None and gradient is not None:
            target.put(gradient)
