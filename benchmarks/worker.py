"""Both ends of the conversation with a process that takes training steps."""

import ctypes
import itertools
import json
import math
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

# Without these, glibc returns large blocks to the system and a peer faults them in again every step.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "100000000000"}
CHECKED_STEPS = 3
TURN_SECONDS = 0.5
SETTLE_SECONDS = 0.1  # Lets the other side's threads stop spinning.


class Memory:
    """The process's resident size. On a GPU, each side measures what its pool holds there."""

    def forgetSetUp(self) -> None:
        """Called after the first steps, so that the search for algorithms does not count."""

    def peakBytes(self) -> int:
        status = Path("/proc/self/status")  # On Linux, getrusage starts from the parent's peak.
        if status.exists() and (found := re.search(r"VmHWM:\s*(\d+)", status.read_text())):
            return int(found[1]) * 1024
        if sys.platform == "win32":
            counters = (ctypes.c_size_t * 9)()  # PROCESS_MEMORY_COUNTERS, whose second word is the peak.
            ctypes.windll.psapi.GetProcessMemoryInfo(ctypes.c_void_p(-1), counters, ctypes.sizeof(counters))
            return counters[1]
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def droppingLater(step: Callable[[], object], dropouts: list[tuple[Any, str]]) -> Callable[[], object]:
    """The two sides draw other masks, so the steps whose losses are compared drop nothing.

    Each of the `dropouts` is a layer and the name of its share.
    """
    shares, numbers = [getattr(*place) for place in dropouts], itertools.count()

    def run() -> object:
        if (number := next(numbers)) in (0, CHECKED_STEPS):
            for place, share in zip(dropouts, shares, strict=True):
                setattr(*place, share if number else 0.0)
        return step()

    return run if dropouts else step


def serve(
    step: Callable[[], object],
    lastLoss: Callable[[], float],
    memory: Memory,
    description: str,
    checkedSteps: int = CHECKED_STEPS,
) -> None:
    """Report the first losses; then, for each count on standard input, time that many steps."""
    losses = []
    for _ in range(checkedSteps):
        step()
        losses.append(lastLoss())
    memory.forgetSetUp()
    step()
    lastLoss()
    print(json.dumps({"losses": losses, "description": description}), flush=True)

    for line in sys.stdin:
        start = time.perf_counter()
        for _ in range(int(line)):
            step()
        loss = lastLoss()  # Waits for a GPU to finish.
        seconds = (time.perf_counter() - start) / int(line)
        print(json.dumps({"seconds": seconds, "peakBytes": memory.peakBytes(), "loss": loss}), flush=True)


class WorkerEnded(SystemExit):
    """Ends the benchmark with its message, unless that can go on without the worker."""


class Worker:
    def __init__(self, module: str, arguments: list[str], environment: dict[str, str]) -> None:
        self._module = module
        self._process = subprocess.Popen(
            [sys.executable, "-m", module, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, **environment},
        )
        self.greeting = self._read()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def time(self, steps: int) -> dict[str, Any]:
        print(steps, file=self._process.stdin, flush=True)
        return self._read()

    def close(self) -> None:
        self._process.communicate()

    def _read(self) -> dict[str, Any]:
        line = self._process.stdout.readline() if self._process.stdout else ""
        if not line:
            raise WorkerEnded(f"{self._module} ended with status {self._process.wait()}")
        message: dict[str, Any] = json.loads(line)
        return message


def takeTurns(sides: Sequence[Worker], rounds: int) -> list[list[dict[str, Any]]]:
    """Each side's results. All take as many steps in a turn as the first needs to fill one."""
    steps = math.ceil(TURN_SECONDS / min(sides[0].time(1)["seconds"] for _ in range(2)))  # One may be recording.
    turns: list[list[dict[str, Any]]] = [[] for _ in sides]
    for _ in range(rounds):
        for side, results in zip(sides, turns, strict=True):
            time.sleep(SETTLE_SECONDS)
            results.append(side.time(steps))
    return turns


def medianMilliseconds(turns: list[dict[str, Any]]) -> float:
    return 1000 * float(statistics.median(turn["seconds"] for turn in turns))


def startPeers(
    stack: ExitStack, module: str, arguments: list[str], variants: Sequence[str], environment: dict[str, str]
) -> dict[str, Worker]:
    """A worker for each variant, which is its last argument. Any but eager may fail, and is then left out."""
    peers = {}
    for variant in variants:
        try:
            peers[variant] = stack.enter_context(Worker(module, [*arguments, variant], environment))
        except WorkerEnded as error:
            if variant == "eager":
                raise
            print(f"The {variant} peer FAILED: {error}", file=sys.stderr)
    return peers
