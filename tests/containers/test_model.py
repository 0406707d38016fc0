"""A Model goes wherever a net can."""

import copy
import pickle
import re
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import puzzle
import puzzle.autodiff.numpy as anp
from puzzle import Variable
from puzzle import modules as m
from puzzle.containers import ContainerError, Graph, Model, Parallel, Sequential
from puzzle.cost import MSE, Multi
from puzzle.modules import Linear, ModuleError, conv
from puzzle.modules.tracing import dryRun
from tests.helpers import flat, normal
from tests.mistakes.support import ONE, column, stepByHand, toldOnce, trainerOf, weighing
from tests.plan.support import Scale


class Ranker(Model):
    def __init__(self, head=None, depth=2):
        super().__init__()
        self.blocks = [Linear(4, 4) for _ in range(depth)]
        self.parts = {"norm": m.BatchNorm(4), "ends": (m.Activation(m.relu), head or Linear(4, 2))}
        self.first = self.blocks[0]
        self.setVar("gain", Variable(np.full(4, 0.5, np.float32)))

    def forward(self, a, b):
        for block in self.blocks:
            a, b = anp.tanh(block(a)), anp.tanh(block(b))
        relu, head = self.parts["ends"]
        return head(relu(self.parts["norm"](a * self.gain) + b[:, ::-1]))


class Running(Model):
    """Its `forward` is a function of itself and its inputs."""

    def __init__(self, function=None, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *inputs):
        return self.function(self, *inputs)


class InOrder(Model):
    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


@pytest.fixture
def batch(rng):
    return [normal(rng, 6, 4), normal(rng, 6, 4)], normal(rng, 6, 2)


def weightsOf(net):
    return np.concatenate([var.data.get().ravel() for var in net.getVarTable()])


def test_children_are_found_by_their_paths_and_once():
    net = Ranker()
    assert list(net.modules) == ["blocks.0", "blocks.1", "parts.norm", "parts.ends.0", "parts.ends.1"]
    assert net.getVarTable()[net.getVar("blocks.0.W")] == ["blocks.0.W"]
    assert net["blocks.0"] is net.first
    assert net.numOfParams() == 2 * 20 + 8 + 10 + 4
    assert repr(net).splitlines()[:2] == ["Ranker()", "  blocks.0: Linear(4, 4)"]


@pytest.mark.parametrize(
    ("edit", "paths"),
    [
        (lambda net: net.empty.append(Linear(1, 1)), ["pair.0", "pair.1", "empty.0"]),
        (lambda net: net.table["a"].append([Linear(1, 1)]), ["pair.0", "pair.1", "table.a.1.0"]),
        (lambda net: net.table.update({7: Linear(1, 1)}), ["pair.0", "pair.1", "table.7"]),
        (lambda net: net.empty.append(net.pair.pop()), ["pair.0", "empty.0"]),
        (lambda net: net.pair.__setitem__(0, np.zeros(3)), ["pair.1"]),
        (lambda net: setattr(net, "_layers", Linear(1, 1)), ["pair.0", "pair.1", "_layers"]),
        (lambda net: setattr(net, "pair", None), []),
        (lambda net: delattr(net, "pair"), []),
    ],
)
def test_later_edits_are_followed_also_in_a_copy(edit, paths):
    net = Running(pair=[Linear(1, 1), Linear(1, 1)], empty=[], table={"a": [np.ones(2)]})
    for each in (copy.deepcopy(net), net):
        assert list(each.modules) == ["pair.0", "pair.1"]
        edit(each)
        assert [layer.name for layer in each.modules.values()] == list(each.modules) == paths


def test_a_layer_that_is_added_in_mid_run_is_trained(rng):
    net, x = InOrder([Linear(2, 2)]), normal(rng, 4, 2)
    trainer = trainerOf(net)
    for _ in range(3):
        trainer.train(x, x)
    net.layers.append(Linear(2, 2))
    trainer.optimizer.setupOn(net)
    twin = Sequential(copy.deepcopy(net.layers))
    trainer.train(x, x)
    stepByHand(twin, x, x)
    assert_allclose(weightsOf(net), weightsOf(twin), atol=1e-6)


def test_inputs_are_spread_and_a_tuple_comes_back_as_a_list():
    class Pair(Model):
        def forward(self, a, b=3.0):
            return a * b, a + b

    net = Pair()
    for outputs in (net([column(2), column(3)]), net(column(2), column(3)), net(column(2)), net(column(2), None)):
        assert [y.get().item() for y in outputs] == [6, 5]
    net([column(2), column(5)])
    net.backward([ONE, 10 * ONE])
    assert [x.get().item() for x in net.grad] == [15, 12]
    trainerOf(Sequential([weighing(1), net]), cost=Multi().append(MSE()).append(MSE())).train(ONE, [ONE, ONE])


def test_a_forward_of_one_argument_gets_a_list_whole():
    assert InOrder([m.Add()])([column(2), column(3)]).get().item() == 5


def nested():
    left, right = InOrder([Sequential([Linear(4, 4), InOrder([m.Activation(m.tanh)])])]).node(), Linear(4, 4).node()
    return Sequential(
        [Parallel([InOrder([Linear(4, 4)]), m.Identity()]), Graph([left, right], Ranker().node(left, right))]
    )


@pytest.mark.parametrize("options", [{}, {"fuse": False}, {"mixedPrecision": True}])
@pytest.mark.parametrize("build", [Ranker, nested])
def test_a_trainer_takes_the_steps_that_are_taken_by_hand(build, options, batch):
    twin = copy.deepcopy(net := build())
    trainer, before = trainerOf(net, **options), weightsOf(net)
    for _ in range(5):
        trainer.train(*batch, random=False)
        stepByHand(twin, *batch)
    assert_allclose(weightsOf(net), weightsOf(twin), atol=5e-3 if "mixedPrecision" in options else 1e-5)
    assert np.abs(weightsOf(net) - before).max() > 0.02


def test_frozen_layers_stay_and_modes_reach_all(batch):
    net = Ranker()
    frozen, other = net.first.freeze().W.get(), net.blocks[1].W.get()
    trainerOf(net).train(*batch)
    assert_array_equal(net.first.W.get(), frozen)
    assert not np.array_equal(net.blocks[1].W.get(), other)
    net.train = False
    assert not net.parts["norm"].train


def test_integers_stay_indices():
    words = m.Embedder(5, None, 2)
    net = Running(lambda self, x: self.words(x[:, 1:]).sum(axis=1) * (x[:, :1] > 0), words=words)
    x, rows = np.array([[1, 2, 3], [0, 4, 4]]), words.W.get()
    assert_allclose(net(x).get(), [rows[2] + rows[3], [0, 0]], atol=1e-6)
    assert net.summary(x.shape).outputShape == (2, 2)
    trainerOf(net).train(x, np.ones((2, 2)))
    assert (words.W.get() != rows).any(axis=1).tolist() == [False, False, True, True, False]


@pytest.mark.cpuOnly
def test_a_replayed_step_makes_one_more_call_for_a_layer_than_a_sequential(rng):
    def callsOf(kind, count):
        trainer, events = trainerOf(kind([Linear(4, 4) for _ in range(count)]), batchsize=2), []
        trainer.train(x := normal(rng, 8, 4), x)
        for size, sign in ((8, 1), (6, -1)):
            sys.setprofile(lambda frame, event, argument, sign=sign: events.append(sign * (event == "call")))
            try:
                trainer.train(x[:size], x[:size])
            finally:
                sys.setprofile(None)
        return sum(events)

    assert callsOf(InOrder, 2) <= callsOf(Sequential, 2) + 20
    assert callsOf(InOrder, 12) - callsOf(InOrder, 2) <= callsOf(Sequential, 12) - callsOf(Sequential, 2) + 10


def test_the_gradient_check_passes_or_names_the_faulty_layer(batch):
    net = Ranker()
    assert puzzle.gradientCheck(net, *batch, MSE())
    net.blocks.append(faulty := Scale(fault=1.1))
    report = puzzle.gradientCheck(net, *batch, MSE())
    assert report.culprit is faulty
    assert "blocks.2 (Scale)" in str(report)


def test_summary_and_profile_count_each_call_of_a_layer(batch):
    net, shape = Ranker(), [(6, 4), (6, 4)]
    operations = {row.name: row.operations for row in net.summary(shape).layers if row.operations != 0}
    assert operations == {"blocks.0": 2 * 192, "blocks.1": 2 * 192, "parts.ends.1": 96}
    assert sum(row.forwardOperations for row in puzzle.profile(net, batch[0], rounds=1).layers) == 4 * 192 + 96
    assert Running(lambda self, x: x @ x.T).summary((3, 5)).operations == 2 * 3 * 3 * 5
    assert [row.name for row in InOrder([InOrder([Linear(1, 1)])]).summary((1, 1)).layers] == ["layers.0.layers.0"]


def test_a_summary_runs_a_forward_that_reads_values_and_places_a_wrong_shape():
    net = Running(lambda self, x: self.up(x) if x.sum() > 0 else self.down(x), up=Linear(2, 3), down=Linear(2, 4))
    assert [(row.shape, row.operations) for row in net.summary((5, 2)).layers] == [
        ((5, 4), None),
        (None, 0),
        ((5, 4), 80),
    ]
    assert Sequential([net, Linear(4, 1)]).dataShapeFrom((5, 2)) == (5, 1)
    with pytest.raises(ModuleError, match=r"at layers\.1, .*got \(5, 3\)"):
        InOrder([Linear(2, 3), Linear(2, 3)]).summary((5, 2))


def test_a_drawing_follows_the_forward():
    pytest.importorskip("graphviz")
    net = Running(lambda self, a, b: (self.tower(a) * self.tower(b) + self.shift, b), tower=InOrder([Linear(2, 3)]))
    net.shift = Variable(np.zeros(3, np.float32))
    source = puzzle.visual.drawNet(net, shape=[(5, 2), (5, 2)]).source
    boxes = dict(re.findall(r'(n\d+) \[label="?([\w. ]+?)(?:\\n|"| fill)', source))
    assert sorted((boxes[a], boxes[b]) for a, b in re.findall(r"(n\d+) -> (n\d+)", source)) == [
        ("add", "output 0"),
        *[("input 0", "layers.0"), ("input 1", "layers.0"), ("input 1", "output 1")],
        *[("layers.0", "multiply")] * 2,
        *[("multiply", "add"), ("shift", "add")],
    ]
    assert "Running of 1 layers" in puzzle.visual.drawNet(net).source


def convolutions():
    return [m.Conv2D(2, 4, 3), m.MaxPool2D(), m.Activation(m.relu), m.Conv2D(4, 4, 3), m.BatchNorm2D(4)]


def test_layers_are_tuned_as_in_a_sequential(monkeypatch):
    problems = []
    monkeypatch.setattr(conv, "tuneConvolution", lambda *args, **kwargs: (problems.append(args), None))
    for net in (Sequential(convolutions()), InOrder(convolutions()), Sequential([InOrder([InOrder(convolutions())])])):
        net.optimizeForShape((3, 2, 10, 10), 1000)
    assert len(problems) == 6
    assert problems[:2] == problems[2:4] == problems[4:]


def test_a_plus_is_fused_as_add_is_unless_it_broadcasts():
    def opsOf(net, *shapes):
        return [step.op for step in dryRun(net, list(shapes))[1].plan()]

    norm, relu = m.BatchNorm(4), m.Activation(m.relu)
    net = Running(lambda self, a, b: self.relu(self.norm(a) + b), norm=norm, relu=relu)
    assert opsOf(net, (3, 4), (3, 4)) == opsOf(
        Sequential([Parallel([norm, m.Identity()]), m.Add(), relu]), (3, 4), (3, 4)
    )
    assert len(opsOf(net, (3, 4), (1, 4))) == 3


def withEdits():
    net = Ranker(Linear(4, 2, name="given"))
    net.blocks.insert(1, Sequential([Linear(4, 4), m.Dropout(0.1)]))
    net.parts["ends"] = m.Activation(m.tanh), Linear(4, 3)
    return net


class Cloning(Ranker):
    def __init__(self, layer, pretrained):
        super().__init__()
        self.blocks += [copy.deepcopy(layer), pretrained[:1]]


class Sharing(Model):
    def __init__(self, tower):
        super().__init__()
        self.left, self.right = InOrder([tower]), Sequential([Linear(4, 4), tower])

    def forward(self, a, b):
        return self.left(a) * self.right(b)[:, :1]


BUILDS = {
    "plain": Ranker,
    "nested": nested,
    "given a layer": lambda: Ranker(InOrder([Linear(4, 5), Linear(5, 2)]), depth=1),
    "edited": withEdits,
    "given templates": lambda: Cloning(InOrder([Linear(4, 4)]), Sequential([Linear(4, 4), Linear(4, 9)])),
    "shared by its parts": lambda: Sharing(Linear(4, 2)),
}
DUPLICATES = {
    "checkpoint": lambda net: puzzle.load(puzzle.load(net.save()).save()),
    "pickle": lambda net: pickle.loads(pickle.dumps(net)),
    "deepcopy": copy.deepcopy,
}


@pytest.mark.parametrize("duplicate", DUPLICATES)
@pytest.mark.parametrize("build", BUILDS)
def test_a_copy_of_a_net_that_has_run_is_its_equal(build, duplicate, batch):
    net = BUILDS[build]()
    net.backward(net(batch[0]))
    twin = DUPLICATES[duplicate](net)
    assert list(twin.getVarTable().values()) == list(net.getVarTable().values())
    assert twin.getVarTable().keys().isdisjoint(net.getVarTable())
    assert_array_equal(twin.predict(batch[0]), net.predict(batch[0]))


def test_a_shallow_copy_has_lists_of_its_own():
    twin = copy.copy(net := InOrder([Linear(1, 1)]))
    twin.layers.append(Linear(1, 1))
    assert (len(net.modules), len(twin.modules)) == (1, 2)
    assert twin.layers[0] is net.layers[0]


class Remembering(InOrder):
    last = 0.0

    def forward(self, x):
        self.last = super().forward(x) + self.last
        return self.last


def test_a_value_that_is_kept_serves_later_steps_and_can_be_pickled():
    trainer = trainerOf(net := Remembering([weighing(2)]), rate=1e-9)
    for _ in range(5):
        trainer.train(ONE, ONE)
    assert pickle.loads(pickle.dumps(net))(ONE).get().item() == pytest.approx(12)


def test_onnx_runtime_agrees():
    from tests.onnx.runtime import assertExports

    for build in (nested, BUILDS["shared by its parts"]):
        assertExports(build(), [(None, 4), (None, 4)])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda net: net(ONE), r"inputs of its forward, \[a, b\], got one array"),
        (lambda net: net([ONE] * 3), "got a list of 3"),
        (lambda net: setattr(net, "reset", Linear(1, 1)), "'reset' is taken"),
        (lambda net: setattr(net, "modules", [Linear(1, 1)]), "'modules' is taken"),
        (lambda net: setattr(net, "_parts", [Linear(1, 1)]), "'_parts' is taken"),
        (lambda net: setattr(net, "gain", Linear(1, 1)), "'gain' is taken"),
        (lambda net: setattr(net, "first", [Sequential([net])]), "cannot contain itself"),
        (lambda net: setattr(net, "more", {1: Linear(1, 1), "1": Linear(1, 1)}), "two of its layers have the path"),
        (lambda net: net.append(Linear(1, 1)), "its children are its attributes"),
        (lambda net: net.removeModule(net.first), r"take blocks\.0 out"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(mistake, message, batch):
    net = Ranker()
    children, expected = dict(net.modules), flat(net(batch[0]))
    with pytest.raises(ContainerError, match=message):
        mistake(net)
    assert net.modules == children
    assert net.first is net.blocks[0]
    assert_array_equal(flat(net(batch[0])), expected)


@pytest.mark.parametrize("value", [Linear(1, 1), 3])
def test_a_forgotten_base_constructor_is_named(value):
    class Hasty(Model):
        def __init__(self):
            self.part = value

    with pytest.raises(ContainerError, match=r"must call super\(\).__init__\(\)"):
        Hasty()


def test_a_failed_pass_says_where_and_moves_no_statistic(rng):
    net = Sequential([InOrder([InOrder([norm := m.BatchNorm(2), Linear(3, 3)])])])
    with pytest.raises(ModuleError, match=r"InOrder \(name: layers\.0\).*Linear \(name: layers\.1\)"):
        net(normal(rng, 4, 2))
    assert not norm.mean.get().any()
    assert norm.numOfProps == 0


def test_a_layer_that_is_called_but_not_held_is_told_of(caplog):
    trainer = trainerOf(Running(lambda self, x: self.own(Linear(1, 1)(x)), own=Linear(1, 1)))
    for _ in range(2):
        trainer.train(ONE, ONE)
    assert toldOnce(caplog, "calls Module Linear", "neither trained nor saved")


TAKING_INTEGERS = {
    "a layer": lambda: InOrder([Linear(6, 2)]),
    "after reshaping": lambda: Running(
        lambda self, x: self.head(x.reshape(-1, 2, 3).reshape(-1, 6)), head=Linear(6, 2)
    ),
    "in containers": lambda: InOrder([Sequential([m.Replicate(2), Parallel([Linear(6, 2), Linear(6, 2)]), m.Add()])]),
    "in a Model in a Sequential": lambda: Sequential([InOrder([m.Identity(), InOrder([Linear(6, 2)])])]),
    "beside lengths": lambda: Running(
        lambda self, x: self.rnn([x[..., None], (x > 0).sum(axis=1)]),
        rnn=m.RNN(1, 2, mode="gru", batchFirst=True, useLengths=True),
    ),
    "a mask": lambda: Running(lambda self, x: self.head(x > 0), head=Linear(6, 2)),
}


@pytest.mark.parametrize(("dtype", "fuse"), [(np.uint8, True), (np.int64, False), (bool, True)])
@pytest.mark.parametrize("build", TAKING_INTEGERS)
def test_a_layer_that_wants_floats_converts_integers(build, dtype, fuse, rng):
    twin = copy.deepcopy(net := TAKING_INTEGERS[build]())
    x, y = rng.integers(3, size=(8, 6)).astype(dtype), normal(rng, 8, 2)
    for each, data in ((net, x), (twin, x.astype(np.float32))):
        trainerOf(each, batchsize=2, fuse=fuse).train(data, y, random=False)
        stepByHand(each, data, y)

    assert_allclose(weightsOf(net), weightsOf(twin), atol=1e-6)
    assert_allclose(net.predict(x, batchsize=2), twin.predict(x.astype(np.float32)), atol=1e-5)


def test_a_mask_into_a_layer_is_exported():
    from tests.onnx.runtime import assertExports

    assertExports(TAKING_INTEGERS["a mask"](), (None, 6))


def test_a_summary_runs_a_forward_that_reads_both_indices_and_floats():
    parts = {"words": m.Embedder(5, None, 2), "head": Linear(3, 2)}
    net = Running(lambda self, a, b: self.words(a).sum(axis=1) + self.head(b) if b.sum() < 1 else b, **parts)

    assert net.summary([(8, 4), (8, 3)]).outputShape == (8, 2)


class Applying(Model):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    "extreme",
    [lambda x: np.max(x, 1), lambda x: x.max(axis=1), lambda x: anp.amax(x, axis=1), lambda x: -np.min(-x, 1)],
)
def test_tied_extremes_share_the_gradient(extreme):
    net = Applying(extreme)
    net(np.float32([[2, 1, 2, 2], [0, 5, 1, 1]]))
    net.backward(np.float32([3, 7]))

    assert_allclose(net.grad.get(), [[1, 0, 1, 1], [0, 7, 0, 0]], rtol=1e-6)


def test_float16_shares_among_more_ties_than_it_can_count():
    net = Applying(lambda x: x.max(axis=1))
    net.calcMode(np.float16)
    net(np.zeros((1, 1 << 17), np.float16))
    net.backward(np.float16([1 << 10]))

    assert_array_equal(net.grad.get(), np.full((1, 1 << 17), 2**-7, np.float16), strict=True)


@pytest.mark.parametrize("extreme", [np.max, np.min, np.ptp])
def test_an_extreme_of_upsampled_maps_passes_the_check(extreme, rng):
    net = Sequential([m.Upsample2D(2), Applying(lambda x: extreme(x, axis=(2, 3)))])

    assert puzzle.gradientCheck(net, normal(rng, 2, 3, 2, 2), normal(rng, 2, 3), MSE()).passed
