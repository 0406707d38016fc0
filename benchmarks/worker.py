"""Both ends of the conversation with a process that takes training steps."""

import json
import math
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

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
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def serve(step: Callable[[], object], lastLoss: Callable[[], float], memory: Memory, description: str) -> None:
    """Report the first losses; then, for each count on standard input, time that many steps."""
    losses = []
    for _ in range(CHECKED_STEPS):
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

    def time(self, steps: int) -> dict[str, Any]:
        print(steps, file=self._process.stdin, flush=True)
        return self._read()

    def close(self) -> None:
        self._process.communicate()

    def _read(self) -> dict[str, Any]:
        line = self._process.stdout.readline() if self._process.stdout else ""
        if not line:
            sys.exit(f"{self._module} ended with status {self._process.wait()}")
        message: dict[str, Any] = json.loads(line)
        return message


def takeTurns(sides: Sequence[Worker], rounds: int) -> list[list[dict[str, Any]]]:
    """Each side's results. All take as many steps in a turn as the first needs to fill one."""
    steps = math.ceil(TURN_SECONDS / sides[0].time(1)["seconds"])
    turns: list[list[dict[str, Any]]] = [[] for _ in sides]
    for _ in range(rounds):
        for side, results in zip(sides, turns, strict=True):
            time.sleep(SETTLE_SECONDS)
            results.append(side.time(steps))
    return turns
