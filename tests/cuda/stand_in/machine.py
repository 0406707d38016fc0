"""The imitated GPUs: which is current, what memory they hold, and how often the host waited for them."""

import collections
import functools
import inspect
import re
import threading
import weakref

import numpy as np
from cupy.cuda import runtime

GPUS = 2
GUARD = 256  # Bytes on both sides of an allocation, and its alignment.
POISON = 0xFF  # As floats, NaN.
CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED = 900, 901  # CUDA's codes.

events = collections.Counter()  # "wait", "launch", "free", and the names of library calls.
settings = {"largestAllocation": 4 << 30}
pinned = []  # The host arrays that count as page-locked.
captures = {}  # The work so far of each stream that is capturing; None once a wait has invalidated it.
_lateCopies = []
_thread = threading.local()
_exposed = weakref.WeakValueDictionary()  # The buffers whose address has been asked for, by (GPU, that address).


def current():
    return getattr(_thread, "gpu", 0)


def use(gpu):
    assert 0 <= gpu < GPUS
    _thread.gpu = gpu


def stream():
    """The current one's pointer."""
    return getattr(_thread, "stream", 0)


def useStream(pointer):
    _thread.stream = pointer


def isCapturing():
    return stream() in captures


def enqueue(work, pointer=None):
    """Do it now; or under capture, only note it. It must reach memory as a GPU would, without holding an allocation."""
    pointer = stream() if pointer is None else pointer
    if pointer not in captures:
        assert not isCapturing(), "work for another stream would run at once, and be missing from the graph"
        work()
    elif captures[pointer] is None:
        raise runtime.CUDARuntimeError(CAPTURE_INVALIDATED)
    else:
        captures[pointer].append(work)


def refuseTransferInCapture():
    if isCapturing():
        raise RuntimeError("the current stream is capturing, so H2D and D2H transfers are disallowed")


def refuseCublasInCapture():
    if isCapturing():
        raise NotImplementedError("calling cuBLAS API during stream capture is currently unsupported")


def isPinned(address):
    return any(low <= address < high for low, high in map(np.lib.array_utils.byte_bounds, pinned))


def send(target, source):
    """Pinned memory is read as late as can be: when the host next waits."""
    refuseTransferInCapture()
    if isPinned(source.ctypes.data):
        _lateCopies.append((target, source))
    else:
        target[...] = source


def wait():
    if isCapturing():
        captures[stream()] = None
        raise runtime.CUDARuntimeError(CAPTURE_UNSUPPORTED)
    events["wait"] += 1
    while _lateCopies:
        np.copyto(*_lateCopies.pop(0))


def ownerOf(values):
    while isinstance(values.base, np.ndarray):
        values = values.base
    return values


class Guarded(np.ndarray):
    """An allocation between two guards, from byte `first` to byte `end`."""

    isFreed = False  # To the default pool, which may give it to anyone.

    def isIntact(self):
        whole = self.view(np.ndarray)
        return (whole[: self.first] == POISON).all() and (whole[self.end :] == POISON).all()


def guarded(nbytes):
    buffer = Guarded(nbytes + 3 * GUARD, np.uint8)
    buffer.fill(POISON)
    buffer.first = GUARD + -buffer.ctypes.data % GUARD
    buffer.end = buffer.first + nbytes
    return buffer


def checkHeld(values):
    assert not getattr(ownerOf(values), "isFreed", False), "work on the GPU uses memory that has been freed"


def expose(values, gpu):
    _exposed[gpu, values.ctypes.data] = ownerOf(values)
    return values.ctypes.data


def find(address):
    """The GPU and the buffer that a raw pointer leads into."""
    for gpu in range(GPUS):
        if (owner := _exposed.get((gpu, address))) is not None:
            checkHeld(owner)
            return gpu, owner
    raise AssertionError(f"{address:#x} is no address on a GPU")


def at(address, shape, strides, dtype):
    """The array behind a raw pointer, which must lie within one live allocation of the current GPU."""
    gpu, owner = find(address)
    assert gpu == current(), f"a pointer into GPU {gpu} was used on GPU {current()}"
    start = np.lib.array_utils.byte_bounds(owner)[0]
    values = np.ndarray(shape, dtype, owner.ravel(order="K"), address - start, strides)
    if isinstance(owner, Guarded):
        low, high = np.lib.array_utils.byte_bounds(values)
        assert start + owner.first <= low <= high <= start + owner.end, "a library was asked to overrun an array"
    return values


def signatureOf(real):
    """Cython's functions give theirs only in the docstring, with C types."""
    try:
        return inspect.signature(real)
    except ValueError:
        declared = re.match(r"[\w.]+\((.*)\)", real.__doc__.replace("=()", "=0"))[1]
        names = [
            re.sub(r"^[\w. ]+ ", "", re.split("[=:]", part)[0].strip()) + "=0" * ("=" in part)
            for part in declared.split(",")
        ]
        return inspect.signature(eval(f"lambda {', '.join(names)}: None"))


def checkCall(real, args, kwargs):
    _checkForm(real, len(args), tuple(kwargs))


@functools.cache
def _checkForm(real, positional, keywords):
    signatureOf(real).bind(*range(positional), **dict.fromkeys(keywords))


def likeReal(real, imitation):
    """`imitation`, for only those arguments that the real function takes."""

    def call(*args, **kwargs):
        checkCall(real, args, kwargs)
        return imitation(*args, **kwargs)

    return call
