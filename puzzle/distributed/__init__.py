"""Training in several processes, on one host or many, over MPI. It needs the extra `mpi`."""

from puzzle.distributed.grid import runGrid
from puzzle.distributed.joining import world
from puzzle.errors import DistributedError
from puzzle.optimizers.ranks import Communicator, NodeInfo

__all__ = ["Communicator", "DistributedError", "NodeInfo", "runGrid", "world"]
