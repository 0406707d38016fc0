"""How a training step would spread over many cores. Its kernels are cut up for that many, and then run on one."""

import argparse
import ctypes
import dataclasses
import math
import os
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks import puzzle_side
from benchmarks.cases import CASES, GROUPS, Case
from benchmarks.report import milliseconds, printTable
from benchmarks.worker import CHECKED_STEPS
from puzzle.backends.cpu.library import native

HEAVY_SHARE = 0.01  # Of a step, for one call of a kernel.
MOST_SERIAL, FEWEST_TASKS, SHORTEST_STEP = 0.03, 32, 0.02  # The targets, and the steps that they are for.
WARM_UP = CHECKED_STEPS + 2  # Dropout starts after the checked steps, and two more get the step recorded.
Observer = ctypes.CFUNCTYPE(None, ctypes.c_int64)


class Job(NamedTuple):
    tasks: int
    seconds: float


class Spread(NamedTuple):
    seconds: float
    jobs: list[Job]

    @property
    def serialShare(self) -> float:
        return 1 - sum(job.seconds for job in self.jobs) / self.seconds

    @property
    def fewestTasks(self) -> int | None:
        return min((job.tasks for job in self.jobs if job.seconds >= HEAVY_SHARE * self.seconds), default=None)

    def bestSpeedUp(self, threads: int) -> float:
        """If a job's tasks were equal, and memory kept up."""
        shared = sum(job.seconds * math.ceil(job.tasks / threads) / job.tasks for job in self.jobs)
        return 1 / (self.serialShare + shared / self.seconds)


def spreadOf(case: Case, steps: int = 3) -> Spread:
    """Of the quickest of some steps."""
    marks: list[tuple[int, float]] = []
    observer = Observer(lambda tasks: marks.append((tasks, time.perf_counter())))
    hook, spreads = ctypes.c_void_p.in_dll(native(), "jobObserver"), []
    hook.value = ctypes.cast(observer, ctypes.c_void_p).value
    try:
        with tempfile.TemporaryDirectory() as folder:
            step, _ = puzzle_side.prepare(case, Path(folder), "float32", tune=False)
        for _ in range(WARM_UP + steps):
            marks.clear()
            start = time.perf_counter()
            step()
            seconds, pairs = time.perf_counter() - start, zip(marks[::2], marks[1::2], strict=True)
            spreads.append(Spread(seconds, [Job(tasks, end - begin) for (tasks, begin), (_, end) in pairs]))
    finally:
        hook.value = None
    return min(spreads[WARM_UP:])


def cells(name: str, case: Case, threads: int) -> dict[str, str]:
    spread = spreadOf(case)
    isShort = spread.serialShare > MOST_SERIAL or (spread.fewestTasks or FEWEST_TASKS) < FEWEST_TASKS
    verdict = "" if spread.seconds / case.batches < SHORTEST_STEP else "short" if isShort else "met"
    return {
        "Net": name,
        "Batch": str(case.batchShape[0]),
        "One core, ms": milliseconds(1000 * spread.seconds),
        "Serial": f"{spread.serialShare:.1%}",
        "Fewest tasks": str(spread.fewestTasks or "no heavy call"),
        "Speed-up at most": f"{spread.bestSpeedUp(threads):.1f}x",
        "Targets": verdict,
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.threads", description=__doc__)
    parser.add_argument("nets", nargs="*", metavar="NET", help="groups or nets, as for the main benchmark")
    parser.add_argument("--threads", type=int, default=32, help="for how many to cut the work (default: 32)")
    parser.add_argument("--batch", type=int, help="in place of each net's own")
    args = parser.parse_args()
    names = [name for word in args.nets or ("main", "kinds") for name in GROUPS.get(word, [word])]
    if unknown := set(names) - set(CASES):
        parser.error(f"there is no net {unknown.pop()}")

    os.environ["PUZZLE_NUM_THREADS"] = str(args.threads)
    rows = []
    for name in names:
        size, *sample = CASES[name].batchShape
        case = dataclasses.replace(CASES[name], batchShape=(args.batch or size, *sample))
        rows.append(cells(name, case, args.threads))
    printTable(f"A training step, cut up for {args.threads} threads", rows)


if __name__ == "__main__":
    main()
