"""Times automatic differentiation beside its peers, in turns, in separate processes; and shows how it scales."""

import contextlib
import math
import statistics
import sys
import time

import numpy

import puzzle.autodiff.numpy as np
from benchmarks.autodiff_sides import SIDES
from benchmarks.worker import KEEP_FREED_MEMORY, Memory, Worker, takeTurns
from puzzle.autodiff import Array, grad

ROUNDS = 9


def compare(case: str) -> None:
    with contextlib.ExitStack() as stack:
        workers = (
            Worker("benchmarks.autodiff_sides", [case, side], {} if side == "puzzle" else KEEP_FREED_MEMORY)
            for side in SIDES[case]
        )
        sides = [stack.enter_context(contextlib.closing(worker)) for worker in workers]
        checks = [side.greeting["losses"][0] for side in sides]
        if not all(math.isclose(check, checks[0], rel_tol=1e-4) for check in checks):
            sys.exit(f"{case}: the sides disagree, with {checks}")
        times = [1000 * statistics.median(turn["seconds"] for turn in turns) for turns in takeTurns(sides, ROUNDS)]
    for side, milliseconds in zip(SIDES[case], times, strict=True):
        print(f"{case}: {side} {milliseconds:.3f} ms, {milliseconds / times[0]:.2f}x puzzle's time")


def showScaling() -> None:
    def chain(x: Array, length: int) -> Array:
        for _ in range(length // 2):
            x = x * 1.00001 + 1
        return x

    slope, x = grad(lambda x: np.tanh(x @ x)), np.array(numpy.eye(100))
    for calls in (1000, 10_000):
        for _ in range(calls):
            x = x - slope(x) * 1e-6
        print(f"after {calls:,} more calls: {Memory().peakBytes() / 1e6:.1f} MB")

    for length in (1000, 10_000, 100_000):
        start = time.perf_counter()
        grad(chain)(0.0, length)
        print(f"a chain of {length:,}: {1e6 * (time.perf_counter() - start) / length:.1f} µs an operation")


if __name__ == "__main__":
    for name in SIDES:
        compare(name)
    showScaling()
