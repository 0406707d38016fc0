"""How a kernel runs: as a tuned twin, or else in its portable version, which a replay repeats as one call."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import Any, Generic, ParamSpec, TypeVar, TypeVarTuple

import numpy as np

from puzzle.core import settings
from puzzle.core.access import misplaced
from puzzle.core.array import GPUArray, wrap
from puzzle.core.devices import CPU, Device, currentDevice
from puzzle.core.nesting import LISTS
from puzzle.core.pool import Arena
from puzzle.core.recording import currentRecording, spoil
from puzzle.errors import ArrayError, ModuleError, PuzzleError

Args = TypeVarTuple("Args")
P = ParamSpec("P")
R = TypeVar("R")

HALF, SINGLE, DOUBLE = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64)

_portableOnly = ContextVar("portableOnly", default=False)
inBfloat16 = ContextVar("inBfloat16", default=False)  # Products may round their float32 inputs to it.
awaitingKernels = ContextVar("awaitingKernels", default=False)  # True in the first compile, before any tuned work.


@functools.cache
def backendOf(device: Device) -> ModuleType:
    """Importing it registers its twins. That is done late, to keep `import puzzle` quick."""
    if device is CPU:
        from puzzle.backends import cpu

        return cpu
    from puzzle.backends import cuda

    return cuda


@functools.cache
def tunedPathObstacle(device: Device) -> str | None:
    """Why the tuned kernels are off, or None if they are on. For the CPU, the first call may compile them."""
    setting = os.environ.get("PUZZLE_KERNELS") or "tuned"
    if setting not in ("tuned", "portable"):
        raise PuzzleError(f"PUZZLE_KERNELS must be 'tuned' or 'portable', got {setting!r}")
    if setting == "portable":
        return "PUZZLE_KERNELS is 'portable'"
    token = awaitingKernels.set(True)
    try:
        return backendOf(device).obstacle()
    finally:
        awaitingKernels.reset(token)


def tunedPathIsOn(device: Device | None = None) -> bool:
    return not _portableOnly.get() and tunedPathObstacle(device or currentDevice()) is None


def allowTF32(allowed: bool = True) -> None:
    """Let a GPU round the inputs of float32 products and convolutions to 10 bits of mantissa, for its tensor cores.

    It is off at first, holds for the whole process, and changes nothing on a CPU.
    """
    settings.tf32 = bool(allowed)


def allowGraphs(allowed: bool = True) -> None:
    """Let a GPU run the steps that recur as CUDA graphs: one launch for both passes, and one for the update.

    It is off at first, holds for the whole process, and changes nothing on a CPU.
    """
    settings.graphs = bool(allowed)


@contextlib.contextmanager
def portableKernels() -> Iterator[None]:
    """Within the block, this thread runs every operation's portable version."""
    token = _portableOnly.set(True)
    try:
        yield
    finally:
        _portableOnly.reset(token)


@contextlib.contextmanager
def bfloat16Products() -> Iterator[None]:
    """Within the block, this thread's tuned products and convolutions round their inputs to bfloat16."""
    token = inBfloat16.set(True)
    try:
        yield
    finally:
        inBfloat16.reset(token)


def repeatable(kernel: Callable[P, R]) -> Callable[P, R]:
    """For a function that reads and writes only its arguments, and returns nothing but arrays of fixed shapes.

    It may use them on the host. A replay calls it again, and copies its results to where the first ones lay.
    """
    kernel = np.errstate(all="ignore")(kernel)  # As in the tuned kernels, NaN speaks for itself.

    @functools.wraps(kernel)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        if (recording := currentRecording.get()) is None:
            return kernel(*args, **kwargs)
        token = currentRecording.set(None)
        try:
            result = kernel(*args, **kwargs)
        finally:
            currentRecording.reset(token)

        results = [item for item in _leaves([result]) if item is not None]
        arguments = _leaves((args, *kwargs.values()))
        if any(isinstance(x, np.ndarray) for x in arguments) or not all(isinstance(x, GPUArray) for x in results):
            spoil()
            return result
        given = {item._storage for item in arguments if isinstance(item, GPUArray)}
        for storage in given:
            recording.touch(storage)
        recording.known.update(array._storage for array in results)
        kept = _mapped(functools.partial(_unleased, recording.arena), (args, results))
        call = functools.partial(kernel, *kept[0], **kwargs)
        places = [None if array._storage in given else array for array in kept[1]]
        recording.calls.append(functools.partial(_again, call, places, recording.owner))
        recording.nbytes += sum(array.nbytes for array in places if array is not None)
        if recording.nbytes - recording.cachedBytes > recording.arena.limit:
            spoil()
        return result

    return run


def _unleased(arena: Arena, array: GPUArray) -> GPUArray:
    data = arena.unleased(array._data)
    return array if data is array._data else wrap(data, array._storage)


def _again(call: Callable[[], Any], places: list[GPUArray | None], owner: object) -> None:
    try:
        result = call()
    except ArrayError as error:
        raise error if owner is None else ModuleError(f"{owner}: {error}") from error
    if places:
        for place, array in zip(places, (item for item in _leaves([result]) if item is not None), strict=True):
            if place is not None:
                place._data[...] = array._data


def _leaves(items: Iterable[Any]) -> list[Any]:
    """The items, with the contents of lists and tuples in their place."""
    found = []
    for item in items:
        if isinstance(item, LISTS):
            found += _leaves(item)
        else:
            found.append(item)
    return found


class Tunable(Generic[*Args, R]):
    """Marks the portable version of an operation. The back ends register its tuned twins by `onCpu` and `onCuda`.

    All take checked, positional arguments, among which arrays may lie in tuples and lists. A twin runs when no array is
    float64 or empty, and may decline by returning NotImplemented. Only those for CUDA take float16; for the others it
    is widened, and copied back if it was written to.
    """

    def __init__(self, portable: Callable[[*Args], R]) -> None:
        self.portable = repeatable(portable)
        self.twins: dict[str, Callable[[*Args], R]] = {}

    def onCpu(self, twin: Callable[[*Args], R]) -> Callable[[*Args], R]:
        self.twins["cpu"] = twin
        return twin

    def onCuda(self, twin: Callable[[*Args], R]) -> Callable[[*Args], R]:
        self.twins["cuda"] = twin
        return twin

    def __call__(self, *args: *Args) -> R:
        device, tuned, isHalf = currentDevice(), True, False
        items = _leaves(args)
        for argument in items:
            if isinstance(argument, GPUArray):
                if argument._storage.device is not device:
                    raise misplaced(argument)
                data = argument._data
                if (dtype := data.dtype) is not SINGLE:  # Quicker than comparing, and nearly always enough.
                    isNumber = not data.ndim and argument is not items[0]
                    isHalf, tuned = isHalf or dtype == HALF, tuned and (dtype != DOUBLE or isNumber)
                if not data.size:
                    tuned = False
        if tuned and not (isHalf and device is CPU) and tunedPathIsOn(device) and device.kind in self.twins:
            result = self.twins[device.kind](*args)
            if result is not NotImplemented:
                return result
        return _inSinglePrecision(self, args) if isHalf else self.portable(*args)


class TunableOnRows(Tunable[*Args, R]):
    """For work on a few rows of a table. float16 gets the portable version, as widening would copy the whole table."""

    def __call__(self, *args: *Args) -> R:
        if any(isinstance(x, GPUArray) and x.dtype == HALF for x in args):
            return self.portable(*args)
        return super().__call__(*args)


@repeatable
def _inSinglePrecision(operation: Callable[..., R], args: tuple[Any, ...]) -> R:
    wide = _converted(args, HALF, SINGLE)
    copies = [(old, new, new.version) for old, new in zip(_leaves(args), _leaves(wide), strict=True) if new is not old]
    result = operation(*wide)
    for original, copy, version in copies:
        if copy.version != version:
            original.set(copy)
    return _converted(result, SINGLE, HALF)


def _converted(item: Any, old: np.dtype, new: np.dtype) -> Any:
    """With each array of the `old` type replaced by a copy in the `new`."""
    return _mapped(lambda array: array.astype(new) if array.dtype == old else array, item)


def _mapped(change: Callable[[GPUArray], GPUArray], item: Any) -> Any:
    if isinstance(item, list | tuple):
        rebuild = getattr(item, "_make", type(item))  # A named tuple's constructor takes its fields one by one.
        return rebuild(_mapped(change, part) for part in item)
    return change(item) if isinstance(item, GPUArray) else item
