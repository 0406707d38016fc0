import collections
import enum
import json
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import puzzle
from puzzle import Variable, registry
from puzzle.containers import Container, Graph, Sequential
from puzzle.core.array import GPUArray
from puzzle.errors import BlueprintError, PuzzleError
from puzzle.modules import Activation, Add, Glue, Linear, Module
from tests.checkpoint.nets import edited, outputsOf, tiesOf
from tests.helpers import chain, normal, stateOf, tensor

Size = collections.namedtuple("Size", "height width")
Mode = enum.Enum("Mode", "fast exact")


@pytest.fixture(autouse=True)
def ownRegistry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", dict(registry._registered))
    monkeypatch.setattr(registry, "_users", {name: dict(classes) for name, classes in registry._users.items()})


class Keeper(Module):
    def __init__(self, value=None, /, *rest, name=None, **options):
        super().__init__(name)
        self.given = value, rest, options
        self.setVar("W", Variable(np.random.randn(2)))
        self.setAttr("table", 0)


class Wide(Linear):
    def __init__(self, size):
        super().__init__(size, 2 * size)


class Stack(Sequential):
    def __init__(self, size, depth=2, name=None):
        super().__init__(name)
        self.extend(Linear(size, size) for _ in range(depth))
        self.setVar("1.W", self.getVar("0.W"))


class Skip(Container):
    def __init__(self, body):
        super().__init__()
        self.append(body)
        self.body = body
        self.setVar("gain", Variable(tensor(np.random.rand(1))))

    def updateData(self, data):
        self.data = data + self.body(data) * float(self.gain)


class Diamond(Graph):
    def __init__(self, size):
        top = Linear(size, size).node()
        super().__init__(top, Add().node(top, Activation("tanh").node(top)))


def define(name, module):
    return type(name, (Module,), {"__module__": module})


def double(data, modules):
    return data * 2


@pytest.mark.parametrize(
    "build",
    [
        lambda: Wide(3),
        lambda: Stack(3, depth=11),
        lambda: Stack(3).append(Wide(3)),
        lambda: Diamond(3),
        lambda: chain(Skip(Stack(3)), Skip(Skip(Diamond(3)))),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_own_classes_are_rebuilt_with_no_more_code(build, dtype, rng):
    net, x = build(), normal(rng, 2, 3)
    net.calcMode(dtype)
    rebuilt = puzzle.load(net.save())

    assert (type(rebuilt), stateOf(rebuilt), tiesOf(rebuilt)) == (type(net), stateOf(net), tiesOf(net))
    assert_array_equal(outputsOf(rebuilt, x), outputsOf(net, x), strict=True)
    assert puzzle.checkpoint.build(net.getBlueprint()).getBlueprint() == net.getBlueprint()


@pytest.mark.parametrize(
    "value",
    [
        [1, (2.0, "é"), None, True, float("inf"), float("nan")],
        {"z": 1, "a": {"y": 2, "b": 3}},
        {(1, 2): ..., "$tuple": slice(None, (1, 2), -1)},
        [np.float16, np.eye(2, dtype=np.int8), np.array(0.1), np.zeros((0, 2))],
    ],
)
def test_arguments_come_back_as_they_were_and_in_order(value):
    module = Keeper(value, 1, value, z=value, a=2)

    assert repr(puzzle.load(module.save()).given) == repr(module.given)


@pytest.mark.warned
@pytest.mark.parametrize(
    "value",
    [object(), {1}, Mode.fast, Size(1, 2), np.floating, np.dtype("U3"), np.zeros(70000), len, Linear, Linear(1, 1)],
    ids=lambda value: type(value).__name__,
)
def test_an_argument_that_cannot_be_stored_is_named_and_the_weights_are_kept(value):
    net, twin = chain(Keeper(value)), chain(Keeper())
    image = net.save()
    twin.load(image)

    assert stateOf(twin) == stateOf(net)
    with pytest.raises(BlueprintError, match=r"'0' \(Keeper\) needs its argument value, .*call its load\(\)"):
        puzzle.load(image)


def test_a_class_may_be_an_argument_once_it_is_registered():
    puzzle.register(Linear)

    assert puzzle.load(Keeper(Linear).save()).given[0] is Linear


@pytest.mark.parametrize("name", ["table", "later"])
@pytest.mark.parametrize("value", [3, "é", np.arange(2), tensor([1, 2])], ids=lambda value: type(value).__name__)
def test_state_that_was_set_after_construction_comes_back(name, value):
    module = Keeper()
    module.setAttr(name, value)
    module.setVar("W", Variable(tensor([1, 2, 3])))
    module.setVar("extra", Variable(tensor([4], np.float16)))
    rebuilt = puzzle.load(module.save())

    assert (type(getattr(rebuilt, name)), stateOf(rebuilt)) == (type(value), stateOf(module))


def test_a_buffer_that_grew_comes_back_and_a_tuple_stays_one():
    class Queue(Module):
        def __init__(self):
            super().__init__()
            self.setAttr("items", tensor([0]))
            self.setAttr("span", (0, 0))

    queue = Queue()
    queue.setAttr("items", tensor([1, 2]))
    queue.setAttr("span", (0, 2))
    rebuilt = puzzle.load(queue.save())

    assert (type(rebuilt.items), rebuilt.items.get().tolist(), rebuilt.span) == (GPUArray, [1, 2], (0, 2))


def test_a_file_outlives_new_arguments_with_defaults():
    net = Stack(3)
    blueprint = net.getBlueprint()
    del blueprint["scheme"]["depth"], blueprint["modules"]["0"]["scheme"]["wscale"]

    assert stateOf(puzzle.load(edited(net.save(), {"blueprint": json.dumps(blueprint)}))) == stateOf(net)


@pytest.mark.parametrize("replacement", [[], [Linear(3, 3, wscale=2)], [Wide(3)]])
def test_a_container_that_lost_what_its_constructor_made_is_not_guessed_at(replacement):
    net = Stack(3)
    net.pop()
    net.extend(replacement)

    with pytest.raises(BlueprintError, match="build the net in code"):
        puzzle.load(net.save())


def test_an_unknown_class_is_named_and_nothing_is_imported():
    image = define("Gone", "tabnanny")().save()
    del registry._users["Gone"]
    with pytest.raises(BlueprintError, match=r"'Gone' \(it was tabnanny.Gone\); import or define it"):
        puzzle.load(image)

    assert "tabnanny" not in sys.modules
    renamed = puzzle.register(define("Renamed", "elsewhere"), "Gone")
    assert type(puzzle.load(image)) is type(puzzle.load(renamed().save())) is renamed


def test_namesakes_are_told_apart_by_where_they_were_defined():
    classes = [puzzle.register(define("Block", "a")), define("Block", "b"), define("Linear", "c"), Add]

    assert [type(child) for child in puzzle.load(chain(*(cls() for cls in classes)).save())] == classes


def test_a_class_that_moved_is_found_unless_that_takes_a_guess():
    image = define("Block", "old")().save()
    del registry._users["Block"]
    moved = define("Block", "new")
    assert type(puzzle.load(image)) is moved

    define("Block", "other")
    with pytest.raises(BlueprintError, match=r"any of new\.Block, other\.Block"):
        puzzle.load(image)
    puzzle.register(moved)
    assert type(puzzle.load(image)) is moved


def test_glue_with_registered_functions_is_rebuilt_with_its_references(rng):
    puzzle.register(double, "twice")
    later, x = Linear(3, 2), normal(rng, 2, 3)
    net = chain(Glue({"later": later}, double, double), later)
    image = net.save()
    rebuilt = puzzle.load(image)

    assert (rebuilt[0].modules, rebuilt[0].bwdGlue) == ({"later": rebuilt[1]}, double)
    assert_array_equal(outputsOf(rebuilt, x), outputsOf(net, x))
    del registry._registered["twice"]
    with pytest.raises(BlueprintError, match="no function is registered as 'twice'"):
        puzzle.load(image)


def test_glue_without_a_name_loads_only_into_a_net_built_in_code():
    net, twin = (chain(Glue(fwdGlue=double), Linear(3, 2)) for _ in range(2))
    twin.load(net.save())

    assert stateOf(twin) == stateOf(net)
    with pytest.raises(BlueprintError, match=r"fwdGlue.*no registered name.*puzzle\.register.*call its load\(\)"):
        puzzle.load(net.save())


def test_a_registered_name_must_exist_and_be_free():
    puzzle.register(double)
    with pytest.raises(PuzzleError, match="with a name"):
        puzzle.register(lambda: None)
    with pytest.raises(PuzzleError, match="'double' already belongs to"):
        puzzle.register("double")(define)
