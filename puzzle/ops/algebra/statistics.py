"""Counting the operations that run."""

from collections import Counter

from puzzle.core.console import say
from puzzle.core.devices import currentDevice


class Statistics:
    counts: Counter[tuple[str, str]] | None = None  # By op and back end, while they are being recorded.

    @classmethod
    def count(cls, name: str, backend: str | None = None) -> None:
        if cls.counts is not None:
            cls.counts[name, backend or currentDevice().kind] += 1


def record_op_stat() -> None:
    """Start counting the operations that run, from zero."""
    Statistics.counts = Counter()


def show_op_stat() -> None:
    """Print the counts since `record_op_stat`, for each operation and back end: cpu, cuda, or numpy on the host."""
    counts, byBackend = Statistics.counts or Counter(), Counter[str]()
    for (name, backend), count in counts.most_common():
        say(f"{name:24}{backend:8}{count:10}")
        byBackend[backend] += count
    for backend, count in byBackend.most_common():
        say(f"{backend}: {count} of {counts.total()} calls, {count / counts.total():.1%}")
