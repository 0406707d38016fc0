"""What programs did on purpose before assignments were checked still works."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest

import puzzle
from puzzle import modules as m
from puzzle.containers import Container
from puzzle.handlers import Calculator
from puzzle.optimizers import Hook
from tests.helpers import chain, gain, tensor
from tests.mistakes.support import ONE, ZERO, column, toldOnce, trainerOf


def test_a_wrapper_may_lend_its_child_another_weight_for_a_pass():
    class Halving(Container):
        def updateData(self, data):
            layer = self["fc"]
            usual, layer.W = layer.W, layer.W * 0.5
            self.data = layer(data)
            layer.W = usual

    net = Halving().append(gain(4, "fc"))

    assert (float(net(ONE)), float(net(ONE)), float(net.getVar("fc.W").data)) == (2, 2, 4)


def test_a_subclass_that_rounds_in_eval_mode_keeps_its_exact_weights(caplog):
    class Rounding(m.Linear):
        def evalMode(self):
            super().evalMode()
            self.W = tensor(self.vars["W"].data.get().round())

        def trainMode(self):
            super().trainMode()
            self.W = self.vars["W"].data

    layer = Rounding(1, 1)
    layer.W = [[2.25]]
    assert Calculator(layer).calcFromHost(ONE) == 2
    layer.trainMode()

    assert float(layer(ONE)) == 2.25
    assert toldOnce(caplog, "its own code has assigned W")


class Namesakes(m.Module):
    def __init__(self):
        super().__init__()
        for name in ("bias", "flat", "held", "filled"):
            self.setVar(name, puzzle.Variable(tensor([[0]])))
        self.bias, self.flat, self.held, self.filled = True, self.flat.ravel(), self.vars["held"], tensor([[3]])


@pytest.mark.parametrize("clone", [lambda x: x, copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_constructor_may_keep_something_else_under_a_variables_name(clone):
    layer = clone(Namesakes())

    assert (layer.bias, layer.flat.shape, layer.held) == (True, (1,), layer.vars["held"])
    assert [float(var.data) for var in layer.vars.values()] == [0, 0, 0, 3]


def test_a_pickle_that_keeps_assigned_values_beside_the_registered_ones_gives_the_assigned():
    layer, norm = gain(1), m.BatchNorm(1)
    vars(layer)["W"], vars(norm)["mean"] = tensor([[5]]), tensor([[[[2]]]])
    layer, norm = pickle.loads(pickle.dumps((layer, norm)))

    assert (float(layer(ONE)), float(norm.mean), float(norm.attrs["mean"])) == (5, 2, 2)


def test_dataclasses_may_be_modules_and_hooks():
    @dataclasses.dataclass(eq=False)
    class Scaled(m.Identity):
        factor: float = 2

        def __post_init__(self):
            super().__init__()

    @dataclasses.dataclass(frozen=True, slots=True)
    class Idle(Hook):
        rate: float = 1

    assert (Scaled().factor, Idle().rate) == (2, 1)


@pytest.mark.parametrize("look", [dict.get, dict.__getitem__])
def test_a_net_may_hold_an_object_that_answers_to_any_attribute(look):
    net = chain(gain(1))
    net.config = net[0].config = type("Config", (dict,), {"__getattr__": look})(a=1)
    trainerOf(net).train(ONE, ZERO)

    assert float(puzzle.load(net.save())(ONE)) == pytest.approx(0.9)


def test_editing_a_shallow_copy_leaves_the_original_whole():
    net, layer = chain(gain(2), gain(3)), m.Linear(1, 1)
    trunk, unbiased = copy.copy(net), copy.copy(layer)
    trunk.graph, unbiased.useBias = net.graph[:1], False

    assert (float(trunk(ONE)), float(net(ONE)), list(layer.vars), list(unbiased.vars)) == (2, 6, ["W", "b"], ["W"])


@pytest.mark.warned
@pytest.mark.parametrize("mapsFirst", [False, True])
def test_batch_norm_can_be_pruned_by_hand(mapsFirst):
    norm = m.BatchNorm(3, sscale=0, epsilon=0)
    norm.maps = 2 if mapsFirst else 3
    for name in ("scale", "bias", "mean", "var"):
        setattr(norm, name, tensor(getattr(norm, name).get()[:, :2]))
    norm.maps = 2

    assert Calculator(puzzle.load(norm.save())).calcFromHost([[1, 2]]).tolist() == [[1, 2]]


def test_a_count_that_was_set_back_stays_so_in_a_checkpoint():
    norm = m.BatchNorm(1)
    norm(column(10, 12))
    norm.numOfProps = 0
    (norm := puzzle.load(norm.save()))(column(0, 2))

    assert float(norm.mean) == 1


def test_a_handlers_own_callback_may_have_the_name_of_the_macro_batch_method():
    class Counting(Calculator):
        calls = 0

        def onMacroBatchFinish(self, handler):
            self.calls += 1

    handler = Counting(gain(1))
    handler.calcFromHost(np.ones((2, 1)), 1, handler.onMacroBatchFinish)

    assert handler.calls == 2


def test_a_users_property_hears_of_the_mode():
    class Switched(m.Identity):
        train = property(lambda self: self.modes[-1], lambda self, value: self.modes.append(value))

        def __init__(self):
            self.modes = []
            super().__init__()

    (layer := Switched()).evalMode()

    assert layer.modes == [True, False]
