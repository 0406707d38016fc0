"""A step's floor: the larger of its arithmetic over the peak rate, and its least traffic over the peak bandwidth.

The larger and not the sum, since the two can overlap. Arithmetic is that of the forward and backward passes by the
direct method, so Winograd's algorithm and the skipping of zeros can go below the floor. Traffic is one read and one
write of each weight, its gradient, its optimizer state, and each activation that backward needs: the inputs of layers
with weights, an LSTM's gates and states, and attention's projections. Caches are ignored, though a small net fits them.
"""

from typing import NamedTuple

import puzzle
from benchmarks.cases import Case
from puzzle.gpuarray import memoryPool
from puzzle.modules import RNN, MultiHeadAttention


class Work(NamedTuple):
    operations: int
    traffic: int

    def floorMilliseconds(self, operationsPerSecond: float, bytesPerSecond: float) -> float:
        return 1000 * max(self.operations / operationsPerSecond, self.traffic / bytesPerSecond)


def leastBytes(case: Case) -> int:
    net, optimizer = case.build(), case.optimizer()
    net.evalMode()
    net(case.randomData(1))
    layers = [layer for _, layer in net._walk() if layer.vars]

    inputs = [layer.inData for layer in layers if layer.inData is not None]  # A Model may use a table as it is.
    kept = sum({id(array): array.size for array in inputs}.values())  # Branches share their input.
    kept += sum(6 * layer.fulldata.size for layer in layers if isinstance(layer, RNN))  # Four gates, c and h.
    kept += sum(4 * layer.inData.size for layer in layers if isinstance(layer, MultiHeadAttention))  # Q, K, V, result.
    copies = 2 + len(optimizer.setupState(next(iter(net.getVarTable()))))
    return int(2 * 4 * (copies * net.numOfParams() + case.batchShape[0] * kept))


def workOf(case: Case) -> Work:
    operations = puzzle.profile(case.build(), case.batchShape).operations
    work = Work(case.batches * operations, case.batches * leastBytes(case))
    memoryPool.freeHeld()
    return work
