"""Modules and costs as functions of plain arrays."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from puzzle.containers import Container
from puzzle.core.array import GPUArray, allocate, to_gpu, valuesOf
from puzzle.core.nesting import arraysIn, mapArrays
from puzzle.core.tolerance import tolerating
from puzzle.cost import Cost
from puzzle.kernels.layout import emptyLike
from puzzle.modules import Module, Penalty
from puzzle.modules.routing import ConvertedIntegers, unconverted
from puzzle.modules.sandbox import Sandbox

SMALLEST_VARIABLE_SCALE = 0.1  # A bias near zero must still be moved enough to show in the output.
JITTER = 1e-2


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


class Move:
    """A random direction for some tensors. If it is `proportional` to each element, none changes its sign."""

    def __init__(self, tensors: list[Tensor], rng: np.random.Generator, proportional: bool = False) -> None:
        self._tensors, self._starts = tensors, [tensor.array.get() for tensor in tensors]
        self._moves = [
            (start if proportional else tensor.scale()) * rng.standard_normal(start.shape, np.float32)
            for tensor, start in zip(tensors, self._starts, strict=True)
        ]

    def go(self, step: float) -> list[np.ndarray]:
        """So far from the start. Returns where the tensors are, which rounding may have made other than intended."""
        places = [
            x + x.dtype.type(step) * move if step else x for x, move in zip(self._starts, self._moves, strict=True)
        ]
        for tensor, values in zip(self._tensors, places, strict=True):
            tensor.array.set(values)
        return places


class Subject:
    """Something to check. `groups` names the sets of tensors that are moved together."""

    def __init__(self, sandbox: Sandbox, dtype: np.dtype, data: Any) -> None:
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

    @classmethod
    def opener(cls, objects: list[Any], shared: Iterable[Module], *arguments: Any) -> Opener:
        """Given a type, it makes a subject in a `Sandbox` of these objects, which leaves them as they were."""

        @contextlib.contextmanager
        def opened(dtype: np.dtype) -> Iterator[Subject]:
            with Sandbox(objects, shared) as sandbox:
                yield cls(sandbox, dtype, *arguments)

        return opened

    def jitter(self, rng: np.random.Generator) -> None:
        """Real inputs often sit exactly on kinks, as a blank background does. Move off them if the module allows.

        Inside a container, so does a layer whose bias is still zero, wherever the units before it are dead.
        """
        zeros = [tensor for tensor in self.groups.get("variables", ()) if not valuesOf(tensor.array).any()]
        move = Move(self.inputs + zeros, rng)
        move.go(JITTER)
        with tolerating():
            if np.isfinite(self.forward()).all():
                return
        move.go(0)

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
        with tolerating() as caught:
            self._pull(weights)
        if caught:
            raise BackwardFailure(described(caught[0])) from caught[0]

    def remarkOn(self, group: str) -> str:
        """What is amiss with a gradient that is right in itself."""
        return ""

    def _run(self, data: Any) -> Any:
        raise NotImplementedError

    def _pull(self, weights: np.ndarray) -> None:
        raise NotImplementedError


Opener = Callable[[np.dtype], contextlib.AbstractContextManager[Subject]]


class ModuleSubject(Subject):
    def __init__(self, sandbox: Sandbox, dtype: np.dtype, module: Module, data: Any) -> None:
        super().__init__(sandbox, dtype, data)
        self._module, modules = module, within(module)
        module.trainMode()
        if any(inner.calctype != dtype for inner in modules):
            module.calcMode(dtype.type)
        for inner in modules:
            if isinstance(inner, Penalty):
                inner.weight = 0.0  # Its term is in no output, so differences cannot show it.
        sandbox.mark()
        self._statistics = [(x, x.get()) for inner in modules for x in inner.attrs.values() if isinstance(x, GPUArray)]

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
        with tolerating() as caught:
            self._module.backward(asOutputs(weights, self._module.data), updGrad=False, scale=0.25, momentum=0.5)
        if caught:
            return f"but with updGrad=False it raises {type(caught[0]).__name__}"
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
    def __init__(self, sandbox: Sandbox, dtype: np.dtype, cost: Cost, pred: Any, target: Any) -> None:
        super().__init__(sandbox, dtype, pred)
        self._cost = cost
        self._target = withFloatsAs(dtype, target)

    def _run(self, data: Any) -> Any:
        error, self._descent = self._cost(data, mapArrays(copyOf, self._target))
        return np.sum(error, dtype=np.float64)

    def _pull(self, weights: np.ndarray) -> None:
        self._inputGradient = mapArrays(lambda grad: -weights[0] * valuesOf(grad), self._descent)


def within(module: Module) -> list[Module]:
    return [inner for _, inner in module._walk()]


def described(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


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
