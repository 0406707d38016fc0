"""One row of the table: a case's training step on both sides, checked and then timed."""

import math
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass

from benchmarks.worker import Worker, medianMilliseconds, startPeers, takeTurns
from puzzle.backends.cpu.threads import threadCount

LOSS_TOLERANCES = (1e-4, 1e-3, 1e-2)  # For each step. Rounding flips some ReLUs, and the difference then grows.
COARSE_TOLERANCES = (1e-2, 3e-2, 1e-1)  # With 10 bits of mantissa, or 7.
PEER = "benchmarks.torch_side"


@dataclass
class Row:
    ours: float  # Milliseconds a step.
    peers: dict[str, float]  # The same, of the variants that ran.
    ourPeak: float  # Bytes.
    peerPeak: float

    @property
    def ratio(self) -> float:
        return min(self.peers.values()) / self.ours


def lossesAgree(ours: list[float], theirs: list[float], tolerances: tuple[float, ...] = LOSS_TOLERANCES) -> bool:
    return all(math.isclose(a, b, rel_tol=limit) for a, b, limit in zip(ours, theirs, tolerances, strict=True))


def greet(name: str, side: Worker) -> None:
    losses = ", ".join(f"{loss:.5f}" for loss in side.greeting["losses"])
    print(f"{name}: {side.greeting['description']}: first losses {losses}", file=sys.stderr)


def race(name: str, ours: Worker, peers: list[Worker], rounds: int, coarse: bool) -> tuple[list[float], list[float]]:
    """Each side's milliseconds and peak bytes, ours first."""
    tolerances = COARSE_TOLERANCES if coarse else LOSS_TOLERANCES
    for peer in peers:
        greet(name, peer)
        if not lossesAgree(ours.greeting["losses"], peer.greeting["losses"], tolerances):
            sys.exit(f"{name}: the losses differ, so the two sides are not doing the same work")

    turns = takeTurns([ours, *peers], rounds)
    if not all(math.isfinite(results[-1]["loss"]) for results in turns):
        sys.exit(f"{name}: training diverged, so the times mean nothing")
    return list(map(medianMilliseconds, turns)), [results[-1]["peakBytes"] for results in turns]


def measure(name: str, rounds: int, precision: str, variants: list[str], environment: dict[str, str]) -> Row:
    """Our side has CUDA graphs if one of the peer's variants has."""
    with (
        tempfile.TemporaryDirectory() as folder,
        Worker("benchmarks.puzzle_side", [name, folder, precision, "1", str(int("graphs" in variants))], {}) as ours,
    ):
        greet(name, ours)
        arguments = [folder, str(threadCount())]
        with ExitStack() as stack:
            peers = startPeers(stack, PEER, arguments, variants, environment)
            times, peaks = race(name, ours, list(peers.values()), rounds, coarse=precision != "float32")
        row = Row(times[0], dict(zip(peers, times[1:], strict=True)), peaks[0], min(peaks[1:]))

        if environment:  # The allocator's settings buy speed with memory, which must not count against the peer.
            with Worker(PEER, [*arguments, "eager"], {}) as frugal:
                row.peerPeak = min(row.peerPeak, frugal.time(1)["peakBytes"])
    return row
