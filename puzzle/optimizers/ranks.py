"""What trainers and optimizers need of a group of processes. `puzzle.distributed` supplies it over MPI."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from puzzle.core.array import GPUArray, allocate
from puzzle.core.devices import currentDevice
from puzzle.errors import DistributedError
from puzzle.kernels.vector import multiply

T = TypeVar("T")

MOST_AT_ONCE = 1 << 28  # MPI counts elements in 32 bits.


class Communicator:
    """The `size` processes that train together, of which this one is number `rank`, from 0.

    Get it from `world()`. Every rank must call a method, or none.
    """

    rank, size = 0, 1

    def __repr__(self) -> str:
        return f"<Communicator: rank {self.rank} of {self.size}>"

    def barrier(self) -> None:
        """Wait until every rank has come here."""
        self._allGather("a barrier")

    def broadcast(self, value: T) -> T:
        """Return rank 0's value on every rank."""
        return value

    def mean(self, value: Any) -> Any:
        """Return the mean over the ranks of a number or a NumPy array."""
        return sum(self._allGather("a mean", value)) / self.size

    def _allGather(self, purpose: str, value: Any = None) -> list[Any]:
        """Every rank's value. It raises if one of them has failed, has ended, or has come for another purpose."""
        return [value]

    def _sum(self, flat: GPUArray) -> None:
        """Replace a flat array by its sum over the ranks."""

    def _together(self) -> contextlib.AbstractContextManager[None]:
        """If the block raises on one rank, it does on all."""
        return contextlib.nullcontext()

    def _expectAlike(self, owner: object, facts: dict[str, Any]) -> None:
        first, *others = self._allGather("a comparison", facts)
        for (rank, theirs), name in itertools.product(enumerate(others, 1), facts):
            if theirs[name] != first[name]:
                raise DistributedError(
                    f"{owner}: every rank needs the same {name}, "
                    f"but rank 0 has {first[name]!s:.200} and rank {rank} has {theirs[name]!s:.200}"
                )

    def _copyFromFirst(self, owner: object, arrays: Sequence[GPUArray]) -> None:
        self._expectAlike(owner, {"weights": [f"{array.dtype} {array.shape}" for array in arrays]})
        for array in arrays:
            values: Any = self.broadcast(None if self.rank else array.get())
            if self.rank:
                array.set(values)

    def _allReduce(self, arrays: Sequence[GPUArray], share: float) -> None:
        """Replace each array by the sum over the ranks of `share` times it, all in one exchange."""
        if not arrays:
            return
        flat, places = flatRoomFor(arrays, np.result_type(np.float32, *{array.dtype for array in arrays}))
        for array, place in zip(arrays, places, strict=True):
            _weigh(array, share, place)
        self._sum(flat)
        for array, place in zip(arrays, places, strict=True):
            multiply(place, 1.0, out=array)

    def _allReduceInPlace(self, flat: GPUArray, share: float) -> None:
        _weigh(flat, share, flat)
        self._sum(flat)


def flatRoomFor(arrays: Sequence[GPUArray], dtype: np.dtype) -> tuple[GPUArray, list[GPUArray]]:
    """A flat array, and a view of it in the shape of each of these."""
    ends = list(itertools.accumulate((array.size for array in arrays), initial=0))
    flat = allocate((ends[-1],), dtype)
    return flat, [flat[first:end].reshape(x.shape) for x, first, end in zip(arrays, ends, ends[1:], strict=False)]


def _weigh(array: GPUArray, share: float, out: GPUArray) -> None:
    if share:
        multiply(array, share, out=out)
    else:
        out.fill(0)  # Not by multiplying, since such a rank's arrays may hold anything.


ALONE = Communicator()


class NodeInfo:
    """PuzzleLib's view of a `Communicator`, which `runGrid` gives to its target and an optimizer takes as `nodeinfo`.

    `index` is the rank, `gridsize` the number of ranks, and `device` the number of this rank's GPU.
    """

    def __init__(self, comm: Communicator, device: int | None = None) -> None:
        self.comm, self.index, self.gridsize = comm, comm.rank, comm.size
        self.device = getattr(currentDevice(), "index", 0) if device is None else device

    def meanValue(self, value: Any) -> Any:
        return self.comm.mean(value)
