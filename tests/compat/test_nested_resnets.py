"""Release 0.1.0 kept each block of PuzzleLib's ResNets in a container. What it saved of them still loads."""

import functools
import io
import pickle
import shutil

import h5py
import numpy as np
import pytest

from puzzle import models
from puzzle.checkpoint import CheckpointError, loadSafetensors, saveSafetensors
from puzzle.compat import nets
from puzzle.cost import MSE
from puzzle.handlers import Trainer
from puzzle.models.blocks import addBlock
from puzzle.models.weights import withWeights
from puzzle.modules import Conv2D, Identity, InitScheme, Linear
from puzzle.optimizers import MomentumSGD
from puzzle.variable import weightsAboutToBeLoaded
from tests.helpers import chain, normal, stateOf

BLOCKS = 7  # Enough for the paths to sort differently in the two forms.


def small(isNested):
    net = chain(Conv2D(1, 4, 1, name="conv1"), *(Identity(name=name) for name in "abc"), name="net")
    for number in range(BLOCKS):
        with weightsAboutToBeLoaded():
            block = nets.residBlock(4, 1, 1, str(number), False, False, False, None)
        net.append(block) if isNested else addBlock(net, *[block.pop() for _ in range(4)][::-1])
    if not isNested:
        net._formerName = functools.partial(nets.nestedName, BLOCKS)
    return net.append(Linear(2, 2))  # A head of the program's own, which goes by its number.


def numbered(net):
    for number, var in enumerate(net.getVarTable()):
        var.data.fill(number)
    return net


def optimizerOf(net, isGlobal):
    (optimizer := MomentumSGD()).setupOn(net, useGlobalState=isGlobal)
    return optimizer


def momenta(optimizer):
    return [optimizer._states.byPath[paths[0]]["mom"] for paths in optimizer.module.getVarTable().values()]


def savedStates(net, isGlobal, isOld):
    for number, momentum in enumerate(momenta(optimizer := optimizerOf(net, isGlobal))):
        momentum.fill(number)
    with h5py.File(image := io.BytesIO(optimizer.save()), "r+") as file:
        if isOld and isGlobal:
            del file["counters/.order"]
    return image.getvalue()


def assertNumbered(arrays):
    assert [np.unique(array.get()).tolist() for array in arrays] == [[number] for number in range(len(arrays))]


@pytest.mark.parametrize("unique", [False, True])
def test_weights_load_also_in_a_slice_inside_another_net(unique):
    old, new = numbered(small(True)), pickle.loads(pickle.dumps(small(False)))
    chain(new[:]).load(chain(old[:]).save(assumeUniqueNames=unique), assumeUniqueNames=unique)

    assert stateOf(new)[0] == stateOf(old)[0]


@pytest.mark.parametrize("usually", [False, True])
@pytest.mark.parametrize(("isNested", "unique"), [(True, False), (False, False), (False, True)])
def test_a_loader_finds_how_its_file_names_the_layers(isNested, unique, usually):
    file = numbered(small(isNested)).save(assumeUniqueNames=unique)
    net = withWeights(lambda _: small(False), file, "none", InitScheme.he, usually)

    assertNumbered([var.data for var in net.getVarTable()])


def test_a_file_of_neither_form_is_told_by_the_present_paths():
    with pytest.raises(CheckpointError, match=r"no 'links/net\.1\.0\.res0_branch2a\.W'"):
        small(False).load(small(True)[:4].save(name="net"))


@pytest.mark.parametrize(("isNested", "isOld"), [(True, True), (True, False), (False, False)])
@pytest.mark.parametrize("isGlobal", [False, True])
def test_each_variable_gets_its_own_state_from_either_form(isNested, isOld, isGlobal):
    optimizer = optimizerOf(small(False), not isGlobal if isOld else isGlobal)
    optimizer.load(savedStates(small(isNested), isGlobal, isOld))

    assertNumbered(momenta(optimizer))


def test_safetensors_load(tmp_path):
    saveSafetensors(numbered(small(True)), tmp_path / "net.safetensors")
    loadSafetensors(net := small(False), tmp_path / "net.safetensors")

    assertNumbered([var.data for var in net.getVarTable()])


def test_a_run_goes_on_in_the_other_form(rng, tmp_path, caplog):
    def fitted(net, epochs, name):
        net.getByName("bn3_branch2c").freeze()
        trainer = Trainer(net, MSE(), optimizerOf(net, isGlobal=True))
        trainer.fit(data, data.repeat(4, axis=1), epochs=epochs, checkpoint=tmp_path / name)
        return net

    data, old = normal(rng, 6, 1, 2, 2), small(True)
    fitted(old, 1, "run.hdf")
    shutil.copy(tmp_path / "run.hdf", tmp_path / "copy.hdf")
    new = fitted(small(False), 2, "run.hdf")

    assert stateOf(new)[0] == stateOf(fitted(small(True), 2, "copy.hdf"))[0] != stateOf(old)[0]
    assert [module.name for _, module in new._walk() if module.frozen] == ["bn3_branch2c"]
    assert "goes on with other layers" in caplog.text


@pytest.mark.slow
def test_all_of_it_holds_for_resnet50(tmp_path):
    with weightsAboutToBeLoaded():
        old, new = numbered(models.loadResNet(None, 50)), nets.loadResNet(None, 50)
    new.load(old.save())
    (optimizer := optimizerOf(new, True)).load(savedStates(old, isGlobal=True, isOld=True))
    saveSafetensors(old, tmp_path / "net.safetensors")

    assertNumbered(momenta(optimizer))
    assert stateOf(new)[0] == stateOf(old)[0] == stateOf(nets.loadResNet(tmp_path / "net.safetensors", 50))[0]
