"""Replay is only a cache: a replayed step is the plain one, bit for bit, whatever was changed before it."""

import contextlib
import copy
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import puzzle
from puzzle import cost, optimizers
from puzzle import modules as m
from puzzle.containers import Container, Graph, Model, Sequential
from puzzle.core import settings
from puzzle.core.nesting import arraysIn, mapArrays, shapesOf
from puzzle.core.pool import SMALLEST_SEGMENT
from puzzle.errors import CostError, DivergenceError, ModuleError
from puzzle.gpuarray import empty, to_gpu
from puzzle.handlers import Calculator, Trainer
from puzzle.kernels import portableKernels
from puzzle.ops import Op
from puzzle.ops.arrange import Join, Reshape
from puzzle.ops.pointwise import AddAll
from puzzle.optimizers import Adam, WeightDecay
from puzzle.plan import replay
from puzzle.variable import Variable
from tests.helpers import chain, normal, onThreads, stateOf
from tests.modules.cases import CASES, draw

pytestmark = pytest.mark.cpuOnly


@contextlib.contextmanager
def replaying(isOn=True):
    """Yields a list of the replays that are run; those of an optimizer, which have no inputs, left out."""
    runs, run = [], replay.Replay.run

    def spy(self, inputs, numbers):
        runs.extend([self] * bool(inputs))
        return run(self, inputs, numbers)

    with mock.patch.object(settings, "replay", isOn), mock.patch.object(replay.Replay, "run", spy):
        yield runs


def bothWays(program):
    """Asserts that it gives the same with replay as without, and returns how many passes were replayed."""
    if puzzle.gpuarray.memoryPool.limit == 0:
        pytest.skip("nothing is replayed under the address sanitizer")
    results = []
    for isOn in (False, True):
        puzzle.seed(0)
        with replaying(isOn) as runs:
            results.append(program(np.random.default_rng(0)))
    np.testing.assert_equal(*results)
    return len(runs)


def trainerOf(net, loss=None, optimizer=None, **options):
    (optimizer := optimizer or Adam()).setupOn(net)
    return Trainer(net, loss or cost.CrossEntropy(), optimizer, batchsize=8, **options)


def tabular(net=None):
    net = Sequential() if net is None else net
    for insize in (5, 6):
        net.extend([m.Linear(insize, 6), m.BatchNorm(6), m.Activation(m.relu), m.Dropout(0.2)])
    return net.append(m.Linear(6, 3))


def table(rng, count=48):
    return normal(rng, count, 5), rng.integers(3, size=count)


class Around(m.Module):
    """Gives a layer inputs that learn, and makes one row of all its outputs."""

    def __init__(self, example):
        super().__init__()
        for place, array in enumerate(arraysIn(example)):
            if array.dtype.kind == "f":
                self.setVar(f"shift{place}", Variable(np.zeros_like(array)))

    def forward(self, x):
        shifts = iter([getattr(self, name) for name in self.vars])
        return mapArrays(lambda array: AddAll()(array, next(shifts)) if array.dtype.kind == "f" else array, x)

    def checkDataType(self, dtype):
        pass


class OneRow(m.Module):
    def forward(self, x):
        return Join(1)(*(Reshape((1, -1))(array) for array in arraysIn(x)))

    def checkDataType(self, dtype):
        pass


@pytest.mark.parametrize("kernels", [contextlib.nullcontext, portableKernels])
@pytest.mark.parametrize("name", CASES)
def test_five_replayed_steps_of_every_layer_equal_five_plain_ones(name, kernels):
    def program(rng):
        layer, batches = CASES[name].build(), [draw(CASES[name].data, rng) for _ in range(7)]
        sample = copy.deepcopy(layer)(batches[0])
        net = chain(
            Around(batches[0]), layer, *[m.Cast(x.dtype.name, "float32") for x in arraysIn(sample) if x.dtype != "f"]
        )
        trainer, errors = trainerOf(net.append(OneRow()), cost.MSE()), []
        for batch in batches:
            target = normal(rng, 1, sum(np.prod(shape, dtype=int) for shape in map(shapesOf, arraysIn(sample))))
            with kernels():
                trainer.handleBatch([mapArrays(to_gpu, batch), target], 0, None)
            errors.append(trainer.cost.getError())
        opaque.append(any(not type(x)._hasPlainPass and x._children() is None for _, x in layer._walk()))
        return stateOf(net), errors

    opaque = []
    assert bothWays(program) == (0 if opaque[0] else 5)


@pytest.mark.parametrize(
    ("loss", "target"),
    [
        (lambda: cost.CrossEntropy(weights=[1, 2, 3]), lambda y: y),
        (cost.SVM, lambda y: y),
        (lambda: cost.CrossEntropy(ignore=1, smoothing=0.1, axis=-1), lambda y: y),
        (lambda: cost.Focal(ignore=1) + 0.5 * cost.SVM(), lambda y: [y, np.arange(len(y)) % 4]),
        (lambda: cost.BinaryFocal() + cost.BinaryDice() + cost.Cosine(), lambda y: [np.eye(3)[y], y]),
        (cost.Hinge, lambda y: 2 * np.eye(3)[y] - 1),
        *((kind, lambda y: np.eye(3)[y]) for kind in (cost.MSE, cost.Abs, cost.SmoothL1, cost.BCE, cost.KLDivergence)),
    ],
)
def test_a_cost_is_replayed_with_the_passes(loss, target):
    def program(rng):
        (x, y), seen = table(rng), []
        trainer = trainerOf(tabular(), loss(), onBatchFinish=lambda t: seen.append((t.cost.grad, t.cost.getError())))
        trainer.train(x, target(y))
        return stateOf(trainer.module), trainer.cost.getMeanError(), [(grad.get(), error) for grad, error in seen]

    assert bothWays(program) == 4


@pytest.mark.parametrize("useGlobalState", [False, True])
@pytest.mark.parametrize(
    "name",
    [name for name in optimizers.__all__ if hasattr(getattr(optimizers, name), "updateVar") and name != "Optimizer"],
)
def test_an_update_follows_its_schedule_and_hooks(name, useGlobalState):
    def program(rng):
        net, optimizer = tabular(), getattr(optimizers, name)()
        optimizer.setupOn(net, useGlobalState)
        optimizer.schedule = lambda step: 1 / (1 + step)
        optimizer.addHook(WeightDecay(0.1))
        optimizer.addHook(optimizers.ClipGradNorm(0.5))
        Trainer(net, cost.CrossEntropy(), optimizer, batchsize=8).train(*table(rng))
        return stateOf(net), optimizer.save()

    assert bothWays(program) == 4


def grow(trainer):
    trainer.module.insert(m.Linear(6, 6), 4)


CHANGES = {
    "weights in place": lambda t: t.module[0].W.fill(0.5),
    "other weights": lambda t: setattr(t.module[0], "W", np.ones((5, 6))),
    "other gradient": lambda t: setattr(t.module[0].getVar("W"), "grad", np.ones((5, 6))),
    "other statistics": lambda t: setattr(t.module[1], "mean", np.ones((1, 6, 1, 1))),
    "dropout's share": lambda t: setattr(t.module[3], "p", 0.6),
    "norm's factor": lambda t: setattr(t.module[1], "minFactor", 0.9),
    "seed": lambda t: puzzle.seed(5),
    "freezing": lambda t: t.module[1].freeze(not t.module[1].frozen),
    "rate": lambda t: setattr(t.optimizer, "learnRate", 0.1),
    "variable's rate": lambda t: setattr(t.module[0].getVar("b"), "learnRate", 0),
    "states": lambda t: t.optimizer.setupOn(t.module, useGlobalState=True),
    "tie": lambda t: t.module[4].setVar("b", t.module[0].getVar("b")),
    "class weights": lambda t: setattr(t.cost, "weights", np.array([3, 1, 2])),
    "cost": lambda t: setattr(t, "cost", cost.SVM()),
    "accumulator": lambda t: setattr(t.cost, "accumErr", to_gpu(np.zeros(()))),
    "layer": grow,
    "precision": lambda t: t.module.calcMode(np.float64),
    "checkpoint": lambda t: t.module.load(t.module.save()),
}


@given(st.lists(st.sampled_from(sorted(CHANGES)), min_size=1, max_size=3, unique=True))
def test_whatever_is_changed_between_steps_takes_effect(names):
    def program(rng):
        pending = sorted(names, key=lambda name: name in ("layer", "precision"))

        def change(trainer):
            if trainer.currBatch % 4 == 0 and pending:
                CHANGES[pending.pop(0)](trainer)

        trainer = trainerOf(tabular(), onBatchFinish=change)
        trainer.train(*table(rng, 128))
        return stateOf(trainer.module), trainer.cost.getMeanError()

    assert bothWays(program) >= 4


def test_accumulation_and_a_short_last_batch_are_replayed():
    def program(rng):
        trainer = trainerOf(tabular())
        history = trainer.fit(*table(rng, 45), 4, table(rng), accumulate=3)
        return stateOf(trainer.module), history["loss"], history["valLoss"], history["accuracy"]

    assert bothWays(program) > 30


def test_predictions_follow_the_weights_and_outlast_the_next_batch():
    def program(rng):
        net = chain(m.Conv2D(2, 4, 3), m.BatchNorm2D(4), m.Activation(m.relu), m.Flatten())
        calculator, x, outputs = Calculator(net, batchsize=2), normal(rng, 8, 2, 5, 5), []
        for array in (net[0].W, net[1].var, net[1].scale):
            outputs.append(calculator.calc(x))
            array += 1
        net.evalMode()
        return [array.get() for array in (*outputs, *[calculator._tracedOutputs(x[n : n + 2]) for n in range(4)])]

    assert bothWays(program) >= 6


@pytest.mark.parametrize("fault", ["label", "NaN"])
def test_a_bad_batch_leaves_a_replayed_net_as_it_was(fault, rng):
    trainer, (x, y), states = trainerOf(tabular()), table(rng, 8), []
    trainer.onBatchFinish = lambda _: states.append(stateOf(trainer.module))
    bad = (x, y + 3) if fault == "label" else (x * np.nan, y)

    with replaying() as runs, pytest.raises(CostError if fault == "label" else DivergenceError):
        trainer.fit([(x, y)] * 4 + [bad])

    assert len(runs) >= 2
    assert stateOf(trainer.module) == states[3]


def test_a_bad_index_is_refused_in_a_replayed_step(rng):
    trainer = trainerOf(chain(m.Embedder(5, 2, 3), m.Flatten(), m.Linear(6, 3)))
    x, y = rng.integers(5, size=(8, 2)), rng.integers(3, size=8)

    with pytest.raises(ModuleError, match=r"Embedder.*5"):
        trainer.train([(x, y)] * 4 + [(x * 0 + 5, y)])


def test_a_users_op_runs_at_every_step_unless_it_says_otherwise(rng):
    calls = []

    class Doubling(Op):
        def forward(self, x):
            calls.append(self)
            return AddAll()(x, x), None

        def backward(self, saved, dy, dx):
            dx.put(AddAll()(dy, dy))

    class Replayable(Doubling):
        replayable = True

    class OnHost(Doubling):
        replayable = True

        def forward(self, x):
            calls.append(self)
            return 2 * x.get(), None

    class Applying(m.Module):
        def forward(self, x):
            return self.op(x)

    for op, count in (Doubling(), 6), (Replayable(), 2), (OnHost(), 6):
        (layer := Applying()).op = op
        trainerOf(chain(m.Linear(5, 3), layer)).train(*table(rng))
        assert calls.count(op) == count


def test_memory_is_bounded_while_shapes_keep_changing(rng, monkeypatch):
    monkeypatch.setattr(replay, "MOST_BYTES", 1 << 20)
    trainer, held = trainerOf(chain(m.Conv1D(5, 8, 1), m.GlobalAvgPool(), m.Linear(8, 3))), []

    with replaying() as runs:
        for length in range(100, 300):
            trainer.train([(normal(rng, 8, 5, length), rng.integers(3, size=8))] * 3)
            held.append(sum(size for size, _ in trainer._replays._arena._segments.values()))

    assert len(runs) == 200
    assert max(held) <= SMALLEST_SEGMENT + (1 << 20)
    assert sum(last.replay is not None for last in trainer._replays._sightings.values()) <= replay.MOST_RECORDINGS


class Gated(Model):
    """Its sums and broadcasts run partly in NumPy, whose recorded calls must not keep their arrays' memory."""

    def __init__(self):
        super().__init__()
        self.layers, self.head = [m.Linear(64, 64) for _ in range(8)], m.Linear(64, 3)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
            x = x / (1 + (x * x).sum(1, keepdims=True))
        return self.head(x)


def test_a_large_step_is_replayed_in_memory_that_the_pool_can_call_back(rng, monkeypatch):
    monkeypatch.setattr(replay, "MOST_ALLOCATED", 1 << 20)
    batches, states = [(normal(rng, 1000, 64), rng.integers(3, size=1000))] * 4, []

    for isOn in False, True:
        puzzle.seed(0)
        trainer = trainerOf(Gated())
        with replaying(isOn) as runs, onThreads(1):  # Each thread adds its workspace to the arena.
            trainer.train(batches)
            arena, count = trainer._replays._arena, len(runs)
            sizes, arena = (arena.leasedBytes, arena.totalBytes), weakref.ref(arena)
            runs.clear()
            empty((1 << 20,)).fill(np.nan)
            isDropped = arena() is None
            trainer.train(batches)
        states.append([var.data.get() for var in trainer.module.getVarTable()])

    assert (count, isDropped, len(runs)) == (2, True, 2)
    assert sizes[0] < 1 << 20 < sizes[1] < 8 << 20
    for plain, replayed in zip(*states, strict=True):
        assert_array_equal(plain, replayed)


def test_large_steps_that_take_turns_give_up_recording(rng, monkeypatch):
    monkeypatch.setattr(replay, "MOST_ALLOCATED", 1 << 20)
    trainers, batch = [trainerOf(Gated()) for _ in range(2)], (normal(rng, 1000, 64), rng.integers(3, size=1000))

    with mock.patch.object(replay.Replay, "record", autospec=True, side_effect=replay.Replay.record) as record:
        for trainer in trainers * 16:
            trainer.train([batch])

    assert record.call_count <= 2 * (replay.MOST_WASTED + 1)  # The updates are recorded too.


def test_a_forward_may_return_another_of_the_values_that_it_keeps():
    class Heads(Container):
        task = 0

        def forward(self, x):
            self.outputs = [head(x) for head in self.modules.values()]
            return self.outputs[self.task]

    def program(rng):
        trainer = trainerOf(net := Heads().append(m.Linear(5, 3)).append(m.Linear(5, 3)))
        for net.task in (0, 1):
            trainer.train(*table(rng))
        return stateOf(net)

    assert bothWays(program) == 8


def test_threads_that_share_a_calculator_get_their_own_results(rng):
    calculator, batches = Calculator(chain(m.Linear(200, 200), m.Linear(200, 3))), normal(rng, 200, 64, 200)
    expected = list(map(calculator.calcFromHost, batches))

    with ThreadPoolExecutor(2) as pool:
        assert_array_equal(list(pool.map(calculator.calcFromHost, batches)), expected)


def test_a_copy_of_a_trainer_records_for_itself(rng):
    trainer, (x, y) = trainerOf(chain(m.Linear(5, 3))), table(rng)
    trainer.train(x, y)
    twin, before = copy.deepcopy(trainer), trainer.module[0].W.get()

    twin.train(x, y, random=False)
    assert_array_equal(trainer.module[0].W.get(), before)
    trainer.train(x, y, random=False)
    assert stateOf(twin.module) == stateOf(trainer.module)


class Subclass(Sequential):
    pass


def twoInputs():
    left, right = m.Linear(5, 6).node(), m.Linear(5, 6).node()
    node = m.Add().node(left, right)
    for layer in m.BatchNorm(6), m.Activation(m.relu), m.Dropout(0.2), m.Linear(6, 3):
        node = layer.node(node)
    return Graph([left, right], node)


@pytest.mark.parametrize(("build", "inputs"), [(tabular, 1), (lambda: tabular(Subclass()), 1), (twoInputs, 2)])
def test_a_small_step_makes_few_python_calls(build, inputs, rng):
    def callsIn(batches):
        (x, y), events = table(rng, 8 * batches), []
        sys.setprofile(lambda frame, event, argument: events.append(event))
        try:
            trainer.train(x if inputs == 1 else [x, x], y)
        finally:
            sys.setprofile(None)
        return events.count("call")

    trainer = trainerOf(build())
    callsIn(3)

    assert callsIn(3) - callsIn(2) < 250
