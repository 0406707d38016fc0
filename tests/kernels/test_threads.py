import multiprocessing
import os
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from puzzle.backends.cpu import threads
from puzzle.backends.cpu.compiler import architecture
from puzzle.errors import PuzzleError
from puzzle.gpuarray import to_gpu
from puzzle.kernels.conv import Convolution
from puzzle.kernels.window import Window
from puzzle.modules import Conv2D
from puzzle.optimizers import Adam
from tests.helpers import normal, onThreads, runPython
from tests.kernels.support import conv2d
from tests.systems import windowsLacks

pytestmark = pytest.mark.cpuOnly

linuxOnly = pytest.mark.skipif(sys.platform != "linux", reason="uses affinity masks and /proc")


def convolve(seed=0):
    rng = np.random.default_rng(seed)
    x, w = to_gpu(normal(rng, 4, 32, 24, 24)), to_gpu(normal(rng, 32, 32, 3, 3))
    return conv2d(x, w, None, Convolution(Window((3, 3))))[0].get()


@pytest.mark.parametrize("method", [pytest.param("fork", marks=windowsLacks("fork")), "spawn"])
def test_a_child_process_gets_the_same_result(method):
    with onThreads(2), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Python warns of any fork beside threads.
        expected = convolve()
        with multiprocessing.get_context(method).Pool(1) as children:
            assert np.array_equal(children.apply_async(convolve).get(timeout=60), expected)


def test_python_threads_may_run_kernels_at_once():
    with onThreads(3), ThreadPoolExecutor(4) as executor:
        expected = [convolve(seed) for seed in range(40)]
        assert np.array_equal(list(executor.map(convolve, range(40))), expected)


@pytest.mark.skipif(architecture() not in ("x86_64", "aarch64"), reason="flushes nothing")
def test_every_thread_flushes_denormals_so_that_they_cost_no_time():
    conv, optimizer = Conv2D(64, 64, 3, useBias=False), Adam()
    optimizer.setupOn(conv)
    conv.W.fill(1e-40)
    with onThreads(3):
        assert not conv(np.ones((4, 64, 12, 12))).get().any()

        conv.getVar("W").grad.fill(1e-35)
        for _ in range(100):
            optimizer.update()
            optimizer.zeroGradParams()

    assert not any(array.get().any() for array in optimizer._states.public["W"].values())


def test_flushing_denormals_does_not_leak():
    convolve()

    assert np.float32(1e-40) * np.float32(1) != 0


@pytest.fixture
def countWith(monkeypatch, tmp_path):
    """The thread count on a machine with 64 cores and these files and variables."""
    quotas = threads.cgroupQuotas
    monkeypatch.setattr(threads, "cgroupQuotas", lambda: quotas(tmp_path))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)

    def count(files=None, **variables):
        for name, text in (files or {}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        for name in ("PUZZLE_NUM_THREADS", "OMP_NUM_THREADS"):
            monkeypatch.setenv(name, variables.get(name, ""))
        return threads.threadCount.__wrapped__()

    return count


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/pod/app", {"pod/cpu.max": "250000 100000", "pod/app/cpu.max": "max 100000"}, 3),
        (
            "3:cpuset:/\n2:cpu,cpuacct:/docker/1",
            {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"},
            4,
        ),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_the_default_follows_the_container_quota(countWith, groups, files, expected):
    assert countWith({"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{n}": t for n, t in files.items()}}) == expected


def test_variables_override_the_default(countWith):
    assert countWith(OMP_NUM_THREADS="1") == 1
    assert countWith(OMP_NUM_THREADS="4,2") == 4
    assert countWith(OMP_NUM_THREADS="many") == 64
    assert countWith(OMP_NUM_THREADS="1", PUZZLE_NUM_THREADS="3") == 3


@pytest.mark.parametrize("setting", ["0", "-2", "two", "1.5", "100000"])
def test_a_bad_count_is_named(countWith, setting):
    with pytest.raises(PuzzleError, match=f"PUZZLE_NUM_THREADS .* got '{setting}'"):
        countWith(PUZZLE_NUM_THREADS=setting)


@linuxOnly
def test_one_allowed_core_means_one_thread():
    script = """
        import os
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        from puzzle.backends.cpu.threads import threadCount
        print(threadCount())
    """
    assert runPython(script, PUZZLE_NUM_THREADS=None).stdout.strip() == "1"


@linuxOnly
def test_the_pool_adds_its_threads_once_and_does_not_multiply_with_blas():
    script = """
        import os
        import numpy as np
        from tests.kernels.test_threads import convolve
        np.ones((500, 500)) @ np.ones((500, 500))
        before = len(os.listdir("/proc/self/task"))
        for _ in range(5):
            convolve()
        print(len(os.listdir("/proc/self/task")) - before)
    """
    assert runPython(script, PUZZLE_NUM_THREADS=3).stdout.strip() == "2"
