import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from puzzle import Variable, gradientCheck
from puzzle import modules as m
from puzzle.cost import MSE
from puzzle.kernels.layout import isContiguous
from puzzle.modules import Conv2D, Linear, Module, ModuleError
from tests.helpers import assertClose, chain, gain, laidOut, normal


class Spy(Module):
    def __init__(self, gain=1, secret=None, name=None):
        super().__init__(name)
        self.registerBlueprint(locals(), exclude=["secret"])

    def updateData(self, data):
        self.data = data

    def updateGrad(self, grad):
        self.grad = grad


@pytest.mark.parametrize("anyLayout", [False, True])
def test_a_users_module_gets_contiguous_arrays_unless_it_asks_otherwise(anyLayout, rng):
    spy, x = Spy(), laidOut(normal(rng, 2, 3, 4, 4), "channelsLast")
    spy.anyLayout = anyLayout
    spy(x)
    spy.backward(x)

    assert isContiguous(spy.inData) == isContiguous(spy.grad) == (not anyLayout)


def test_a_module_with_its_own_type_check_keeps_host_integers():
    class Lookup(Spy):
        def checkDataType(self, dtype):
            pass

    assert Lookup()(np.arange(3, dtype=np.int32)).dtype == np.int32
    assert Spy()(np.arange(3, dtype=np.int32)).dtype == np.float32


def test_the_blueprint_holds_the_arguments():
    assert Spy(3, "x").getBlueprint() == {"classname": "Spy", "scheme": {"gain": 3, "secret": None, "name": None}}


@pytest.mark.parametrize(
    ("scheme", "deviation"),
    [
        (None, 180**-0.5),
        ("none", 180**-0.5),
        ("xavier", 180**-0.5),
        ("he", (2 / 180) ** 0.5),
        (("xavier_normal", "out"), 720**-0.5),
        (("xavier_uniform", "avg"), 450**-0.5),
        ("gaussian", 0.3),
        ("uniform", 0.3 / 3**0.5),
    ],
)
def test_initial_weights_have_their_schemes_spread(scheme, deviation):
    options = {"initscheme": scheme, "wscale": 0.3}
    for layer in (
        Linear(180, 720, **options),
        Linear(180, 720, transpose=True, **options),
        Conv2D(20, 80, 3, **options),
    ):
        assert layer.W.get().std() == pytest.approx(deviation, rel=0.03)
        assert not layer.b.get().any()


def test_initial_weights_are_one_draw_from_numpys_global_generator():
    np.random.seed(3)
    layer = Linear(1100, 1001, initscheme="gaussian")
    np.random.seed(3)

    assert_array_equal(layer.W.get(), np.random.normal(size=(1100, 1001)).astype(np.float32))


def test_calc_mode_keeps_ties_and_rates():
    first, second = Linear(2, 2), Linear(2, 2)
    second.setVar("W", first.getVar("W"))
    first.vars["W"].learnRate = 0.5
    chain(first, second).calcMode(np.float64)

    assert first.W is second.W
    assert first.W.dtype == first.vars["W"].grad.dtype == np.float64
    assert second.vars["W"].learnRate == 0.5


def test_converting_one_of_two_tied_layers_does_not_leave_the_other_with_stale_weights():
    first, second = Linear(2, 2), Linear(2, 2)
    second.setVar("W", first.getVar("W"))
    first.calcMode(np.float64)

    with pytest.raises(ModuleError, match="call calcMode on every module that shares"):
        second([[1, 2]])


def test_sizes_and_name():
    layer = Linear(15, 16, name="fc")

    assert (layer.numOfParams(), layer.paramSize(), layer.paramSize("kb")) == (256, 1024, 1)
    assert str(layer) == "Module Linear (name: fc)"


def test_a_tied_module_and_its_views_follow_a_conversion_there_and_back():
    first, second = m.RNN(1, 1), m.RNN(1, 1)
    second.setVar("W", first.getVar("W"))
    assert second.params[0]["wi"].dtype == np.float32
    first.calcMode(np.float64)
    first.calcMode(np.float32)
    first.W.fill(3)

    assert second.W is first.W
    assert second.params[0]["wi"].get() == 3


def test_a_tied_prelu_refuses_slopes_of_another_type():
    first, second = m.PRelu(1), m.PRelu(1)
    second.setVar("slopes", first.getVar("slopes"))
    first.calcMode(np.float64)

    with pytest.raises(ModuleError, match="call calcMode on every module that shares"):
        second([[-1]])


def test_the_gradient_check_leaves_arrays_and_their_views_where_they_were(rng):
    layer = Linear(2, 2)
    before, view = layer.W.get(), layer.W[0]
    assert gradientCheck(layer, normal(rng, 3, 2), normal(rng, 3, 2), MSE())

    assert_array_equal(layer.W.get(), before, strict=True)
    layer.W.fill(7)
    assert_array_equal(view.get(), [7, 7])


@pytest.mark.parametrize("momentum", [0.0, 0.5])
def test_a_tie_inside_one_module_gets_both_terms(momentum, rng):
    layer, x, g = m.MultiHeadAttention(4, 2), normal(rng, 2, 3, 4), normal(rng, 2, 3, 4)
    layer.Wk.set(layer.Wq)
    layer(x)
    layer.backward(g)
    both = layer.vars["Wq"].grad.get() + layer.vars["Wk"].grad.get()
    layer.setVar("Wk", layer.getVar("Wq"))
    layer.vars["Wq"].grad.fill(1)
    layer.backward(g, momentum=momentum)

    assertClose(layer.vars["Wq"].grad, momentum + both)


def test_a_frozen_module_freezes_a_variable_that_it_is_given():
    layer = gain(1).freeze()
    layer.setVar("W", Variable(np.float32([[2]])))
    layer.backward(layer([[1]]))
    layer.updateParams(1)

    assert layer.W.get() == 2


@pytest.mark.parametrize(
    ("layer", "flag"), [(m.Embedder(1, 1, 1, learnable=False), "learnable"), (m.LayerNorm(1, affine=False), "affine")]
)
def test_learning_can_be_switched_on_and_off_later(layer, flag):
    for value in (True, False):
        setattr(layer, flag, value)

        assert {var.learnRate for var in layer.vars.values()} == {getattr(layer, flag)} == {value}


@pytest.mark.parametrize(
    ("layer", "shape", "name", "wrong"),
    [
        (m.Deconv2D(2, 3, 2), (1, 2, 3, 3), "b", (1, 1, 1, 1)),
        (m.GroupLinear(2, 3, 4), (1, 2, 3), "b", (4,)),
        (m.GroupLinear(2, 3, 4), (1, 2, 3), "W", (2, 4)),
        (m.GroupLinear(2, 3, 4, wmode="one"), (1, 2, 3), "W", (2, 3, 4)),
        (Linear(2, 2), (1, 2), "W", (4,)),
        (m.Embedder(2, 2, 2), (1, 2), "W", (4,)),
        (m.PRelu(2, sharedMaps=True), (1, 2), "slopes", (2,)),
        (m.LayerNorm(3), (2, 3), "scale", (4,)),
        (m.MultiHeadAttention(4, 2), (1, 2, 4), "Wo", (4, 3)),
    ],
)
def test_a_variable_of_the_wrong_shape_is_named_by_the_forward_pass(layer, shape, name, wrong):
    with pytest.raises(ModuleError, match=f"expected {name} of shape .* got {re.escape(str(wrong))}"):
        layer.setVar(name, Variable(np.ones(wrong, np.float32))) or layer(np.ones(shape, int))
