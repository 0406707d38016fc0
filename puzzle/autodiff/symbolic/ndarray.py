"""float32 arrays on a chosen device, for `gpu_op` and for feeds."""

from typing import Any

from puzzle.autodiff.array import Array
from puzzle.autodiff.context import Context, cpu, deviceOf, gpu
from puzzle.core.array import Shape, upload, valuesOf
from puzzle.gpuarray import zeros
from puzzle.kernels.dispatch import SINGLE

__all__ = ["NDArray", "array", "cpu", "empty", "gpu"]


class NDArray(Array):
    """An `Array` with Aurora's `ctx` and `copyto`."""

    __slots__ = ()

    @property
    def ctx(self) -> Context:
        return self.context

    def copyto(self, target: "NDArray | Context") -> "NDArray":
        """Into another array of the same shape, or into a new one on a device. Returns that array."""
        target = empty(self.shape, target) if isinstance(target, Context) else target
        target.asgpuarray().set(self._untraced("a copy"))
        return target


def array(arr: Any, ctx: Context | None = None) -> NDArray:
    """A copy, on the CPU unless `ctx` is given."""
    return NDArray(upload(valuesOf(arr), SINGLE, device=deviceOf(ctx or cpu())))


def empty(shape: Shape, ctx: Context | None = None) -> NDArray:
    """Zeros, on the CPU unless `ctx` is given."""
    with deviceOf(ctx or cpu()):
        return NDArray(zeros(shape))
