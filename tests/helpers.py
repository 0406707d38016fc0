import contextlib
import ctypes
import os
import pickle
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest import mock

import numpy as np
from hypothesis import strategies as st

from puzzle.backends.cpu.library import native
from puzzle.backends.cpu.threads import threadCount
from puzzle.containers import Parallel, Sequential
from puzzle.core.devices import CPU, currentDevice
from puzzle.core.nesting import arraysIn
from puzzle.gpuarray import empty, to_gpu
from puzzle.kernels.dispatch import tunedPathIsOn
from puzzle.kernels.layout import channelsLast
from puzzle.modules import Linear

ROOT = Path(__file__).parent.parent

layouts = st.sampled_from(["contiguous", "channelsLast", "strided"])
threadCounts = st.sampled_from([1, 2, 3, 5])
generators = st.integers(0, 2**32 - 1).map(np.random.default_rng)


def tensor(values, dtype=np.float32):
    return to_gpu(np.array(values, dtype))


def laidOut(values, layout):
    if layout == "strided":
        array = empty((*values.shape[:-1], 2 * values.shape[-1]), values.dtype)[..., ::-2]
        array.set(values)
        return array
    return channelsLast(to_gpu(values)) if layout == "channelsLast" and values.ndim > 1 else to_gpu(values)


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def chain(*modules, name=None):
    net = Sequential(name)
    net.extend(modules)
    return net


def side(*modules, name=None):
    net = Parallel(name)
    net.extend(modules)
    return net


def gain(weight, name=None):
    layer = Linear(1, 1, useBias=False, name=name)
    layer.W.fill(weight)
    return layer


def smallestInput(window, side):
    return window.inputSize((side, side))


def flat(data):
    """The arrays of nested lists, on the host."""
    return [np.array(array) for array in arraysIn(data) if array is not None]


def stateOf(net):
    """Every variable and running statistic, as bytes."""
    modules = [module for _, module in net._walk()]
    arrays = [var.data for var in net.getVarTable()] + [a for module in modules for a in module.attrs.values()]
    return [pickle.dumps(np.array(array)) for array in arrays], [getattr(module, "numOfProps", 0) for module in modules]


def assertClose(actual, expected, tolerance=1e-5):
    """Close relative to the largest expected value, as sums with cancellation call for."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=1e-30)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * largest)


def numericGradient(function, values, step=1e-6):
    """Central differences of a scalar function, element by element, in float64."""
    values = np.array(values, np.float64)
    gradient = np.empty_like(values)
    for index in np.ndindex(values.shape):
        move = np.zeros_like(values)
        move[index] = step
        gradient[index] = (function(values + move) - function(values - move)) / (2 * step)
    return gradient


@contextlib.contextmanager
def onThreads(count):
    """Run the tuned kernels on this many threads, however small the problem. On a GPU it does nothing."""
    if currentDevice() is not CPU:
        yield
        return
    assert tunedPathIsOn(), "these tests need a C compiler"
    threshold = ctypes.c_double.in_dll(native(), "cyclesPerThread")
    usual, threshold.value = threshold.value, 1e-3
    try:
        with mock.patch.dict(os.environ, PUZZLE_NUM_THREADS=str(count)):
            threadCount.cache_clear()
            yield
    finally:
        threshold.value = usual
        threadCount.cache_clear()


def environment(**changes):
    """This process's environment with some variables set, or removed if given as None."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    merged = {**os.environ, "PYTHONPATH": path, "PUZZLE_DEVICE": "cpu", **changes}
    return {name: str(value) for name, value in merged.items() if value is not None}


def runPython(code, *args, **changes):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    result = subprocess.run(command, capture_output=True, text=True, env=environment(**changes), timeout=300)
    assert result.returncode == 0, result.stderr
    return result
