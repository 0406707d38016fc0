import numpy as np
import pytest
from numpy.testing import assert_array_equal

import puzzle
from puzzle.errors import CheckpointError
from puzzle.modules import Linear
from puzzle.optimizers import SGD
from tests.checkpoint.nets import contentsOf, outputsOf, small, tied
from tests.helpers import chain, gain, normal, side, stateOf, tensor

ODD_NAMES = ["a/b", "/a", "a/", "a//b", "a.b", ".", "..", "a/../b", "naïve 猫", " ", "$tuple", "params", "x" * 300]


def test_tied_weights_still_take_one_summed_step():
    net = side(gain(1), gain(1))
    net.setVar("1.W", net.getVar("0.W"))
    rebuilt, optimizer = puzzle.load(net.save()), SGD(0.1)
    optimizer.setupOn(rebuilt)
    rebuilt([tensor([[2]]), tensor([[5]])])
    rebuilt.backward([tensor([[-1]])] * 2)
    optimizer.update()

    assert [layer.W.get().item() for layer in rebuilt] == pytest.approx([0.3, 0.3])


def test_ties_are_stored_once_under_global_state_too():
    net = tied()
    SGD().setupOn(net, useGlobalState=True)

    assert sum(key.startswith("params/") for key in contentsOf(net.save())) == 4


def test_loading_reaches_a_net_that_has_run_and_has_an_optimizer(rng):
    net, source, x = small(), small(), normal(rng, 4, 2)
    source(x)
    SGD().setupOn(net, useGlobalState=True)
    outputsOf(net, x)
    weights = net[0].W
    net.load(source.save())

    assert (net[0].W is weights, net.train, net[1].numOfProps) == (True, False, 1)
    assert_array_equal([net(x).get()], outputsOf(source, x))


def test_rebuilding_draws_nothing_and_forgets_how_the_net_was_being_trained():
    net = small().freeze()
    net.evalMode()
    net.getVar("0.W").learnRate = 0.5
    net.getVar("0.W").grad.fill(1)
    before = str(np.random.get_state())
    rebuilt = puzzle.load(net.save())
    var = rebuilt.getVar("0.W")

    assert (rebuilt.train, rebuilt.frozen, var.frozen, var.learnRate, var.grad.get().any()) == (
        True,
        False,
        False,
        1,
        0,
    )
    assert str(np.random.get_state()) == before


@pytest.mark.parametrize("saved", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("held", [np.float16, np.float32, np.float64])
def test_precision_is_kept_or_widened_but_never_lost(saved, held):
    source, net = small(), small()
    source.calcMode(saved)
    net.calcMode(held)
    image = source.save()
    assert stateOf(puzzle.load(image)) == stateOf(source)

    if np.can_cast(saved, held):
        net.load(image)
        assert_array_equal(net[2].W.get(), source[2].W.get().astype(held), strict=True)
    else:
        with pytest.raises(CheckpointError, match=rf"calcMode\(np.{saved.__name__}\)"):
            net.load(image)


@pytest.mark.parametrize("name", ODD_NAMES, ids=lambda name: name[:10])
@pytest.mark.parametrize("unique", [False, True])
def test_any_name_will_do(name, unique):
    def build():
        return chain(Linear(2, 2, name="fc"), chain(Linear(2, 2, name=name), name=name), name=name)

    net, twin = build(), build()
    net.setAttr("val/top.1", 3)
    net[1].setAttr("é.x", 4)
    image = net.save(assumeUniqueNames=unique)
    twin.load(image, assumeUniqueNames=unique)

    for other in twin, puzzle.load(image):
        assert (stateOf(other), other.getBlueprint()) == (stateOf(net), net.getBlueprint())
        assert (other.attrs, other[1].attrs) == (net.attrs, net[1].attrs)


def test_a_container_does_not_take_the_attributes_of_a_longer_name():
    net = chain(chain(name="a"), chain(name="a/b"))
    net[1].setAttr("x", 1)

    assert [child.attrs for child in puzzle.load(net.save())] == [{}, {"a/b.x": 1}]


@pytest.mark.parametrize(
    ("names", "unique", "message"),
    [(["a/b", "a//b"], False, "share the key"), (["x.fc", "y.fc"], True, "share the key"), (["a\0"], False, "null")],
)
def test_names_that_a_file_cannot_tell_apart_are_refused(names, unique, message):
    with pytest.raises(CheckpointError, match=message):
        chain(*(Linear(1, 1, name=name) for name in names)).save(assumeUniqueNames=unique)


@pytest.mark.parametrize(("own", "key"), [("net", None), ("v1.0", None), ("net", "key")])
def test_a_net_of_another_name_loads_with_the_saved_one(own, key):
    source, net = small(own), small("other")
    source.setAttr("val.loss", 0.5)
    net.load(source.save(name=key), name=key or own)

    assert (stateOf(net), net.getAttr("val.loss")) == (stateOf(source), 0.5)


def test_a_child_that_is_saved_alone_keeps_its_name():
    image = small()[2].save()
    rebuilt = puzzle.load(image)
    rebuilt.load(image)

    assert rebuilt.name == "2"


@pytest.mark.parametrize("value", [7, 0.1, True, "", "é", b"a\0b", ["a", "bé"], [], [[1, 2]], 2**63, 1j])
def test_an_attribute_of_a_container_comes_back_as_an_array(value):
    net = chain()
    net.setAttr("x", value)

    assert repr(puzzle.load(net.save()).getAttr("x").tolist()) == repr(value)


@pytest.mark.parametrize("value", [None, {"a": 1}, [1, [2]], [1, "a"], [1, b"a"], "a\0", b"a\0", 2**70])
def test_an_attribute_that_would_come_back_changed_is_refused(value, tmp_path):
    net, path = chain(name="net"), tmp_path / "net.hdf"
    path.write_bytes(b"old")
    net.setAttr("x", value)
    with pytest.raises(CheckpointError, match=r"net\.x' must be numbers, or text"):
        net.save(path)

    assert path.read_bytes() == b"old"


def test_loaders_take_the_place_of_the_copy():
    source, net, seen = small(width=4), small(), {}
    net[2].varLoader = net[1].attrLoader = seen.__setitem__
    net.load(source.save())

    assert {name: x.shape for name, x in seen.items()} == {"mean": (1, 5, 1, 1), "var": (1, 5, 1, 1)} | {
        name: var.data.shape for name, var in source[2].vars.items()
    }
