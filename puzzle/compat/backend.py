"""The functions of `PuzzleLib.Backend` that puzzle has under other names or signatures."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from puzzle.core.access import readable
from puzzle.core.array import GPUArray, Shape, permuted, to_gpu
from puzzle.core.devices import CPU, currentDevice
from puzzle.errors import ArrayError
from puzzle.gpuarray import RandomGenerator, empty, globalRng, zeros
from puzzle.kernels.broadcast import addBroadcast
from puzzle.kernels.formula import Value, where
from puzzle.kernels.fused import ElementwiseKernel, elementwise
from puzzle.kernels.layout import contiguous
from puzzle.kernels.matrix import matmul, sumColumns
from puzzle.kernels.vector import addScaled, multiply, total, weightedAdd
from puzzle.timing import deviceAndHostSeconds


def copy(dest: GPUArray | None, source: GPUArray) -> GPUArray:
    if dest is None:
        return source.copy()
    dest.set(source)
    return dest


def minimum(a: GPUArray) -> GPUArray:
    return to_gpu(readable(a).min())


def maximum(a: GPUArray) -> GPUArray:
    return to_gpu(readable(a).max())


def dtypesSupported() -> list[tuple[type, float]]:
    """Each type that tests should try, with their tolerance."""
    return [(np.float32, 1e-5), (np.float16, 1e-2)]


def fillUniform(a: GPUArray, low: float = 0.0, high: float = 1.0, rng: RandomGenerator | None = None) -> None:
    (rng or globalRng).fillUniform(a, low, high)


def fillNormal(a: GPUArray, mean: float = 0.0, sigma: float = 1.0, rng: RandomGenerator | None = None) -> None:
    (rng or globalRng).fillNormal(a, mean, sigma)


def getDeviceName() -> str:
    return currentDevice()._model()


def timeKernel(*args: Any, **kwargs: Any) -> float | tuple[float, float]:
    """As in PuzzleLib, a GPU gives the device's seconds and the host's."""
    seconds = deviceAndHostSeconds(*args, **kwargs)
    return seconds[0] if currentDevice() is CPU else seconds


class SharedArray:
    """Named parts of one flat array: `register` each, `build`, and then index by name. `ary` is the whole."""

    def __init__(self, dtype: Any = np.float32, allocator: object = None) -> None:
        self.dtype: np.dtype = np.dtype(dtype)
        self.ary: GPUArray | None = None
        self._shapes: dict[str, Shape] = {}
        self._parts: dict[str, GPUArray] = {}

    def __getitem__(self, name: str) -> GPUArray:
        return self._parts[name]

    def register(self, shape: Shape, dtype: Any, name: str) -> None:
        if name in self._shapes or self.dtype != dtype:
            raise ArrayError(f"SharedArray: expected a new name and {self.dtype}, got {name!r} and {np.dtype(dtype)}")
        self._shapes[name] = shape

    def build(self) -> None:
        ends = list(itertools.accumulate(map(math.prod, self._shapes.values()), initial=0))
        self.ary = whole = zeros(ends[-1], self.dtype)
        parts = zip(self._shapes.items(), ends, ends[1:], strict=False)
        self._parts = {name: whole[first:end].reshape(shape) for (name, shape), first, end in parts}


class Stream:
    def synchronize(self) -> None:
        """All work is on one stream."""
        currentDevice().synchronize()


class StreamManager:
    def borrow(self, count: int) -> list[Stream]:
        return [Stream() for _ in range(count)]

    def give(self, streams: list[Stream]) -> None:
        """They hold nothing that is worth keeping."""


def mulMatrixOnMatrix(
    A: GPUArray,
    B: GPUArray,
    out: GPUArray | None = None,
    transpA: bool = False,
    transpB: bool = False,
    alpha: float = 1.0,
    beta: float = 0.0,
) -> GPUArray:
    return matmul(A, B, out, transposeA=transpA, transposeB=transpB, alpha=alpha, beta=beta)


def sumOnMatrix(
    A: GPUArray, out: GPUArray | None = None, cols: bool = True, alpha: float = 1.0, beta: float = 0.0
) -> GPUArray:
    return sumColumns(A if cols else to_gpu(readable(A).T), out, alpha=alpha, beta=beta)


def toVectorAddVector(y: GPUArray, x: GPUArray, alpha: float = 1.0) -> GPUArray:
    addScaled(y, x, alpha, out=y)
    return y


def addVectorToVector(
    x: GPUArray, y: GPUArray, out: GPUArray | None = None, alpha: float = 1.0, beta: float = 1.0
) -> GPUArray:
    result: GPUArray = weightedAdd(x, alpha, y, beta, out=out)
    return result


def dot(x: GPUArray, y: GPUArray) -> float:
    return float(total(multiply(x.astype(np.float64), y)))


def vectorL1Norm(x: GPUArray) -> float:
    return float(np.abs(readable(x)).sum(dtype=np.float64))


def addVecToMat(v: GPUArray, m: GPUArray, axis: int = 0, out: GPUArray | None = None) -> GPUArray:
    """Add v along an axis of m: with axis=1, to each row."""
    if m.ndim != 2 or axis not in (0, 1) or v.shape != (m.shape[axis],):
        raise ArrayError(f"addVecToMat: expected a vector as long as axis {axis} of {m.shape}, got {v.shape}")
    result = addBroadcast(m, v if axis else v[:, None])
    return result if out is None else copy(out, result)


def argmax(m: GPUArray, axis: int = 0) -> GPUArray:
    return to_gpu(readable(m).argmax(axis).astype(np.int32))


def transpose(data: GPUArray, axes: Sequence[int] | None = None, out: GPUArray | None = None) -> GPUArray:
    return _rearranged(data, out, np.transpose, axes)


def moveaxis(data: GPUArray, src: Any, dst: Any, out: GPUArray | None = None) -> GPUArray:
    return _rearranged(data, out, np.moveaxis, src, dst)


def swapaxes(data: GPUArray, axis1: int, axis2: int, out: GPUArray | None = None) -> GPUArray:
    return _rearranged(data, out, np.swapaxes, axis1, axis2)


def _rearranged(data: GPUArray, out: GPUArray | None, function: Callable[..., Any], *axes: Any) -> GPUArray:
    """NumPy tells the new order of the axes, on an array without elements whose sizes are their numbers."""
    try:
        view = permuted(data, function(np.empty(range(data.ndim)), *axes).shape)
    except ValueError as error:
        raise ArrayError(f"{function.__name__}: for the shape {data.shape}, {error}") from None
    return copy(empty(view.shape, view.dtype) if out is None else out, view)


@elementwise
def same(x: Value) -> Value:
    return x


@elementwise
def absolute(x: Value) -> Value:
    return abs(x)


@elementwise
def l1Penalty(grad: Value, x: Value, factor: Value) -> Value:
    return grad - factor * where(x >= 0, 1, -1)


@elementwise
def l1Gradient(pred: Value, target: Value, norm: Value) -> Value:
    return where(pred > target, -norm, norm)


def weightDecayKer(grad: GPUArray, param: GPUArray, rate: float, **options: Any) -> None:
    factoryOf(addScaled)(grad.dtype)(grad, grad, param, -rate, **options)


def deviceSupportsBatchHint() -> bool:
    return True


def factoryOf(kernel: ElementwiseKernel) -> Callable[[Any], Callable[..., None]]:
    """An elementwise kernel as factory(dtype)(out, *arguments). As in PuzzleLib, only sizes need agree."""

    def run(out: GPUArray, *args: Any, slice: slice | None = None, stream: object = None) -> None:
        args = tuple(arg.reshape(out.shape) if isinstance(arg, GPUArray) else arg for arg in args)
        if slice is None:
            kernel(*args, out=out)
            return
        whole = contiguous(out)  # A convolution's output has no flat view to write through.
        kernel(*(arg.ravel()[slice] if isinstance(arg, GPUArray) else arg for arg in args), out=whole.ravel()[slice])
        if whole is not out:
            out.set(whole)

    return lambda dtype: run
