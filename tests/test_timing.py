import itertools
import time

import pytest

from puzzle import seed, timeKernel
from puzzle.errors import PuzzleError


@pytest.mark.cpuOnly
@pytest.mark.parametrize(("normalize", "hotpass", "seconds", "calls"), [(False, True, 8, 5), (True, False, 2, 4)])
def test_time_kernel_times_the_loop_alone(normalize, hotpass, seconds, calls, monkeypatch, capsys):
    ticks = []
    monkeypatch.setattr(time, "perf_counter", lambda: sum(ticks))

    def work(first, second):
        ticks.append(first + second)

    assert timeKernel(work, (1,), {"second": 1}, 4, logname="step", normalize=normalize, hotpass=hotpass) == seconds
    assert len(ticks) == calls
    assert capsys.readouterr().out.startswith(f"step: {seconds}.000000 s")


def test_bad_counts_are_named():
    with pytest.raises(PuzzleError, match="looplength must be at least 1, got 0"):
        timeKernel(itertools.count, looplength=0)
    with pytest.raises(PuzzleError, match=r"seed must be .* got -1"):
        seed(-1)
