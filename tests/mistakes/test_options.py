"""An option that is assigned takes effect everywhere or is refused, and so is a misspelt one."""

import numpy as np
import pytest

import puzzle
from puzzle import modules as m
from puzzle.containers import Sequential
from puzzle.cost import MSE, SVM, CrossEntropy
from puzzle.errors import PuzzleError
from puzzle.handlers import Calculator
from puzzle.optimizers import SGD, Adam, ClipGradNorm, MomentumSGD, StepDecay, WeightDecay
from tests.helpers import assertClose, chain, flat, gain, normal, stateOf
from tests.mistakes.support import ONE, ZERO, toldOnce, trainerOf
from tests.modules.cases import CASES, IMAGES, LINES, STEPS, VECTORS, draw

# A class, its arguments, an attribute with its new value, the arguments that this amounts to, and the data's shape.
CHANGES = [
    (m.Dropout, {}, {"p": 0.1}, None, VECTORS),
    (m.MulAddConst, {}, {"a": 3}, None, VECTORS),
    (m.BatchNorm, {"size": 5}, {"epsilon": 0.5}, None, VECTORS),
    (m.Conv2D, {"inmaps": 4, "outmaps": 2, "size": 3}, {"stride": 2, "pad": (1, 0)}, None, IMAGES),
    (m.Conv1D, {"inmaps": 4, "outmaps": 2, "size": 3}, {"stride": (1, 2), "pad": 1}, {"stride": 2, "pad": 1}, LINES),
    (m.MaxPool1D, {}, {"size": 3}, None, LINES),
    (m.MaxPool2D, {}, {"withMask": True}, {"useMask": True}, IMAGES),
    (m.Activation, {"activation": "relu"}, {"activation": "leakyRelu"}, None, VECTORS),
    (m.Activation, {"activation": "elu"}, {"actArgs": (0.3,)}, {"args": (0.3,)}, VECTORS),
    (m.NoiseInjector, {}, {"type": "gaussian"}, {"noisetype": "gaussian"}, VECTORS),
    (m.Transpose, {}, {"axes": (0, 2, 1)}, None, LINES),
    (m.LCN, {}, {"N": 3}, None, IMAGES),
    (m.SubtractMean, {}, {"size": (3, 3)}, {"size": 3}, IMAGES),
    (m.RNN, {"insize": 3, "hsize": 2}, {"mode": "tanh", "getSequences": True}, None, STEPS),
    (m.MultiHeadAttention, {"size": 6, "heads": 2}, {"heads": 3, "causal": True}, None, (2, 3, 6)),
    (m.Linear, {"insize": 5, "outsize": 5}, {"transpose": True}, None, VECTORS),
    (m.Cast, {"intype": "float32", "outtype": "float32"}, {"intype": np.float64}, None, VECTORS),
]


def outputOf(net, x):
    puzzle.seed(1)
    return net(x).get()


@pytest.mark.parametrize(("cls", "arguments", "changes", "equal", "shape"), CHANGES, ids=lambda x: str(x)[:40])
def test_a_changed_option_is_run_saved_and_shown_as_if_it_had_been_given(cls, arguments, changes, equal, shape, rng):
    layer, expected, x = cls(**arguments), cls(**arguments | (equal or changes)), normal(rng, *shape)
    expected.load(layer.save())
    generator = np.random.get_state()[1].copy()
    for name, value in changes.items():
        setattr(layer, name, value)
    assert (np.random.get_state()[1] == generator).all()

    fresh = puzzle.checkpoint.build(layer.getBlueprint())
    fresh.load(layer.save())
    for net in (layer, puzzle.load(layer.save()), fresh):
        assertClose(outputOf(net, x), outputOf(expected, x))
    assert repr(layer) != repr(cls(**arguments))


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_every_attribute_can_be_given_its_own_value(case, rng):
    """As a program that copies settings from layer to layer does."""
    net, x = case.build(), draw(case.data, rng)
    puzzle.seed(1)
    expected = flat(net(x))
    for _, module in net._walk():
        for name in [name for name in (*vars(module), *module.vars, *module.attrs) if not name.startswith("_")]:
            setattr(module, name, getattr(module, name))

    for twin in (net, puzzle.load(net.save())):
        puzzle.seed(1)
        for ours, theirs in zip(flat(twin(x)), expected, strict=True):
            assertClose(ours, theirs)


@pytest.mark.parametrize(
    ("build", "name", "value", "message"),
    [
        (m.Dropout, "p", 1.5, "below 1"),
        (lambda: m.BatchNorm(2), "minFactor", 5, "from 0 to 1"),
        (lambda: m.GroupNorm(1, 2), "maps", 3, "does not fit its weights"),
        (lambda: m.RNN(2, 2), "mode", "lstm", "does not fit its weights"),
        (lambda: m.RNN(2, 2), "hsize", 3, "does not fit its weights"),
        (lambda: m.Embedder(3, 2, 2), "embsize", 3, "does not fit its weights"),
        (lambda: m.Pad1D(1), "mode", "reflekt", "one of constant, reflect"),
        (lambda: m.Activation("relu"), "activation", "ReLU", "one of"),
        (m.LCN, "size", (3, 3), "follows from its other options"),
        (m.Dropout, "rate", 0.1, "did you mean 'p'"),
        (lambda: m.BatchNorm(2), "eps", 0.1, "did you mean 'epsilon'"),
        (lambda: m.BatchNorm(2), "running_mean", np.ones(2), "did you mean 'mean'"),
        (lambda: m.Linear(2, 2), "weight", np.ones((2, 2)), "did you mean 'W'"),
        (lambda: m.Linear(2, 2), "requires_grad", False, "did you mean 'frozen'"),
        (lambda: m.Conv2D(1, 1, 1), "padding", 1, "did you mean 'pad'"),
        (m.MaxPool2D, "use_mask", True, "did you mean '(use|with)Mask'"),
        (lambda: m.Linear(1, 1), "bias", [3.0], "did you mean 'b'"),
        (lambda: m.Conv2D(1, 1, 1), "padding", "same", "did you mean 'pad'"),
        (Sequential, "training", False, "did you mean 'train'"),
    ],
)
def test_a_refused_option_leaves_the_layer_as_it_was(build, name, value, message):
    layer = build()
    before = stateOf(layer), layer.getBlueprint(), dict(vars(layer))
    with pytest.raises(puzzle.errors.ModuleError, match=message):
        setattr(layer, name, value)

    assert (stateOf(layer), layer.getBlueprint(), dict(vars(layer))) == before


def test_two_options_may_be_changed_one_after_the_other(caplog):
    pool = m.AvgPool2D()
    pool.pad = (2, 2)
    assert toldOnce(caplog, "pad must be less than size", "other option")
    pool.size = 5

    assert puzzle.load(pool.save())(np.ones((1, 1, 3, 3))).shape == (1, 1, 2, 2)


def test_changes_that_need_another_to_follow_are_told(caplog):
    m.Conv2D(4, 4, 3).groups = 2
    assert toldOnce(caplog, "groups=2 does not fit")

    chain(gain(1))[0].name = "head"
    assert toldOnce(caplog, "keeps the name")

    net = Block()
    net.last = net[1]
    net.last = m.Identity()
    assert toldOnce(caplog, "modules['1']")


def test_a_handler_follows_a_changed_option(rng):
    net, x = chain(m.Conv2D(4, 2, 3), m.BatchNorm2D(2), m.Activation("relu"), m.MaxPool2D()), normal(rng, *IMAGES)
    calculator = Calculator(net)
    calculator.calcFromHost(x)
    net[0].pad, net[1].epsilon, net[2].activation = 1, 0.5, "tanh"

    assertClose(calculator.calcFromHost(x), net(x).get())


class Block(Sequential):
    def __init__(self, factor=2, name=None):
        super().__init__(name)
        self.factor = factor
        self.extend([m.MulAddConst(), Shift()])
        self[0].b = 1

    def updateData(self, data):
        super().updateData(data * self.factor)


class Shift(m.MulAddConst):
    def __init__(self):
        super().__init__(b=10)


def test_options_inside_classes_of_the_users_own_are_saved():
    net = Block()
    net.factor, net[0].a, net[1].b = 3, 5, 20

    assert float(net(ONE)) == float(puzzle.load(net.save())(ONE)) == 3 * 5 + 1 + 20


def test_an_option_of_the_users_that_no_file_can_hold_is_told(caplog):
    net = Block()
    net.factor = {2}
    net.save()

    assert toldOnce(caplog, "factor")


@pytest.mark.parametrize(
    ("build", "name", "meant"),
    [
        *((SGD, name, "learnRate") for name in ("lr", "learning_rate", "learnrate", "learningRate", "lernRate")),
        (MomentumSGD, "momentum", "momRate"),
        (Adam, "lr", "learnRate"),
        (Adam, "betas", "beta1"),
        (Adam, "scheduler", "schedule"),
        (Adam, "beta_1", "beta1"),
        (lambda: gain(1).getVar("W"), "lr", "learnRate"),
        (lambda: gain(1).getVar("W"), "trainable", "frozen"),
        (lambda: trainerOf(gain(1)), "batch_size", "batchsize"),
        (lambda: trainerOf(gain(1)), "batchSize", "batchsize"),
        (lambda: ClipGradNorm(1), "max_norm", "maxNorm"),
        (lambda: StepDecay(1), "gamma", "factor"),
    ],
)
def test_a_misspelt_setting_is_refused(build, name, meant):
    owner = build()
    with pytest.raises(PuzzleError, match=f"no setting '{name}'.*did you mean '{meant}'"):
        setattr(owner, name, 0.5)

    assert not hasattr(owner, name)


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (SGD, "weightDecay"),
        (lambda: gain(1), "learnRate"),
        (lambda: gain(1), "outsize"),
        (lambda: trainerOf(gain(1)), "mixedPrecision"),
        (lambda: trainerOf(gain(1)), "learnRate"),
        (MSE, "weight"),
    ],
)
def test_a_number_that_nothing_reads_is_kept_and_told(build, name, caplog):
    owner = build()
    setattr(owner, name, 1), setattr(owner, name, 2)

    assert getattr(owner, name) == 2
    assert toldOnce(caplog, f"no setting '{name}'")


def test_notes_of_the_programs_own_are_no_mistake():
    trainer = trainerOf(net := chain(gain(1)))
    trainer.costs, trainer.best, net.epoch, net.names, net.first = [], 0.5, 3, ["a"], net[0]
    trainer.cost.errors, net[0].tag, trainer.optimizer._start = [], "head", 0.1
    trainer.train(ONE, ZERO)

    assert float(net.first.W) == pytest.approx(0.9)


def test_a_subclass_may_have_any_setting_and_a_slip_on_it_is_told(caplog):
    class Mine(SGD):
        def __init__(self):
            super().__init__()
            self.lr = 0.1

    optimizer = Mine()
    optimizer.lr = 0.2
    assert not caplog.messages
    optimizer.learning_rate = 0.2

    assert toldOnce(caplog, "'learnRate'")


def test_the_settings_of_costs_and_hooks_are_checked_as_their_constructors_do():
    cost, svm, hook = CrossEntropy(), SVM(), WeightDecay(0.1)
    cost.weights = [1, 3]
    for owner, name, value in [(svm, "mode", "L2"), (hook, "rate", -1), (cost, "weights", [1, -1])]:
        with pytest.raises(PuzzleError, match=name):
            setattr(owner, name, value)

    assert (svm.mode, hook.rate) == ("l1", 0.1)
    assert cost(np.zeros((1, 2)), [1])[0] == pytest.approx(3 * np.log(2))
