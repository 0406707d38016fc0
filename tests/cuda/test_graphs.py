"""A step that is launched as CUDA graphs is the plain one, bit for bit."""

import collections
import copy
import gc
import itertools
from unittest import mock

import cupy
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import puzzle
from benchmarks.nets import resNet18
from puzzle import cost
from puzzle import modules as m
from puzzle.core import settings
from puzzle.core.access import readable, writable
from puzzle.core.host_copy import hostValues
from puzzle.core.nesting import arraysIn, mapArrays
from puzzle.errors import DivergenceError
from puzzle.gpuarray import to_gpu
from puzzle.handlers import Calculator, Trainer
from puzzle.kernels import allowGraphs, allowTF32, portableKernels
from puzzle.kernels.dispatch import repeatable
from puzzle.kernels.vector import add, multiply
from puzzle.ops import Op
from puzzle.optimizers import Adam, NesterovSGD
from puzzle.plan.replay import Replay, Replays, Task
from tests.helpers import chain, normal, stateOf
from tests.modules.cases import CASES, draw
from tests.plan.test_replay import CHANGES, Around, OneRow, table, tabular, trainerOf


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    monkeypatch.setattr(settings, "graphs", False)
    monkeypatch.setattr(settings, "tf32", False)
    allowGraphs()


def bothWays(program):
    """Asserts that it gives the same with graphs as without, and returns how many were launched."""
    results = []
    for isOn in (False, True):
        puzzle.seed(0)
        allowGraphs(isOn)
        with mock.patch.object(Replay, "run", autospec=True, side_effect=Replay.run) as run:
            results.append(program(np.random.default_rng(0)))
        assert isOn or not run.call_count
    np.testing.assert_equal(*results)
    return run.call_count


def test_batch_norm_dropout_and_adam_on_a_schedule_are_not_frozen():
    def program(rng):
        net = chain(m.Conv2D(2, 4, 3), m.BatchNorm2D(4), m.Activation(m.relu), m.MaxPool2D(), m.Flatten())
        net.extend([m.Dropout(0.3), m.Linear(16, 3)])
        seen = []
        trainer = trainerOf(net, onBatchFinish=lambda trainer: seen.append(trainer.cost.grad))
        trainer.optimizer.schedule = lambda step: 1 / (1 + step)
        trainer.train(normal(rng, 56, 2, 6, 6), rng.integers(3, size=56))
        return stateOf(net), trainer.optimizer.save(), trainer.cost.getMeanError(), [grad.get() for grad in seen]

    assert bothWays(program) == 2 * 5


@pytest.mark.slow
def test_a_step_of_resnet_18_is_two_launches(events):
    def program(rng):
        net, optimizer = resNet18(), NesterovSGD(0.01)
        optimizer.setupOn(net)
        trainer = Trainer(net, cost.CrossEntropy(), optimizer, batchsize=2)
        for _ in range(3):
            events.clear()
            trainer.train(normal(rng, 2, 3, 32, 32), rng.integers(1000, size=2))
        counts.append(collections.Counter(events))
        assert np.isfinite(trainer.cost.getMeanError())
        return stateOf(net), trainer.cost.getMeanError()

    counts = []
    assert bothWays(program) == 2
    plain, replayed = ([x[name] for name in ("graph launch", "launch", "convolution", "gemm", "wait")] for x in counts)
    assert plain[1] > 200
    assert replayed == [2, 0, 0, 0, 0]


def test_a_replayed_step_launches_no_kernel_by_itself_and_does_not_wait(events, rng):
    trainer = trainerOf(tabular())
    trainer.train(*table(rng, 16))
    events.clear()
    trainer.train(*table(rng, 24))

    assert [events[name] for name in ("graph launch", "launch", "gemm", "wait")] == [6, 0, 0, 0]


@pytest.mark.parametrize("name", ["other weights", "dropout's share", "seed", "freezing", "rate", "cost", "TF32"])
def test_what_is_changed_between_steps_takes_effect(name):
    def program(rng):
        allowTF32(False)
        trainer = trainerOf(tabular())
        trainer.train(*table(rng, 24))
        allowTF32() if name == "TF32" else CHANGES[name](trainer)
        trainer.train(*table(rng, 32))
        return stateOf(trainer.module), trainer.cost.getMeanError()

    assert bothWays(program) >= 6


def test_graphs_of_several_shapes_share_their_memory_and_predictions_follow_the_weights():
    def program(rng):
        trainer = trainerOf(tabular())
        history = trainer.fit(*table(rng, 21), 4, table(rng, 32), accumulate=2)
        output = Calculator(trainer.module, batchsize=4).calc(table(rng, 20)[0])
        return stateOf(trainer.module), history["loss"], history["valLoss"], output.get()

    assert bothWays(program) > 15


def test_cached_filters_follow_the_weights():
    def program(rng):
        net = chain(m.Conv2D(2, 4, 3), m.BatchNorm2D(4), m.Activation(m.relu), m.Conv2D(4, 2, 2))
        calculator, x, outputs = Calculator(net, batchsize=2), normal(rng, 8, 2, 5, 5), []
        for array in (net[0].W, net[1].var, net[3].W, net[1].scale):
            outputs.append(calculator.calc(x).get())
            array += 1
        return outputs

    assert bothWays(program) == 4 * 2


def test_the_portable_kernels_run_without_graphs(events, rng):
    with portableKernels():
        trainerOf(tabular()).train(*table(rng, 24))

    assert events["capture"] == 0


def test_a_bad_batch_leaves_the_net_as_it_was(rng):
    trainer, (x, y), states = trainerOf(tabular()), table(rng, 8), []
    trainer.onBatchFinish = lambda _: states.append(stateOf(trainer.module))

    with pytest.raises(DivergenceError):
        trainer.fit([(x, y)] * 4 + [(x * np.nan, y)])
    assert stateOf(trainer.module) == states[3]


def test_a_launch_moves_the_versions_of_what_it_writes(rng):
    trainer = trainerOf(chain(m.Linear(5, 3)), optimizer=Adam(0.1))
    trainer.train(*table(rng, 24))
    weights = trainer.module[0].W
    before = hostValues(weights)

    trainer.train(*table(rng, 8))
    assert not np.array_equal(before, weights.get())
    assert_array_equal(hostValues(weights), weights.get())


def test_a_graph_is_of_the_gpu_that_is_current(events):
    def program(rng):
        with puzzle.gpu(1):
            trainer = trainerOf(tabular())
            trainer.train(*table(rng, 32))
            return stateOf(trainer.module)

    assert bothWays(program) == events["graph launch"] == 4


def scaled(x):
    return multiply(x, 1 / float(abs(x.get()).max()))


def scaledByRecall(x):
    return multiply(x, 1 / float(abs(hostValues(x)).max()))


def timesCountOfPositives(x):
    y = x.copy()
    writable(y)[...] = readable(x) * len(readable(x)[readable(x) > 0])
    return y


def trainingThrough(kernel):
    class Applied(Op):
        replayable = True

        def forward(self, x):
            return kernel(x), None

        def backward(self, saved, dy, dx):
            dx.put(dy)

    class Applying(m.Module):
        def forward(self, x):
            return Applied()(x)

    def program(rng):
        trainer = trainerOf(chain(m.Linear(5, 3), m.BatchNorm(3), Applying()))
        trainer.train(*table(rng, 40))
        return stateOf(trainer.module), trainer.cost.getMeanError()

    return program


@pytest.mark.parametrize("kernel", [scaled, scaledByRecall, timesCountOfPositives])
def test_a_host_access_leaves_the_passes_without_a_graph(kernel):
    assert bothWays(trainingThrough(kernel)) == 3  # Those of the update.


@pytest.mark.parametrize("kernel", [scaled, scaledByRecall, timesCountOfPositives, lambda x: x + np.ones(x.shape, "f")])
def test_a_capture_that_fails_leaves_the_step_whole(kernel):
    with pytest.warns(RuntimeWarning, match="cannot be captured") as warnings:
        assert bothWays(trainingThrough(repeatable(kernel))) == 3
    assert len(warnings) == 1


def test_an_undeclared_array_leaves_the_passes_without_a_graph():
    factors = itertools.cycle([to_gpu(np.full((8, 3), step, np.float32)) for step in range(1, 6)])

    assert bothWays(trainingThrough(lambda x: multiply(x, next(factors)))) == 3


def test_a_graph_keeps_its_memory_when_the_gpu_runs_out(events, monkeypatch):
    from tests.cuda.stand_in import machine

    def work(inputs, numbers):
        return [multiply(multiply(inputs[0], numbers[0]), 2.0)]

    def run(factor):
        return replays.run(Task("form", [], [to_gpu(np.float32([1, 2]))], [factor]), work)[0].get().tolist()

    replays = Replays()
    assert [run(1.0), run(2.0)] == [[2, 4], [4, 8]]
    monkeypatch.setitem(machine.settings, "largestAllocation", 1000)
    with replays._arena.allocating(), pytest.raises(MemoryError):
        cupy.empty((1000,), np.float32)
    gc.collect()

    assert (run(3.0), events["graph launch"]) == ([6, 12], 1)


@pytest.mark.parametrize("name", CASES)
def test_replayed_steps_of_every_layer_equal_plain_ones(name):
    def program(rng):
        layer, batches = CASES[name].build(), [draw(CASES[name].data, rng) for _ in range(4)]
        outputs = list(arraysIn(copy.deepcopy(layer)(batches[0])))
        net = chain(Around(batches[0]), layer, *[m.Cast(x.dtype.name, "float32") for x in outputs if x.dtype != "f"])
        trainer = trainerOf(net.append(OneRow()), cost.MSE())
        for batch in batches:
            trainer.handleBatch([mapArrays(to_gpu, batch), normal(rng, 1, sum(x.size for x in outputs))], 0, None)
        opaque.append(any(not type(x)._hasPlainPass and x._children() is None for _, x in layer._walk()))
        return stateOf(net), trainer.cost.getMeanError()

    opaque = []
    assert bothWays(program) == (2 if opaque[0] else 4)


def test_what_capture_allocates_is_apart_from_what_the_recording_did():
    @repeatable
    def squared(x):
        return to_gpu(readable(x) * readable(x))

    def work(inputs, numbers):
        doubled = multiply(inputs[0], 2.0)  # Its block is idle after the recording.
        return [add(squared(inputs[0]), doubled)]

    def program(rng):
        replays = Replays()
        return [replays.run(Task("form", [], [to_gpu(normal(rng, 4))], []), work)[0].get() for _ in range(3)]

    assert bothWays(program) == 1


def test_a_value_that_the_host_knows_already_is_not_frozen():
    def program(rng):
        replays, factor, x, outputs = Replays(), to_gpu(np.float32([2])), to_gpu(normal(rng, 4)), []

        def work(inputs, numbers):
            return [multiply(inputs[0], float(hostValues(factor)[0]))]

        for step in range(4):
            outputs += replays.run(Task("form", [factor], [x], []), work)
            factor.fill(step)
            hostValues(factor)
        return [array.get() for array in outputs]

    assert bothWays(program) == 0
