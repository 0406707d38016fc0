"""Writes the C loop for an elementwise formula, and runs it through src/elementwise.c."""

import ctypes
import math
import warnings
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from puzzle.device.array import GPUArray, addressOf
from puzzle.kernels.cpu.cache import loadLibrary
from puzzle.kernels.cpu.compiler import CompilerError
from puzzle.kernels.cpu.library import FLOAT, compiler, native
from puzzle.kernels.cpu.threads import threadCount
from puzzle.kernels.formula import OPERATIONS, Trace, comparesIntegers
from puzzle.kernels.fused import Argument, Launcher
from puzzle.kernels.layout import channelsLast, contiguous, isChannelsLast, isContiguous

# For each argument: whether it is an array, and its type.
Signature = tuple[tuple[bool, np.dtype], ...]

LOOP = """\
#include "functions.h"

EXPORT void loop(void *const *arrays, const double *scalars, Index begin, Index end)
{{
{before}
#if defined(__clang__)
#pragma clang loop vectorize(assume_safety)
#else
#pragma GCC ivdep
#endif
    for (Index i = begin; i < end; i++) {{
{body}
    }}
}}
"""


def prepare(
    formula: Trace, loops: dict[Signature, Any], args: Sequence[Argument], outs: list[GPUArray]
) -> Launcher | None:
    """A function that runs the formula on arguments of this form; None if they need the portable version."""
    if all(map(isContiguous, outs)):
        isArranged, arrange = isContiguous, contiguous
    elif all(map(isChannelsLast, outs)):
        isArranged, arrange = isChannelsLast, channelsLast
    else:
        return None

    signature = tuple(
        (isinstance(arg, GPUArray), arg.dtype if isinstance(arg, GPUArray | np.integer) else FLOAT) for arg in args
    )
    if signature not in loops:
        loops[signature] = _compile(formula, signature)
    if (loop := loops[signature]) is None:
        return None

    areArrays = [isArray for isArray, _ in signature]
    areScalars = [not isArray for isArray in areArrays]
    arranged = all(isArranged(arg) for arg in args if isinstance(arg, GPUArray))
    Pointers, Numbers = ctypes.c_void_p * (sum(areArrays) + len(outs)), ctypes.c_double * sum(areScalars)
    runLoop, size = native().runLoop, outs[0].size

    def launch(args: Sequence[Any], outs: list[GPUArray]) -> None:
        inputs = compress(args, areArrays)
        arrays = [*(inputs if arranged else map(arrange, inputs)), *outs]
        runLoop(loop, Pointers(*map(addressOf, arrays)), Numbers(*compress(args, areScalars)), size, threadCount())

    return launch


def _compile(formula: Trace, signature: Signature) -> Any:
    # C has no portable float16, and scalars travel as doubles, which hold 32-bit integers but not 64-bit ones.
    if any(dtype == np.float16 or (dtype.itemsize == 8 and not isArray) for isArray, dtype in signature):
        return None
    try:
        return loadLibrary(compiler(), {"loop.c": writeLoop(formula, signature)}).loop
    except CompilerError as error:
        warnings.warn(f"puzzle is running a formula unfused, because {error}", RuntimeWarning, stacklevel=1)
        return None


def writeLoop(formula: Trace, signature: Signature) -> str:
    """Argument n is `raw<n>` in its own type and `v<n>` as a float; the steps continue the numbering."""
    before, body = [], []
    arrays = scalars = 0
    for number, (isArray, dtype) in enumerate(signature):
        kind = {"f": "float", "b": "uint8_t"}.get(dtype.kind, f"{dtype.name}_t")
        if isArray:
            before.append(f"const {kind} *in{number} = arrays[{arrays}];")
            body.append(f"const {kind} raw{number} = in{number}[i];")
        else:
            before.append(f"const {kind} raw{number} = scalars[{scalars}];")
        body.append(f"const float v{number} = raw{number};")
        arrays, scalars = arrays + isArray, scalars + (not isArray)

    for number, step in enumerate(formula.steps, len(signature)):
        if step.operation == "constant":
            body.append(f"const float v{number} = {_literal(step.literal)};")
            continue
        prefix = "raw" if comparesIntegers(step, [dtype for _, dtype in signature]) else "v"
        operation = OPERATIONS[step.operation]
        expression = operation.c.format(*(f"{prefix}{operand}" for operand in step.operands))
        body.append(f"const {'int32_t' if operation.givesTruth else 'float'} r{number} = {expression};")
        body.append(f"const float v{number} = r{number};")

    for index, number in enumerate(formula.results):
        before.append(f"float *out{index} = arrays[{arrays + index}];")
        body.append(f"out{index}[i] = v{number};")
    return LOOP.format(before="\n".join(f"    {x}" for x in before), body="\n".join(f"        {x}" for x in body))


def _literal(value: float) -> str:
    if math.isnan(value):
        return '__builtin_nanf("")'
    if math.isinf(value):
        return "__builtin_inff()" if value > 0 else "-__builtin_inff()"
    return value.hex()
