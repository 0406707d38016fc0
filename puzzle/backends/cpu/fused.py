"""Runs an elementwise formula through src/elementwise.c: by a prebuilt loop, a compiled one, or the interpreter."""

import hashlib
import math
import struct
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from puzzle.backends.cpu.cache import loadLibrary
from puzzle.backends.cpu.compiler import CompilerError
from puzzle.backends.cpu.interpreter import MOST_SLOTS, calling, feeding, interpreting
from puzzle.backends.cpu.library import INDEX, POINTER, compiler, function, native
from puzzle.backends.cpu.strided import walkOver
from puzzle.backends.cpu.threads import threadCount
from puzzle.core.access import addressOf, copyInto
from puzzle.core.array import GPUArray, allocate
from puzzle.core.console import warnOfSlowness
from puzzle.core.recording import currentRecording, launch
from puzzle.kernels.dispatch import DOUBLE, SINGLE
from puzzle.kernels.formula import Formula, trace
from puzzle.kernels.fused import ElementwiseKernel, Launcher
from puzzle.kernels.loops import Signature, arrangerFor, signatureOf, statements

LOOP = """\
#include "functions.h"

EXPORT void {name}(void *const *arrays, const double *scalars, Index begin, Index end)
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
{after}}}
"""


def prepareLoop(
    formula: Formula, loops: dict[Signature, Any], args: Sequence[Any], outs: Sequence[GPUArray]
) -> Launcher | None:
    """A function that runs the formula on arguments of this form; None if they need the portable version."""
    if (arrange := arrangerFor(outs)) is None:
        return None
    if (signature := signatureOf(args, outs[0])) not in loops:
        loops[signature] = _programFor(formula, signature)
    if (loop := loops[signature]) is None:
        return None

    areArrays = [isArray for isArray, _ in signature]
    areScalars = [not isArray for isArray in areArrays]
    walk, gathers = walkOver(list(compress(args, areArrays)), outs)
    arranged = all(does or arrange(x) is x for x, does in zip(compress(args, areArrays), gathers, strict=True))
    # Far quicker than ctypes' arrays.
    pointers, numbers = struct.Struct(f"{sum(areArrays) + len(outs)}P").pack, struct.Struct(f"{sum(areScalars)}d").pack
    runLoop, size = function("runLoop", None, POINTER, POINTER, POINTER, POINTER, INDEX, INDEX), outs[0].size

    def arrangedUnless(isGathered: bool, array: GPUArray) -> GPUArray:
        return array if isGathered else arrange(array)

    def run(args: Sequence[Any], outs: Sequence[GPUArray]) -> None:
        inputs = compress(args, areArrays)
        arrays = [*(inputs if arranged else map(arrangedUnless, gathers, inputs)), *outs]
        scalars = list(compress(args, areScalars))
        if currentRecording.get() is None or not any(isinstance(x, GPUArray) for x in scalars):
            launch(runLoop, loop, pointers(*map(addressOf, arrays)), numbers(*scalars), walk, size, threadCount())
        else:
            table = _tableOf(scalars)
            launch(runLoop, loop, pointers(*map(addressOf, arrays)), addressOf(table), walk, size, threadCount())

    return run


def _tableOf(scalars: list[Any]) -> GPUArray:
    """Where the loop will find them side by side as doubles, whatever they are at the time of a replay."""
    if all(isinstance(x, GPUArray) and x.dtype == DOUBLE for x in scalars):
        first = addressOf(scalars[0])
        if all(addressOf(x) == first + place * DOUBLE.itemsize for place, x in enumerate(scalars)):
            return scalars[0]
    table = allocate((len(scalars),), DOUBLE)
    for place, scalar in enumerate(scalars):
        if isinstance(scalar, GPUArray):
            copyInto(table[place], scalar)
        else:
            table[place].fill(scalar)
    return table


def loopOverFloats(kernel: ElementwiseKernel) -> Any:
    """Its program for arguments that are all float32 arrays, for other C to run; None if it can have none."""
    if (signature := overFloats(kernel._trace)) not in kernel._loops:
        kernel._loops[signature] = _programFor(kernel._trace, signature)
    return kernel._loops[signature]


def compilesFormulas() -> bool:
    """Found by trying, as a compiler may be there and yet be unable to link."""
    formula = trace(lambda x: x + 0.123)
    return _compiledLoop(formula, overFloats(formula)) is not None and not compiler().absence


def overFloats(formula: Formula) -> Signature:
    return ((True, SINGLE),) * formula.arguments


def prebuiltName(formula: Formula) -> str:
    """What a wheel's library calls its loop `overFloats`, which serves every signature."""
    return f"loop_{hashlib.sha256(writeLoop(formula, overFloats(formula)).encode()).hexdigest()[:32]}"


def _programFor(formula: Formula, signature: Signature) -> bytes | None:
    # C has no portable float16, and scalars travel as doubles, which hold 32-bit integers but not 64-bit ones.
    if any(dtype == np.float16 or (dtype.name.endswith("int64") and not isArray) for isArray, dtype in signature):
        return None
    if (loop := _prebuiltLoop(formula)) and (program := feeding(loop, formula, signature)):
        return program
    if loop := _compiledLoop(formula, signature):
        return calling(loop)
    if (program := interpreting(formula, signature)) is None:
        warnOfSlowness(f"puzzle is running a formula unfused, because one of over {MOST_SLOTS} values needs a compiler")
    return program


def _prebuiltLoop(formula: Formula) -> Any:
    return getattr(native(), prebuiltName(formula), None)


def _compiledLoop(formula: Formula, signature: Signature) -> Any:
    """It is usual to have no compiler, so only one that fails is warned of."""
    found = None
    try:
        return loadLibrary(found := compiler(), {"loop.c": writeLoop(formula, signature)}).loop
    except CompilerError as error:
        if found and not found.absence:
            warnOfSlowness(f"puzzle is interpreting a formula, because {error}")
        return None


def writeLoop(formula: Formula, signature: Signature, name: str = "loop") -> str:
    before, body, after = [], [], ""
    if formula.keepsDenormals:
        before += ["const uint64_t mode = floatMode();", "setFloatMode(mode & ~(uint64_t)FLUSH_DENORMALS);"]
        after = "    setFloatMode(mode);\n"
    arrays = scalars = 0
    for number, (isArray, dtype) in enumerate(signature):
        kind = {"f": "float", "b": "uint8_t"}.get(dtype.kind, f"{dtype.name}_t")
        if isArray:
            before.append(f"const {kind} *in{number} = arrays[{arrays}];")
            body.append(f"const {kind} raw{number} = in{number}[i];")
        else:
            before.append(f"const {kind} raw{number} = scalars[{scalars}];")
        arrays, scalars = arrays + isArray, scalars + (not isArray)

    body += statements(formula, signature, lambda x: (formula.keepsDenormals and x.ofDenormals) or x.c, _literal)
    for index, number in enumerate(formula.results):
        before.append(f"float *out{index} = arrays[{arrays + index}];")
        body.append(f"out{index}[i] = v{number};")
    return LOOP.format(
        name=name,
        before="\n".join(f"    {x}" for x in before),
        body="\n".join(f"        {x}" for x in body),
        after=after,
    )


def _literal(value: float) -> str:
    if math.isnan(value):
        return '__builtin_nanf("")'
    if math.isinf(value):
        return "__builtin_inff()" if value > 0 else "-__builtin_inff()"
    return value.hex()
