"""cuDNN's plans for the three passes of a convolution."""

from __future__ import annotations

import functools
import itertools
import math
import threading
from collections.abc import Iterator
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from puzzle.backends.cuda.bfloat16 import converted, operandType
from puzzle.backends.cuda.cudnn_plan import USUAL_WORKSPACE, CudnnPlan, cudnn
from puzzle.core import settings
from puzzle.core.array import GPUArray, Shape
from puzzle.core.console import warnOfSlowness
from puzzle.core.devices import Device, currentDevice
from puzzle.core.recording import spoil
from puzzle.kernels.dispatch import SINGLE
from puzzle.kernels.layout import channelsLast, emptyChannelsLast

MOST_TIMED = 16
LAPS = 3

Notes = tuple[str, ...]  # The names of cuDNN's numerical notes.

_warned = threading.Event()
_limits: dict[Geometry, int] = {}  # Of the workspace, for the geometries that `optimizeForShape` has seen.


class Geometry(NamedTuple):
    """cuDNN infers the groups from the shapes."""

    x: Shape
    w: Shape
    y: Shape
    stride: Shape
    pad: Shape
    dilation: Shape


class Pass(Enum):
    """cuDNN's operation; its two operands, as cuDNN's name and ours; and its result."""

    forward = "conv_fprop", (("image", "x"), ("weight", "w")), "y"
    inputGradient = "conv_dgrad", (("loss", "y"), ("filter", "w")), "x"
    filterGradient = "conv_wgrad", (("image", "x"), ("loss", "y")), "w"


class ConvPlan(CudnnPlan):
    """Its tensors are all channels-last. Given a `limit` of the workspace, it times the plans within that."""

    def __init__(self, which: Pass, geometry: Geometry, dtype: np.dtype, avoided: Notes, limit: int | None) -> None:
        _, operands, result = which.value
        self._which, self._geometry = which, geometry
        self._shapes = [getattr(geometry, name) for name in (*dict(operands).values(), result)]
        super().__init__(dtype, avoided)
        candidates = list(itertools.islice(self._within(limit), 1 if limit is None else MOST_TIMED))
        self.index = min(candidates, key=self.seconds) if len(candidates) > 1 else next(iter(candidates), None)

    def __call__(self, first: GPUArray, second: GPUArray) -> GPUArray:
        operands = (converted(channelsLast(array), self.dtype) for array in (first, second))
        return converted(self._run(self.index, *operands), first.dtype)

    def seconds(self, index: int | None) -> float:
        spoil()  # The trials are no part of a step.
        stored = self.dtype if self.dtype.kind == "f" else SINGLE
        operands = [converted(emptyChannelsLast(shape, stored).fill(0.5), self.dtype) for shape in self._shapes[:2]]
        try:
            return min(currentDevice()._seconds(lambda: self._run(index, *operands)) for _ in range(LAPS))
        except (MemoryError, RuntimeError):
            return math.inf

    def _describe(self, graph: Any) -> None:
        (operation, operands, _), geometry = self._which.value, self._geometry
        forms = [(shape, self._stridesOf(shape), self.dtype) for shape in self._shapes]
        inputs = {name: self._input(graph, *form) for (name, _), form in zip(operands, forms, strict=False)}
        window = {"padding": list(geometry.pad), "stride": list(geometry.stride), "dilation": list(geometry.dilation)}
        self._output(getattr(graph, operation)(**inputs, **window), *forms[2])

    def _stridesOf(self, shape: Shape) -> list[int]:
        maps = shape[1]
        return [math.prod(shape[1:]), 1, *(maps * math.prod(shape[axis + 1 :]) for axis in range(2, len(shape)))]

    def _within(self, limit: int | None) -> Iterator[int]:
        """If no plan fits the limit, the one that needs least."""
        limit, tooLarge, found = USUAL_WORKSPACE if limit is None else limit, [], False
        for index in self._buildable():
            if self.workspaceBytes(index) > limit:
                tooLarge.append(index)
            else:
                found = True
                yield index
        if tooLarge and not found:
            yield min(tooLarge, key=self.workspaceBytes)

    def _run(self, index: int | None, first: GPUArray, second: GPUArray) -> GPUArray:
        self._launch(index, (first, second), [result := emptyChannelsLast(self._shapes[2], self.dtype)])
        return result


def planFor(which: Pass, geometry: Geometry, dtype: np.dtype) -> ConvPlan | None:
    """For arrays of this type. None if the convolution must run without cuDNN."""
    if cudnn() is None:
        return None
    for given in dict.fromkeys([operandType(dtype), dtype]):
        plan = _cachedPlan(currentDevice(), which, geometry, given, notesAvoidedIn(given), _limits.get(geometry))
        if plan.index is not None:
            return plan
    if dtype == SINGLE and not _warned.is_set():  # float16 tries again in float32.
        _warned.set()
        message = f"cuDNN has no plan for {which.name} of {geometry}; puzzle uses its slower portable convolution there"
        warnOfSlowness(message)
    return None


def notesAvoidedIn(dtype: np.dtype) -> Notes:
    rounding = ("TENSOR_CORE", "DOWN_CONVERT_INPUTS") if dtype == SINGLE and not settings.tf32 else ()
    return "NONDETERMINISTIC", *rounding, *(() if settings.winograd else ("WINOGRAD",))


def timePlans(geometry: Geometry, dtype: np.dtype, memlimit: int | None) -> None:
    """Time the plans for this type now, and those for any other when it is first used, as in mixed precision."""
    _limits[geometry] = USUAL_WORKSPACE if memlimit is None else memlimit
    for which in Pass:
        planFor(which, geometry, dtype)


@functools.lru_cache(maxsize=2048)
def _cachedPlan(device: Device, *arguments: Any) -> ConvPlan:
    return ConvPlan(*arguments)
