import numpy as np
import pytest

from puzzle.cost import CrossEntropy
from puzzle.datasets import loadDigits
from puzzle.handlers import Calculator, Trainer, Validator
from puzzle.models import loadLeNet, loadResNet, loadVGG
from puzzle.modules import AvgPool2D, Conv2D, ModuleError
from puzzle.optimizers import Adam
from tests.helpers import assertClose, normal, stateOf


def test_lenet_learns_digits():
    images, labels = loadDigits()
    images = np.pad(images.repeat(3, axis=2).repeat(3, axis=3), [(0, 0), (0, 0), (2, 2), (2, 2)])
    net, optimizer = loadLeNet(None), Adam()
    optimizer.setupOn(net)
    for _ in range(3):
        Trainer(net, CrossEntropy(), optimizer, batchsize=32).train(images[300:], labels[300:])

    assert net.numOfParams() == 838_858
    assert Validator(net, CrossEntropy()).validate(images[:300], labels[:300]) < 0.1


def test_vgg16_has_the_published_size_and_ends_in_logits():
    net = loadVGG(None, "16", initscheme="uniform")

    assert (net.name, net.numOfParams(), net[-1].name) == ("VGG_ILSVRC_16_layers", 138_357_544, "fc8")
    assert net.dataShapeFrom((2, 3, 224, 224)) == (2, 1000)
    assert net["conv5_3"].W.shape == (512, 512, 3, 3)


@pytest.mark.parametrize(("layers", "convolutions"), [("11", 8), (19, 16)])
def test_vgg_starts_with_weights_that_carry_a_signal(layers, convolutions, rng):
    net, x = loadVGG(None, layers, "avg", withLinear=False, actInplace=True), normal(rng, 2, 3, 32, 32)
    features = Calculator(net).calcFromHost(x)

    assert (len(net.getAllByType(Conv2D)), len(net.getAllByType(AvgPool2D))) == (convolutions, 5)
    assert 0.01 < features.std() < 10
    net.calcMode(np.float64)
    assertClose(features, net(x), 2e-5)


def test_resnet50_has_the_published_size_and_names(rng):
    net = loadResNet(None, 50, actInplace=True)

    assert (net.name, net.numOfParams()) == ("ResNet-50", 25_557_032)
    assert (net.getByName("res3a_branch2a").stride, net.getByName("bn5c_branch2c").maps) == ((2, 2), 2048)
    assert net(normal(rng, 1, 3, 224, 224)).shape == (1, 1000)


@pytest.mark.parametrize(("layers", "parameters"), [(18, 11_689_512), (34, 21_797_672)])
def test_the_shallow_resnets_have_the_published_sizes(layers, parameters):
    net = loadResNet(None, layers)

    assert (net.numOfParams(), net.dataShapeFrom((2, 3, 224, 224))) == (parameters, (2, 1000))


def test_a_model_loads_its_checkpoint_and_draws_nothing(tmp_path):
    net = loadLeNet(None)
    net.save(tmp_path / "lenet.hdf", compress=None)
    position = np.random.get_state()[2]

    assert stateOf(loadLeNet(tmp_path / "lenet.hdf")) == stateOf(net)
    assert np.random.get_state()[2] == position


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: loadVGG(None, "13"), "one of 11, 16, 19, got '13'"),
        (lambda: loadVGG(None, "16", poolmode="min"), "got 'min'"),
        (lambda: loadLeNet("lenet.hdf"), "cannot load 'lenet.hdf': No such file"),
    ],
)
def test_misuse_is_named(misuse, message):
    with pytest.raises(ModuleError, match=message):
        misuse()
