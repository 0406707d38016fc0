"""What is assigned to a weight, a statistic or a child takes effect everywhere, or is refused."""

import copy
import pickle

import numpy as np
import pytest
from pytest import approx  # noqa: PT013

import puzzle
from puzzle import modules as m
from puzzle.containers import Container, Graph, Parallel, Sequential
from puzzle.cost import MSE
from puzzle.errors import ContainerError, ModuleError
from puzzle.handlers import Calculator, Trainer
from puzzle.optimizers import Adam
from tests.helpers import assertClose, chain, gain, runPython, tensor
from tests.mistakes.support import ONE, ZERO, column, stepByHand, toldOnce, trainerOf


@pytest.mark.parametrize("form", [lambda x: x, lambda x: [x], lambda x: (x,), lambda x: iter([x])])
def test_layers_given_to_the_constructor_are_the_children(form):
    net, branches = Sequential(form(gain(2))), Parallel(form(gain(2)))

    assert (net.name, float(net(ONE)), float(branches([ONE])[0])) == (None, 2, 2)
    assert float(puzzle.load(net.save())(ONE)) == 2


@pytest.mark.parametrize("build", [lambda: m.SoftMax(-1), lambda: m.Flatten(1), lambda: Container([gain(1)])])
def test_an_argument_that_lands_in_the_name_is_told(build, caplog):
    build()

    assert toldOnce(caplog, "for its name")


def test_a_flag_that_lands_in_wscale_is_told(caplog):
    m.Linear(2, 2, False)

    assert toldOnce(caplog, "useBias=False")


ASSIGNMENTS = {
    "device array": lambda layer: setattr(layer, "W", tensor([[5]])),
    "other type": lambda layer: setattr(layer, "W", tensor([[5]], np.float64)),
    "host array": lambda layer: setattr(layer, "W", np.array([[5]])),
    "list": lambda layer: setattr(layer, "W", [[5.0]]),
    "variable": lambda layer: setattr(layer, "W", puzzle.Variable(tensor([[5]]))),
    "vars": lambda layer: layer.vars.update(W=puzzle.Variable(tensor([[5]]))),
    "data": lambda layer: setattr(layer.getVar("W"), "data", tensor([[5]])),
    "host data": lambda layer: setattr(layer.getVar("W"), "data", np.array([[5.0]])),
}


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("assign", ASSIGNMENTS.values(), ids=ASSIGNMENTS)
def test_an_assigned_weight_is_run_saved_and_trained(assign, flat):
    trainer = trainerOf(net := chain(gain(1)))
    trainer.optimizer.setupOn(net, useGlobalState=flat)
    trainer.train(ONE, ONE)
    assign(net[0])

    assert float(net(ONE)) == float(puzzle.load(net.save())(ONE)) == 5
    trainer.train(ONE, ZERO)
    assert float(net(ONE)) == float(net[0].W) == 4.5


def test_an_assigned_weight_keeps_its_ties_and_leaves_the_old_array_alone():
    first, second = gain(1), gain(1)
    second.setVar("W", first.getVar("W"))
    usual, first.W = first.W, tensor([[3]])

    assert (float(second(ONE)), float(usual)) == (3, 1)
    first.W = usual
    assert float(second(ONE)) == 1


def test_a_host_array_of_the_wrong_shape_is_refused_and_axes_of_one_do_not_matter(caplog):
    layer, conv = m.Linear(3, 2), m.Conv2D(1, 2, 1)
    before = layer.W.get()
    with pytest.raises(ModuleError, match=r"W of shape \(3, 2\), got \(2, 3\)"):
        layer.W = before.T
    with pytest.raises(ModuleError, match="cannot do without W"):
        layer.W = None
    conv.b = np.array([1, 2])

    assert layer.W.get().tolist() == before.tolist()
    assert conv.b.get().tolist() == [[[[1]], [[2]]]]
    layer.W, layer.b = tensor(np.ones((3, 4))), tensor(np.ones(4))
    assert puzzle.load(layer.save())(np.ones((1, 3))).get().tolist() == [[4] * 4]
    assert len(caplog.messages) == 2


def test_a_bias_can_be_added_switched_off_and_brought_back():
    layer = gain(1)
    layer.b = [2.0]
    assert (layer.useBias, float(puzzle.load(layer.save())(ONE))) == (True, 3)

    layer.useBias = False
    assert (float(layer(ONE)), layer.numOfParams(), float(puzzle.load(layer.save())(ONE))) == (1, 1, 1)
    layer.useBias = True
    assert float(layer(ONE)) == 3
    layer.b = None
    assert (layer.useBias, float(layer(ONE))) == (False, 1)


def test_two_variables_with_one_array_are_told(caplog):
    net = chain(gain(1), gain(2))
    net[1].W = net[0].W
    trainerOf(net).train(ONE, ZERO)

    assert toldOnce(caplog, "'0.W' and '1.W'", "setVar")


class Rounded(m.Linear):
    """It runs on rounded weights, and trains the exact ones."""

    def updateData(self, data):
        self.W = tensor(self.vars["W"].data.get().round())
        super().updateData(data)


def test_a_users_pass_may_put_another_array_in_a_weights_place():
    layer = Rounded(1, 1, useBias=False)
    layer.W = [[2.2]]
    stepByHand(layer)

    assert float(layer.getVar("W").data) == approx(2.2 - 0.1 * 2)


class Counter(m.Identity):
    def __init__(self):
        super().__init__()
        self.setAttr("calls", 0)

    def updateData(self, data):
        self.calls += 1
        self.data = data


def test_a_users_attribute_is_saved_as_it_was_last_assigned():
    layer = Counter()
    layer(ONE), layer(ONE)

    assert puzzle.load(layer.save()).calls == 2


def test_a_pickled_layer_finds_its_weights_in_a_new_process(tmp_path):
    (tmp_path / "net").write_bytes(pickle.dumps(chain(gain(2), m.BatchNorm(1))))
    code = "import pickle, sys; net = pickle.load(open(sys.argv[1], 'rb')); print(float(net[0].W), float(net[1].var))"

    assert runPython(code, tmp_path / "net").stdout == "2.0 1.0\n"


class Wrapper(m.Module):
    def __init__(self, held):
        super().__init__()
        self.inner = held

    def updateData(self, data):
        self.data = data


@pytest.mark.parametrize("hold", [lambda x: x, lambda x: [x], lambda x: {"a": (x,)}, lambda x: x.getVar("W")])
@pytest.mark.parametrize("use", [trainerOf, lambda net: net.save()])
def test_a_layer_that_is_only_an_attribute_is_told(hold, use, caplog):
    net = chain(gain(1), Wrapper(hold(gain(1))))
    use(net), use(net)

    assert toldOnce(caplog, "'inner'", "neither trained nor saved")


def test_a_held_layer_that_is_frozen_or_owned_is_no_mistake():
    owned = gain(1)
    net = chain(owned, Wrapper(owned), Wrapper(gain(2).freeze()))
    trainerOf(net)

    assert len(net.getVarTable()) == 1


def test_a_held_dropout_that_stays_in_train_mode_is_told(caplog):
    Calculator(Wrapper(m.Dropout())).calcFromHost(ONE)

    assert toldOnce(caplog, "'inner'", "train mode")


def byList(net, layer):
    net.graph[-1] = layer


def byDict(net, layer):
    net.modules["1"] = layer


def byBoth(net, layer):
    net.graph.pop(), net.modules.pop("1")
    net.graph.append(layer)
    net.modules["head"] = layer


def byNewList(net, layer):
    net.graph = [net.graph[0], layer]


def byNode(net, layer):
    net.outputs[0].module = layer


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize(
    ("asGraph", "replace"),
    [(False, byList), (False, byDict), (False, byBoth), (False, byNewList), (True, byDict), (True, byNode)],
)
def test_a_child_that_is_replaced_by_hand_is_run_trained_and_saved(asGraph, replace, fuse):
    net = Graph(first := gain(1).node(), gain(2).node(first)) if asGraph else chain(gain(1), gain(2))
    trainer = trainerOf(net, fuse=fuse)
    trainer.train(ONE, 2 * ONE)
    replace(net, layer := gain(5))
    trainer.train(ONE, ZERO)

    assert float(layer.W) == 4.5
    assert float(net(ONE)) == float(puzzle.load(net.save())(ONE)) == float(copy.deepcopy(net)(ONE)) == -6.75


def test_children_that_are_dropped_or_swapped_by_hand_are_followed():
    net = chain(gain(2, "a"), m.MulAddConst(1, 1, name="b"), gain(7, "c"))
    del net.graph[2]
    net.graph.reverse()
    assert (float(puzzle.load(net.save())(ONE)), sorted(net.modules)) == (4, ["a", "b"])

    del net.modules["b"]
    assert (float(net(ONE)), len(net.graph)) == (2, 1)


def test_edits_that_cannot_be_followed_are_refused_or_told(caplog):
    net, graph = chain(gain(2, "fc")), Graph(node := gain(3).node(), node)
    with pytest.raises(ContainerError, match=r"net.modules\['fc'\]"):
        net.fc = gain(5)
    with pytest.raises(ContainerError, match="build a new Graph"):
        graph.outputs = [gain(1).node()]
    graph.modules["more"] = gain(1)
    with pytest.raises(ContainerError, match="wiring is fixed"):
        graph(ONE)
    assert (float(net(ONE)), float(graph(ONE))) == (2, 3)

    net.graph.append(net.graph[0])
    assert float(net(ONE)) == 4
    assert toldOnce(caplog, "twice")
    net.graph.append("relu")
    with pytest.raises(ContainerError, match="'relu' was put among its children"):
        net(ONE)


def test_a_refused_extension_renames_nothing():
    layer, net = gain(1), Sequential()
    with pytest.raises(ContainerError):
        net.extend([layer, "relu"])

    assert (layer.name, net.graph) == (None, [])


def test_a_renamed_net_keeps_its_attributes():
    net = Sequential("old")
    net.setAttr("epoch", 3)
    net.name = "new"

    assert net.getAttr("epoch") == puzzle.load(net.save()).getAttr("epoch") == 3


def towers():
    first, second = (m.BatchNorm(1, initFactor=0.1, sscale=0) for _ in range(2))
    for name in ("scale", "bias"):
        second.setVar(name, first.getVar(name))
    return Parallel([first, second])


BATCHES = [column(0, 2), column(10, 12)]


def test_tied_batch_norms_with_separate_statistics_are_told(caplog):
    net = towers()
    net(BATCHES), net(BATCHES)

    assert toldOnce(caplog, "running statistics", 'second.setAttr("mean", first.mean)')


def converted(net):
    net.calcMode(np.float64)
    return net


@pytest.mark.parametrize("change", [lambda x: x, lambda x: puzzle.load(x.save()), converted, copy.deepcopy])
def test_shared_statistics_stay_shared(change):
    net = towers()
    net[1].setAttr("mean", net[0].mean)
    net[1].var = net[0].var
    (net := change(net))(BATCHES)
    net.evalMode()

    assert [float(norm.mean) for norm in net] == approx([1.19, 1.19])
    assert [float(y) for y in net([ONE, ONE])] == approx([-0.174, -0.174], abs=1e-3)


def filled(norm):
    norm.mean.set(5), norm.var.set(4)


def assigned(norm):
    norm.mean, norm.var = np.array([5.0]), [4]


@pytest.mark.parametrize("change", [lambda x: x, lambda x: puzzle.load(x.save())])
@pytest.mark.parametrize("port", [filled, assigned])
def test_statistics_that_were_ported_by_hand_count_as_settled(port, change):
    port(norm := m.BatchNorm(1))
    (norm := change(norm))(BATCHES[0])

    assert (float(norm.mean), float(norm.var)) == approx((4.6, 3.8))


def test_a_count_that_is_set_back_lets_the_next_batch_replace_the_statistics():
    filled(norm := m.BatchNorm(1))
    norm.numOfProps = 0
    norm(BATCHES[0])

    assert (float(norm.mean), float(norm.var)) == (1, 2)


def test_statistics_of_the_wrong_size_are_refused():
    norm = m.BatchNorm(2)
    with pytest.raises(ModuleError, match=r"mean of shape \(1, 2, 1, 1\), got \(3,\)"):
        norm.mean = np.ones(3)

    assert norm.mean.get().ravel().tolist() == [0, 0]


def test_a_file_whose_values_a_tie_would_drop_is_told(caplog):
    net = chain(gain(0), gain(0))
    net[1].setVar("W", net[0].getVar("W"))
    net.load(chain(gain(2), gain(2)).save())
    assert not caplog.messages
    net.load(chain(gain(2), gain(3)).save())

    assert toldOnce(caplog, ".1.W is tied to .0.W")


def test_an_assigned_weight_keeps_the_optimizers_state():
    def run(isAssigned):
        optimizer = Adam(0.1)
        optimizer.setupOn(layer := gain(1))
        for target in (0, 3):
            Trainer(layer, MSE(), optimizer).train(ONE, target * ONE)
            layer.W = layer.W.get() if isAssigned else layer.W
        return float(layer.W)

    assert run(True) == run(False)


def test_host_arrays_assigned_to_an_empty_norm_become_its_variables():
    norm = m.BatchNorm(2, empty=True)
    norm.scale, norm.bias = np.full((1, 2, 1, 1), 3.0), np.zeros((1, 2, 1, 1))
    norm(np.array([[-1.0, 1.0], [1.0, -1.0]]))
    norm.backward(np.ones((2, 2)))

    assertClose(norm.vars["scale"].data.get().ravel(), np.array([3.0, 3.0]))
    assertClose(norm.vars["bias"].grad.get().ravel(), np.array([2.0, 2.0]))
