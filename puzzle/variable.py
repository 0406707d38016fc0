"""A trainable array with its gradient."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np

from puzzle.core import settings
from puzzle.core.array import GPUArray, allocate, moveInto, to_gpu, untouchedZeros, upload, valuesOf, wrapForeign
from puzzle.core.configurable import Configurable
from puzzle.errors import ArrayError
from puzzle.gpuarray import zeros
from puzzle.kernels.layout import contiguous

__all__ = ["Variable"]

_numbers = itertools.count()
replacements = [0]  # How often any variable has got another array, after which its module must check it again.
aboutToBeLoaded = ContextVar("aboutToBeLoaded", default=False)


class Variable(Configurable):
    """`data` and its `grad`, a descent direction: updates add it.

    `learnRate` and `momRate` multiply the optimizer's own, and `wc` multiplies weight decay. Nothing
    updates a `frozen` variable. One with an `updater` has no gradient and is changed by calling
    `updater(variable, learnRate)` instead. Variables are tied by being the same object.
    """

    _trackedMean: GPUArray | None = None  # The running mean of the batch norm that last trained it.

    def __init__(
        self,
        data: GPUArray | np.ndarray,
        name: str | None = None,
        withgrad: bool = True,
        grad: GPUArray | np.ndarray | None = None,
        updater: Callable[[Variable, float], object] | None = None,
        postUpdater: Callable[[Variable], object] | None = None,
    ) -> None:
        self.name = str(next(_numbers)) if name is None else name
        self.data = _onDevice(data)
        self.updater, self.postUpdater = updater, postUpdater
        self.learnRate = self.momRate = 1.0
        self.frozen = False
        self._wc: float | None = None

        self.grad: GPUArray | None = None
        if updater is None and grad is not None:
            self.grad = _onDevice(grad)
            if self.grad.shape != self.data.shape:
                raise ArrayError(f"Variable: expected a gradient of shape {self.data.shape}, got {self.grad.shape}")
        elif updater is None and withgrad and not settings.globalEvalMode:
            makeZeros = untouchedZeros if aboutToBeLoaded.get() else zeros  # A loaded net may never be trained.
            self.grad = makeZeros(self.data.shape, self.data.dtype)

    @property
    def wc(self) -> float:
        return settings.defaultWc if self._wc is None else self._wc

    @wc.setter
    def wc(self, value: float) -> None:
        self._wc = value

    @property
    def hasUpdater(self) -> bool:
        return self.updater is not None

    @property
    def hasPostUpdater(self) -> bool:
        return self.postUpdater is not None

    def update(self, learnRate: float) -> None:
        """Call the updater, if there is one."""
        if self.updater is not None:
            self.updater(self, learnRate)

    def postUpdate(self) -> None:
        """Call the post-updater, if there is one."""
        if self.postUpdater is not None:
            self.postUpdater(self)

    def set(self, other: Variable) -> None:
        """Copy in another variable's data and gradient."""
        self.data.set(other.data)
        if self.grad is not None and other.grad is not None:
            self.grad.set(other.grad)

    def __str__(self) -> str:
        return f"Variable (name: {self.name})"

    def _changeAttribute(self, name: str, value: Any) -> None:
        replacements[0] += name == "data"
        if name in ("data", "grad") and value is not None:
            isOnDevice = isinstance(wrapForeign(value), GPUArray)
            value = _onDevice(value) if isOnDevice else upload(valuesOf(value), self.data.dtype)
            if not isOnDevice and value.shape != self.data.shape:
                raise ArrayError(f"{self}: expected {name} of shape {self.data.shape}, got {value.shape}")
            if name == "data" and self.grad is not None and self.grad.shape != value.shape:
                vars(self)["grad"] = zeros(value.shape, value.dtype)
        object.__setattr__(self, name, value)

    @property
    def _learns(self) -> bool:
        return self.grad is not None and self.learnRate > 0 and not self.frozen

    @property
    def _decay(self) -> float:
        """`wc`, but for PuzzleLib's default of zero, which only its own hook follows."""
        return 1.0 if self._wc is None else self._wc

    def _convert(self, dtype: np.dtype) -> None:
        """The arrays stay the same objects, since every module that is tied to the variable holds them."""
        replacements[0] += 1
        for array in (self.data, self.grad) if self.data.dtype.kind == "f" else ():
            if array is not None and array.dtype != dtype:
                moveInto(array, allocate(array.shape, dtype, device=array.device))

    def _scaleGradient(self, factor: float) -> None:
        if self.grad is not None:
            self.grad.set(self.grad * factor) if factor else self.grad.fill(0)


@contextlib.contextmanager
def weightsAboutToBeLoaded() -> Iterator[None]:
    """Modules built in the block draw no initial weights, which takes time and moves NumPy's generator."""
    token = aboutToBeLoaded.set(True)
    try:
        yield
    finally:
        aboutToBeLoaded.reset(token)


def momentumAfterTies(modules: Iterable[Any], momentum: float) -> float:
    """If these modules hold a variable twice, apply `momentum` to all their gradients now, and return what is left."""
    variables = [var for module in modules for var in module.vars.values()]
    if len(set(variables)) == len(variables):
        return momentum
    for var in set(variables):
        var._scaleGradient(momentum)
    return 1.0


def _onDevice(array: GPUArray | np.ndarray) -> GPUArray:
    array = wrapForeign(array)
    return contiguous(array) if isinstance(array, GPUArray) else to_gpu(array)
