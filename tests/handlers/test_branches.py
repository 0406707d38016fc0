"""Fusion across forks and joins, and through batch norm."""

import dataclasses
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import puzzle
from puzzle import modules as m
from puzzle.containers import Container, Graph
from puzzle.core import settings
from puzzle.cost import MSE, CrossEntropy
from puzzle.handlers import Calculator
from puzzle.kernels import ConvAlgo
from puzzle.modules import ModuleError
from puzzle.optimizers import Adam, MomentumSGD
from tests.handlers.test_fusion import Hook
from tests.handlers.test_handlers import trainerOf
from tests.helpers import assertClose, chain, generators, normal, side, stateOf

MAPS = 18
LAYERS = {
    "conv": lambda: m.Conv2D(MAPS, MAPS, 3, pad=1),
    "pointwise": lambda: m.Conv2D(MAPS, MAPS, 1, useBias=False),
    "depthwise": lambda: m.Conv2D(MAPS, MAPS, 3, pad=1, groups=MAPS),
    "norm": lambda: m.BatchNorm2D(MAPS, sscale=1),
    "frozen norm": lambda: m.BatchNorm2D(MAPS, sscale=1).freeze(),
    "bare norm": lambda: m.BatchNorm2D(MAPS, affine=False),
    "relu": lambda: m.Activation(m.relu),
    "leaky": lambda: m.Activation(m.leakyRelu, args=(0.2,)),
    "clip": lambda: m.Activation(m.clip, args=(-0.3, 0.8)),
    "in place": lambda: chain(m.MulAddConst(1.5, 0.1, inplace=True), m.Activation(m.relu, inplace=True)),
    "pool": lambda: m.MaxPool2D(3, 1, 1),
    "dropout": lambda: m.Dropout(0.2),
    "identity": m.Identity,
    "user's": Hook,
}
names = st.sampled_from([*LAYERS, "norm", "norm", "relu", "conv"])
recipes = st.recursive(
    st.lists(names, max_size=3),
    lambda inner: st.lists(
        names
        | st.tuples(st.booleans(), st.sampled_from([m.Add, m.Add, m.Mul]), st.lists(inner, min_size=1, max_size=3)),
        min_size=1,
        max_size=4,
    ),
    max_leaves=4,
)


def build(recipe):
    """A list is a chain. A tuple is a fork, as a Graph or not, and the module that joins its branches."""
    if isinstance(recipe, str):
        return LAYERS[recipe]()
    if isinstance(recipe, list):
        return chain(*map(build, recipe)) if recipe else m.Identity()
    asGraph, join, branches = recipe
    if not asGraph or len(branches) == 1:
        return chain(m.Replicate(len(branches)), side(*map(build, branches)), join())
    start = m.Identity().node()
    return Graph(start, join().node(*(build(branch).node(start) for branch in branches)), unsafe=True)


def residual(*body):
    return chain(m.Replicate(2), side(chain(*body), m.Identity()), m.Add(), m.Activation(m.relu))


def kindsOf(net, forBackward=True):
    rows = puzzle.profile(net, (2, MAPS, 4, 4), train=forBackward, rounds=1).layers
    return [row.kind.replace("relu", "Activation") for row in rows]


def valuesOf(net):
    statistics = [array for _, module in net._walk() for array in module.attrs.values()]
    return np.concatenate([np.ravel(x) for x in [*(var.data for var in net.getVarTable()), *statistics]])


@mock.patch.object(settings, "disableModuleCompatChecks", True)  # Pins must make any order safe.
@given(recipes, recipes, st.sampled_from([(np.float32, 2e-3), (np.float64, 1e-9)]), generators)
def test_fusion_changes_no_result_of_a_net_with_branches(first, second, precision, rng):
    x, target = normal(rng, 5, MAPS, 4, 5), normal(rng, 5, 2)

    def run(fuse):
        puzzle.seed(0)
        net = chain(build(first), residual(build(second), LAYERS["norm"]()), m.Flatten(), m.Linear(20 * MAPS, 2))
        net.calcMode(precision[0])
        trainerOf(net, MSE(), MomentumSGD(1e-4), batchsize=3, fuse=fuse).train(x, target)
        gradients = np.concatenate([np.ravel(var.grad) for var in net.getVarTable()])
        return Calculator(net, fuse=fuse).calc(x), gradients, valuesOf(net)

    for fused, plain in zip(run(True), run(False), strict=True):
        assertClose(fused, plain, precision[1])


def everyKindOfStage():
    return chain(
        *(m.Conv2D(3, MAPS, 5, pad=2), m.Activation(m.relu), m.MaxPool2D()),
        *(m.Conv2D(MAPS, MAPS, 5, pad=2), m.MaxPool2D(), m.Activation(m.relu)),
        residual(
            *(LAYERS[name]() for name in ("conv", "norm", "relu", "depthwise", "norm", "clip", "pointwise", "norm"))
        ),
        residual(LAYERS["conv"]()),
        *(m.Flatten(), m.Linear(16 * MAPS, 20), m.Activation(m.relu), m.Linear(20, 4)),
    )


@pytest.mark.parametrize("optimizer", [lambda: MomentumSGD(1e-3), lambda: Adam(1e-4, epsilon=1e-4)])
def test_fused_and_unfused_training_agree_over_20_steps(optimizer, rng):
    """In about one run of twenty, rounding flips a ReLU and the two drift apart. So the median of three runs counts."""

    def run(x, labels, fuse):
        puzzle.seed(0)
        net, losses = everyKindOfStage(), []
        start, trainer = valuesOf(net), trainerOf(net, CrossEntropy(), optimizer(), batchsize=8, fuse=fuse)
        trainer.onBatchFinish = lambda trainer: losses.append(trainer.cost.getError())
        trainer.train(x, labels)
        return np.array(losses), valuesOf(net) - start

    batches = [(normal(rng, 160, 3, 16, 16), rng.integers(4, size=160)) for _ in range(3)]
    pairs = [(run(*batch, fuse=True), run(*batch, fuse=False)) for batch in batches]
    pairs.sort(key=lambda pair: np.abs(pair[0][1] - pair[1][1]).max())
    (fusedLosses, fusedMoves), (losses, moves) = pairs[1]

    assert len(losses) == 20
    assertClose(fusedLosses, losses, 1e-4)
    assertClose(fusedMoves, moves, 1e-4)


@pytest.mark.cpuOnly
def test_a_residual_block_fuses_alike_however_it_is_wired():
    def layers():
        return [LAYERS[name]() for name in ("conv", "norm", "relu", "conv", "norm")]

    start = end = m.Identity().node()
    for layer in layers():
        end = layer.node(end)
    graph = Graph(start, m.Activation(m.relu).node(m.Add().node(start, end)))

    for net in (graph, residual(*layers())):
        assert kindsOf(net) == ["Conv2D", "BatchNorm2D+Activation", "Conv2D", "BatchNorm2D+Add+Activation"]
        net.evalMode()
        assert kindsOf(net, False) == ["Conv2D+BatchNorm2D+Activation", "Conv2D+BatchNorm2D+Add+Activation"]


def test_a_failure_in_a_fused_join_names_its_place_and_changes_nothing(rng):
    net = chain(residual(m.Conv2D(2, 2, 3), m.BatchNorm2D(2)), name="outer")
    before, x = stateOf(net), normal(rng, 2, 2, 5, 5)

    with pytest.raises(ModuleError, match=r"outer\), child 0: .* child 2: Module Add .* arrays of one shape"):
        trainerOf(net, MSE()).train(x, x)
    assert stateOf(net) == before
    with pytest.raises(ModuleError, match=r"outer\), child 0: .* child 2: Module Add .* arrays of one shape"):
        Calculator(net).calc(x)


EDITS = {
    "filters": lambda net: net[0].W.set(net[0].W.get()[::-1]),
    "a view": lambda net: net[0].W[0].fill(1),
    "bias": lambda net: net[0].b.fill(1),
    "variable": lambda net: net[0].setVar("W", puzzle.Variable(-net[0].W)),
    "mean": lambda net: net[1].mean.fill(1),
    "variance": lambda net: net[1].var.fill(9),
    "scale": lambda net: net[1].scale.fill(3),
    "shift": lambda net: net[1].bias.fill(3),
    "epsilon": lambda net: setattr(net[1], "epsilon", 1.0),
    "algorithm": lambda net: setattr(net[0], "fwdAlgo", ConvAlgo.implicitGemm) or net[1].bias.fill(3),
    "padding": lambda net: setattr(net[0], "dilation", (2, 2)) or setattr(net[0], "pad", (2, 2)),
    "activation": lambda net: setattr(net[2], "activation", m.tanh),
    "a method": lambda net: setattr(net[2], "updateData", lambda data: setattr(net[2], "data", data)),
    "order": lambda net: net.insert(net.pop(), 1),
    "a checkpoint": lambda net: net.load(chain(LAYERS["conv"](), LAYERS["norm"](), LAYERS["relu"]()).save()),
    "training": lambda net: trainerOf(net, MSE()).train(*np.random.normal(size=(2, 3, MAPS, 8, 8))),
}


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("edit", EDITS)
def test_what_evaluation_keeps_follows_every_edit(edit, fuse, rng):
    net, x = chain(LAYERS["conv"](), LAYERS["norm"](), LAYERS["relu"]()), normal(rng, 4, MAPS, 8, 8)
    calculator = Calculator(net, fuse=fuse)
    before = calculator.calcFromHost(x)
    EDITS[edit](net)
    after = calculator.calcFromHost(x)

    with puzzle.kernels.portableKernels():
        assertClose(after, net(x), 1e-4)
    assert not np.allclose(after, before)


@pytest.mark.cpuOnly
def test_weights_that_another_library_shares_are_never_cached(rng):
    net, x = chain(LAYERS["conv"]()), normal(rng, 4, MAPS, 8, 8)
    outside, calculator = np.from_dlpack(net[0].W), Calculator(net)
    before = calculator.calcFromHost(x)
    outside *= 2

    assertClose(calculator.calcFromHost(x), 2 * before)


@pytest.mark.cpuOnly
def test_evaluation_transforms_weights_once_and_training_frees_them(rng):
    net, x = chain(LAYERS["conv"](), LAYERS["norm"]()), normal(rng, 4, MAPS, 8, 8)
    Calculator(net).calc(x)
    first = dict(net[0]._cache._entries)
    Calculator(net).calc(x)

    assert sorted(first) == ["folded", "packed"]
    assert all(net[0]._cache._entries[name][1] is value for name, (_, value) in first.items())
    net.trainMode()
    assert not net[0]._cache._entries


def test_a_container_of_the_user_may_have_any_attribute_named_graph(rng):
    class Wrapper(Container):
        def __init__(self):
            super().__init__()
            start = m.Identity().node()
            self.graph = Graph(start, m.MulAddConst(2, 1).node(start))
            self.append(self.graph)

        def updateData(self, data):
            self.data = self.graph(data)

    x = normal(rng, 2, 3)
    assertClose(Calculator(chain(Wrapper())).calc(x), 2 * x + 1)


def test_a_kept_schedule_tells_apart_modules_that_compare_equal():
    @dataclasses.dataclass
    class Affine(m.Module):
        gain: float = dataclasses.field(compare=False)

        def __post_init__(self):
            super().__init__()

        def updateData(self, data):
            self.data = self.gain * data + 1

    net, x = chain(m.MulAddConst(2, 1), Affine(3)), np.ones((1, 1), np.float32)
    calculator = Calculator(net)
    assert calculator.calcFromHost(x) == 10
    net.pop()
    net.append(Affine(5))
    assert calculator.calcFromHost(x) == 16


def test_a_kept_schedule_follows_arguments_that_are_edited_in_place():
    net, x = chain(m.BatchNorm(1, epsilon=0, sscale=0), m.Activation(m.leakyRelu)), np.float32([[-4]])
    calculator, net[1].actArgs = Calculator(net), [0.25]
    assert calculator.calcFromHost(x) == -1
    net[1].actArgs[0] = 0.5
    assert calculator.calcFromHost(x) == -2


@pytest.mark.parametrize(
    ("kind", "args"), [(m.relu, []), (m.leakyRelu, [0]), (m.leakyRelu, [0.1]), (m.clip, [-1, 1]), (m.clip, [0, np.inf])]
)
def test_fusion_with_batch_norm_changes_no_infinity_or_nan(kind, args):
    net = chain(m.BatchNorm(1, sscale=0), m.Activation(kind, args=args))
    x = np.float32([[-np.inf], [np.inf], [np.nan], [0]])

    np.testing.assert_array_equal(Calculator(net).calcFromHost(x), Calculator(net, fuse=False).calcFromHost(x))


@pytest.mark.parametrize("follower", [m.Identity, m.MaxPool2D])
def test_fused_modules_remember_the_shape_of_their_input(follower, rng):
    net = chain(residual(m.Conv2D(3, 3, 3, pad=1), m.BatchNorm2D(3)), m.Conv2D(3, 3, 1), follower())
    shape, calculator = (2, 3, 5, 5), Calculator(net)
    for _ in range(2):
        calculator.calc(normal(rng, *shape))
        assert net.gradShapeFrom(net.dataShapeFrom(shape)) == shape
        net(normal(rng, 2, 3, 8, 8))


@pytest.mark.cpuOnly
def test_reading_a_module_that_waits_for_its_join_names_the_way_out(rng):
    norm, x = m.BatchNorm2D(2), normal(rng, 2, 2, 3, 3)
    net = chain(m.Replicate(2), side(norm, Hook(lambda _: norm.data.get())), m.Add())

    with pytest.raises(ModuleError, match=r"`data` was fused away .* fuse=False"):
        trainerOf(net, MSE()).train(x, x)
    trainerOf(net, MSE(), fuse=False).train(x, x)
