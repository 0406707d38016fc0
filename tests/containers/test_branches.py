"""Parallel, Graph and toGraph."""

import copy
import itertools
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import puzzle
from puzzle import modules as m
from puzzle.containers import ContainerError, Graph, Node, NodeError, Parallel, toGraph
from puzzle.core.nesting import mapArrays, shapesOf
from puzzle.cost import MSE
from puzzle.gpuarray import to_gpu
from puzzle.handlers import Trainer
from puzzle.optimizers import SGD, MomentumSGD
from tests.helpers import assertClose, chain, flat, gain, generators, normal, side, stateOf, tensor


def run(net, x):
    """Outputs, input gradients and variables' gradients under a fixed gradient."""
    y = net(x)
    net.backward(mapArrays(lambda array: np.cos(np.arange(array.size)).reshape(array.shape), y), momentum=0.0)
    return flat(y), flat(net.grad), {var: var.grad.get() for var in net.getVarTable()}


def test_parallel_gives_each_child_its_item_and_slices_with_any_step():
    net = side(gain(2), gain(3), gain(5))
    part = net[::-2]

    assert np.ravel(net([tensor([[1]])] * 3)).tolist() == [2, 3, 5]
    assert (type(part), part.graph, list(part.modules)) == (Parallel, [net[2], net[0]], ["2", "0"])
    with pytest.raises(ContainerError, match="expected a list of 3, with an item for each child, got one array"):
        net([[1], [2], [3]])


@pytest.mark.parametrize("asGraph", [False, True])
@pytest.mark.parametrize("useGlobalState", [False, True])
def test_shared_weights_sum_their_gradients_step_once_and_stay_shared(asGraph, useGlobalState):
    first, second, optimizer = gain(1), gain(0), MomentumSGD(0.1)
    second.setVar("W", first.getVar("W"))
    net = chain(side(first, second), m.Add())
    net = puzzle.load((toGraph(net) if asGraph else net).save())
    optimizer.setupOn(net, useGlobalState)
    net([tensor([[2]]), tensor([[5]])])
    net.backward([[-1]])
    optimizer.update()

    (var,) = net.getVarTable()
    assert (net.numOfParams(), len(optimizer.states), var.grad.get()) == (1, 1, -7)
    assert_allclose([layer.W.get() for layer in net.getAllByType(m.Linear)], [[[0.3]]] * 2, rtol=1e-6)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("asGraph", [False, True])
def test_in_place_work_in_a_branch_spares_the_other_and_the_caller(order, asGraph):
    branches = side(*[m.Identity(), m.Activation("relu", inplace=True)][::order])
    net = chain(m.MulAddConst(), m.Replicate(2), branches, m.Add(), m.MulAddConst())
    net, x, g = toGraph(net, unsafe=True) if asGraph else net, tensor([[-1, 2]]), tensor([[1, 1]])
    net(x)
    net.backward(g)

    assert_array_equal(flat([net.data, net.grad, x, g]), [[[-1, 4]], [[1, 2]], [[-1, 2]], [[1, 1]]])


def test_in_place_work_after_a_shortcut_spares_the_input_that_another_branch_kept():
    layer = gain(1)
    net = chain(gain(1), m.Replicate(2), side(layer, m.Identity()), side(m.Identity(), m.MulAddConst(9, inplace=True)))
    net.backward(mapArrays(np.ones_like, flat(net([[2]]))))

    assert layer.vars["W"].grad.get() == 2


def test_tanh_keeps_its_output_from_in_place_work_in_a_graph():
    first = m.Activation("tanh").node()
    net = Graph(first, m.Activation("relu", inplace=True).node(first))
    net([[-1, 2]])
    net.backward([[1, 1]])

    assertClose(net.grad, [[0, 0.070651]])


def test_children_are_named_depth_first_once_their_parents_are():
    a, b = m.Identity().node(), m.Identity().node()
    late, early = m.Add().node(a, b), m.Identity().node(a)
    deeper, last = m.Identity().node(early), m.Identity("last").node(a)
    net = Graph([a, b], [late, deeper, last])

    assert (
        [node.name for node in (a, early, deeper, last, b, late)]
        == ["0", "1", "2", "last", "4", "5"]
        == list(net.modules)
    )
    assert net.getNodeByName("last") is last
    assert (late.bwds, b.fwds) == ([(a, None), (b, None)], [(late, None)])


def test_a_lone_slot_is_a_list_and_unused_slots_and_nodes_get_zeros():
    parts = m.Split(1, (1, 2, 1)).node()
    unused = gain(3).node(m.Concat(1).node((parts, 0)))
    net = Graph(parts, m.Identity().node((parts, 1)))
    (y,) = net([[1, 2, 3, 4]])
    net.backward([y])

    assert_array_equal(net.grad.get(), [[0, 2, 3, 0]])
    assert unused.module.vars["W"].grad.get() == 0
    assert (net.dataShapeFrom((5, 4)), net.gradShapeFrom([(1, 2)])) == ([(5, 2)], (1, 4))


def test_a_failed_pass_leaves_nothing_behind(rng):
    first = m.BatchNorm1D(2).node()
    net = Graph(first, m.Linear(3, 1, name="fc").node(first), name="net")
    x, state = normal(rng, 4, 2, 3), stateOf(net)
    with pytest.raises(m.ModuleError, match=r"Graph \(name: net\), child 1: Module Linear \(name: fc\)"):
        net(normal(rng, 4, 2, 5))

    assert stateOf(net) == state
    assertClose(net(x), chain(first.module, net["fc"])(x))


def test_nodes_only_leaves_the_modules_to_their_owner():
    owner = chain(gain(2), chain(gain(3)))
    net = toGraph(owner, nodesOnly=True)

    assert (net([[1]]).get(), net.modules, list(net.nodes)) == (6, {}, ["0", "1_0"])


def test_indices_pass_through_forks_to_several_embedders():
    net = chain(m.Replicate(2), side(m.Embedder(3, 1, 2), chain(m.Identity(), m.Embedder(3, 1, 2))), m.Add())
    for each, x in itertools.product((net, toGraph(net)), (to_gpu(np.int32([[2]])), np.int64([[2]]))):
        gradients = run(each, x)[2]

        assert [gradient.any(axis=1).tolist() for gradient in gradients.values()] == [[False, False, True]] * 2


def miswired(change):
    first = m.Identity("first").node()
    return Graph(*change(first, m.Identity("second").node(first)))


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: miswired(lambda a, b: (b, b)), r"input Node Identity \(name: second\) has parents"),
        (lambda: miswired(lambda a, b: (a, a)), r"output .*first\) has consumers"),
        (
            lambda: miswired(lambda a, b: (a, m.Add().node(b, gain(1, "lost").node()))),
            r"lost\) is not among the inputs",
        ),
        (lambda: miswired(lambda a, b: (a, b.addBackwards(b) or gain(1).node(b))), "depends on itself"),
        (lambda: miswired(lambda a, b: (a, [b, b])), "among the outputs twice"),
        (lambda: miswired(lambda a, b: (a, b.module)), "outputs must be a node"),
        (lambda: miswired(lambda a, b: (a, a.module.node(b))), "appears twice"),
        (lambda: miswired(lambda a, b: (a, [b, m.Gelu(True).node(a)])), "in place, but .* several consumers"),
        (lambda: miswired(lambda a, b: (a, m.Identity().node((b, 1))))([[1]]), "takes slot 1, but .* one array"),
        (lambda: miswired(lambda a, b: (a, b)).append(gain(1)), "wiring is fixed"),
        (lambda: toGraph(chain(m.Glue())), "Glue"),
    ],
)
def test_miswiring_is_named(misuse, message):
    with pytest.raises(ContainerError, match=message):
        misuse()


def test_a_module_is_no_parent():
    with pytest.raises(NodeError, match=r"call its node\(\) first"):
        Node(gain(1), gain(2))


def randomNet(draw, form, depth):
    """A module for data of this form, which is None for an (N, 4) array or a list of forms; and its output's form."""
    if form is None:
        choices = [
            lambda: (m.Linear(4, 4), None),
            lambda: (m.Activation("tanh"), None),
            lambda: (m.MulAddConst(1.5, 1, inplace=True), None),
            lambda: (m.Replicate(count := draw(st.integers(1, 3))), [None] * count),
            lambda: (chain(m.Tile(1, 2), m.Split(1, (4, 4))), [None, None]),
        ]
    else:
        leaves = [None] * str(form).count("None")

        def parallel():
            children, forms = zip(*(randomNet(draw, item, depth - 1) for item in form), strict=True)
            return side(*children), list(forms)

        choices = [parallel, parallel, lambda: (m.ToList(), leaves), lambda: (chain(m.ToList(), m.Add()), None)]
        choices.append(lambda: (m.Select(-1), form[-1]))

    def sequence():
        net, now = chain(), form
        for _ in range(draw(st.integers(1, 4))):
            child, now = randomNet(draw, now, depth - 1)
            net._restoreChild(child)  # Without the refusal of in-place work, which must be safe all the same.
        return toGraph(net, unsafe=True) if draw(st.booleans()) else net, now

    return draw(st.sampled_from([sequence] * 8 * (depth > 0) + choices + [lambda: (m.Identity(), form)]))()


def dataOf(form, rng):
    return to_gpu(normal(rng, 3, 4)) if form is None else [dataOf(item, rng) for item in form]


@given(st.sampled_from([None, [None], [None, None], [[None, None], None]]), st.data(), generators)
def test_any_nesting_means_the_same_as_a_graph_out_of_place_and_after_a_checkpoint(form, data, rng):
    net, x = chain(randomNet(data.draw, form, 3)[0]), dataOf(form, rng)
    graph, expected = toGraph(net, unsafe=True), run(net, x)
    rebuilt = puzzle.load(graph.save())
    results = [run(graph, x), run(rebuilt, x)]
    assert (rebuilt.getBlueprint(), list(rebuilt.modules)) == (graph.getBlueprint(), list(graph.modules))
    for module in net.getAllByType(m.MulAddConst):
        module.inplace = False

    for y, dx, gradients in [*results, run(net, x)]:
        for ours, theirs in zip(y + dx, expected[0] + expected[1], strict=True):
            assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)
        for var in gradients.keys() & expected[2].keys():
            assert_allclose(gradients[var], expected[2][var], rtol=1e-4, atol=1e-5)
    assert shapesOf(graph.data) == shapesOf(net.data) == graph.dataShapeFrom(shapesOf(x))
    assert graph.gradShapeFrom(shapesOf(graph.data)) == shapesOf(x)
    assert puzzle.gradientCheck(chain(net, m.ToList(), m.Add()), x, np.zeros((3, 4)), MSE())


def test_to_graph_drops_the_plumbing_and_names_nodes_by_path():
    block = chain(
        m.Replicate(2), side(chain(gain(1, "fc"), name="body"), m.Identity(), name="fork"), m.Add("sum"), name="block"
    )
    net = chain(gain(1, "stem"), block, name="net")

    assert list(toGraph(net).nodes) == ["stem", "block_fork_body_fc", "block_sum"]
    assert list(toGraph(net, assumeUniqueNames=True).nodes) == ["stem", "fc", "sum"]
    assert toGraph(net).name == "net"


@pytest.mark.parametrize("asGraph", [False, True])
def test_a_net_2000_deep_trains_saves_loads_and_copies(asGraph, tmp_path):
    net, optimizer, x = chain(*(gain(1) for _ in range(2000))), SGD(1e-4), np.ones((1, 1))
    net = toGraph(net) if asGraph else net
    optimizer.setupOn(net)
    Trainer(net, MSE(), optimizer).train(x, 2 * x)
    net.save(tmp_path / "deep.hdf")

    for twin in (puzzle.load(tmp_path / "deep.hdf"), pickle.loads(pickle.dumps(copy.deepcopy(net)))):
        assert twin(x).get() == net(x).get() == pytest.approx(1.0001**2000, rel=1e-3)
    assert not asGraph or twin.outputs[0].bwds[0][0] is twin.nodes["1998"]


@pytest.mark.parametrize("asGraph", [False, True])
def test_host_integers_are_exact_indices_in_one_branch_and_numbers_in_another(asGraph):
    table = m.Embedder(70000, None, 1, onVocabulary=lambda W: W.fill(0))
    table.W[2049] = 3  # float16 has no 2049.
    net = chain(m.Replicate(2), side(chain(table, m.Flatten()), gain(0.5)), m.Concat(1))
    assert puzzle.gradientCheck(net, np.array([[2]]), np.zeros((1, 2)), MSE())
    net.calcMode(np.float16)
    (y,), (dx,), _ = run(toGraph(net) if asGraph else net, np.array([[2049]]))

    assert (y.tolist(), dx.dtype) == ([[3, 1024]], np.float16)


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
@pytest.mark.parametrize("mixed", [False, True])
def test_to_graph_keeps_the_precisions(dtype, mixed):
    body = chain(m.Split(1, (1, 1)), side(gain(2), m.Identity())) if mixed else chain(m.Replicate(2), m.Add())
    body.calcMode(dtype)
    net = chain(m.Cast(np.float32, dtype), body) if mixed else chain(body, name="net")
    if not mixed:
        net.calcMode(dtype)
    expected, graph = run(net, [[0.1, 0.2]]), toGraph(net)

    for y, dx, _ in (run(graph, [[0.1, 0.2]]), run(puzzle.load(graph.save()), [[0.1, 0.2]])):
        for ours, theirs in zip(y + dx, expected[0] + expected[1], strict=True):
            assert_array_equal(ours, theirs, strict=True)


def test_to_graph_keeps_the_mode_and_the_attributes():
    net = chain(m.Replicate(2), side(gain(1), gain(2), name="fork"), name="net")
    net.setAttr("epoch", 3)
    net["fork"].setAttr("width", 2)
    net.evalMode()
    graph = toGraph(net)

    assert not any(module.train for module in (graph, *graph.modules.values()))
    assert graph.attrs == {"net.epoch": 3, "net.fork_width": 2}


def test_unused_slots_nodes_and_inputs_follow_a_new_batch_size():
    parts, spare = m.Split(1, (1, 1)).node(), gain(1).node()
    m.Concat(1).node(parts)
    net = Graph([parts, spare], m.Add().node((parts, 0)))
    net([np.ones((3, 2)), np.ones((3, 1))])

    assert net.gradShapeFrom((5, 1)) == [(5, 2), (5, 1)]


def test_optimizing_needs_no_shape_rule_of_the_last_module():
    first = gain(1).node()
    for net in (chain(gain(1), m.Glue()), Graph(first, m.Glue().node(first))):
        net.optimizeForShape((1, 1))


def test_a_slice_of_a_parallel_runs_backward_from_the_wholes_pass():
    net = side(gain(2), gain(3))
    net([tensor([[1]])] * 2)
    net[1:].backward([tensor([[1]])])

    assert net[1].grad.get() == 3


def test_a_branch_may_read_the_gradient_of_an_earlier_one():
    first = gain(3)
    net = side(first, m.Glue({"first": first}, lambda x, _: x, lambda _, others: others["first"].grad))
    net.backward(net([tensor([[1]])] * 2))

    assert np.ravel(net.grad).tolist() == [9, 9]


def test_a_missing_slot_takes_back_the_statistics_before_it(rng):
    first = m.BatchNorm(2).node()
    net = chain(Graph(first, m.Identity().node((first, 0))))
    state = stateOf(net)
    with pytest.raises(ContainerError, match="takes slot 0"):
        net(normal(rng, 4, 2))

    assert stateOf(net) == state
