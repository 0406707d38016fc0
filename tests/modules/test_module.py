import numpy as np
import pytest
from numpy.testing import assert_array_equal

from puzzle.kernels.layout import isContiguous
from puzzle.modules import Conv2D, Linear, Module, ModuleError
from tests.helpers import chain, laidOut, normal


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
