"""`elementwise`: a Python formula run as one fused loop."""

import functools
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from puzzle.core.access import addressOf, checkPlaced, countWrite, overlap, readable, writable
from puzzle.core.array import GPUArray, formOf
from puzzle.core.devices import CPU, currentDevice
from puzzle.errors import ArrayError
from puzzle.kernels.checks import expect
from puzzle.kernels.dispatch import DOUBLE, HALF, SINGLE, backendOf, repeatable, tunedPathIsOn
from puzzle.kernels.formula import OPERATIONS, Formula, comparesIntegers, isFixed, trace, withArguments
from puzzle.kernels.layout import emptyLike, isDense

Argument = GPUArray | float | np.number
Launcher = Callable[[Sequence[Argument], Sequence[GPUArray]], None]

MOST_CHOICES = 1024


@dataclass
class LoopChoice:
    dtype: np.dtype
    tunable: bool
    model: int  # The argument whose shape and layout the outputs take.
    launch: Launcher | None = None


class ElementwiseKernel:
    """The callable that `elementwise` returns. A formula of *arguments needs their number, its `arity`.

    One that NumPy computes for small arrays `keepsDenormals`, so that its result does not depend on the size.
    """

    def __init__(self, formula: Callable[..., Any], arity: int | None = None, keepsDenormals: bool = False) -> None:
        functools.update_wrapper(self, formula)
        self._formula, self._arity, self._keepsDenormals = formula, arity, keepsDenormals
        self._name = str(getattr(formula, "__name__", "formula"))
        self._loops: dict[Any, Any] = {}
        self._choices: dict[Any, LoopChoice] = {}

    def __reduce__(self) -> str:
        """Copied and pickled by name, as a function is."""
        return self._name

    @functools.cached_property
    def _trace(self) -> Formula:
        return trace(self._formula, self._arity, self._keepsDenormals)

    def __call__(self, *args: Argument, out: GPUArray | Sequence[GPUArray] | None = None) -> Any:
        outs: Sequence[Any] = () if out is None else out if isinstance(out, (tuple, list)) else (out,)

        # Calls repeat every step, so the checks and choices for each form of call are made once.
        device = currentDevice()
        form = (device, len(args), out is None, *map(formOf, (*args, *outs)))
        if (choice := self._choices.get(form)) is None:
            if len(self._choices) >= MOST_CHOICES:
                self._choices.clear()
            choice = self._choices[form] = self._choose(args, None if out is None else outs)

        if out is None:
            outs = [emptyLike(args[choice.model], choice.dtype) for _ in self._trace.results]  # type: ignore[arg-type]
        for array in outs:
            countWrite(array)
        device._activate()
        tuned = choice.tunable and tunedPathIsOn(device)
        if tuned and choice.launch is None:
            choice.launch = backendOf(device).prepareLoop(self._trace, self._loops, args, outs)
            choice.tunable = choice.launch is not None
        if tuned and choice.launch is not None and (out is None or _alignedOrApart(outs, args)):
            choice.launch(args, outs)
        else:
            _runPortable(self._trace, args, outs, DOUBLE if choice.dtype == DOUBLE else SINGLE)
        return tuple(outs) if self._trace.returnsTuple else outs[0]

    def _choose(self, args: Sequence[Argument], outs: Sequence[GPUArray] | None) -> LoopChoice:
        self._checkCount(args)
        for arg in args:
            if not isinstance(arg, GPUArray | float | int | np.floating | np.integer):
                raise ArrayError(f"{self._name}: expected GPUArrays and numbers, got {type(arg).__name__}")
        arrays = [arg for arg in args if isinstance(arg, GPUArray)]
        if not arrays or len({array.shape for array in arrays} - {()}) > 1:
            raise ArrayError(f"{self._name}: expected arrays of one shape, got {[array.shape for array in arrays]}")
        like = max(arrays, key=lambda array: (array.ndim, isDense(array)))

        if outs is not None and len(outs) != len(self._trace.results):
            raise ArrayError(f"{self._name}: expected {len(self._trace.results)} arrays in `out`, got {len(outs)}")
        for array in outs or ():
            isFloat = isinstance(array, GPUArray) and array.dtype.kind == "f"
            expect(self._name, "out", array, like.shape, array.dtype if isFloat else SINGLE)
        for array in (*arrays, *(outs or ())):
            checkPlaced(array)

        dtype = max([x.dtype for x in arrays if x.dtype.kind == "f" and x.ndim == like.ndim], default=SINGLE)
        types = {dtype, *(array.dtype for array in outs or ())}
        tunable = like.size > 0 and types <= ({SINGLE} if like.device is CPU else {SINGLE, HALF})
        return LoopChoice(dtype, tunable, model=next(index for index, arg in enumerate(args) if arg is like))

    def _checkCount(self, args: Sequence[Argument]) -> None:
        if len(args) != self._trace.arguments:
            raise ArrayError(f"{self._name}: expected {self._trace.arguments} arguments, got {len(args)}")


class Variant(NamedTuple):
    """The kernel for one sequence of operations. The constants that have been seen to change are arguments of it."""

    literals: list[bytes]
    changing: list[int]
    kernel: ElementwiseKernel


class FollowingKernel(ElementwiseKernel):
    """For a formula that reads something besides its arguments. Only running it can tell what, so each call does."""

    def __init__(self, formula: Callable[..., Any]) -> None:
        super().__init__(formula)
        self._variants: dict[Any, Variant] = {}

    def __call__(self, *args: Argument, out: GPUArray | Sequence[GPUArray] | None = None) -> Any:
        self._checkCount(args)
        now = trace(self._formula, len(args))
        form = now.results, now.returnsTuple, *((step.operation, step.operands) for step in now.steps)
        literals = [struct.pack("d", step.literal) for step in now.steps]  # As bits, NaN is NaN and -0 is not 0.

        known = self._variants.get(form)
        first, before = (literals, []) if known is None else known[:2]
        changing = [n for n, literal in enumerate(literals) if n in before or literal != first[n]]
        if known is None or changing != before:
            kernel = ElementwiseKernel(self._formula)
            kernel._trace = withArguments(now, changing)
            known = self._variants[form] = Variant(first, changing, kernel)
        return known.kernel(*args, *(now.steps[n].literal for n in changing), out=out)


def elementwise(formula: Callable[..., Any]) -> ElementwiseKernel:
    """Turn a formula on numbers into a kernel on arrays.

        @elementwise
        def swish(x, beta):
            return x / (1 + exp(-beta * x))

        y = swish(x, 1.5)
        swish(x, 1.5, out=x)

    Arguments are arrays of one shape, or numbers; a new number compiles nothing. An array of no dimensions
    serves as a number that need not leave its device. A formula may return a
    tuple, and `out` is then a tuple too. Outputs may be inputs: all are read before any is written.
    Arithmetic is in float32, or in float64 if an array is; a comparison gives 0 or 1.
    What the formula reads from outside is read again at each call.
    """
    return ElementwiseKernel(formula) if isFixed(formula) else FollowingKernel(formula)


def _alignedOrApart(outs: Sequence[GPUArray], args: Sequence[Argument]) -> bool:
    """A fused loop may write over an input only element for element."""
    for array in args:
        if isinstance(array, GPUArray):
            storage = array._storage
            for out in outs:
                meet = out is not array and (out._storage is storage or storage.exported) and overlap(array, out)
                if meet and (addressOf(array), array.strides, array.dtype) != (addressOf(out), out.strides, out.dtype):
                    return False
    return True


@repeatable
def _runPortable(formula: Formula, args: Sequence[Argument], outs: Sequence[GPUArray], real: np.dtype) -> None:
    raw: list[Any] = [readable(arg) if isinstance(arg, GPUArray) else arg for arg in args]
    types = [getattr(value, "dtype", real) for value in raw]
    values: list[Any] = [real.type(x) if np.isscalar(x) else x.astype(real, copy=False) for x in raw]
    lastUse = {operand: index for index, step in enumerate(formula.steps) for operand in step.operands}

    for index, step in enumerate(formula.steps):
        if step.operation == "constant":
            values.append(real.type(step.literal))
            continue
        operands = raw if comparesIntegers(step, types) else values
        result = OPERATIONS[step.operation].portable(*(operands[operand] for operand in step.operands))
        isNumber = isinstance(result, np.ndarray) and not result.ndim  # CuPy takes no host array, however small.
        values.append(real.type(result) if isNumber else result.astype(real, copy=False))
        for operand in step.operands:
            if lastUse[operand] == index and operand not in formula.results:
                values[operand] = None

    # A result that is a bare argument could be overwritten by an earlier one.
    results = [values[number].copy() if number < len(args) else values[number] for number in formula.results]
    for out, result in zip(outs, results, strict=True):
        writable(out)[...] = result
