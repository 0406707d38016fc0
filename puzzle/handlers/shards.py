"""Sharing out the optimizer's step, which would otherwise cost every rank as much as it costs one process."""

import collections
import contextlib
from collections.abc import Callable, Collection, Iterator

from puzzle.device.array import GPUArray
from puzzle.device.devices import CPU
from puzzle.errors import DistributedError
from puzzle.kernels.dispatch import SINGLE
from puzzle.optimizers import Optimizer
from puzzle.optimizers.states import LocalStates
from puzzle.ranks import MOST_AT_ONCE, Communicator
from puzzle.variable import Variable

FEWEST_IN_A_SHARD = 1 << 16  # Below this, a variable does not repay exchanges of its own.

Arrays = dict[str, list[GPUArray]]  # By their paths, some variables' data, gradient and states.


class Shards:
    """Each rank averages the gradient of one shard of a large variable, updates it, and sends the new weights.

    No more bytes travel than in a plain average. But gradients and states are right only in a rank's own shard,
    until `gather`, which must come before anything else can read them.
    """

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._scattered: Arrays = {}
        self._states = LocalStates()  # Those that are scattered.
        self._mayScatter: bool | None = None  # None outside a call.

    @contextlib.contextmanager
    def during(self, mayScatter: bool = True) -> Iterator[None]:
        """A call that the ranks make together. However it ends, it leaves each with whole arrays, if they can meet."""
        # Within another trainer's call, the other ranks would hear of a failure too late to gather.
        outer = self._mayScatter
        self._mayScatter = mayScatter and bool(outer or not self._comm._depth)
        try:
            with self._comm._together():
                yield
                self.gather()
        except BaseException:
            if outer is None:  # Only now have the others heard.
                with contextlib.suppress(DistributedError):
                    self.gather()
            raise
        finally:
            self._mayScatter = outer

    def step(
        self, optimizer: Optimizer, share: float, isAllowed: bool, blendOthers: Callable[[Collection[Variable]], None]
    ) -> bool:
        """False, with nothing done, unless it suits every rank. `blendOthers` averages all but the given variables."""
        comm, offered = self._comm, self._suitable(optimizer) if isAllowed and self._mayScatter else {}
        shares, offers = zip(*comm._meet("the start of a step", (share, list(offered))), strict=True)
        chosen = offered if all(offer == offers[0] for offer in offers) else {}
        if _identities(chosen) != _identities(self._scattered):
            self.gather(withGradients=False)  # They are this step's by now.
        if not chosen:
            return False

        self._scattered, self._states = chosen, optimizer._states
        self._states.areScattered = True
        rate = optimizer.currentRate  # If the schedule raises, the others hear of it before any weight has changed.
        blendOthers([self._states.variables[path] for path in chosen])
        comm._blendShards([arrays[1] for arrays in chosen.values()], shares)
        optimizer._update({path: comm._shardOf(arrays[0].size) for path, arrays in chosen.items()}, rate)
        comm._gatherShards([arrays[0] for arrays in chosen.values()])
        return True

    def gather(self, withGradients: bool = True) -> None:
        if self._scattered:
            first = 1 if withGradients else 2
            self._comm._gatherShards([array for arrays in self._scattered.values() for array in arrays[first:]])
            self._scattered, self._states.areScattered = {}, False

    def _suitable(self, optimizer: Optimizer) -> Arrays:
        if not optimizer._canStepInParts():
            return {}
        states, suitable = optimizer._matched(), {}
        sharers = collections.Counter(var.data._storage for var in states.variables.values())
        for path, var in states.variables.items():
            isLarge = FEWEST_IN_A_SHARD * self._comm.size <= var.data.size <= MOST_AT_ONCE
            if isLarge and var._learns and sharers[var.data._storage] == 1:
                arrays = [var.data, var.grad, *states.byPath[path].values()]
                if all(_isPlain(array, var.data) for array in arrays):
                    suitable[path] = arrays
        return suitable  # type: ignore[return-value]


def _identities(held: Arrays) -> list[int]:
    return [id(array) for arrays in held.values() for array in arrays]


def _isPlain(array: object, like: GPUArray) -> bool:
    if not isinstance(array, GPUArray):
        return False
    return (array.device, array.dtype, array.shape, array.strides) == (CPU, SINGLE, like.shape, like.strides)
