"""What the writers of fused loops share, for C and for CUDA."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from puzzle.core.access import isContiguous
from puzzle.core.array import GPUArray
from puzzle.kernels.dispatch import SINGLE
from puzzle.kernels.formula import OPERATIONS, Formula, Operation, comparesIntegers
from puzzle.kernels.fused import Argument
from puzzle.kernels.layout import channelsLast, contiguous, isChannelsLast

# For each argument: whether it has a value for each element, and its type.
Signature = tuple[tuple[bool, np.dtype], ...]


def signatureOf(args: Sequence[Argument], out: GPUArray) -> Signature:
    return tuple(
        (isinstance(x, GPUArray) and x.ndim == out.ndim, x.dtype if isinstance(x, GPUArray | np.integer) else SINGLE)
        for x in args
    )


def arrangerFor(outs: Sequence[GPUArray]) -> Callable[[GPUArray], GPUArray] | None:
    """What brings an input into the outputs' memory order; None if they have no dense one in common."""
    if all(map(isContiguous, outs)):
        return contiguous
    return channelsLast if all(map(isChannelsLast, outs)) else None


def statements(
    formula: Formula, signature: Signature, template: Callable[[Operation], str], literal: Callable[[float], str]
) -> Iterator[str]:
    """Given argument n as `raw<n>`, these define it as the float `v<n>`. The steps continue the numbering."""
    yield from (f"const float v{number} = (float)raw{number};" for number in range(len(signature)))
    for number, step in enumerate(formula.steps, len(signature)):
        if step.operation == "constant":
            yield f"const float v{number} = {literal(step.literal)};"
            continue
        prefix = "raw" if comparesIntegers(step, [dtype for _, dtype in signature]) else "v"
        operation = OPERATIONS[step.operation]
        expression = template(operation).format(*(f"{prefix}{operand}" for operand in step.operands))
        yield f"const {'int' if operation.givesTruth else 'float'} r{number} = {expression};"
        yield f"const float v{number} = r{number};"
