"""PuzzleLib's nets, in its own form."""

import copy
import importlib
import math
import pickle

import numpy as np
import pytest

from puzzle import models
from puzzle.errors import HandlerError
from puzzle.variable import weightsAboutToBeLoaded
from tests.compat.support import drawn, installed
from tests.helpers import assertClose, stateOf
from tests.models.trees import PUBLISHED, digestOf, treeOf

with installed():
    from PuzzleLib import Modules
    from PuzzleLib.Models import Nets
    from PuzzleLib.Models.Nets.Presets import SentiNet as presets
    from PuzzleLib.Models.Nets.ResNet import residBlock, residMiniBlock
    from PuzzleLib.Models.Nets.SentiNet import buildNet


def blank(name, **options):
    """Without weights, which would take seconds to draw."""
    file, function = PUBLISHED[name].call.split(".")
    loader = getattr(importlib.import_module(f"PuzzleLib.Models.Nets.{file}"), function)
    with weightsAboutToBeLoaded():
        return loader(*[None] * (name != "SentiNet"), **PUBLISHED[name].arguments, **options)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_net_has_puzzlelibs_layers_under_its_names(name):
    net, published = blank(name), PUBLISHED[name]

    assert digestOf(treeOf(net, net.name)) == published.digest
    assert (net.numOfParams(), net.train) == (published.parameters, True)
    assert net.dataShapeFrom((2, *published.inshape)) == (2, *published.outshape)
    assert all(child.name == key for _, module in net._walk() for key, child in module._parts())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("UNet", ["actInplace"]),
        ("NiN", ["actInplace"]),
        ("MiniYolo", ["actInplace"]),
        ("OpenPoseCOCO", ["inplace"]),
        ("InceptionBN", ["actInplace", "bnInplace"]),
        ("ResNet-50", ["actInplace", "bnInplace"]),
    ],
)
def test_working_in_place_changes_no_name(name, options):
    net = blank(name, **dict.fromkeys(options, True))
    layers = [x for x in net.getAllByType(Modules.Activation) if x.activation != "sigmoid"]

    assert digestOf(treeOf(net, net.name)) == PUBLISHED[name].digest
    assert all(layer.inplace for layer in layers + net.getAllByType(Modules.BatchNorm2D))


def test_nin_may_pool_by_the_mean():
    assert len(blank("NiN", poolmode="avg").getAllByType(Modules.AvgPool2D)) == 4
    with pytest.raises(ValueError, match="one of max, avg, got 'min'"):
        Nets.loadNiNImageNet(None, "min")


def test_a_loader_is_pickled_by_its_name():
    assert pickle.loads(pickle.dumps(Nets.loadUNet)) is Nets.loadUNet


def test_the_shallow_resnets_keep_their_blocks():
    with weightsAboutToBeLoaded():
        ours, theirs = models.loadResNet(None, 18), Nets.loadResNet(None, 18)

    assert list(theirs.getVarTable().values()) == list(ours.getVarTable().values())
    assert isinstance(theirs[-1], Modules.SoftMax)


@pytest.mark.parametrize(("inmaps", "stride", "convShortcut"), [(3, 2, True), (8, 1, False)])
def test_a_residual_block_is_made_of_the_small_ones(inmaps, stride, convShortcut, rng):
    block, x = residBlock(inmaps, 2, stride, "9z", convShortcut, False, False, "he"), drawn(rng, 4, inmaps, 6, 6)

    def part(x, branch, *sizes):
        mini = residMiniBlock(*sizes, "9z", branch, branch in ("2a", "2b"), False, False, "he")
        mini.load(block.save(name="", assumeUniqueNames=True), assumeUniqueNames=True)
        return mini(x)

    body = part(part(part(x, "2a", inmaps, 2, 1, stride, 0), "2b", 2, 2, 3, 1, 1), "2c", 2, 8, 1, 1, 0)
    side = part(x, "1", inmaps, 8, 1, stride, 0) if convShortcut else x

    assert (block.name, list(block.modules)) == (None, ["0", "1", "2", "3"])
    assert block.getByName("res9z_branch2b_relu").activation == "relu"
    assertClose(block(x), (body + side).get().clip(0))


def sentences(rng, count=200):
    """A quarter of them are of class 1, and only those have the word 1."""
    data, labels = rng.integers(2, 20, (count, 8), np.int32), (np.arange(count) % 4 == 0).astype(np.int32)
    data[labels == 1, 3] = 1
    return data, labels


def test_the_preset_splits_balances_and_learns(rng, capsys):
    data, labels = given = sentences(rng)
    before = copy.deepcopy(given)
    accuracy, net, trainData, valData, trainLabels, valLabels = presets.buildTrainValidate(
        data, labels, 20, embsize=16, padding=1, sentlength=6, epochs=10, branches=(1, 2)
    )

    assert accuracy == np.mean(net.predict(valData).argmax(axis=1) == valLabels) == 1
    assert (np.bincount(trainLabels).tolist(), np.bincount(valLabels).tolist()) == ([145, 145], [5, 5])
    assert (len(trainData), net.getAttr("sentlength"), net.getAttr("padding")) == (290, 6, 1)
    assert len(capsys.readouterr().out.splitlines()) == 10
    assert all(map(np.array_equal, given, before))
    with pytest.raises(HandlerError, match=r"2 \* padding = 108, got \(200, 8\)"):
        presets.buildTrainValidate(data, labels)


@pytest.mark.parametrize("saving", [True, False])
def test_the_best_epoch_is_the_last_of_the_lowest_that_count(saving, rng, monkeypatch, capsys):
    net, (data, labels), states = buildNet(20, [2], None, 8, 4, 0.25, branchMaps=3), sentences(rng, 20), []

    def validateFromHost(*args):
        states.append([var.data.get() for var in net.getVarTable()])
        return [0.0, 0.25, 0.5, 0.25, 0.75][len(states) - 1]

    monkeypatch.setattr("puzzle.compat.habits.Validator.validateFromHost", validateFromHost)
    result = presets.train(net, data, labels, data, labels, 2, 5, 1, saving, printing=False, optimizeNet=False)

    assert result == (net if saving else None, 0.75)
    assert all(map(np.array_equal, states[3 if saving else 4], (var.data.get() for var in net.getVarTable())))
    assert capsys.readouterr().out == ""
    with pytest.raises(HandlerError, match="none of 2 epochs"):
        presets.train(net, data, labels, data, labels, epochs=2, epochsBeforeSaving=2)


@pytest.mark.slow
@pytest.mark.parametrize("unique", [False, True])
@pytest.mark.parametrize("name", ["NiN", "InceptionBN", "UNet", "ResNet-50"])
def test_a_loader_reads_its_file_under_either_kind_of_names(name, unique):
    net, loader = blank(name), getattr(Nets, PUBLISHED[name].call.partition(".")[2])
    for number, var in enumerate(net.getVarTable()):
        var.data.fill(math.sin(number))

    assert stateOf(loader(net.save(assumeUniqueNames=unique), **PUBLISHED[name].arguments)) == stateOf(net)
