"""A module and a cost whose backward is derived from their forward function."""

from collections.abc import Callable
from typing import Any

import numpy as np

from puzzle.autodiff.array import Array
from puzzle.autodiff.transforms import GradientCall
from puzzle.core.array import GPUArray, Shape, numbersIn, to_gpu, upload
from puzzle.core.nesting import arraysIn, mapArrays, mapLeaves, shapesOf
from puzzle.cost import Cost
from puzzle.errors import CostError, ModuleError
from puzzle.gpuarray import zeros
from puzzle.kernels.dispatch import SINGLE
from puzzle.kernels.portable import asType, widened
from puzzle.kernels.vector import blendInto, total
from puzzle.modules.layer import Layer, plainShapes
from puzzle.modules.routing import unconverted
from puzzle.modules.transient import Transient
from puzzle.ops.algebra.graph import leaf
from puzzle.variable import Variable

ENCLOSED = "its function uses a traced array from outside, whose gradient would be lost"


class Lambda(Layer):
    """y = fn(x, **variables), written with `puzzle.autodiff.numpy`. x and y are arrays or lists of them.
    Integers in x stay integers.

    Each variable is given as its first values, or as a `Variable` to share. They are saved like any module's;
    for `puzzle.load` to rebuild the module, `fn` must be registered.
    """

    _trace: Any = Transient()
    _shared: Any = Transient()  # A gradient, its arrays' versions, and what was pulled back from it.
    _takesLists = _runsUsersCode = True

    def __init__(self, fn: Callable[..., Any], name: str | None = None, **variables: Any) -> None:
        super().__init__(name)
        if not callable(fn):
            raise ModuleError(f"{self}: expected a function, got {fn!r}")
        self.fn = fn
        self._inTypes: list[np.dtype] = []
        for key, start in variables.items():
            if hasattr(self, key):
                raise ModuleError(f"{self}: a variable cannot be named {key!r}, which every module has")
            isVariable = isinstance(start, Variable)
            self.setVar(key, start if isVariable else Variable(upload(numbersIn(self, start, ModuleError), SINGLE)))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_trace": None, "_outShapes": None}

    def updateData(self, data: Any) -> None:
        weights, self._shared = {key: var.data for key, var in self.vars.items()}, None
        self._trace = GradientCall(lambda x, variables: self.fn(x, **variables), [data, weights], asFloats=False)
        if self._trace.isEnclosed:
            raise ModuleError(f"{self}: {ENCLOSED}; make it a variable, and pass it through Function")
        self.data = mapArrays(self._output, self._trace.result)

    def updateGrad(self, grad: Any) -> None:
        self.grad = mapArrays(Array.asgpuarray, self._pulledBack(grad)[0])

    def accGradParams(self, grad: Any, scale: float = 1.0, momentum: float = 0.0) -> None:
        for key, fresh in self._pulledBack(grad)[1].items() if self.vars else ():
            if (var := self.vars[key]).grad is not None and not var.frozen:
                blendInto(var.grad, fresh.asgpuarray(), scale, momentum)

    def checkDataShape(self, shape: Any) -> None:
        """The function's operations check their own."""

    def dataShapeFrom(self, shape: Any) -> Any:
        """Found by running the function on zeros, which are integers where the last input was."""
        types = iter(self._inTypes)

        def blank(sizes: Shape) -> Array:
            dtype = next(types, SINGLE)
            return Array(zeros(sizes, self.calctype if dtype.kind == "f" else dtype))

        if self._outShapes is not None and plainShapes(shape) == self._inShapes:
            return self._outShapes
        with self._blamed():
            weights = {key: Array(var.data) for key, var in self.vars.items()}
            return shapesOf(self.fn(mapLeaves(blank, plainShapes(shape)), **weights))

    def _onStandIns(self, data: Any, standIn: Callable[[Any], Any]) -> Any:
        """The function, as ops of a trace that is exported."""
        result = self.fn(mapArrays(standIn, data), **{key: standIn(var.data) for key, var in self.vars.items()})
        return mapArrays(lambda y: standIn(y.asgpuarray() if isinstance(y, Array) else y), result)

    def _output(self, result: Array) -> GPUArray:
        """Never a variable's own memory, which a later module might overwrite."""
        array = asType(result.asgpuarray(), np.dtype(self.calctype))
        array._storage.pinned = True  # Backward may need it.
        return array.copy() if any(array._storage is var.data._storage for var in self.vars.values()) else array

    def _pulledBack(self, grad: Any) -> Any:
        """Once for both halves of backward."""
        versions = [array.version for array in arraysIn(grad)]
        if None in versions or not self._shared or self._shared[0] is not grad or self._shared[1] != versions:
            self._trace.warnIfDropped(self.fn)
            self._shared = grad, versions, self._trace.pullBack([leaf(array) for array in arraysIn(grad)])
        return self._shared[2]

    def _onDevice(self, array: Any) -> GPUArray:
        """Integers stay as they are, since they may be indices."""
        array = unconverted(array) if isinstance(array, GPUArray) else numbersIn(self, array, ModuleError)
        return super()._onDevice(array if isinstance(array, GPUArray) or array.dtype.kind == "f" else to_gpu(array))

    def _checkGradient(self, grad: Any) -> Any:
        return super()._checkGradient(mapArrays(super()._onDevice, grad))

    def _checkInput(self, data: Any) -> Any:
        data = super()._checkInput(data)
        self._inTypes = [array.dtype for array in arraysIn(data)]
        return data

    def _checkType(self, what: str, dtype: Any) -> None:
        if not isinstance(dtype, np.dtype) or dtype.kind == "f":
            super()._checkType(what, dtype)

    def _arguments(self) -> dict[str, Any] | None:
        """A checkpoint supplies the variables itself."""
        arguments = super()._arguments()
        isPlain = arguments is not None and type(self).__init__ is Lambda.__init__
        return {"fn": self.fn, "name": arguments["name"]} if isPlain and arguments else arguments


class LambdaCost(Cost):
    """The error is fn(pred, target), written with `puzzle.autodiff.numpy`: one number, the mean over the batch.

    It is its own validation measure.
    """

    def __init__(self, fn: Callable[[Any, Any], Any]) -> None:
        super().__init__()
        if not callable(fn):
            raise CostError(f"{self}: expected a function, got {fn!r}")
        self.fn = fn
        self._error: Any = None

    def calcGrad(self, pred: Any, target: Any) -> Any:
        trace = GradientCall(lambda x: self._checked(x, target), [mapArrays(widened, pred)])
        if trace.isEnclosed:
            raise CostError(f"{self}: {ENCLOSED}; call the function itself instead")
        trace.warnIfDropped(self.fn)
        self._error = trace.result.asgpuarray()
        types = (array.dtype for array in arraysIn(pred))
        return mapArrays(lambda gradient: asType(-gradient.asgpuarray(), next(types)), trace.pullBack()[0])

    def calcError(self, pred: Any, target: Any) -> None:
        self._recordSum(total(self._error) * self.getBatchsize(pred), 1)

    def calcVal(self, pred: Any, target: Any) -> float:
        return float(self._checked(mapArrays(lambda x: Array(widened(x)), pred), target))

    def _checked(self, pred: Any, target: Any) -> Array:
        error = Array(self.fn(pred, mapArrays(Array, target)))
        if error.size != 1:
            raise CostError(f"{self}: expected its function to give one number, got shape {error.shape}; take the mean")
        return error
