import numpy as np
import pytest

import puzzle
from puzzle.containers import Graph, Model, Sequential
from puzzle.cost import MSE
from puzzle.errors import ModuleError
from puzzle.models import addLora, mergeLora
from puzzle.modules import Activation, Linear
from tests.helpers import assertClose, normal


class NestedLinears(Model):
    def __init__(self):
        super().__init__()
        self.layers = {"all": (Linear(3, 4), Linear(4, 2, transpose=True))}

    def forward(self, x):
        return self.layers["all"][1](self.layers["all"][0](x))


def chain():
    return Sequential([Linear(3, 4, name="first"), Activation("tanh"), Linear(4, 2, transpose=True, name="second")])


def graph():
    first = Linear(3, 4, name="first").node()
    return Graph(first, Linear(4, 2, name="second").node(first))


@pytest.mark.parametrize("build", [chain, graph, NestedLinears])
def test_any_container_takes_lora_and_gives_it_up(build, rng):
    net, x = build(), normal(rng, 5, 3)
    first, paths = net.predict(x), [*net.getVarTable().values()]
    addLora(net, "*", rank=2, alpha=3)
    assertClose(net.predict(x), first)
    learning = [var for var in net.getVarTable() if not var.frozen]
    assert len(learning) == 4
    for var in learning:
        var.data.set(normal(rng, *var.data.shape))
    tuned = net.predict(x)

    assert puzzle.gradientCheck(net, x, first, MSE())
    assertClose(puzzle.load(net.save()).predict(x), tuned)
    assertClose(mergeLora(net).predict(x), tuned)
    assert ([*net.getVarTable().values()], np.allclose(tuned, first)) == (paths, False)


def test_a_refusal_leaves_the_net_as_it_was():
    net = Sequential([Linear(3, 3, name="a"), Linear(3, 3, name="b"), Linear(3, 3, name="c")])
    net["b"].setVar("W", net["a"].getVar("W"))
    for layers, rank, message in [(["c", "q"], 2, "'q' ends the path of no"), ("b", 2, "tied"), ("c", 0, "rank must")]:
        with pytest.raises(ModuleError, match=message):
            addLora(net, layers, rank)
    with pytest.raises(ModuleError, match="has no LoRA"):
        mergeLora(net)
    assert not any(var.frozen for var in net.getVarTable())
    with pytest.raises(ModuleError, match="has LoRA already"):
        addLora(addLora(net, "c"), "c")


def test_a_users_class_that_has_moved_is_not_taken_for_its_namesake_among_ours():
    class LoRA(NestedLinears):
        pass

    assert puzzle.registry.classNamed("LoRA", "__main__.LoRA") is LoRA
