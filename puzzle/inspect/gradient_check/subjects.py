"""Modules and costs as functions of plain arrays."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from puzzle.containers import Container
from puzzle.core.array import GPUArray, allocate, to_gpu, valuesOf
from puzzle.core.nesting import arraysIn, mapArrays
from puzzle.cost import Cost
from puzzle.kernels.layout import emptyLike
from puzzle.modules import Module, Penalty
from puzzle.modules.routing import ConvertedIntegers, unconverted
from puzzle.modules.sandbox import Sandbox

SMALLEST_VARIABLE_SCALE = 0.1  # A bias near zero must still be moved enough to show in the output.


class BackwardFailure(Exception):
    """Backward raised, or gave no gradient of the right shape."""


@dataclass
class Tensor:
    """An array that is moved, and the means to read its gradient after a backward pass."""

    name: str
    array: GPUArray
    readGradient: Callable[[], Any]
    smallestScale: float = 0.0

    def scale(self) -> float:
        return max(rootMeanSquare(valuesOf(self.array)), self.smallestScale) or 1.0

    def gradient(self) -> np.ndarray:
        found = self.readGradient()
        if found is None or np.shape(found) != self.array.shape:
            got = None if found is None else np.shape(found)
            raise BackwardFailure(f"expected a gradient of shape {self.array.shape}, got {got}")
        return valuesOf(found)


class Subject:
    """Something to check. `groups` names the sets of tensors that are moved together."""

    def __init__(self, sandbox: Sandbox, data: Any, dtype: np.dtype) -> None:
        self.dtype = dtype
        self._sandbox = sandbox
        self._data = withFloatsAs(dtype, data)
        self._inputGradient: Any = None
        self.outputTypes: list[np.dtype] = []

        def gradientOf(index: int) -> Callable[[], Any]:
            return lambda: dict(enumerate(arraysIn(self._inputGradient))).get(index)

        names = "input {}" if isinstance(self._data, list) else "input"
        self.inputs = [
            Tensor(names.format(i), x, gradientOf(i)) for i, x in enumerate(arraysIn(self._data)) if _isMovable(x)
        ]
        self.groups: dict[str, list[Tensor]] = {"input": self.inputs} if self.inputs else {}

    def tensors(self) -> list[Tensor]:
        return [tensor for group in self.groups.values() for tensor in group]

    def forward(self) -> np.ndarray:
        """The outputs, as one float64 vector."""
        self._sandbox.rewind()
        outputs = [valuesOf(x) for x in arraysIn(self._run(mapArrays(copyOf, self._data))) if _isFloat(x)]
        self.outputTypes = [output.dtype for output in outputs]
        return np.concatenate([np.empty(0), *(output.ravel() for output in outputs)])

    def backward(self, weights: np.ndarray) -> None:
        """Leave in every tensor the gradient of weights . outputs."""
        self.forward()
        try:
            self._pull(weights)
        except MemoryError:
            raise
        except Exception as error:
            raise BackwardFailure(f"{type(error).__name__}: {error}") from error

    def remarkOn(self, group: str) -> str:
        """What is amiss with a gradient that is right in itself."""
        return ""

    def _run(self, data: Any) -> Any:
        raise NotImplementedError

    def _pull(self, weights: np.ndarray) -> None:
        raise NotImplementedError


class ModuleSubject(Subject):
    def __init__(self, sandbox: Sandbox, module: Module, data: Any, dtype: np.dtype) -> None:
        super().__init__(sandbox, data, dtype)
        self._module = module
        module.trainMode()
        if any(inner.calctype != dtype for _, inner in module._walk()):
            module.calcMode(dtype.type)
        for _, inner in module._walk():
            if isinstance(inner, Penalty):
                inner.weight = 0.0  # Its term is in no output, so differences cannot show it.
        sandbox.mark()
        attrs = [attr for _, inner in module._walk() for attr in inner.attrs.values() if isinstance(attr, GPUArray)]
        self._statistics = [(attr, attr.get()) for attr in attrs]

        for var, paths in module.getVarTable().items():
            if var._learns:
                tensor = Tensor(paths[0], var.data, lambda var=var: var.grad, SMALLEST_VARIABLE_SCALE)  # type: ignore[misc]
                self.groups.setdefault("variables" if isinstance(module, Container) else paths[0], []).append(tensor)

    def remarkOn(self, group: str) -> str:
        if self.groups[group] is self.inputs or isinstance(self._module, Container):
            return ""
        (tensor,) = self.groups[group]
        weights = np.cos(np.arange(self.forward().size))
        self.backward(weights)
        plain = tensor.gradient().copy()
        self.forward()
        try:
            self._module.backward(asOutputs(weights, self._module.data), updGrad=False, scale=0.25, momentum=0.5)
        except MemoryError:
            raise
        except Exception as error:
            return f"but with updGrad=False it raises {type(error).__name__}"
        if rootMeanSquare(tensor.gradient() - 0.75 * plain) > 1e-3 * rootMeanSquare(plain):
            return "but it does not follow scale, momentum or updGrad=False"
        return ""

    def _run(self, data: Any) -> Any:
        for attr, values in self._statistics:
            attr.set(values)
        return self._call(data)

    def _call(self, data: Any) -> Any:
        return self._module(data)

    def _pull(self, weights: np.ndarray) -> None:
        self._module.zeroGradParams()
        self._module.backward(asOutputs(weights, self._module.data), momentum=1.0)
        self._inputGradient = self._module.grad


class CostSubject(Subject):
    def __init__(self, sandbox: Sandbox, cost: Cost, pred: Any, target: Any, dtype: np.dtype) -> None:
        super().__init__(sandbox, pred, dtype)
        self._cost = cost
        self._target = withFloatsAs(dtype, target)

    def _run(self, data: Any) -> Any:
        error, self._descent = self._cost(data, mapArrays(copyOf, self._target))
        return np.sum(error, dtype=np.float64)

    def _pull(self, weights: np.ndarray) -> None:
        self._inputGradient = mapArrays(lambda grad: -weights[0] * valuesOf(grad), self._descent)


def asOutputs(vector: np.ndarray, outputs: Any) -> Any:
    """The vector, cut into arrays like these."""
    taken = 0

    def shareOf(output: Any) -> GPUArray:
        nonlocal taken
        values = valuesOf(output)
        if not _isFloat(values):
            return to_gpu(np.zeros_like(values))
        taken += values.size
        return _laidOutAs(output, vector[taken - values.size : taken].reshape(values.shape), values.dtype)

    return mapArrays(shareOf, outputs)


def copyOf(array: Any) -> Any:
    if not isinstance(array, GPUArray):
        return np.array(array)
    return _laidOutAs(array, array, array.dtype) if type(array) is GPUArray else array.copy()


def rootMeanSquare(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values, dtype=np.float64)))) if values.size else 0.0


def withFloatsAs(dtype: np.dtype, data: Any) -> Any:
    def convert(array: Any) -> Any:
        if _isMovable(array):
            return _laidOutAs(array, valuesOf(array), dtype)
        return ConvertedIntegers(unconverted(array), dtype) if _isFloat(array) else array

    return mapArrays(convert, data)


def _laidOutAs(like: Any, values: GPUArray | np.ndarray, dtype: np.dtype) -> GPUArray:
    """The layout decides which tuned kernel runs."""
    array = emptyLike(like, dtype) if isinstance(like, GPUArray) else allocate(np.shape(like), dtype)
    array.set(values)
    return array


def _isMovable(array: Any) -> bool:
    """Floats that stand for integers may be indices."""
    return _isFloat(unconverted(array))


def _isFloat(array: Any) -> bool:
    return valuesOf(array).dtype.kind == "f"
