"""Finding where a loss stopped being finite."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from puzzle.core.array import valuesOf
from puzzle.core.devices import CPU
from puzzle.core.nesting import arraysIn, mapArrays
from puzzle.core.notices import isFirstTime, warn, warnOnce
from puzzle.cost import Cost
from puzzle.errors import DivergenceError
from puzzle.kernels.dispatch import HALF, SINGLE
from puzzle.modules import Module
from puzzle.modules.passes import intercepting
from puzzle.training.precision import hasType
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
    """Run a batch again through the plain net, and say what first holds NaN or an infinity."""
    for what, arrays in (("data", data), ("labels", target)):
        if fault := _faultIn(arrays):
            return f"there is {fault} in the batch's {what}"

    if fault := _overflowIn(data, net.calctype):
        return f"the batch's data {fault}"

    paths, findings = {id(module): path for path, module in net._walk()}, list[str]()

    def watch(module: Module, forward: Callable[[Any], None], data: Any) -> None:
        """Each is looked at as it ends, before another can write over its output."""
        largest = _largestIn(data)
        forward(data)
        if not findings and (fault := _faultIn(module.data)):
            place = "" if paths[id(module)] in ("", module.name) else f" at {paths[id(module)]!r}"
            findings.append(f"the first layer to give {fault} is {module}{place}, {_reasonFor(fault, module, largest)}")

    isHalf = net.calctype == np.float16  # Under mixed precision the data comes as it was given.
    with intercepting([module for _, module in net._walk()], "updateData", watch), np.errstate(all="ignore"):
        net(mapArrays(lambda array: array.astype(HALF) if isHalf and hasType(array, SINGLE) else array, data))
    return findings[0] if findings else f"every layer's output is finite, so it arises in {cost}"


def _reasonFor(fault: str, module: Module, largestInput: float) -> str:
    spoilt = [f"whose {name} holds {x} already" for name, var in module.vars.items() if (x := _faultIn(var.data))]
    reason = f"{spoilt[0]}, {BY_A_STEP}" if spoilt else f"from inputs of up to {largestInput:.3g}"
    if module.calctype == np.float16:
        reason += f"; it computes in {_limitOf(np.float16)}, so scale large values down or use float32"
    elif not spoilt:
        reason += f", which overflows {_limitOf(module.calctype)}" * (fault != "NaN") + f"; {LOWER_RATE}"
    return reason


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
    halves = [array for array in arraysIn(outputs) if hasType(array, HALF) and array.device is CPU]
    if halves and (fault := _faultIn(halves)):
        warnOnce(owner, "overflow", f"the net's output has {fault}, and may have overflowed {_limitOf(np.float16)}")


def _overflowIn(data: Any, calctype: type[np.floating]) -> str | None:
    largest = _largestIn(data)
    isPast = largest > float(np.finfo(calctype).max)
    return f"reaches {largest:.6g}, which overflows {_limitOf(calctype)}; scale it down" if isPast else None


def _limitOf(calctype: type[np.floating]) -> str:
    return f"{np.dtype(calctype)}, whose limit is {float(np.finfo(calctype).max):.5g}"


def _largestIn(data: Any) -> float:
    return max((float(abs(values).max(initial=0)) for values in _floatsIn(data)), default=0)


def _floatsIn(data: Any) -> list[np.ndarray]:
    return [values for values in map(valuesOf, arraysIn(data)) if values.dtype.kind == "f"]


def _faultIn(data: Any) -> str | None:
    arrays = _floatsIn(data)
    if any(np.isnan(values).any() for values in arrays):
        return "NaN"
    return "an infinity" if any(np.isinf(values).any() for values in arrays) else None
