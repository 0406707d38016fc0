"""The precision of a step: the net's own, bfloat16 in its products, or float16 on copies of its weights."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from puzzle.core.array import GPUArray, allocate
from puzzle.core.devices import Device, currentDevice
from puzzle.core.host_copy import derive
from puzzle.core.nesting import mapArrays
from puzzle.core.notices import warn
from puzzle.errors import HandlerError
from puzzle.kernels.dispatch import HALF, SINGLE, backendOf, bfloat16Products, tunedPathObstacle
from puzzle.kernels.layout import emptyLike
from puzzle.kernels.scaling import LossScaler
from puzzle.kernels.vector import multiply
from puzzle.modules import Cast, Module
from puzzle.modules.routing import unconverted
from puzzle.ops.ranges import keepingRange
from puzzle.optimizers import Optimizer
from puzzle.variable import Variable


class FullPrecision:
    """The hooks of a step, none of which changes anything."""

    def passes(self, net: Module) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def forNet(self, data: Any) -> Any:
        return data

    def forCost(self, pred: Any) -> Any:
        return pred

    def forBackward(self, grad: Any) -> Any:
        return grad

    def zeroGradients(self, optimizer: Optimizer) -> None:
        optimizer.zeroGradParams()

    def update(self, optimizer: Optimizer, accumulates: bool) -> None:
        """`accumulates` unless the optimizer is known to zero exactly the net's gradients."""
        optimizer.update()

    def lossScale(self) -> float:
        return 1.0

    def skippedSteps(self) -> int:
        return 0

    def state(self) -> np.ndarray:
        return np.empty(0)

    def restore(self, state: np.ndarray) -> None:
        pass


class Bfloat16Precision(FullPrecision):
    """Arrays stay float32, and bfloat16 has their range, so nothing is copied or scaled."""

    def passes(self, net: Module) -> contextlib.AbstractContextManager[None]:
        return bfloat16Products() if _hasBfloat16(currentDevice()) else contextlib.nullcontext()


@functools.cache
def _hasBfloat16(device: Device) -> bool:
    if obstacle := tunedPathObstacle(device) or backendOf(device).bfloat16Obstacle():
        warn('mixedPrecision="bfloat16"', f"running in float32, because {obstacle}")
    return not obstacle


def precisionFor(owner: object, mixedPrecision: bool | str, trains: bool) -> FullPrecision:
    if not mixedPrecision:
        return FullPrecision()
    if mixedPrecision == "bfloat16":
        return Bfloat16Precision()
    if trains and (mixedPrecision == "float16" or not isinstance(mixedPrecision, str)):
        return MixedPrecision()
    others = ', or "float16" or True' if trains else "; for float16, call the net's calcMode"
    raise HandlerError(f'{owner}: got mixedPrecision={mixedPrecision!r}, but it takes False or "bfloat16"{others}')


class Shadow:
    """What stands in for a variable's arrays during a pass. Norms keep float32, and there only the gradient differs."""

    def __init__(self, var: Variable, dtype: np.dtype) -> None:
        self.master, self._version = var.data, None
        self.data = var.data if dtype == var.data.dtype else allocate(var.data.shape, dtype)
        self.grad = None if var.grad is None else allocate(var.data.shape, dtype).fill(0)

    def refresh(self) -> None:
        version: Any = self.master._storage, self.master.version
        if self.data is not self.master and (self.master.version is None or version != self._version):
            multiply(self.master, 1.0, out=self.data)
            self._version = version


class MixedPrecision(FullPrecision):
    def __init__(self) -> None:
        self._scaler = LossScaler()
        self._shadows: dict[Variable, Shadow] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Shadows are a cache of this process's memory, so a copy makes its own."""
        return {**vars(self), "_shadows": {}}

    @contextlib.contextmanager
    def passes(self, net: Module) -> Iterator[None]:
        """Within the block the net computes in float16, and its gradients carry the loss scale."""
        modules = [module for _, module in net._walk()]
        for module in modules:
            if module.calctype is not np.float32 or isinstance(module, Cast):
                raise HandlerError(f"Trainer: mixedPrecision takes a net that is float32 throughout, unlike {module}")
        owners = {var: module for module in modules for var in module.vars.values() if var.data.dtype == SINGLE}
        masters = {var: (var.data, var.grad) for var in owners}
        try:
            for module in modules:
                module.calctype = np.float16
            self._shadows = {var: self._shadowOf(var, module._stateType()) for var, module in owners.items()}
            net._rebind({var: (shadow.data, shadow.grad) for var, shadow in self._shadows.items()})
            with self._scaler.backward(), np.errstate(all="ignore"):  # Overflows are expected, and dealt with.
                yield
        finally:
            for module in modules:
                module.calctype = np.float32
            net._rebind(masters)

    def forNet(self, data: Any) -> Any:
        """Host arrays are left for the first module to convert."""
        return mapArrays(lambda array: _narrowed(array) if hasType(array, SINGLE) else array, data)

    def forCost(self, pred: Any) -> Any:
        """In float32, so that the cost's gradient is scaled before it is rounded."""
        return mapArrays(
            lambda x: keepingRange(x.astype(SINGLE), x) if hasType(x, HALF) and unconverted(x) is x else x, pred
        )

    def forBackward(self, grad: Any) -> Any:
        return mapArrays(lambda array: self._scaler.scaled(array, HALF) if hasType(array, SINGLE) else array, grad)

    def zeroGradients(self, optimizer: Optimizer) -> None:
        """All of them, whichever the optimizer covers: a sum over steps would mix scales, and keep an overflow."""
        for shadow in self._shadows.values():
            if shadow.grad is not None:
                shadow.grad.fill(0)

    def update(self, optimizer: Optimizer, accumulates: bool) -> None:
        if accumulates:
            optimizer.zeroGradParams()
        pairs = [(shadow.grad, var.grad) for var, shadow in self._shadows.items() if not var.frozen]
        learning = [(scaled, grad) for scaled, grad in pairs if scaled is not None and grad is not None]
        with self._scaler.update([scaled for scaled, _ in learning], [grad for _, grad in learning], accumulates):
            optimizer.update()

    def lossScale(self) -> float:
        return float(self._scaler.scale)

    def skippedSteps(self) -> int:
        return int(float(self._scaler.skipped))

    def state(self) -> np.ndarray:
        return np.array([float(array) for array in self._scaler.state])

    def restore(self, state: np.ndarray) -> None:
        for array, value in zip(self._scaler.state, state.tolist(), strict=True):
            array.fill(value)

    def _shadowOf(self, var: Variable, dtype: np.dtype) -> Shadow:
        shadow = self._shadows.get(var)
        if shadow is None or shadow.master is not var.data or (shadow.grad is None) != (var.grad is None):
            shadow = Shadow(var, dtype)
        shadow.refresh()
        return shadow


def _narrowed(array: GPUArray) -> GPUArray:
    result: GPUArray = multiply(array, 1.0, out=emptyLike(array, HALF))
    derive(result, array, lambda values: values.astype(HALF))
    return result


def hasType(array: Any, dtype: np.dtype) -> bool:
    return isinstance(array, GPUArray) and array.dtype == dtype
