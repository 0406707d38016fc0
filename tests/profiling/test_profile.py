import numpy as np
import pytest

import puzzle
from puzzle import modules as m
from puzzle.containers import Sequential
from puzzle.errors import PuzzleError
from puzzle.gpuarray import to_gpu
from puzzle.kernels import ConvAlgo
from tests.handlers.test_fusion import Hook
from tests.helpers import chain, normal, side, stateOf


def smallNet():
    return chain(
        *(m.Conv2D(3, 16, 3, name="first"), m.Activation(m.relu), m.MaxPool2D()),
        *(m.Conv2D(16, 16, 3, pad=1), m.BatchNorm2D(16), m.Dropout()),
        *(m.Flatten(), m.Linear(64, 5, name="head")),
    )


def test_rows_tell_each_stage_with_its_shape_arithmetic_and_memory():
    report = puzzle.profile(smallNet(), (2, 3, 6, 6), rounds=1)
    first, head = report.layers[0], report.layers[-1]

    assert (first.name, first.kind, first.shape) == ("first", "Conv2D+relu+MaxPool2D", (2, 16, 2, 2))
    assert first.forwardOperations == first.backwardOperations == 2 * (2 * 16 * 4 * 4) * 27  # No input gradient.
    assert (first.outputBytes, first.weightBytes) == (4 * 128, 4 * (16 * 27 + 16))
    assert (head.name, head.forwardOperations, head.backwardOperations) == ("head", 1280, 2560)
    assert all(layer.forwardSeconds >= 0 for layer in report.layers)
    lines = str(report).splitlines()
    assert len(lines) == len(report.layers) + 4
    assert (lines[2].split()[0], lines[-1].split()[0], len(set(map(len, lines)))) == ("first", "Total", 1)


def test_without_fusion_each_layer_has_a_row_and_without_training_no_backward():
    report = puzzle.profile(smallNet(), (2, 3, 6, 6), train=False, fuse=False, rounds=1)

    assert len(report.layers) == 8
    assert {(layer.backwardSeconds, layer.backwardOperations) for layer in report.layers} == {(0, 0)}


@pytest.mark.cpuOnly
def test_it_names_the_algorithm_that_runs():
    net = chain(m.Conv2D(4, 4, 3), m.Conv2D(4, 4, 3), m.Conv2D(4, 4, 3, groups=4), m.Deconv2D(4, 4, 2))
    net[1].fwdAlgo = ConvAlgo.winograd
    report = puzzle.profile(net, (1, 4, 9, 9), rounds=1)

    assert [x.algorithm for x in report.layers] == [
        "implicitGemm",
        "winograd, implicitGemm",
        "depthwise",
        "implicitGemm",
    ]
    assert report.seconds > 0


@pytest.mark.parametrize("train", [True, False])
def test_it_leaves_the_net_the_data_and_the_generators_alone(train, rng):
    def run(profiles):
        puzzle.seed(0)
        net, x = chain(m.MulAddConst(2, 1, inplace=True), smallNet()), to_gpu(values)
        for var in net.getVarTable():
            var.grad.fill(3)
        if profiles:
            puzzle.profile(net, x, train=train, rounds=2)
        gradients = [var.grad.get().tolist() for var in net.getVarTable()]
        return stateOf(net), gradients, net.train, net(x).get().tolist(), np.random.rand()

    values = normal(rng, 2, 3, 6, 6)
    assert run(True) == run(False)


def test_several_inputs_indices_and_a_lone_layer():
    net = chain(side(m.Embedder(7, 3, 4), m.Linear(2, 4)), m.Add(), m.MultiHeadAttention(4, 2))
    report = puzzle.profile(net, [np.array([[0, 1, 6]]), (1, 3, 2)], rounds=1)

    assert [x.forwardOperations for x in report.layers] == [0, 2 * 3 * 8, 0, 2 * (4 * 3 * 16 + 2 * 9 * 4)]
    assert puzzle.profile(m.RNN(2, 3, mode="lstm"), (5, 1, 2), rounds=1).layers[0].forwardOperations == 2 * 5 * 12 * 5


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("net", (1, 2)), {}, "expected a module, got str"),
        ((m.Linear(2, 2), (1, 2)), {"rounds": 0}, "rounds"),
        ((m.Linear(2, 2), [[1], [1, 2]]), {}, "profile: expected an array of numbers"),
        ((m.Linear(2, 2), (0, 2)), {}, "each size in a shape"),
        ((chain(m.Linear(2, 2)), (1, 3)), {}, r"expected data of shape \(N, 2\)"),
    ],
)
def test_bad_input_names_the_cause(arguments, options, message):
    with pytest.raises(PuzzleError, match=message):
        puzzle.profile(*arguments, **options)


@pytest.mark.parametrize("train", [True, False])
def test_without_fusion_a_module_may_read_another(train):
    layer = m.Linear(2, 3)
    net = chain(layer, m.Activation(m.relu), Hook(lambda _: layer.data.get()))

    assert len(puzzle.profile(net, (4, 2), train=train, fuse=False, rounds=1).layers) == 3


def test_a_module_of_the_user_is_listed_by_its_class():
    hook = Hook()
    hook.activation = np.tanh

    assert puzzle.profile(hook, (1, 2), rounds=1).layers[0].kind == "Hook"


def test_inputs_may_be_nested_and_a_net_may_only_fork():
    net = side(side(m.Linear(2, 3), m.Linear(2, 4)), m.Linear(2, 5))
    report = puzzle.profile(net, [[(1, 2), np.ones((6, 2))], (7, 2)], rounds=1)

    assert [row.shape for row in report.layers] == [(1, 3), (6, 4), (7, 5)]
    assert "Replicate" in str(puzzle.profile(m.Replicate(2), (1, 2), rounds=1))


def test_arithmetic_in_a_forward_counts_its_module_once_and_not_its_children():
    class Gated(Sequential):
        def forward(self, x):
            return super().forward(x) * self.G + self.G * x

    net = Gated([m.Linear(4, 4)])
    net.setVar("G", puzzle.Variable(np.ones(4, np.float32)))
    rows = puzzle.profile(net, (2, 4), rounds=1).layers

    assert [(x.kind, x.forwardOperations, x.weightBytes) for x in rows] == [("Linear", 64, 80), ("Gated", 0, 16)]


class Tagger(puzzle.containers.Model):
    def __init__(self):
        super().__init__()
        self.words, self.rnn = m.Embedder(5, None, 2), m.RNN(2, 3, batchFirst=True, useLengths=True)

    def forward(self, tokens, lengths, extra):
        self.types = [x.dtype.kind for x in (tokens, lengths, extra)]
        return self.rnn([self.words(tokens) + extra, lengths])


def test_a_shape_gives_integers_where_the_net_wants_them():
    net, both = Tagger(), side(m.Embedder(5, None, 2), m.Linear(3, 2))
    shapes, seen = [(4, 6), (4,), (4, 6, 2)], []
    net.rnn.checkDataShape = lambda _: seen.append(net.types)

    assert puzzle.profile(net, shapes, rounds=1).layers[-1].shape == (4, 3)
    assert seen[-1] == ["i", "i", "f"]
    assert [row.shape for row in puzzle.profile(both, [(4, 3), (4, 3)], rounds=1).layers] == [(4, 3, 2), (4, 2)]
    with pytest.raises(m.ModuleError, match="integer type"):
        puzzle.profile(both, [np.ones((4, 3)), (4, 3)])
