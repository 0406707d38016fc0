"""`summary` and `repr`."""

import threading

import numpy as np
import pytest

import puzzle
from puzzle import modules as m
from puzzle.autodiff import Lambda
from puzzle.containers import Container, Graph, Sequential, toGraph
from puzzle.core.nesting import shapesOf
from puzzle.modules import Module, ModuleError
from puzzle.ops.op import Op
from tests.helpers import chain, normal, side, stateOf
from tests.modules.cases import CASES, draw


class Halves(Module):
    """It has no shape rule, and changes all that it can."""

    def __init__(self):
        super().__init__()
        self.setAttr("calls", puzzle.gpuarray.zeros(1))
        self.seen, self.lock = [], threading.Lock()

    def updateData(self, data):
        self.calls.fill(1)
        self.seen.append(np.random.rand())
        self.data = data[:, ::2].copy()


def shapesIn(summary):
    return {layer.name: layer.shape for layer in summary.layers}


@pytest.mark.parametrize("name", CASES)
def test_every_layers_shape_is_that_of_a_forward_pass(name, rng):
    net, x = chain(CASES[name].build()), draw(CASES[name].data, rng)
    before = shapesIn(net.summary(shapesOf(x)))
    net(x)

    assert before
    assert before.items() <= {path: module._outShapes for path, module in net._walk()}.items()


@pytest.mark.parametrize("name", CASES)
def test_repr_names_every_module_on_a_line_of_its_own(name):
    net = CASES[name].build()

    assert repr(net).startswith(f"{type(net).__name__}(")
    assert len(repr(net).splitlines()) == len(list(net._walk()))


def test_arithmetic_is_counted_for_a_batch_too_large_to_run():
    net = chain(m.Conv2D(3, 8, 3, pad=1), m.MaxPool2D(), m.Flatten(), m.Linear(8 * 16 * 16, 10))
    summary = net.summary((10**9, 3, 32, 32))

    assert [layer.operations // 10**9 for layer in summary.layers] == [2 * 32 * 32 * 8 * 27, 0, 0, 2 * 2048 * 10]
    assert (summary.outputShape, summary.parameters) == ((10**9, 10), 224 + 20490)


def test_tied_variables_count_once_and_frozen_ones_show():
    first, second, last = m.Linear(4, 4), m.Linear(4, 4), m.Linear(4, 1).freeze()
    second.setVar("W", first.getVar("W"))
    summary = chain(first, second, last).summary((1, 4))

    assert (summary.parameters, summary.trainable, summary.frozen, summary.weightBytes) == (29, 24, 5, 116)
    assert "(partly tied) 20" in repr(summary)
    assert "(frozen) 5" in repr(summary)


def test_a_summary_between_the_passes_changes_nothing(rng):
    own = Halves()
    net = chain(m.BatchNorm(4), m.Dropout(), m.Linear(4, 6), own)
    net[:3](normal(rng, 3, 4))
    state, attributes = stateOf(net), [dict(vars(module)) for _, module in net._walk()]
    np.random.seed(1)

    summary = net.summary((7, 4))

    assert (summary.outputShape, summary.layers[-1].operations) == ((7, 3), None)
    assert (stateOf(net), own.seen, np.random.rand()) == (state, [], np.random.RandomState(1).rand())
    for (_, module), before in zip(net._walk(), attributes, strict=True):
        assert {name: id(x) for name, x in vars(module).items()} == {name: id(x) for name, x in before.items()}


def test_a_module_with_no_rule_is_not_run_on_a_huge_batch():
    assert chain(Halves(), m.Linear(3, 2)).summary((10**12, 6)).outputShape == (10**12, 2)


def test_sizes_that_do_not_follow_the_batch_evenly_are_found_in_full():
    class Pairs(Module):
        def updateData(self, data):
            self.data = puzzle.gpuarray.zeros((len(data) ** 2,))

    assert Pairs().summary((10, 1 << 19)).outputShape == (100,)


def test_a_subclass_is_not_judged_by_its_bases_rule():
    class FirstColumn(Sequential):
        def updateData(self, data):
            super().updateData(data)
            self.data = self.data[:, :1].copy()

    net = chain(FirstColumn("own").append(m.Embedder(9, 5, 4, name="words")))

    assert shapesIn(net.summary((2, 5))) == {"own": (2, 1, 4), "own.words": (2, 5, 4)}


def test_a_users_container_shows_the_children_that_run():
    class OneOfTwo(Container):
        def updateData(self, data):
            self.data = self["used"](data)

    net = OneOfTwo("own").append(m.Linear(3, 2, name="used")).append(m.Linear(3, 4, name="spare"))

    assert shapesIn(net.summary((5, 3))) == {"own": (5, 2), "used": (5, 2), "spare": None}


def test_glue_may_read_an_earlier_module():
    first = m.Linear(3, 8)
    net = chain(first, m.Linear(8, 2), m.Glue(fwdGlue=lambda data, _: first.data))

    assert net.summary((5, 3)).outputShape == (5, 8)
    assert first.data is None


def test_a_lambda_may_take_indices():
    assert Lambda(lambda x, table: table[x], table=np.ones((4, 3))).summary((2, 5)).outputShape == (2, 5, 3)


def test_unpooling_gets_an_odd_size_back():
    pool = m.MaxPool2D()

    assert chain(pool, m.MaxUnpool2D(pool)).summary((1, 2, 5, 7)).outputShape == (1, 2, 5, 7)


@pytest.mark.parametrize("nodesOnly", [False, True])
def test_a_graph_of_several_inputs_sums_up_as_the_nested_net_does(nodesOnly):
    net = chain(side(chain(m.Embedder(9, 5, 4), m.Flatten()), m.Linear(3, 2)), m.Concat(1))
    summary = toGraph(net, nodesOnly=nodesOnly).summary([(2, 5), (2, 3)])

    assert (summary.outputShape, summary.parameters, summary.operations) == ((2, 22), 44, 24)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((2, 4), r"at block\.fc, .*\(N, 3\), got \(2, 4\)"),
        ([(2, 3), (2, 3)], "expected one array"),
        ((None, 3), "each size .* got None"),
        (3, "expected a shape"),
        (np.zeros((2, 3)), "pass its shape"),
        ((2, 3), "at 1, .*dataShapeFrom.*does not define updateData"),
    ],
)
def test_a_bad_shape_is_named_with_its_place(shape, message):
    net = chain(chain(m.Linear(3, 2, name="fc"), name="block"), Module())

    with pytest.raises(ModuleError, match=message):
        net.summary(shape)
    assert net["block"]["fc"].train


def test_repr_gives_the_arguments_that_matter_and_str_stays():
    conv = m.Conv2D(3, 8, 3, stride=1, pad=np.int64(1), name="a\nb")

    assert (repr(conv), str(conv)) == ("Conv2D(3, 8, 3, pad=1, name='a\\nb')", "Module Conv2D (name: a\nb)")
    assert repr(chain(conv)) == "Sequential()\n  a\\nb: Conv2D(3, 8, 3, pad=1)"


def test_repr_of_a_users_module_abridges_its_arguments():
    class Own(Module):
        def __init__(self, table, *sizes, mask=None, **options):
            super().__init__()

    own = Own(list(range(99)), 4, mask=np.ones((2, 3)), then=np.tanh.reduce, like=m.Flatten())

    assert repr(own) == "Own([0, 1, 2, 3, 4, 5, 6, 7, ...], 4, mask=<float64 (2, 3)>, then=reduce, like=<Flatten>)"
    assert repr(Own.__new__(Own)) == "Own(...)"


def test_repr_of_a_graph_shows_its_wiring():
    cut = m.Split(1, (2, 2), name="cut").node()

    assert repr(Graph(cut, m.Add(name="sum").node((cut, [1, 0])))).splitlines() == [
        "Graph()",
        "  cut: Split(1, (2, 2)) <- input",
        "  sum: Add() <- cut[1], cut[0] -> output",
    ]


def test_repr_of_very_long_and_very_deep_nets_is_cut_short():
    deep = inner = Sequential()
    for _ in range(3000):
        inner.append(inner := Sequential())
    long = repr(chain(*(m.Identity() for _ in range(500)))).splitlines()

    assert repr(deep).endswith("nested deeper")
    assert (len(long), long[101], long[-1]) == (202, "  ... 300 more", "  499: Identity()")


class Opened(Module):
    """It calls a layer's `forward`, and so has that layer's ops as its own."""

    def __init__(self, layer):
        super().__init__()
        self.run = lambda x: layer._ownForward(x)

    def forward(self, x):
        return self.run(x)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: m.Linear(4, 6), (3, 5, 4)),
        (lambda: m.GroupLinear(2, 4, 6), (3, 2, 4)),
        (lambda: m.Conv2D(4, 6, 3, stride=2, groups=2), (3, 4, 7, 9)),
        (lambda: m.Deconv2D(4, 6, 3, stride=2, groups=2), (3, 4, 7, 9)),
        (lambda: m.MultiHeadAttention(8, 2), (3, 5, 8)),
        (lambda: m.RNN(4, 6, layers=2, mode="gru", direction="bi", getSequences=True), (5, 3, 4)),
    ],
)
def test_the_ops_of_a_forward_count_as_the_same_layer_does(layer, shape):
    assert Opened(layer()).summary(shape).operations == layer().summary(shape).operations > 0


def test_a_users_own_op_is_not_counted():
    class Own(Module):
        def forward(self, x):
            return Twice()(x)

    class Twice(Op):
        def forward(self, x):
            return x * 2, None

    assert Own().summary((3, 4)).layers[0].operations is None
