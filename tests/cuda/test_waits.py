"""Whatever the net and the cost, a step only queues work, and from the third on it is two graphs and nothing else."""

import collections
import copy
import re
from unittest import mock

import numpy as np
import pytest

import puzzle
from benchmarks import kinds, nets, puzzle_side
from benchmarks.cases import Case
from puzzle import cost
from puzzle import modules as m
from puzzle.core import settings
from puzzle.core.nesting import arraysIn, mapArrays
from puzzle.gpuarray import to_gpu
from puzzle.handlers import Calculator
from puzzle.models import addLora, generate
from puzzle.models.transformers import FAMILIES
from puzzle.optimizers import Adam
from puzzle.plan import gathers
from puzzle.plan.gathers import HostValues
from puzzle.plan.replay import Replay
from tests.containers.test_model import Running
from tests.cost import test_costs
from tests.cuda.conftest import STANDS_IN
from tests.helpers import assertClose, chain, normal
from tests.modules.cases import CASES, draw
from tests.plan.test_replay import Around, OneRow, trainerOf
from tests.test_benchmarks import TINY

STEPS = 3  # A plain one, one that is recorded and captured, and a launch.
WORK = ("launch", "gemm", "convolution", "sdpa")

WORDS = 37
SIZES = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 20}
SIZES |= {"dim": 16, "n_layers": 1, "hidden_dim": 20, "n_embd": 16, "n_layer": 1, "num_key_value_heads": 1}
SIZES |= {"vocab_size": WORDS, "max_position_embeddings": 24, "n_positions": 24, "image_size": 8, "patch_size": 4}
TRANSFORMERS = [(family, "sequence") for family in FAMILIES]
TRANSFORMERS += [("bert", "embedding"), ("bert", "tokens"), ("gpt2", "language"), ("llama", "language")]

SMALL = ["lstm", "tabular", "unet", "unet-bilinear", "convnext", "diffusion", "gan-decoder", "bert", "gpt", "tagger"]
KINDS = {name: TINY[name] for name in (*SMALL, "recommender")} | {
    "resnet50": Case(lambda: nets.resBlock(2, 8, 2, *nets.normed(2, 8, 3, 2, then=None)), (2, 2, 6, 6), Adam),
    "efficientnet": Case(lambda: chain(*nets.normed(4, 4, 5, 1, 4), m.SiLU(), kinds.Gate(4, 2)), (2, 4, 6, 6), Adam),
    "audio": Case(kinds.audio, (2, 1, 1800), Adam),
    "volumes": Case(kinds.volumes, (2, 1, 16, 16, 16), Adam),
}

PICKING = {
    "a class of each sample": lambda net, x, ids: net.layer(x)[np.arange(len(x)), ids],
    "computed columns": lambda net, x, ids: net.layer(x)[:, np.where(ids < 0, 4, ids + 1)],
    "along an axis": lambda net, x, ids: np.take_along_axis(net.layer(x), ids[:, None].astype(np.int32), 1),
    "rows of a variable": lambda net, x, ids: net.layer(x) * net.layer.W[ids[ids]],
    "floats that only move": lambda net, x, ids: net.layer(x)[:, np.floor(x[:, 0]).clip(0, 4).astype(int)],
    "booleans": lambda net, x, ids: net.layer(x) * (x > 0)[ids, :1].astype(np.float32),
}

# What the exporters of transformers write around their weights. `ids` come from the host, and `rows` are constant.
ONNX_GRAPHS = {
    "a table": "e = Gather(table, ids) y = MatMul(e, w)",
    "a table's last row": "e = Gather(table, ids) last = Gather(table, fromTheEnd) y = Add(e, last)",
    "constant positions": "e = Gather(table, ids) y = Gather<axis=1>(e, rows)",
    "elements": "e = Gather(table, ids) y = GatherElements<axis=2>(e, elements)",
    "a mask's tuples": "f = Cast<to=1>(ids) g = GatherND(f, tuples) e = Gather(table, ids) y = Mul(e, g)",
    "attention": "e = Gather(table, ids) y = Attention<q_num_heads=2, kv_num_heads=2, is_causal=1>(e, e, e)",
    "rotation": "e = Gather(table, ids) y = RotaryEmbedding<num_heads=2>(e, angles, angles, ids)",
}


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    monkeypatch.setattr(settings, "graphs", True)


@pytest.fixture
def events(request):
    """A real GPU counts nothing, but still shows what it refuses to capture."""
    return request.getfixturevalue("events") if STANDS_IN else collections.Counter()


def assertOnlyQueues(events, step, graphs=2, launchesMore=False):
    """With fewer `graphs`, the rest of the step launches its kernels one by one."""
    for _ in range(STEPS):
        before = collections.Counter(events)
        with mock.patch.object(Replay, "run", autospec=True, side_effect=Replay.run) as launches:
            step()
        counts = events - before
        assert counts["wait"] == 0
    assert launches.call_count == graphs
    assert graphs < 2 or launchesMore or not any(counts[name] for name in WORK)


def stepsOn(net, drawData, rng, **options):
    """Each on new data, towards a random target."""
    outputs = list(arraysIn(copy.deepcopy(net)(drawData())))
    casts = [m.Cast(x.dtype.name, "float32") for x in outputs if x.dtype != np.float32]
    trainer, size = trainerOf(chain(net, *casts, OneRow()), cost.MSE(), **options), sum(x.size for x in outputs)
    return lambda: trainer.handleBatch([mapArrays(to_gpu, drawData()), normal(rng, 1, size)], 0, None)


def texts(rng):
    """As many tokens each time, in other places."""
    ids = rng.integers(3, WORDS, (3, 7))
    ids[rng.permutation(3)[:2]] *= np.arange(7) < [[2], [5]]
    return np.where(ids, ids, -1)


@pytest.mark.parametrize("name", CASES)
def test_a_module(name, events, rng):
    layer, drawData = CASES[name].build(), lambda: draw(CASES[name].data, rng)
    isOpaque = any(not type(x)._hasPlainPass and x._children() is None for _, x in layer._walk())

    step, drawsBeforehand = stepsOn(chain(Around(drawData()), layer), drawData, rng), type(layer) is m.NoiseInjector

    assertOnlyQueues(events, step, 1 if isOpaque else 2, launchesMore=drawsBeforehand)


@pytest.mark.parametrize("name", test_costs.CASES)
def test_a_cost(name, events, rng):
    build, drawPrediction, drawTarget = test_costs.CASES[name]

    def drawData():
        return mapArrays(lambda x: to_gpu(np.float32(x) if x.dtype.kind == "f" else x), drawPrediction(rng))

    trainer = trainerOf(Around(mapArrays(np.asarray, drawData())), build())
    graphs = 1 if name.startswith("CTC") else 2
    assertOnlyQueues(events, lambda: trainer.handleBatch([drawData(), drawTarget(rng)], 0, None), graphs)


@pytest.mark.parametrize("name", KINDS)
def test_a_kind_of_net_in_the_benchmark(name, events, tmp_path, monkeypatch):
    monkeypatch.setattr(puzzle_side, "droppingLater", lambda step, dropouts: step)

    assertOnlyQueues(events, puzzle_side.prepare(KINDS[name], tmp_path, "float32", tune=False)[0])


@pytest.mark.parametrize(("family", "task"), TRANSFORMERS)
@pytest.mark.parametrize("precision", [False, "bfloat16", "float16", "LoRA"])
def test_a_published_transformer(family, task, precision, events, rng):
    net = FAMILIES[family](SIZES, task)
    if precision == "LoRA":
        net, precision = addLora(net), False
    step = stepsOn(
        net, lambda: normal(rng, 2, 3, 8, 8) if family == "vit" else texts(rng), rng, mixedPrecision=precision
    )
    events.clear()
    if family == "vit":
        step()  # The first step of a Model with variables of its own has another form, as it checks that all are read.

    assertOnlyQueues(events, step, 0 if precision == "float16" else 2)
    assert not events["attend" if precision else "sdpa"]


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_generation_waits_only_for_each_tokens_scores(family, events, rng):
    net, prompts = FAMILIES[family](SIZES, "language"), texts(rng)
    with puzzle.cpu():
        expected = generate(copy.deepcopy(net), prompts, 6, stopIds=[])
    events.clear()

    np.testing.assert_array_equal(generate(net, prompts, 6, stopIds=[]), expected)
    assert not STANDS_IN or (events["wait"], events["graph launch"]) == (6, 3)


@pytest.mark.parametrize("name", PICKING)
def test_a_model_that_picks_by_its_input(name, events, rng):
    net, x = Running(PICKING[name], layer=m.Linear(4, 5)), [normal(rng, 3, 4), rng.integers(-2, 3, 3)]
    net.backward(y := net(x))
    with puzzle.cpu():
        twin = copy.deepcopy(net)
        twin.zeroGradParams()
        twin.backward(expected := twin(x))
    assertClose(y, expected.get())
    assertClose(net.layer.vars["W"].grad, twin.layer.vars["W"].grad.get())

    assertOnlyQueues(events, stepsOn(net, lambda: [normal(rng, 3, 4), rng.integers(-2, 3, 3)], rng))


def afterManySums(ids):
    for _ in range(400):
        ids = ids + ids - ids
    return ids


@pytest.mark.parametrize(
    "indicesOf",
    [
        pytest.param(lambda x, ids: np.floor(0.1 * x + 2).astype(int), id="rounded"),
        pytest.param(lambda x, ids: (ids[:, None, None], ids[:, None], ids), id="many once they are broadcast"),
        pytest.param(lambda x, ids: afterManySums(ids), id="from a long chain"),
    ],
)
def test_indices_that_the_host_must_leave_to_the_gpu(indicesOf, monkeypatch, rng):
    monkeypatch.setattr(gathers, "LARGEST_ON_HOST", 20)
    monkeypatch.setattr(gathers, "LookUp", type("Unused", (), {}))  # To apply it fails.
    table, x, ids = normal(rng, 5, 5, 5), normal(rng, 3), rng.integers(5, size=3)
    net = Running(lambda net, table, x, ids: table[indicesOf(x, ids)])

    assertClose(net([table, x, ids]), table[indicesOf(x, ids)])


def test_the_host_works_out_each_index_once_however_many_gathers_follow(monkeypatch, rng):
    def walk(net, x, successors):
        at = successors
        for step in range(30):
            at, x = successors[at + 0 * at], x[at]
            if step == 14:
                np.asarray(x)  # The trace runs, and goes on.
        return x

    x, successors = normal(rng, 7), rng.permutation(7)
    with mock.patch.object(HostValues, "_computed", autospec=True, side_effect=HostValues._computed) as computed:
        assertClose(Running(walk)([x, successors]), walk(None, x, successors))
    slots = [call.args[2] for call in computed.call_args_list]

    assert len(slots) == len(set(slots)) > 30


@pytest.mark.parametrize("name", ONNX_GRAPHS)
def test_an_imported_graph(name, events, tmp_path, rng):
    pytest.importorskip("onnx")
    from tests.onnx.importing.files import model, written

    arrays = {"table": normal(rng, WORDS, 16), "w": normal(rng, 16, 4), "angles": normal(rng, WORDS, 4)}
    arrays |= {"rows": [4, 0, -1, 4], "fromTheEnd": [-1], "elements": rng.integers(-16, 16, (3, 5, 2))}
    arrays |= {"tuples": rng.integers(3, size=(3, 5, 1, 2))}
    arrays = {key: arrays[key] for key in re.findall(r"(\w+)[,)]", ONNX_GRAPHS[name]) if key in arrays}
    net = puzzle.onnx.load(
        written(model(f"(int64[3, 5] ids) => (float y) {{ {ONNX_GRAPHS[name]} }}", 23, **arrays), tmp_path)
    )
    net.trainMode()

    assertOnlyQueues(events, stepsOn(net, lambda: rng.integers(WORDS, size=(3, 5)), rng))


@pytest.mark.parametrize("name", ["lstm", "unet-bilinear", "convnext", "diffusion", "bert", "gpt", "tagger"])
def test_a_net_that_has_been_exported_and_imported(name, events, tmp_path, rng):
    pytest.importorskip("onnx")
    case = KINDS[name]
    with puzzle.cpu():
        original, x = case.build(), case.randomData(case.batchShape[0])
        puzzle.onnx.export(original, x.shape, tmp_path / "net.onnx")
        expected = original.predict(x)
    net = puzzle.onnx.load(tmp_path / "net.onnx")
    calculator = Calculator(net)

    assertOnlyQueues(events, lambda: calculator.calc(to_gpu(x)), 1)
    assertClose(calculator.calc(x), expected, 1e-4)
    net.trainMode()
    (step := stepsOn(net, lambda: case.randomData(len(x)), rng))()  # A batch norm looks once at what it has loaded.
    assertOnlyQueues(events, step)
