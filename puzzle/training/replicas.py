"""Keeping the ranks' copies of a net alike, while each takes a part of every batch."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from puzzle.core.access import addressOf
from puzzle.core.array import GPUArray
from puzzle.core.nesting import arraysIn
from puzzle.core.notices import warn
from puzzle.kernels.dispatch import SINGLE
from puzzle.kernels.random import Part, partOfBatch
from puzzle.modules import Module
from puzzle.optimizers.ranks import Communicator
from puzzle.optimizers.states import moveTogether, renewViews
from puzzle.training.fingerprints import SEED_FIRST, checksumOfLabels
from puzzle.training.generators import Generators
from puzzle.training.indexed import Samples
from puzzle.training.measures import Means


def partOf(total: int, comm: Communicator, fewest: int) -> Part:
    """Parts differ by one sample at most. Ranks that would get less than `fewest` repeat the first few instead."""
    takers = max(1, min(comm.size, total // fewest))
    if comm.rank >= takers:
        return Part(0, min(fewest, total), total, counts=False)
    first, end = (total * place // takers for place in (comm.rank, comm.rank + 1))
    return Part(first, end - first, total)


def align(owner: object, comm: Communicator, net: Module, data: Any, facts: dict[str, Any]) -> None:
    """Check that the ranks agree on the data and the `facts`, and give all of them rank 0's net and generators."""
    arrays = list(arraysIn(data)) if isinstance(data, list | Samples) else []
    comm._expectAlike(owner, {"shapes of data": [tuple(array.shape) for array in arrays], **facts})
    if len(set(comm._allGather("a comparison of labels", checksumOfLabels(data)))) > 1 and not comm.rank:
        warn(owner, f"the ranks hold different labels; give each rank all of the data, and {SEED_FIRST}")

    modules, generators = [module for _, module in net._walk()], Generators(net, data)
    held = [attr for module in modules for attr in module.attrs.values() if isinstance(attr, GPUArray)]
    comm._copyFromFirst(owner, [var.data for var in net.getVarTable()] + held)
    counters = [(module, name) for module in modules for name in module._counters]
    states, counts = comm.broadcast((generators.states(), [getattr(*counter) for counter in counters]))
    generators.restore(states)
    for (module, name), count in zip(counters, counts, strict=True):
        vars(module)[name] = count


@contextlib.contextmanager
def pooled(comm: Communicator, part: Part, means: Means) -> Iterator[None]:
    """The block runs one rank's part of a batch. Afterwards the `means` are as if it had run the whole."""
    before, token = means.read(), partOfBatch.set(part)
    try:
        with means.tallies.setAside() as summaries:
            yield
    finally:
        partOfBatch.reset(token)
    own = (means.gainSince(before).tolist(), summaries) if part.counts else None
    ofRanks = list(filter(None, comm._allGather("the end of a batch", own)))
    for summary in (summary for _, theirs in ofRanks for summary in theirs):
        means.tallies.absorb(summary)
    means.join(before, np.array([theirs for theirs, _ in ofRanks]))


def summed(comm: Communicator, part: Part, counts: list[float], areEven: bool = False) -> list[float]:
    """A cost's counts in the whole batch, from those in each rank's part. If the samples `areEven`, it needn't ask."""
    if areEven:
        return [count * part.total / part.size for count in counts]
    own = counts if part.counts else [0] * len(counts)
    return list(map(sum, zip(*comm._allGather("the count of a batch", own), strict=True)))


def areInProportion(counts: Sequence[list[float]]) -> bool:
    """Whether one factor on a batch suits all terms of a cost. The batches are the rows, and the terms the columns."""
    if len(counts[0]) == 1:
        return True
    table = np.array(counts, np.float64)
    return np.allclose(table * table.sum(), np.outer(table.sum(axis=1), table.sum(axis=0)), rtol=1e-6, atol=0)


def corrections(counts: list[float], totals: list[float]) -> Iterator[float]:
    """A factor for each term of a cost, which gives it its own share of the batch in place of that of all terms."""
    share = sum(counts) / sum(totals)
    return (count and count / total / share for count, total in zip(counts, totals, strict=True))


class Gradients:
    """Averages a net's gradients. If they `mayMove`, they come to live in the flat buffer, which saves two copies."""

    def __init__(self) -> None:
        self._flat: Any = None
        self._addresses: list[int] = []

    def blend(self, comm: Communicator, net: Module, share: float, mayMove: bool) -> None:
        gradients = [var.grad for var in net.getVarTable() if var.grad is not None and not var.frozen]
        tracking = [module for _, module in net._walk() if module._usesBatchStatistics and not module.frozen]
        statistics = [attr for module in tracking for attr in module.attrs.values() if isinstance(attr, GPUArray)]
        arrays = gradients + list({id(array): array for array in statistics}.values())  # So that the copies stay alike.
        if not mayMove or {array.dtype for array in arrays} != {SINGLE}:
            comm._allReduce(arrays, share)
            return

        if list(map(addressOf, arrays)) != self._addresses:
            self._flat = moveTogether(arrays, SINGLE)
            self._addresses = list(map(addressOf, arrays))
            renewViews(net)
        comm._allReduceInPlace(self._flat, share)


def blendSelfUpdated(comm: Communicator, net: Module, share: float) -> None:
    """A variable with an updater has no gradient to share, so it is the results that are averaged."""
    arrays = [var.data for var in net.getVarTable() if var.hasUpdater and not var.frozen and var.data.dtype.kind == "f"]
    comm._allReduce(arrays, share)
