"""A graph of cuDNN's, and the choice among its execution plans."""

import functools
import itertools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import cupy
import numpy as np
from cuda.pathfinder import load_nvidia_dynamic_lib

from puzzle.core.access import addressOf, copyInto
from puzzle.core.array import GPUArray, allocate
from puzzle.core.console import warnOfSlowness
from puzzle.core.devices import currentDevice
from puzzle.core.recording import launch
from puzzle.kernels.layout import emptyLike

ALIGNMENT = 16  # cuDNN assumes this of every tensor.
USUAL_WORKSPACE = 1 << 30  # Unless `optimizeForShape` was given a limit.
BYTE = np.dtype(np.uint8)
TYPE_NAMES = {"float32": "FLOAT", "float16": "HALF", "uint16": "BFLOAT16", "int32": "INT32", "int64": "INT64"}

_perThread = threading.local()


class CudnnPlan:
    """A subclass describes the graph. `index` is the execution plan in use: None if cuDNN has none."""

    index: int | None

    def __init__(self, dtype: np.dtype, avoided: Sequence[str] = ()) -> None:
        """`dtype` is that of the operands, and `avoided` has the numerical notes that a plan must not have."""
        self.dtype = dtype
        self._uids = itertools.count(1)
        self._graph: Any = None
        self._selected: int | None = None
        self._workspaceBytes = 0  # Of the selected plan.
        try:
            self._graph = self._plannedGraph(avoided)
        except cudnn().cudnnGraphNotSupportedError:
            pass
        except RuntimeError as error:  # This is how a refusal comes from the library itself, behind the frontend.
            warnOfSlowness(f"puzzle is using a slower kernel, because cuDNN has failed to make a plan ({error})")

    def workspaceBytes(self, index: int | None) -> int:
        return int(self._graph.get_workspace_size_plan_at_index(index))

    def _describe(self, graph: Any) -> None:
        """It calls `_input` and `_output` in the order in which `_launch` gets their arrays."""
        raise NotImplementedError

    def _input(self, graph: Any, shape: Sequence[int], strides: Sequence[int], dtype: np.dtype) -> Any:
        """cuDNN counts strides in elements."""
        return graph.tensor(dim=list(shape), stride=list(strides), data_type=_typeOf(dtype), uid=next(self._uids))

    def _output(self, tensor: Any, shape: Sequence[int], strides: Sequence[int], dtype: np.dtype) -> None:
        tensor.set_output(True).set_data_type(_typeOf(dtype)).set_uid(next(self._uids))
        tensor.set_dim(list(shape)).set_stride(list(strides))

    def _plannedGraph(self, avoided: Sequence[str]) -> Any:
        library, single = cudnn(), cudnn().data_type.FLOAT
        graph = library.pygraph(
            io_data_type=_typeOf(self.dtype), intermediate_data_type=single, compute_data_type=single, handle=_handle()
        )
        self._describe(graph)
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([library.heur_mode.A, library.heur_mode.FALLBACK])
        if avoided:
            graph.deselect_numeric_notes([getattr(library.numerical_note, name) for name in avoided])
        return graph

    def _buildable(self) -> Iterator[int]:
        """In cuDNN's order of preference."""
        for index in range(0 if self._graph is None else self._graph.get_execution_plan_count()):
            try:
                self._graph.build_plan_at_index(index)
            except (cudnn().cudnnGraphNotSupportedError, RuntimeError, ValueError):
                continue  # It is deselected, or does not suit this GPU after all.
            yield index

    def _launch(self, index: int | None, inputs: Sequence[GPUArray], outputs: Sequence[GPUArray]) -> None:
        """The inputs are dense, and the outputs new."""
        if index != self._selected:  # Each call that names a plan scans them all, in Python.
            self._graph.build_plan_at_index(index)  # That selects it.
            self._selected, self._workspaceBytes = index, self.workspaceBytes(index)
        arrays, workspace = [*map(_aligned, inputs), *outputs], allocate((self._workspaceBytes,), BYTE)
        launch(self._execute, dict(enumerate(map(addressOf, arrays), 1)), addressOf(workspace))

    def _execute(self, pointers: dict[int, int], workspace: int) -> None:
        handle = _handle()
        cudnn().set_stream(handle=handle, stream=cupy.cuda.get_current_stream().ptr)
        self._graph.execute(pointers, workspace, handle=handle)


def cudnnVersion() -> str | None:
    return None if cudnn() is None else str(cudnn().backend_version_string())


@functools.cache
def cudnn() -> Any:
    """The frontend; None if it cannot be loaded."""
    try:
        load_nvidia_dynamic_lib("cudart")  # For attention the frontend opens it by name, and would not find a wheel's.
        import cudnn as library

        library.backend_version()
    except (ImportError, OSError, RuntimeError) as error:
        message = f"puzzle is using its slower convolutions and attention, because cuDNN cannot be loaded ({error})"
        warnOfSlowness(message)
        return None
    return library


def _handle() -> Any:
    """A handle belongs to one GPU, and serves one thread at a time."""
    handles, device = vars(_perThread), str(currentDevice())
    if device not in handles:
        handles[device] = cudnn().create_handle()
    return handles[device]


def _typeOf(dtype: np.dtype) -> Any:
    return getattr(cudnn().data_type, TYPE_NAMES[dtype.name])


def _aligned(array: GPUArray) -> GPUArray:
    return copyInto(emptyLike(array, array.dtype), array) if addressOf(array) % ALIGNMENT else array
