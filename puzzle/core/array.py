"""`GPUArray`, and the ways to make one and to read one on the host."""

from __future__ import annotations

import math
import mmap
import operator
import sys
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from puzzle.core.access import addressOf, cacheHostCopy, copyInto, countWrite, dataToWrite, overlap
from puzzle.core.devices import CPU, Device, currentDevice
from puzzle.core.foreign import MOST_DIMENSIONS, hostArray, numericType
from puzzle.core.pool import MemoryPool, memoryPool
from puzzle.core.recording import currentRecording, launch, spoil
from puzzle.core.storage import Storage
from puzzle.errors import ArrayError, PuzzleError

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike

Shape = tuple[int, ...]
Operator = Callable[["GPUArray", "Operand"], "GPUArray"]

SMALLEST_POOLED = 16 << 10  # Below this, malloc is quicker and faults no pages.
SMALLEST_MAPPED = 1 << 17
LARGEST_REMEMBERED = 4 << 20  # The host keeps what it sends to a GPU up to this size: see host_copy.py.
MOST_BYTES = 1 << 62
USUAL_TYPES = frozenset(map(np.dtype, ("float32", "float64", "int32", "int64")))
RESHAPED_COPY = (
    "this array is a read-only copy, which reshape() or ravel() made because the original's layout "
    "allows no view; write to the original, or copy() it before reshaping"
)

# During a user's `forward`, it is shown what goes to the host and what comes from there: see modules/round_trips.py.
hostWatcher = ContextVar[Any]("hostWatcher", default=None)


def _forwarded(path: str) -> Any:
    """A read-only property that costs no Python call, as a step reads hundreds."""
    return property(operator.attrgetter(path), doc="")


def _arithmetic(operation: Callable[[Any, Any], Any], reflected: bool = False) -> Operator:
    def method(self: GPUArray, other: Operand) -> Any:
        # The first is NumPy's sign that a class does its own arithmetic. A trace's arrays do, to keep their gradient.
        if getattr(other, "__array_ufunc__", True) is None or hasattr(type(other), "_takesOverOperators"):
            return NotImplemented
        own, operand = self._forReading(), self._operand(other)
        return self._result(operation(operand, own) if reflected else operation(own, operand))

    return method


def _inPlace(operation: np.ufunc) -> Operator:
    def method(self: GPUArray, other: Operand) -> GPUArray:
        operand = self._operand(other)
        if self._storage.exported:  # CuPy's ufuncs see any other overlap themselves.
            operand = self.device._apart(operand, self._data)
        operation(self._data, operand, out=self._forWriting())
        return self

    return method


class GPUArray:
    """An array on the current device. `GPUArray(shape, dtype)` leaves it uninitialised.

    The shape is always the logical one, such as (N, C, H, W). Kernels may lay an array out in another
    order; that shows in `strides` and nowhere else. Its methods work on its own `device`, whichever is current.
    Other libraries can share its memory, through DLPack or `__cuda_array_interface__`.
    """

    __slots__ = ("__weakref__", "_address", "_data", "_storage")
    __array_priority__ = 100  # Makes NumPy's operators defer to ours.

    def __init__(
        self, shape: int | Iterable[int], dtype: DTypeLike = np.float32, allocator: MemoryPool | None = None
    ) -> None:
        dims = tuple(map(operator.index, shape)) if isinstance(shape, Iterable) else (operator.index(shape),)
        if any(size < 0 for size in dims):
            raise ArrayError(f"a shape has no negative sizes, got {dims}")
        if len(dims) > MOST_DIMENSIONS:
            raise ArrayError(f"an array has at most {MOST_DIMENSIONS} dimensions, got {len(dims)}")
        self._allocate(dims, numericType(np.dtype(dtype)), allocator or memoryPool, currentDevice())

    def _allocate(self, shape: Shape, dtype: np.dtype, pool: MemoryPool, device: Device) -> None:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes > MOST_BYTES:
            raise ArrayError(f"an array of {dtype} and shape {shape} is past the limit of 2**62 bytes")
        self._storage = Storage(device)
        if (recording := currentRecording.get()) is not None:
            recording.known.add(self._storage)
            pool = recording.arena
        if (nbytes < SMALLEST_POOLED and recording is None) or pool.limit == 0 or device is not CPU:
            self._data: np.ndarray = device._empty(shape, dtype)  # On a GPU it is CuPy's, which has NumPy's interface.
            self._address: int | None = None
        else:
            lease = pool._lease(nbytes)
            self._data = lease.asArray(shape, dtype)
            self._address = lease.address

    shape: Shape = _forwarded("_data.shape")
    dtype: np.dtype = _forwarded("_data.dtype")
    size: int = _forwarded("_data.size")
    ndim: int = _forwarded("_data.ndim")
    nbytes: int = _forwarded("_data.nbytes")
    strides: Shape = _forwarded("_data.strides")
    device: Device = _forwarded("_storage.device")

    @property
    def version(self) -> int | None:
        """A number that every write to this memory changes, through any view; None once the memory is shared."""
        return None if self._storage.exported else self._storage.version

    @property
    def ptr(self) -> int:
        """The address of the first element, valid while the array lives."""
        self._forSharing()
        return addressOf(self)

    def get(self) -> np.ndarray:
        """Return a C-contiguous NumPy copy."""
        return self._forReading().copy() if self.device is CPU else valuesOf(self)

    def set(self, source: GPUArray | ArrayLike) -> None:
        """Copy in an array of the same shape, from any device, converting its values."""
        device = self.device
        isHere = (
            isinstance(source, GPUArray) and source.device is device and (device is CPU or not overlap(self, source))
        )
        if isHere and (source.shape, source.dtype) == (self.shape, self.dtype):  # type: ignore[union-attr]
            device._activate()
            copyInto(self, source)  # type: ignore[arg-type]
            return
        values = _hereOrOnHost(source, self.device)
        if values.shape != self.shape and (values.ndim or self.size != 1):
            raise ArrayError(f"cannot set an array of shape {self.shape} from one of shape {values.shape}")
        self[...] = values

    def fill(self, value: float) -> Self:
        self.device._activate()
        launch(dataToWrite(self).fill, value)
        return self

    def copy(self, allocator: MemoryPool | None = None) -> GPUArray:
        """Return a C-contiguous copy."""
        return copyInto(allocate(self.shape, self.dtype, allocator or memoryPool, self.device), self)

    def astype(self, dtype: DTypeLike) -> GPUArray:
        """Return a C-contiguous copy, converted by value."""
        return copyInto(allocate(self.shape, numericType(np.dtype(dtype)), memoryPool, self.device), self)

    def reshape(self, *shape: Any) -> GPUArray:
        """Return a view, in logical order; or a read-only copy where the layout allows no view."""
        self._storage.device._activate()
        try:
            reshaped = self._data.reshape(*shape)
        except ValueError as error:
            raise ArrayError(f"cannot reshape {self.shape}: {error}") from None
        if not self._data.flags.c_contiguous and self.size and not np.may_share_memory(reshaped, self._data):
            return wrap(reshaped, Storage(self.device, RESHAPED_COPY))
        return wrap(reshaped, self._storage, self._address)

    def ravel(self) -> GPUArray:
        return self.reshape(-1)

    def view(self, dtype: DTypeLike) -> GPUArray:
        """Return the same bytes as another type."""
        try:
            return wrap(self._data.view(numericType(np.dtype(dtype))), self._storage)
        except ValueError as error:
            raise ArrayError(f"cannot view {self.dtype} as {np.dtype(dtype)}; copy() first: {error}") from None

    def __getitem__(self, index: Any) -> GPUArray:
        try:
            return wrap(self._data[basicIndex(index)], self._storage)
        except ArrayError:
            for part in index if isinstance(index, tuple) else [index]:
                if hasattr(part, "_pickFrom"):  # In a module's forward, a stand-in may index a table.
                    return part._pickFrom(self, index)  # type: ignore[no-any-return]
            raise

    def __setitem__(self, index: Any, source: GPUArray | ArrayLike) -> None:
        target, values = self[basicIndex(index)], _hereOrOnHost(source, self.device)
        if values.ndim and values.shape != target.shape:
            raise ArrayError(f"cannot assign an array of shape {values.shape} to a part of shape {target.shape}")
        if self.dtype.kind != "f" and not np.can_cast(values.dtype, self.dtype):
            self.device._activate()
            with np.errstate(invalid="ignore"):
                misfits = values[values != values.astype(self.dtype)]
            if misfits.size:
                raise ArrayError(f"an array of {self.dtype} cannot hold {misfits[0]}")
        if (device := self.device) is not CPU:
            if isinstance(values, np.ndarray):
                values = device._send(values.astype(self.dtype, copy=False))
            else:
                values = device._apart(values, target._data)
        target._forWriting()[...] = values

    def __len__(self) -> int:
        return len(self._data)

    def __bool__(self) -> bool:
        return bool(valuesOf(self))

    def __float__(self) -> float:
        return float(valuesOf(self).item())

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ArrayError("a GPUArray becomes a NumPy array only by copying")
        return np.array(valuesOf(self), dtype=dtype, order="C")

    def __dlpack__(self, **options: Any) -> Any:
        return self._forSharing().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._data.__dlpack_device__()

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.device is CPU:
            raise AttributeError("an array on the CPU has no __cuda_array_interface__")
        return self._forSharing().__cuda_array_interface__  # type: ignore[no-any-return]

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.get(), self._storage.version)

    def __repr__(self) -> str:
        values, place = np.array2string(valuesOf(self), separator=", ", prefix="GPUArray("), self.device
        return f"GPUArray({values}, dtype={self.dtype}{'' if place is CPU else f', device={place}'})"

    def _forReading(self) -> np.ndarray:
        spoil()
        self._storage.device._activate()
        return self._data

    def _forWriting(self) -> np.ndarray:
        countWrite(self)
        return self._forReading()

    def _forSharing(self) -> Any:
        self._storage.announceChange()
        self._storage.exported = True
        return self._forReading()

    def _operand(self, other: Operand) -> Any:
        if isinstance(other, np.number):
            return other.item()  # Like a Python number, it must not widen the array's type.
        if isinstance(other, int | float):
            return other
        if isinstance(other := wrapForeign(other), GPUArray) and other.device is not self.device:
            raise ArrayError(f"arithmetic needs arrays on one device, got {self.device} and {other.device}")
        values = _hereOrOnHost(other, self.device)
        if values.ndim and values.shape != self.shape:
            raise ArrayError(f"arithmetic needs equal shapes, got {self.shape} and {values.shape}")
        return self.device._send(values) if isinstance(values, np.ndarray) else values

    def _result(self, values: Any) -> GPUArray:
        return wrap(np.asarray(values) if self.device is CPU else values, Storage(self.device))

    def __neg__(self) -> GPUArray:
        return self._result(-self._forReading())

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, reflected=True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, reflected=True)
    __iadd__, __isub__ = _inPlace(np.add), _inPlace(np.subtract)
    __imul__, __itruediv__ = _inPlace(np.multiply), _inPlace(np.true_divide)


Operand = GPUArray | np.ndarray | np.number | float


def to_gpu(array: GPUArray | ArrayLike, allocator: MemoryPool | None = None) -> GPUArray:
    """Copy an array to the current device, keeping its type. The copy is C-contiguous and in native byte order."""
    device = currentDevice()
    values = _hereOrOnHost(array, device)
    return upload(values, numericType(values.dtype), allocator or memoryPool, device)


def wrapForeign(source: Any) -> Any:
    """Another library's GPU array as ours; anything else as it is."""
    if isinstance(source, GPUArray | np.ndarray) or not hasattr(source, "__cuda_array_interface__"):
        return source

    from puzzle.core.exchange import asarray

    return asarray(source)


def _hereOrOnHost(source: Any, device: Device) -> np.ndarray:
    """The device's own array if the source is there already, else its values on the host."""
    source = wrapForeign(source)
    return source._data if isinstance(source, GPUArray) and source.device is device else valuesOf(source)


def _restore(values: np.ndarray, version: int) -> GPUArray:
    array = to_gpu(values)
    array._storage.version = version  # A module copied in mid-pass still finds its output unchanged.
    return array


def upload(
    values: np.ndarray, dtype: np.dtype, pool: MemoryPool = memoryPool, device: Device | None = None
) -> GPUArray:
    """A C-contiguous copy of values that are on the host, or on that device already."""
    spoil()
    if (watcher := hostWatcher.get()) is not None:
        watcher.noteEntry(values)
    device = device or currentDevice()
    if device is CPU or not isinstance(values, np.ndarray):
        array = allocate(values.shape, dtype, pool, device)
        array._data[...] = values
        return array

    isSmall = values.size * dtype.itemsize <= LARGEST_REMEMBERED
    sent = values.astype(dtype, "C", copy=isSmall)
    array = wrap(device._send(sent), Storage(device))
    if isSmall:
        cacheHostCopy(array, lambda: sent)
    return array


def allocate(shape: Shape, dtype: np.dtype, pool: MemoryPool = memoryPool, device: Device | None = None) -> GPUArray:
    """The constructor without its checks."""
    array = GPUArray.__new__(GPUArray)
    array._allocate(shape, dtype, pool, device or currentDevice())
    return array


def untouchedZeros(shape: Shape, dtype: np.dtype) -> GPUArray:
    """On the CPU a large array of these takes no memory until it is written to, since the system supplies the zeros."""
    nbytes = math.prod(shape) * dtype.itemsize
    if currentDevice() is not CPU or nbytes < SMALLEST_MAPPED:
        return allocate(shape, dtype).fill(0)
    spoil()
    # A forked child must not share it. Windows has no fork, and would count a private map twice.
    access = mmap.ACCESS_WRITE if sys.platform == "win32" else mmap.ACCESS_COPY
    return wrap(np.frombuffer(mmap.mmap(-1, nbytes, access=access), dtype).reshape(shape), Storage(CPU))


def wrap(data: np.ndarray, storage: Storage, address: int | None = None) -> GPUArray:
    array = GPUArray.__new__(GPUArray)
    array._data, array._storage, array._address = data, storage, address
    return array


def moveInto(array: GPUArray, place: GPUArray) -> None:
    """Copy an array's values to `place`, and make it a view of that, for everyone who holds it."""
    place.set(array)
    array._data, array._storage, array._address = place._data, place._storage, place._address


def permuted(array: GPUArray, axes: Iterable[int]) -> GPUArray:
    """A view with its axes in another order."""
    return wrap(array._data.transpose(tuple(axes)), array._storage, array._address)


def formOf(value: object) -> object:
    """An array's shape, strides, type and device; or anything else's class."""
    if isinstance(value, GPUArray):
        data = value._data
        return data.shape, data.strides, data.dtype, value._storage.device
    return type(value)


def valuesOf(source: GPUArray | ArrayLike) -> np.ndarray:
    """On the host, the values of a device array or of anything that NumPy reads as numbers; not to be written to."""
    if type(source) is np.ndarray and source.dtype in USUAL_TYPES:
        return source
    if isinstance(source := wrapForeign(source), GPUArray):
        spoil()
        return source.device._fetch(source._data)
    return hostArray(source)


def numbersIn(owner: object, source: Any, error: type[PuzzleError]) -> np.ndarray:
    """`valuesOf`, failing with the caller's kind of error."""
    try:
        return valuesOf(source)
    except ValueError as cause:
        raise error(f"{owner}: expected an array of numbers, got {type(source).__name__}: {cause}") from None


def basicIndex(index: Any) -> tuple[Any, ...]:
    """Refuses indices that would copy, and adds an ellipsis so that a single element is a view too."""
    parts = index if isinstance(index, tuple) else (index,)
    for part in parts:
        if isinstance(part, bool) or not (part is None or part is ... or isinstance(part, int | slice | np.integer)):
            raise ArrayError(f"a GPUArray is indexed by integers and slices, got {type(part).__name__}; use get()")
    return parts if ... in parts else (*parts, ...)
