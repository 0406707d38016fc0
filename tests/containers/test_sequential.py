import numpy as np
import pytest
from numpy.testing import assert_array_equal

from puzzle import Variable
from puzzle.containers import ContainerError, Sequential
from puzzle.modules import Activation, BatchNorm2D, Conv2D, Dropout, Flatten, Linear, Module, ModuleError, relu, tanh
from tests.helpers import assertClose, chain, gain, normal, stateOf, tensor


def tied():
    first, second = gain(3), gain(0)
    second.setVar("W", first.getVar("W"))
    return chain(first, second)


def test_children_run_in_order_and_keep_their_arrays():
    net = chain(gain(2, "first"), chain(gain(5)))

    assert net([[3]]).get() == 30
    net.backward([[1]])
    assert (net["first"].data.get(), net[1].grad.get(), net.grad.get()) == (6, 5, 10)


def test_gradients_accumulate_until_zeroed():
    net = chain(gain(2))
    net([[3]])
    net.backward([[1]])
    net.backward([[1]], updGrad=False)

    assert net.grad is None
    assert net.getVar("0.W").grad.get() == 6
    net.zeroGradParams()
    assert net.getVar("0.W").grad.get() == 0


def test_an_empty_net_is_the_identity():
    net = Sequential()

    assert_array_equal(net([[1, 2]]).get(), [[1, 2]])
    net.backward([[3, 4]])
    assert_array_equal(net.grad.get(), [[3, 4]])


def test_one_module_twice_is_an_error_that_shows_how_to_tie():
    layer, inner = gain(3), Sequential()
    with pytest.raises(ContainerError, match=r"appears twice.*setVar\('W', first.getVar\('W'\)\)"):
        chain(layer, layer)

    net = chain(layer, inner)
    net([[2]])
    inner.append(layer)
    with pytest.raises(ContainerError, match="appears twice"):
        net([[2]])
    with pytest.raises(ContainerError, match="cannot contain itself"):
        inner.append(net)


@pytest.mark.parametrize(("momentum", "expected"), [(0.0, 12), (0.5, 62), (1.0, 112)])
def test_tied_layers_sum_their_gradients(momentum, expected):
    net = tied()
    net.getVar("0.W").grad.fill(100)

    assert net([[2]]).get() == 18
    net.backward([[1]], momentum=momentum)
    assert (net.getVar("1.W").grad.get(), net.grad.get()) == (expected, 9)


def test_tied_variables_count_and_step_once():
    net = tied()
    net.getVar("0.W").grad.fill(1)
    net.updateParams(0.5)

    assert list(net.getVarTable().values()) == [["0.W", "1.W"]]
    assert (net.numOfParams(), net[1].W.get()) == (1, 3.5)


def test_default_names_count_children_and_never_collide():
    net = chain(Flatten(), gain(1, "fc"), gain(1, "fc"), Flatten())
    assert list(net.modules) == ["0", "fc", "2", "3"]

    tail = net[2:].append(Flatten())
    assert list(tail.modules) == ["2", "3", "4"]
    assert tail[0] is net["2"]
    with pytest.raises(ContainerError, match="already has a child named 'fc'"):
        net.append(gain(1, "fc"), acquire=False)


def test_a_second_container_does_not_rename_a_module():
    first = chain(gain(1))
    second = chain(gain(2), first[0])

    assert first[0].name == "0"
    assert second.getVar("1.W") is first.getVar("0.W")


def test_paths_reach_nested_variables_through_dotted_names():
    net, variable = chain(chain(gain(1, "conv1.a"), name="block")), Variable(tensor([[7]]))
    net.setVar("block.conv1.a.W", variable)

    assert net.getVarTable() == {variable: ["block.conv1.a.W"]}
    assert net.getByName("conv1.a").W.get() == 7
    assert net.getByName("absent") is None
    assert net.getAllByType(Linear) == [net[0][0]]


def test_editing():
    net = chain(gain(2, "a"), gain(3, "b"), gain(5, "c"))
    net.insertAfter(gain(7), "a")
    net.removeModule(net["b"])

    assert net.pop().name == "c"
    assert [child.name for child in net] == ["a", "3"]
    assert net.getModuleIndex("3") == 1
    assert net([[1]]).get() == 14
    with pytest.raises(ContainerError, match="expected a module, got 'relu'"):
        net.extend([gain(1), "relu"])
    assert len(net.graph) == len(net.modules) == 2


def test_attributes_are_kept_under_the_containers_name():
    net = Sequential("net")
    net.setAttr("epoch", 3)

    assert (net.attrs, net.getAttr("epoch"), net.hasAttr("other")) == ({"net.epoch": 3}, 3, False)


def test_in_place_work_after_a_module_that_needs_its_output_is_refused():
    with pytest.raises(ContainerError, match="works in place"):
        chain(chain(Activation(tanh)), Flatten(), Dropout(inplace=True))


def test_a_removal_is_refused_likewise():
    net = chain(Activation(tanh), Dropout(), Activation(relu, inplace=True))
    with pytest.raises(ContainerError, match="works in place"):
        net.removeModule(net[1])


def test_in_place_work_that_slips_past_the_refusal_gets_a_copy():
    net = chain(Activation(tanh), Dropout(), Activation(relu, inplace=True))
    net.evalMode()  # Dropout now passes the output of tanh on as it is.
    net([[-1, 2]])
    net.backward([[1, 1]])

    assertClose(net.grad, [[0, 0.070651]])


def test_a_child_that_forgets_its_gradient_is_named():
    class Forgetful(Module):
        def updateData(self, data):
            self.data = data

        def updateGrad(self, grad):
            pass

    net = chain(gain(1), Forgetful())
    with pytest.raises(ModuleError, match=r"Forgetful .* updateGrad must set self\.grad"):
        net.backward(net([[1]]))


def test_colliding_paths_are_refused():
    with pytest.raises(ContainerError, match=r"two modules have the path 'a\.0'"):
        chain(chain(gain(1), name="a"), gain(1, "a.0")).getVarTable()


def test_a_subclass_may_own_a_variable():
    block, variable = type("Block", (Sequential,), {})(), Variable(tensor([1]))
    block.setVar("gain", variable)
    net = chain(block)
    net.calcMode(np.float64)

    assert net.getVar("0.gain") is variable
    assert block.gain.dtype == np.float64


def test_in_place_work_spares_the_callers_arrays():
    net, x, g = chain(Flatten(), Activation(relu, inplace=True)), tensor([[-1, 2]]), tensor([[5, 5]])
    net(x)
    net.backward(g)

    assert_array_equal([net.data.get(), net.grad.get(), x.get(), g.get()], [[[0, 2]], [[0, 5]], [[-1, 2]], [[5, 5]]])


def test_a_wrong_shape_names_the_child_and_leaves_earlier_statistics(rng):
    net = chain(chain(BatchNorm2D(1)), Flatten(), Linear(9, 1, name="fc"), name="net")
    net(normal(rng, 2, 1, 3, 3))
    state = stateOf(net)

    with pytest.raises(ModuleError, match=r"\(name: net\), child 2: Module Linear \(name: fc\): .*got \(2, 16\)"):
        net(normal(rng, 2, 1, 4, 4))
    assert stateOf(net) == state


def test_other_exceptions_become_container_errors():
    class Broken(Module):
        def updateData(self, data):
            raise KeyError("oops")

    with pytest.raises(ContainerError, match=r"child 0, Module Broken \(name: 0\): KeyError: 'oops'"):
        chain(Broken())([1])


def test_shapes_and_optimization_pass_through_the_children(rng):
    net, x = chain(Conv2D(2, 16, 3), Conv2D(16, 16, 3), Flatten(), Linear(64, 3)), normal(rng, 5, 2, 6, 6)
    before = net(x).get()
    net.optimizeForShape(x.shape)

    assert (net.dataShapeFrom(x.shape), net.gradShapeFrom((5, 3))) == ((5, 3), x.shape)
    assert (net[1].fwdAlgo is not None) == (net[1].W.device.kind == "cpu")
    assertClose(net(x), before)


def test_a_deep_net_needs_no_recursion():
    net = chain(*(gain(1) for _ in range(2000)))
    net.backward(net(np.full((1, 1), 3)))

    assert net.grad.get() == 3


def test_a_slice_runs_backward_from_the_pass_that_its_modules_hold():
    net = chain(gain(2), gain(3), gain(5))
    early = net[:-1]
    net([[1]])
    for part in (early, net[:-1]):
        part.backward([[1]])
        assert part.grad.get() == 6

    net.reset()
    with pytest.raises(ModuleError, match="needs a forward pass"):
        early.backward([[1]])


def test_children_are_found_by_in_and_an_empty_net_is_true():
    net = chain(gain(1, "fc"))

    assert ("fc" in net, net[0] in net, "other" in net, gain(1) in net) == (True, True, False, False)
    assert Sequential()


def test_a_module_that_has_left_its_container_takes_the_next_ones_name():
    first, second = chain(gain(1), gain(1)), chain(gain(1), gain(1), gain(1))
    second.extend([first.pop(), first[:].pop()])

    assert (second["3"].name, second["4"].name) == ("3", "0")


def test_children_that_compare_equal_are_told_apart():
    class Alike(Linear):
        def __eq__(self, other):
            return isinstance(other, Alike)

        __hash__ = None

    first, second = Alike(1, 1, name="first"), Alike(1, 1, name="second")
    net = chain(first, second)
    assert net.getModuleIndex("second") == 1

    net.removeModule(second)
    assert [child.name for child in net] == ["first"]
    assert second not in net


def test_the_gradient_that_a_subclass_leaves_is_the_one_that_is_passed_on():
    class Reversing(Sequential):
        def backward(self, grad, *args, **options):
            super().backward(grad, *args, **options)
            self.grad = -1 * self.grad

    net = chain(gain(2), Reversing().append(gain(3)))
    net(tensor([[1]]))
    net.backward(tensor([[1]]))

    assert net.grad.get() == -6


def test_a_subclass_may_run_the_children_itself_and_check_by_its_shapes():
    class ByHand(Sequential):
        def checkDataShape(self, shape):
            self.dataShapeFrom(shape)

        def updateData(self, data):
            self.data = self[1](self[0](2 * data))

    net = ByHand().append(gain(3)).append(gain(5))
    net(tensor([[1]]))
    net.backward(tensor([[1]]))

    assert (net.grad.get(), net[0].vars["W"].grad.get()) == (15, 10)
