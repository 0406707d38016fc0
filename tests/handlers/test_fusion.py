import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import puzzle
from puzzle.cost import MSE
from puzzle.handlers import Calculator
from puzzle.kernels import ConvAlgo
from puzzle.modules import (
    Activation,
    AvgPool2D,
    BatchNorm2D,
    Conv2D,
    Dropout,
    Flatten,
    Glue,
    Linear,
    MaxPool2D,
    Module,
    ModuleError,
    relu,
)
from puzzle.optimizers import MomentumSGD
from tests.handlers.test_handlers import trainerOf
from tests.helpers import assertClose, chain, gain, generators, normal


class Hook(Module):
    """Passes its input on, and calls something on the way forward and on the way back."""

    def __init__(self, forward=None, backward=None):
        super().__init__()
        self.onForward, self.onBackward = forward or (lambda _: None), backward or (lambda _: None)

    def updateData(self, data):
        self.onForward(data)
        self.data = data.copy()

    def updateGrad(self, grad):
        self.onBackward(grad)
        self.grad = grad


LAYERS = {
    "conv": lambda: Conv2D(16, 16, 3, pad=1),
    "conv5": lambda: Conv2D(16, 16, 5, pad=2, useBias=False, groups=2),
    "relu": lambda: Activation(relu),
    "tanh": lambda: Activation("tanh"),
    "sliced": lambda: Activation(relu, slc=slice(50)),
    "pool": MaxPool2D,
    "wide pool": lambda: MaxPool2D(3, 1, 1),
    "mean": lambda: AvgPool2D(3, 1, 1),
    "norm": lambda: BatchNorm2D(16),
    "dropout": Dropout,
    "block": lambda: chain(Activation(relu), Conv2D(16, 16, 1)),
    "user's": Hook,
}
recipes = st.lists(st.sampled_from([*LAYERS, "conv", "conv", "relu", "pool"]), max_size=7).filter(
    lambda names: names.count("pool") <= 2
)


@given(recipes, st.sampled_from([(np.float32, 1e-3), (np.float64, 1e-9)]), generators)
def test_fusion_changes_no_result(names, precision, rng):
    x, target = normal(rng, 6, 16, 13, 11), normal(rng, 6, 2)

    def run(fuse):
        puzzle.seed(0)
        net = chain(*(LAYERS[name]() for name in names), Flatten())
        features = Calculator(net).calc(x).shape[1]
        net.extend([Linear(features, 5), Activation(relu), Linear(5, 2)])
        net.calcMode(precision[0])
        trainerOf(net, MSE(), MomentumSGD(1e-3), batchsize=4, fuse=fuse).train(x, target)
        gradients = np.concatenate([var.grad.get().ravel() for var in net.getVarTable()])
        return Calculator(net, fuse=fuse).calc(x), gradients

    for fused, plain in zip(run(True), run(False), strict=True):
        assertClose(fused, plain, precision[1])


def test_neighbours_are_fused_unless_one_has_passes_of_its_own():
    class MyActivation(Activation):
        pass

    patched = Activation(relu)
    patched.updateGrad = lambda grad: Activation.updateGrad(patched, grad)
    net = chain(
        *(Conv2D(1, 1, 1), Activation(relu), MaxPool2D(), MaxPool2D()),
        *(chain(Conv2D(1, 1, 1)), MaxPool2D(), Activation(relu)),
        *(Conv2D(1, 1, 1), MyActivation(relu)),
        *(Conv2D(1, 1, 1), MaxPool2D(useMask=True)),
        *(Linear(1, 1), Activation(relu), Linear(1, 1), patched),
    )

    rows = puzzle.profile(net, (1, 1, 16, 16), rounds=1).layers

    assert [row.kind.count("+") + 1 for row in rows] == [3, 1, 3, 2, 1, 1, 2, 1, 1]


@pytest.mark.parametrize("tied", [False, True])
def test_stale_gradients_never_leak_into_a_step(tied, rng):
    x = normal(rng, 4, 3)

    def run(fuse):
        puzzle.seed(0)
        net = chain(Linear(3, 3), Activation(relu), Linear(3, 3))
        if tied:
            net[2].setVar("W", net[0].getVar("W"))
        for var in net.getVarTable():
            var.grad.fill(np.nan)
        trainerOf(net, MSE(), fuse=fuse).train(x, x)
        return np.concatenate([np.ravel(var.data) for var in net.getVarTable()])

    assert np.isfinite(run(True)).all()
    assertClose(run(True), run(False))


def test_a_patched_class_is_not_fused(monkeypatch):
    monkeypatch.setattr(Conv2D, "updateData", lambda self, data: setattr(self, "data", data * 7))

    assert Calculator(chain(Conv2D(1, 1, 1), Activation(relu))).calcFromHost([[[[1]]]]) == 7


@pytest.mark.parametrize(("layer", "shape"), [(Conv2D(1, 1, 1), (2, 1, 1, 1)), (Linear(1, 1), (2, 1))])
def test_overwriting_a_fused_relus_output_is_an_error(layer, shape):
    net = chain(layer, Activation(relu), Hook(lambda data: data.fill(1)))

    with pytest.raises(ModuleError, match="its output was overwritten"):
        trainerOf(net, MSE()).train(np.ones(shape), np.ones(shape))


def test_the_two_gradients_may_use_different_algorithms(rng):
    x, target = normal(rng, 2, 1, 8, 8), normal(rng, 2, 4, 8, 8)

    def run(algo):
        puzzle.seed(0)
        net = chain(Conv2D(1, 4, 1), Conv2D(4, 4, 3, pad=1), Activation(relu))
        net[1].bwdDataAlgo = algo
        trainerOf(net, MSE()).train(x, target)
        return net[0].vars["W"].grad

    assertClose(run(ConvAlgo.winograd), run(None))


def test_reading_a_fused_module_in_mid_step_names_the_way_out(rng):
    seen, x = [], normal(rng, 2, 1, 3, 3)
    conv = Conv2D(1, 2, 1)
    net = chain(conv, Activation(relu), Hook(lambda _: seen.append(conv.data.get())))

    with pytest.raises(ModuleError, match=r"`data` was fused away .* fuse=False"):
        Calculator(net).calc(x)
    assert conv.data is None
    Calculator(net, fuse=False).calc(x)
    assertClose(seen[0], conv(x))


def test_dead_buffers_are_dropped_in_mid_step(rng):
    gradients, alive = [], []
    late = Hook(backward=lambda grad: gradients.append(weakref.ref(grad)))
    early = Hook(backward=lambda _: alive.append(gradients[-1]() is not None))
    late.updateGrad = lambda grad: setattr(late, "grad", grad.copy()) or late.onBackward(grad)
    net = chain(Linear(2, 2), early, Linear(2, 2), late, Linear(2, 2))

    for fuse in (True, False):
        trainerOf(net, MSE(), fuse=fuse).train(normal(rng, 2, 2), normal(rng, 2, 2))
    assert alive == [False, True]


def test_a_callback_may_change_the_net():
    net = chain(Activation(relu))
    outputs = Calculator(net, lambda _: net.append(Activation("clip", args=(0, 1))), 1).calcFromHost([[5], [5]])

    assert outputs.tolist() == [[5], [1]]


@pytest.mark.parametrize("order", [1, -1])
def test_a_glue_that_runs_a_tied_module_adds_to_its_gradient(order):
    layer, twin = gain(1), gain(0)
    twin.setVar("W", layer.getVar("W"))
    glue = Glue(None, lambda x, _: twin(x), lambda g, _: twin.backward(g, momentum=1.0) or twin.grad)
    trainerOf(chain(Flatten(), *[layer, glue][::order]), MSE()).train([[1.0]], [[2.0]])

    assertClose(layer.W, [[1.2]])
