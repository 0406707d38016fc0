"""The nets that came from PuzzleLib. tests/compat/test_nets.py holds their layers to its own."""

import contextlib
import math
import time
from types import SimpleNamespace

import numpy as np
import pytest

import puzzle
from puzzle import models
from puzzle.containers import Parallel, Sequential
from puzzle.cost import MSE
from puzzle.handlers import Trainer
from puzzle.modules import Dropout, Linear, ModuleError
from puzzle.optimizers import SGD
from puzzle.variable import weightsAboutToBeLoaded
from tests.helpers import normal
from tests.numpy_callers import numpyCallersIn


def pooledOver(size, net):
    """For a smaller picture than it was made for."""
    net.graph[-3 if isinstance(net[-1], Linear) else -2].size = size
    return net


def smallYolo():
    net = models.loadMiniYolo(None, 5)
    net.modules["fc25"] = Linear(1024, 512, initscheme="he")
    return net


SMALL = {
    "NiN": (lambda: pooledOver(1, models.loadNiNImageNet(None)), (2, 3, 67, 67)),
    "InceptionBN": (lambda: pooledOver(2, models.loadInceptionBN(None)), (3, 3, 33, 33)),
    "InceptionV3": (lambda: pooledOver(2, models.loadInceptionV3(None)), (2, 3, 107, 107)),
    "UNet": (lambda: models.loadUNet(None), (1, 1, 16, 16)),
    "MiniYolo": (smallYolo, (1, 3, 33, 33)),
    "WaveToLetter": (lambda: models.loadW2L(None, 3, 4), (1, 3, 57)),
    "OpenPoseCOCO": (lambda: models.loadCOCO(None), (1, 3, 16, 8)),
    "OpenPoseMPI": (lambda: models.loadMPI(None), (1, 3, 16, 8)),
    "SentiNet": (lambda: models.buildSentiNet(9, (2, 3), None, 6, 4, 0.5, branchMaps=5), (3, 6)),
}
EACH_NET = pytest.mark.parametrize(
    "name", [name if name == "SentiNet" else pytest.param(name, marks=pytest.mark.slow) for name in SMALL]
)


def narrowed(module, shape):
    """The same layers and wiring with a sixteenth of the maps, for the check is slow on the whole."""
    if isinstance(module, Sequential | Parallel):
        twin = type(module)()
        for place, child in enumerate(module):
            twin.append(narrowed(child, shape[place] if isinstance(module, Parallel) else twin.dataShapeFrom(shape)))
        return twin
    arguments = module._arguments() | {"name": None}
    arguments |= {key: shape[1] for key in ("inmaps", "maps", "insize") if key in arguments}
    arguments |= {key: math.ceil(arguments[key] / 16) for key in ("outmaps", "outsize") if key in arguments}
    return type(module)(**arguments)


def smallCase(name, rng, isNarrow=False):
    build, shape = SMALL[name]
    with weightsAboutToBeLoaded() if isNarrow else contextlib.nullcontext():
        net = build()
    net = narrowed(net, shape) if isNarrow else net
    data = rng.integers(9, size=shape, dtype=np.int32) if name == "SentiNet" else normal(rng, *shape)
    return net, data, normal(rng, *net.dataShapeFrom(shape))


@EACH_NET
def test_a_step_reaches_every_weight_and_lowers_the_error(name, rng):
    (net, data, target), cost, errors = smallCase(name, rng), MSE(), []
    for layer in net.getAllByType(Dropout):
        layer.p = 0.0
    (optimizer := SGD(learnRate=0.0)).setupOn(net)
    trainer = Trainer(net, cost, optimizer, lambda _: errors.append(cost.getError()))
    trainer.train(data, target, random=False)
    squares = {
        paths[0]: float(np.square(var.grad.get(), dtype=float).sum()) for var, paths in net.getVarTable().items()
    }

    optimizer.learnRate = 0.01 * errors[0] / sum(squares.values())  # By the slope, the error would fall by 1%.
    for _ in range(2):
        trainer.train(data, target, random=False)

    assert [path for path, square in squares.items() if path.endswith(".W") and not square > 0] == []
    assert 0.001 < 1 - errors[2] / errors[1] < 0.02


@EACH_NET
def test_a_step_runs_in_the_tuned_kernels(name, rng):
    net, data, target = smallCase(name, rng, isNarrow=name != "SentiNet")
    (optimizer := SGD(learnRate=0.0)).setupOn(net)
    trainer = Trainer(net, MSE(), optimizer)

    assert numpyCallersIn(lambda: trainer.train(data, target)) - {"takeRows"} == set()


@EACH_NET
def test_the_gradients_match_finite_differences(name, rng):
    report = puzzle.gradientCheck(*smallCase(name, rng, isNarrow=name != "SentiNet"), MSE())

    assert report, str(report)


def test_the_nets_end_in_logits():
    with weightsAboutToBeLoaded():
        nets = models.loadUNet(None), models.loadInceptionBN(None), models.loadMiniYolo(None, 7)

    assert [net[-1].name for net in nets] == ["score", "fc1", "fc27"]


@pytest.mark.parametrize("isOldGensim", [False, True])
def test_a_word_takes_the_vector_of_its_first_form(isOldGensim):
    vectors = {"b_VERB": [3, 3], "b_NOUN": [2, 2], "a_S": [5, 5], "a": [1, 1], "c_noun": [4, 4]}

    class Old(SimpleNamespace):
        __getitem__ = vectors.__getitem__

    words = {"": 0, "a": 1, "b": 2, "c": 3}
    net = models.buildSentiNet(words, [1], Old(vocab=set(vectors)) if isOldGensim else vectors, 3, 2, 0.1)
    rows = net["embedder"].W.get()

    assert rows[:3].tolist() == [[0, 0], [1, 1], [2, 2]]
    assert 0 < abs(rows[3]).max() <= 0.1
    assert 0 <= time.time() - net.getAttr("timestamp") < 600
    assert puzzle.load(net.save())["embedder"].getVocabulary() == words


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: models.buildSentiNet(5, [4], None, 3, 2, 1), r"from 1 to sentlength, 3; got \[4\]"),
        (lambda: models.buildSentiNet(5, [], None, 3, 2, 1), "branches must be"),
        (lambda: models.buildSentiNet({"a": 0}, [1], {"a": [1]}, 3, 2, 1), r"embsize is 2, but w2v\['a'\] has"),
        (lambda: models.loadMiniYolo(None, 0), "numOutput must be"),
        (lambda: models.loadW2L(None, 3, "29"), "nlabels must be"),
    ],
)
def test_misuse_is_named(misuse, message):
    with pytest.raises(ModuleError, match=message):
        misuse()
