"""The benchmark's two sides do the same work. Nothing is timed."""

import dataclasses
import json
import subprocess
import sys
import types
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from benchmarks import __main__ as command
from benchmarks import floor, kinds, models, nets, puzzle_side, threads
from benchmarks.cases import CASES, GROUPS, Case
from benchmarks.training import Row, lossesAgree
from puzzle.backends import cpu
from puzzle.models import loadVGG
from puzzle.modules import Flatten, Linear
from puzzle.optimizers import SGD, Adam, MomentumSGD
from puzzle.variable import weightsAboutToBeLoaded
from tests.helpers import onThreads
from tests.numpy_callers import numpyCallersIn

pytestmark = pytest.mark.cpuOnly

TINY = {name: dataclasses.replace(case, batchShape=(3, *case.batchShape[1:])) for name, case in CASES.items()} | {
    "vgg16": Case(lambda: nets.chain(loadVGG(None, "11", withLinear=False), Flatten()), (2, 3, 32, 32), SGD),
    # Deep batch norm over a few values magnifies rounding at the usual rate.
    "resnet18": Case(nets.resNet18, (4, 3, 64, 64), lambda: MomentumSGD(1e-4)),
    "mobilenet": Case(nets.mobileNet, (4, 3, 64, 64), lambda: MomentumSGD(1e-4)),
    "transformer": Case(lambda: nets.transformer(tokens=9), (3, 9, 256), Adam),
    "unet": Case(lambda: kinds.uNet(maps=4), (2, 3, 16, 16), Adam),
    "unet-bilinear": Case(lambda: kinds.uNet(bilinear=True, maps=4), (2, 3, 16, 16), Adam),
    "resnet50": Case(kinds.resNet50, (4, 3, 64, 64), lambda: MomentumSGD(1e-6)),
    "convnext": Case(lambda: kinds.convNeXt((8, 16), (1, 2)), (2, 3, 32, 32), Adam),
    "efficientnet": Case(kinds.efficientNet, (4, 3, 64, 64), lambda: MomentumSGD(1e-4)),
    "diffusion": Case(lambda: kinds.diffusion(64), (2, 3, 8, 8), Adam, classAxis=None),
    "gan-decoder": Case(lambda: kinds.ganDecoder(4), (3, 100, 1, 1), Adam, classAxis=None),
    "audio": Case(kinds.audio, (3, 1, 4000), MomentumSGD),
    "volumes": Case(kinds.volumes, (3, 1, 16, 16, 16), MomentumSGD),
    "bert": Case(lambda: kinds.bert(50, 9, 24, 2), (3, 9), Adam, words=50),
    "gpt": Case(lambda: kinds.gpt(50, 9, 24, 2), (3, 9), Adam, words=50, classAxis=-1),
    "tagger": Case(lambda: kinds.tagger(50), (3, 9), Adam, words=50, classAxis=-1),
    "graph": dataclasses.replace(CASES["graph"], batchShape=(30, 256)),
    "recommender": Case(lambda: kinds.recommender(50), (3, 16), Adam, words=50),
}


def firstLosses(step, lastLoss):
    return [(step(), lastLoss())[1] for _ in range(3)]


@pytest.mark.parametrize("name", TINY)
def test_both_sides_give_the_same_losses(name, tmp_path):
    pytest.importorskip("torch")
    from benchmarks import torch_side

    ours = firstLosses(*puzzle_side.prepare(TINY[name], tmp_path, "float32", tune=False))
    with np.load(tmp_path / "batch.npz") as batch:
        theirs = firstLosses(*torch_side.prepare(json.loads((tmp_path / "recipe.json").read_text()), batch, "eager"))

    assert lossesAgree(ours, theirs), (ours, theirs)


@pytest.mark.parametrize("name", GROUPS["kinds"])
def test_no_kind_of_net_leaves_its_activations_to_numpy(name, tmp_path):
    callers = numpyCallersIn(puzzle_side.prepare(TINY[name], tmp_path, "float32", tune=False)[0])
    assert callers == {"takeRows"}  # It gathers the batch.


@pytest.mark.parametrize("obstacle", [None, "this processor is old"])
def test_both_sides_are_timed_in_bfloat16_where_the_processor_has_it(obstacle, monkeypatch, capsys):
    pytest.importorskip("torch")
    measured = []
    monkeypatch.setattr(command, "tunedPathObstacle", lambda device: None)
    monkeypatch.setattr(cpu, "bfloat16Obstacle", lambda: obstacle)
    monkeypatch.setattr(command, "measure", lambda *args: measured.append(args[:3:2]) or Row(1, {"eager": 2}, 0, 0))
    monkeypatch.setattr(sys, "argv", ["benchmarks", "mlp", "tabular", "--no-floor"])
    command.main()

    assert measured == [("mlp", "float32"), ("tabular", "float32"), *[("mlp", "bfloat16")] * (not obstacle)]
    assert (f"skipped, because {obstacle}" if obstacle else "| 2.00x | 1.2x |") in capsys.readouterr().out


@pytest.mark.parametrize("variant", ["eager", "graphs"])
def test_the_peer_serves_a_recipe_for_a_gpu(variant, tmp_path, monkeypatch, capsys):
    """CUDA is a mock, whose capture runs the step as usual; and the tensors stay on the CPU."""
    torch = pytest.importorskip("torch")
    from benchmarks import torch_side

    ours = firstLosses(*puzzle_side.prepare(TINY["mlp"], tmp_path, "tf32", tune=False))
    recipe, prepare = json.loads((tmp_path / "recipe.json").read_text()), torch_side.prepare
    (tmp_path / "recipe.json").write_text(json.dumps(recipe | {"device": "cuda:0"}))
    cuda = mock.MagicMock(torch.cuda, get_device_name=lambda: "H100", max_memory_reserved=lambda: 5)
    untouched = dict.fromkeys(["backends", "set_flush_denormal", "set_num_threads"], mock.Mock())
    monkeypatch.setattr(torch_side, "torch", types.SimpleNamespace(**vars(torch) | untouched | {"cuda": cuda}))
    monkeypatch.setattr(torch_side, "prepare", lambda _, *rest: prepare(recipe, *rest))
    monkeypatch.setattr(sys, "stdin", ["2"])
    torch_side.main(tmp_path, 1, variant)
    greeting, turn = map(json.loads, capsys.readouterr().out.splitlines())

    assert lossesAgree(ours, greeting["losses"])
    assert (greeting["description"].endswith(f"{variant} (H100)"), turn["peakBytes"]) == (True, 5)
    assert cuda.CUDAGraph().replay.call_count == (3 if variant == "graphs" else 0)


def test_the_peers_do_not_import_puzzle():
    pytest.importorskip("torch")
    script = "import sys, benchmarks.torch_side, benchmarks.inference_peers; sys.exit('puzzle' in sys.modules)"

    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[1], check=True)


@pytest.mark.parametrize(
    ("name", "count"),
    [("resnet18", 11_689_512), ("mobilenet", 4_231_976), ("resnet50", 25_557_032), ("efficientnet", 5_288_548)],
)
def test_nets_have_their_published_sizes(name, count):
    assert CASES[name].build().numOfParams() == count


@pytest.mark.parametrize("name", models.MODELS)
def test_a_model_has_the_plan_of_its_sequential_form(name):
    with weightsAboutToBeLoaded():
        model, sequential = models.MODELS[name](), CASES[name].build()

    assert models.stepsOf(model, CASES[name].batchShape) == models.stepsOf(sequential, CASES[name].batchShape)


@pytest.mark.slow
def test_a_model_is_timed_on_the_work_of_its_sequential_form(monkeypatch):
    monkeypatch.setitem(CASES, "resnet18", TINY["resnet18"])

    assert models.compare("resnet18", rounds=1)["Same loss"] == "yes"


def test_the_spread_over_many_threads_counts_the_tasks_of_shared_jobs():
    with onThreads(32):
        jobs = threads.spreadOf(TINY["fashion"], steps=1).jobs
    spread = threads.Spread(10.0, [threads.Job(48, 6.0), threads.Job(4, 2.0), threads.Job(2, 0.0)])

    assert max(job.tasks for job in jobs) >= 32
    assert (spread.serialShare, spread.fewestTasks, spread.bestSpeedUp(32)) == pytest.approx((0.2, 4, 10 / 2.75))


def test_the_ratio_is_to_the_faster_peer():
    assert Row(2.0, {"eager": 8.0, "compiled": 6.0}, 0, 0).ratio == 3


def test_least_traffic_counts_an_input_of_two_branches_once():
    case = Case(lambda: nets.chain(*nets.residual(Linear(5, 3), shortcut=Linear(5, 3))), (7, 5), Adam)

    assert floor.leastBytes(case) == 2 * 4 * (4 * 36 + 7 * 5)


def test_a_net_of_tokens_has_a_floor():
    work = floor.workOf(TINY["gpt"])

    assert work.operations >= 6 * 27 * (2 * 12 * 24 * 24 + 24 * 50)
    assert work.traffic > 2 * 4 * 4 * TINY["gpt"].build().numOfParams()
