"""How many threads the kernels use."""

import ctypes
import functools
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from puzzle.core import settings
from puzzle.errors import PuzzleError

MAX_THREADS = 256  # As in src/threads.h.


@functools.cache
def threadCount() -> int:
    """`PUZZLE_NUM_THREADS`, else the cores that the process may use, but no more than `OMP_NUM_THREADS`."""
    if setting := os.environ.get("PUZZLE_NUM_THREADS", "").strip():
        if not setting.isdecimal() or not 1 <= int(setting) <= MAX_THREADS:
            raise PuzzleError(f"PUZZLE_NUM_THREADS must be a whole number from 1 to {MAX_THREADS}, got {setting!r}")
        return int(setting)

    limits = [len(allowedCores()), settings.mostThreads or MAX_THREADS, MAX_THREADS, *cgroupQuotas()]

    # OpenMP allows a list, with a count for each level of nesting. A bad value is not ours to refuse.
    outermost = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if outermost.isdecimal() and int(outermost) > 0:
        limits.append(int(outermost))
    return min(limits)


def allowedCores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    if sys.platform == "win32":
        own, whole, thisProcess = ctypes.c_size_t(), ctypes.c_size_t(), ctypes.c_void_p(-1)
        ctypes.windll.kernel32.GetProcessAffinityMask(thisProcess, ctypes.byref(own), ctypes.byref(whole))
        if 0 < own.value < whole.value:  # A mask covers only 64 cores, so a full one tells nothing.
            return {core for core in range(64) if own.value >> core & 1}
    return set(range(os.cpu_count() or 1))


def cgroupQuotas(root: Path = Path("/")) -> Iterator[int]:
    """The CPU quotas, in whole cores, of the process's control groups and their ancestors."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for ancestor in (group, *group.parents):
            if controllers:
                folder = root / "sys/fs/cgroup/cpu" / ancestor
                fields = [_read(folder / "cpu.cfs_quota_us"), _read(folder / "cpu.cfs_period_us")]
            else:
                fields = _read(root / "sys/fs/cgroup" / ancestor / "cpu.max").split()
            if len(fields) == 2 and all(field.isdecimal() for field in fields):  # "max" and "-1" mean no quota.
                yield math.ceil(int(fields[0]) / int(fields[1]))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
