"""Both ends of the conversation with a process that takes training steps."""

import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

CHECKED_STEPS = 3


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
