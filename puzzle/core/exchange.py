"""Using other libraries' arrays without a copy."""

from typing import Any

import numpy as np

from puzzle.core.array import GPUArray, wrap
from puzzle.core.devices import CPU, gpu
from puzzle.core.foreign import numericType
from puzzle.core.storage import Storage
from puzzle.errors import ArrayError

DLPACK_CPU = 1


def asarray(source: Any) -> GPUArray:
    """A `GPUArray` on the memory of a NumPy, CuPy, PyCUDA or PyTorch array, or of anything else that speaks DLPack
    or `__cuda_array_interface__`. Nothing is copied, so it is on the device that the source is on.
    """
    if isinstance(source, GPUArray):
        return source
    if hasattr(source, "__cuda_array_interface__") or _dlpackKind(source) not in (None, DLPACK_CPU):
        gpu()  # Explains why, if there is none.
        from puzzle.core.cuda import borrow

        data, index = borrow(source)
        storage = Storage(gpu(index))
    elif _dlpackKind(source) == DLPACK_CPU:
        data = source.view(np.ndarray) if isinstance(source, np.ndarray) else np.from_dlpack(source)
        if not (data.dtype.isnative and data.flags.aligned):
            raise ArrayError("asarray: the array is unaligned or in another byte order; to_gpu() copies it")
        storage = Storage(CPU, None if data.flags.writeable else "this array shares memory that is read-only")
    else:
        raise ArrayError(f"asarray: a {type(source).__name__} has no memory to share; to_gpu() copies it")
    numericType(data.dtype)
    storage.exported = True
    return wrap(data, storage)


def _dlpackKind(source: Any) -> int | None:
    return int(source.__dlpack_device__()[0]) if hasattr(source, "__dlpack_device__") else None
