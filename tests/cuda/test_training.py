"""Whole nets train as they do on the CPU, and their steps never wait for the GPU."""

import io
import json

import numpy as np
import pytest

import puzzle
from benchmarks import puzzle_side
from benchmarks.cases import Case, smallConv
from puzzle import cost as c
from puzzle import modules as m
from puzzle import optimizers as o
from puzzle.core.nesting import mapArrays
from puzzle.datasets import loadDigits
from puzzle.errors import CostError, ModuleError
from puzzle.gpuarray import to_gpu
from puzzle.handlers import Trainer, Validator
from tests.helpers import chain, normal, side
from tests.modules.cases import CASES, draw

SAMPLES = 12


def convNet(rng):
    net = chain(
        *(m.Conv2D(3, 8, 3, pad=1), m.Activation("relu"), m.MaxPool2D(), m.Conv2D(8, 8, 3, pad=1, useBias=False)),
        *(m.BatchNorm2D(8), m.Replicate(2), side(m.Conv2D(8, 8, 1), m.Identity()), m.Add(), m.AvgPool2D()),
        *(m.Flatten(), m.Dropout(0.25), m.Linear(32, 16), m.Activation("relu"), m.Linear(16, 5)),
    )
    return (
        net,
        c.CrossEntropy(weights=np.arange(1, 6) / 3),
        normal(rng, SAMPLES, 3, 8, 8),
        rng.integers(5, size=SAMPLES),
    )


def recurrentNet(rng):
    net = chain(m.Embedder(9, 4, 6), m.SwapAxes(0, 1), m.RNN(6, 5, 2, mode="lstm", dropout=0.2), m.Linear(5, 1))
    return net, c.BCE(), rng.integers(-1, 9, (SAMPLES, 4)), np.float32(rng.integers(2, size=SAMPLES))


def attentionNet(rng):
    attention = m.MultiHeadAttention(8, 2, causal=True, masked=True, useBias=False)
    net = chain(attention, m.LayerNorm(8), m.Gelu(), m.Penalty("l2", 0.1), m.Linear(8, 2))
    data = [normal(rng, SAMPLES, 3, 8), np.float32(rng.random((SAMPLES, 3)) < 0.8)]
    return net, c.MSE(), data, normal(rng, SAMPLES, 3, 2)


def speechNet(rng):
    net = chain(side(chain(m.Conv1D(2, 4, 3), m.Transpose((2, 0, 1))), m.Identity()))
    data = [normal(rng, SAMPLES, 2, 8), rng.integers(4, 7, SAMPLES)]
    return net, c.CTC(0), data, [rng.integers(1, 4, (SAMPLES, 2)), rng.integers(3, size=SAMPLES)]


def twoHeads(rng):
    net, cost = chain(m.Replicate(3), side(*(m.Linear(4, 3) for _ in range(3)))), c.Multi()
    cost.append(c.SVM()).append(c.Hinge()).append(c.KLDivergence())
    labels = rng.integers(3, size=SAMPLES)
    return (
        net,
        cost,
        normal(rng, SAMPLES, 4),
        [labels, np.float32(2 * np.eye(3) - 1)[labels], np.eye(3, dtype="f")[labels]],
    )


NETS = [convNet, recurrentNet, attentionNet, speechNet, twoHeads]


def weightsOf(net):
    return np.concatenate([var.data.get().ravel() for var in net.getVarTable()])


def setUp(build, optimizer, resident, **options):
    puzzle.seed(0)
    net, cost, *pair = build(np.random.default_rng(0))
    optimizer.setupOn(net, useGlobalState=resident)
    optimizer.addHook(o.ClipGradNorm(1.0))
    optimizer.addHook(o.WeightDecay(0.01))
    return Trainer(net, cost, optimizer, batchsize=5, **options), mapArrays(to_gpu, pair) if resident else pair


@pytest.mark.parametrize("build", NETS)
@pytest.mark.parametrize(("mixedPrecision", "tolerance"), [(False, 1e-4), (True, 0.15)])  # Rounding flips some ReLUs.
def test_training_follows_the_cpu(build, mixedPrecision, tolerance):
    def movement():
        trainer, pair = setUp(build, o.NesterovSGD(0.02), True, mixedPrecision=mixedPrecision)
        start = weightsOf(trainer.module)
        trainer.train(*pair)
        trainer.train(*pair)
        assert trainer.skippedSteps < 5
        return weightsOf(trainer.module) - start

    with puzzle.cpu():
        expected = movement()
    assert np.linalg.norm(movement() - expected) < tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize("build", NETS)
@pytest.mark.parametrize("resident", [False, True])
@pytest.mark.parametrize("mixedPrecision", [False, True, "bfloat16"])
def test_no_step_waits(build, resident, mixedPrecision, events):
    trainer, pair = setUp(build, o.AdamW(), resident, mixedPrecision=mixedPrecision)
    events.clear()
    trainer.train(*pair)

    assert (trainer.optimizer.t, events["wait"]) == (3, 0)
    assert np.isfinite(trainer.cost.getMeanError()).all()
    assert events["wait"] > 0


@pytest.mark.parametrize("name", CASES)
def test_no_module_waits(name, events, rng):
    module, x = CASES[name].build(), draw(CASES[name].data, rng)
    events.clear()
    module.backward(module(x))

    assert events["wait"] == 0


def test_labels_that_the_host_has_not_seen_are_read_once_until_they_change(events, rng):
    trainer, (data, labels) = setUp(convNet, o.SGD(), True)
    labels = labels + 0
    events.clear()
    for _ in range(3):
        trainer.train(data, labels)
    assert events["wait"] == 1

    labels[7] = 5
    with pytest.raises(CostError, match="labels 0 to 4, got 5"):
        trainer.train(data, labels)


def test_indices_that_another_library_may_have_changed_are_read_again():
    import cupy

    indices, layer = to_gpu([[1, 2]]), m.Embedder(3, 2, 2)
    shared = cupy.from_dlpack(indices)
    layer(indices)
    shared += 1

    with pytest.raises(ModuleError, match="got 3"):
        layer(indices)


@pytest.mark.parametrize("mixedPrecision", [False, True, "bfloat16"])
def test_digits_are_learned(mixedPrecision):
    images, labels = (part[:600] for part in loadDigits())
    net = chain(m.Conv2D(1, 8, 3, pad=1), m.Activation("relu"), m.MaxPool2D(), m.Flatten(), m.Linear(128, 10))
    cost, optimizer = c.CrossEntropy(), o.Adam(0.02)
    optimizer.setupOn(net)
    trainer = Trainer(net, cost, optimizer, batchsize=50, mixedPrecision=mixedPrecision)
    for _ in range(5):
        trainer.train(images, labels)

    assert Validator(net, cost, batchsize=50).validate(images, labels) < 0.08


@pytest.mark.parametrize("precision", ["float32", "tf32", "bfloat16", "float16"])
@pytest.mark.parametrize("graphs", [0, 1])
def test_our_side_of_the_benchmark_runs(precision, graphs, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(puzzle.core.settings, "tf32", False)
    monkeypatch.setattr(puzzle.core.settings, "graphs", False)
    monkeypatch.setattr("sys.stdin", io.StringIO("2\n"))
    monkeypatch.setitem(puzzle_side.CASES, "tiny", Case(smallConv, (2, 3, 28, 28), o.NesterovSGD))
    puzzle_side.main("tiny", tmp_path, precision, graphs=graphs)
    greeting, turn = map(json.loads, capsys.readouterr().out.splitlines())

    assert json.loads((tmp_path / "recipe.json").read_text())["device"] == "cuda:0"
    assert turn["loss"] < greeting["losses"][0]
    assert min(turn["seconds"], turn["peakBytes"]) > 0
