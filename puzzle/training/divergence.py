"""Finding where a loss stopped being finite."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from puzzle.core.array import GPUArray, valuesOf
from puzzle.core.devices import CPU
from puzzle.core.nesting import arraysIn, mapArrays
from puzzle.core.notices import isFirstTime, warn, warnOnce
from puzzle.cost import Cost
from puzzle.errors import DivergenceError
from puzzle.modules import Module
from puzzle.training.samples import isInMemory

LOWER_RATE = "a lower rate may help"
BY_A_STEP = f"as a step has left it; {LOWER_RATE}, and gradientCheck would find a later layer whose gradient is wrong"


def checkWeights(owner: object, net: Module) -> None:
    """No loss shows what the last step has done."""
    for var, paths in net.getVarTable().items():
        if var._learns and (fault := _faultIn(var.data)):
            limit = f"; it is {_limitOf(np.float16)}" * (var.data.dtype == np.float16)
            raise DivergenceError(f"{owner}: the variable {paths[0]!r} holds {fault}, {BY_A_STEP}{limit}")


def causeOf(net: Module, cost: object, data: Any, target: Any) -> str:
    """Replay a batch through the plain net, and say what first holds NaN or an infinity."""
    for what, arrays in (("data", data), ("labels", target)):
        if fault := _faultIn(arrays):
            return f"there is {fault} in the batch's {what}"

    if fault := _overflowIn(data, net.calctype):
        return f"the batch's data {fault}"

    findings: list[str] = []
    isHalf = net.calctype == np.float16  # Under mixed precision the data comes as it was given.
    modules = list(net._walk())
    patches = [vars(module).get("updateData") for _, module in modules]
    try:
        for path, module in modules:  # Each is looked at as it ends, before another can write over its output.
            vars(module)["updateData"] = _watched(module, path, findings)
        with np.errstate(all="ignore"):
            net(mapArrays(lambda x: x.astype(np.float16) if isHalf and _isSingle(x) else x, data))
    finally:
        for (_, module), patch in zip(modules, patches, strict=True):
            del vars(module)["updateData"]
            if patch is not None:
                vars(module)["updateData"] = patch
    return findings[0] if findings else f"every layer's output is finite, so it arises in {cost}"


def _watched(module: Module, path: str, findings: list[str]) -> Callable[[Any], None]:
    forward = module.updateData

    def updateData(data: Any) -> None:
        largest = max((float(abs(values).max(initial=0)) for values in _floatsIn(data)), default=0)
        forward(data)
        if not findings and (fault := _faultIn(module.data)):
            state = {name: var.data for name, var in module.vars.items()}
            spoilt = [f"whose {name} holds {x} already" for name, array in state.items() if (x := _faultIn(array))]
            place = f" at {path!r}" if path and path != module.name else ""
            reason = f"{spoilt[0]}, {BY_A_STEP}" if spoilt else f"from inputs of up to {largest:.3g}"
            if module.calctype == np.float16:
                reason += f"; it computes in {_limitOf(np.float16)}, so scale large values down or use float32"
            elif not spoilt:
                reason += f", which overflows {_limitOf(module.calctype)}" * (fault != "NaN") + f"; {LOWER_RATE}"
            findings.append(f"the first layer to give {fault} is {module}{place}, {reason}")

    return updateData


def tellOfDivergence(owner: object, cost: Cost, pair: Any, calctype: type[np.floating]) -> None:
    """After an epoch that nothing has watched."""
    if all(math.isfinite(float(part.accumErr)) for part in cost._walk()) or not isFirstTime(owner, "divergence"):
        return
    data = [array for array in arraysIn(pair[0]) if isInMemory(array)] if isinstance(pair, list) else []
    if fault := _faultIn(data):
        cause = f"there is {fault} in the data; fill in or drop such samples"
    elif fault := _overflowIn(data, calctype):
        cause = f"the data {fault}"
    else:
        cause = f"something may have overflowed {_limitOf(calctype)}; `fit` would stop there, and name the layer"
    warn(owner, f"the error of this epoch is not finite, and the weights may be spoilt: {cause}")


def tellOfOverflow(owner: object, outputs: Any) -> None:
    """Of float16 outputs, which ordinary values can overflow."""
    halves = [array for array in arraysIn(outputs) if _isHalfOnHost(array)]
    if halves and (fault := _faultIn(halves)):
        warnOnce(owner, "overflow", f"the net's output has {fault}, and may have overflowed {_limitOf(np.float16)}")


def _overflowIn(data: Any, calctype: type[np.floating]) -> str | None:
    largest = max((float(abs(values).max(initial=0)) for values in _floatsIn(data)), default=0)
    isPast = largest > float(np.finfo(calctype).max)
    return f"reaches {largest:.6g}, which overflows {_limitOf(calctype)}; scale it down" if isPast else None


def _limitOf(calctype: type[np.floating]) -> str:
    return f"{np.dtype(calctype)}, whose limit is {float(np.finfo(calctype).max):.5g}"


def _isHalfOnHost(array: Any) -> bool:
    return isinstance(array, GPUArray) and array.dtype == np.float16 and array.device is CPU


def _isSingle(array: Any) -> bool:
    return isinstance(array, GPUArray) and array.dtype == np.float32


def _floatsIn(data: Any) -> list[np.ndarray]:
    return [values for values in map(valuesOf, arraysIn(data)) if values.dtype.kind == "f"]


def _faultIn(data: Any) -> str | None:
    arrays = _floatsIn(data)
    if any(np.isnan(values).any() for values in arrays):
        return "NaN"
    return "an infinity" if any(np.isinf(values).any() for values in arrays) else None
