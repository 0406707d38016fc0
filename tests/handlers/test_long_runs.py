"""Training beside another thread, and for a long time."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import puzzle
from puzzle import modules as m
from puzzle.cost import CrossEntropy
from puzzle.gpuarray import RandomGenerator, empty, globalRng
from puzzle.handlers import Calculator, Trainer
from puzzle.optimizers import Adam
from tests.helpers import chain, normal, onThreads, runPython, stateOf


@pytest.fixture
def restlessThreads():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(usual)


def trainerOf(maps, batchsize):
    first = m.Conv2D(3, maps, 3, pad=1), m.BatchNorm2D(maps), m.Activation("relu"), m.Conv2D(maps, maps, 3, pad=1)
    last = m.MaxPool2D(), m.Flatten(), m.Dropout(0.3, rng=RandomGenerator(maps)), m.Linear(16 * maps, 4)
    net, optimizer = chain(*first, *last), Adam()
    optimizer.setupOn(net)
    return Trainer(net, CrossEntropy(), optimizer, batchsize=batchsize)


@pytest.mark.cpuOnly
def test_two_threads_train_two_nets_to_the_same_bits_as_alone(restlessThreads, rng):
    data, labels = normal(rng, 160, 3, 8, 8), rng.integers(4, size=160)

    def run(trainer, start):
        start.wait()
        for _ in range(5):
            trainer.trainFromHost(data, labels, random=False)
        return stateOf(trainer.module), Calculator(trainer.module).calcFromHost(data).tobytes()

    def outcomes(threads):
        puzzle.seed(0)
        trainers, start = [trainerOf(16, 8), trainerOf(32, 8)], threading.Barrier(threads)
        with ThreadPoolExecutor(threads) as executor:
            return list(executor.map(run, trainers, [start] * 2))

    with onThreads(2):
        assert outcomes(2) == outcomes(1)


def test_threads_that_share_the_global_generator_never_get_the_same_draw(restlessThreads):
    def draw(_):
        globalRng.fillInteger(words := empty(4, np.uint32))
        return words.get().tobytes()

    with ThreadPoolExecutor(4) as executor:
        together = list(executor.map(draw, range(2000)))
    puzzle.seed(0)

    assert sorted(together) == sorted(map(draw, range(2000)))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_flat_over_20000_steps():
    script = """
        import gc, mmap, sys
        import numpy as np
        from tests.handlers.test_long_runs import trainerOf

        gc.disable()  # Or it could hide cycles that hold arrays until it next runs.
        trainer, labels = trainerOf(16, 8), np.random.randint(4, size=7996)
        data = np.random.standard_normal((len(labels), 3, 8, 8)).astype(np.float32)
        for epochs in (2, 20):
            for _ in range(epochs):
                trainer.trainFromHost(data, labels)
            pages = int(open("/proc/self/statm").read().split()[1])
            print(trainer.optimizer.t, pages * mmap.PAGESIZE, sys.getallocatedblocks())
    """
    steps, resident, objects = np.diff(np.array(runPython(script).stdout.split(), int).reshape(2, 3), axis=0)[0]

    assert steps == 20_000
    assert resident < 4 << 20
    assert objects < steps / 10
