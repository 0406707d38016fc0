"""cuDNN's graphs for the three passes of a convolution, and the choice among their execution plans."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import threading
from collections.abc import Iterator
from enum import Enum
from typing import Any, NamedTuple

import cupy
import numpy as np

from puzzle.core import settings
from puzzle.core.array import GPUArray, Shape, addressOf, allocate
from puzzle.core.console import warnOfSlowness
from puzzle.core.devices import Device, currentDevice
from puzzle.core.recording import launch, spoil
from puzzle.kernels.dispatch import HALF, SINGLE
from puzzle.kernels.layout import channelsLast, emptyChannelsLast

ALIGNMENT = 16  # cuDNN assumes this of every tensor.
USUAL_WORKSPACE = 1 << 30  # Unless `optimizeForShape` was given a limit.
MOST_TIMED = 16
LAPS = 3
BYTE = np.dtype(np.uint8)

_perThread = threading.local()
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


class CudnnPlan:
    """A graph whose tensors are all channels-last, and the execution plan in use: None if cuDNN has none."""

    def __init__(
        self, which: Pass, geometry: Geometry, dtype: np.dtype, avoided: tuple[str, ...], limit: int | None
    ) -> None:
        _, operands, result = which.value
        self._shapes = [getattr(geometry, name) for name in (*dict(operands).values(), result)]
        self._dtype = dtype
        self._graph: Any = None
        self._selected: int | None = None
        self._workspaceBytes = 0  # Of the selected plan.
        with contextlib.suppress(_cudnn().cudnnGraphNotSupportedError):
            self._graph = self._graphOf(which, geometry, avoided)

        candidates = list(itertools.islice(self._within(limit), 1 if limit is None else MOST_TIMED))
        self.index = self._fastest(candidates) if len(candidates) > 1 else next(iter(candidates), None)

    def __call__(self, first: GPUArray, second: GPUArray) -> GPUArray:
        return self._run(self.index, _aligned(first), _aligned(second))

    def workspaceBytes(self, index: int | None) -> int:
        return int(self._graph.get_workspace_size_plan_at_index(index))

    def _graphOf(self, which: Pass, geometry: Geometry, avoided: tuple[str, ...]) -> Any:
        cudnn, (operation, operands, _) = _cudnn(), which.value
        single, notes = cudnn.data_type.FLOAT, cudnn.numerical_note
        stored = cudnn.data_type.HALF if self._dtype == HALF else single
        graph = cudnn.pygraph(
            io_data_type=stored, intermediate_data_type=single, compute_data_type=single, handle=_handle()
        )
        inputs = {
            name: graph.tensor(dim=list(shape), stride=_strides(shape), data_type=stored, uid=uid)
            for uid, ((name, _), shape) in enumerate(zip(operands, self._shapes, strict=False), 1)
        }
        window = {"padding": list(geometry.pad), "stride": list(geometry.stride), "dilation": list(geometry.dilation)}
        result = getattr(graph, operation)(**inputs, **window).set_output(True).set_data_type(stored).set_uid(3)
        result.set_dim(list(self._shapes[2])).set_stride(_strides(self._shapes[2]))

        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        graph.deselect_numeric_notes([notes.NONDETERMINISTIC, *(getattr(notes, name) for name in avoided)])
        return graph

    def _within(self, limit: int | None) -> Iterator[int]:
        """The plans that build, in cuDNN's order of preference. If none fits the limit, the one that needs least."""
        limit, tooLarge, found = USUAL_WORKSPACE if limit is None else limit, [], False
        for index in range(0 if self._graph is None else self._graph.get_execution_plan_count()):
            try:
                self._graph.build_plan_at_index(index)
            except (_cudnn().cudnnGraphNotSupportedError, RuntimeError, ValueError):
                continue  # It is deselected, or does not suit this GPU after all.
            if self.workspaceBytes(index) > limit:
                tooLarge.append(index)
            else:
                found = True
                yield index
        if tooLarge and not found:
            yield min(tooLarge, key=self.workspaceBytes)

    def _fastest(self, candidates: list[int]) -> int:
        spoil()  # The trials are no part of a step.
        operands = [emptyChannelsLast(shape, self._dtype).fill(0.5) for shape in self._shapes[:2]]

        def seconds(index: int) -> float:
            run = functools.partial(self._run, index, *operands)
            try:
                return min(currentDevice()._seconds(run) for _ in range(LAPS))
            except (MemoryError, RuntimeError):
                return math.inf

        return min(candidates, key=seconds)

    def _run(self, index: int | None, first: GPUArray, second: GPUArray) -> GPUArray:
        if index != self._selected:  # Each call that names a plan scans them all, in Python.
            self._graph.build_plan_at_index(index)  # That selects it.
            self._selected, self._workspaceBytes = index, self.workspaceBytes(index)
        result, workspace = emptyChannelsLast(self._shapes[2], self._dtype), allocate((self._workspaceBytes,), BYTE)
        pointers = {uid: addressOf(array) for uid, array in enumerate((first, second, result), 1)}
        launch(self._execute, pointers, addressOf(workspace))
        return result

    def _execute(self, pointers: dict[int, int], workspace: int) -> None:
        handle = _handle()
        _cudnn().set_stream(handle=handle, stream=cupy.cuda.get_current_stream().ptr)
        self._graph.execute(pointers, workspace, handle=handle)


def planFor(which: Pass, geometry: Geometry, dtype: np.dtype) -> CudnnPlan | None:
    """None if the convolution must run without cuDNN."""
    if _cudnn() is None:
        return None
    avoided: tuple[str, ...] = () if dtype != SINGLE or settings.tf32 else ("TENSOR_CORE", "DOWN_CONVERT_INPUTS")
    avoided += () if settings.winograd else ("WINOGRAD",)
    plan = _cachedPlan(currentDevice(), which, geometry, dtype, avoided, _limits.get(geometry))
    if plan.index is None and dtype == SINGLE and not _warned.is_set():  # float16 tries again in float32.
        _warned.set()
        message = f"cuDNN has no plan for {which.name} of {geometry}; puzzle uses its slower portable convolution there"
        warnOfSlowness(message)
    return None if plan.index is None else plan


def timePlans(geometry: Geometry, dtype: np.dtype, memlimit: int | None) -> None:
    """Time the plans for this type now, and those for any other when it is first used, as in mixed precision."""
    _limits[geometry] = USUAL_WORKSPACE if memlimit is None else memlimit
    for which in Pass:
        planFor(which, geometry, dtype)


def cudnnVersion() -> str | None:
    return None if _cudnn() is None else str(_cudnn().backend_version_string())


@functools.lru_cache(maxsize=2048)
def _cachedPlan(device: Device, *arguments: Any) -> CudnnPlan:
    return CudnnPlan(*arguments)


@functools.cache
def _cudnn() -> Any:
    try:
        import cudnn

        cudnn.backend_version()
    except (ImportError, OSError, RuntimeError) as error:
        message = f"puzzle is using its slower portable convolutions, because cuDNN cannot be loaded ({error})"
        warnOfSlowness(message)
        return None
    return cudnn


def _handle() -> Any:
    """A handle belongs to one GPU, and serves one thread at a time."""
    handles, device = vars(_perThread), str(currentDevice())
    if device not in handles:
        handles[device] = _cudnn().create_handle()
    return handles[device]


def _strides(shape: Shape) -> list[int]:
    """In elements, as cuDNN counts them."""
    maps = shape[1]
    return [math.prod(shape[1:]), 1, *(maps * math.prod(shape[axis + 1 :]) for axis in range(2, len(shape)))]


def _aligned(array: GPUArray) -> GPUArray:
    array = channelsLast(array)
    if addressOf(array) % ALIGNMENT == 0:
        return array
    copy = emptyChannelsLast(array.shape, array.dtype)
    copy.set(array)
    return copy
