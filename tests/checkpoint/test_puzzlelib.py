import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import puzzle
from puzzle import modules as m
from puzzle.containers import Graph, Sequential
from puzzle.errors import BlueprintError, CheckpointError
from puzzle.optimizers import AdaDelta, Adam, MomentumSGD
from tests.checkpoint import nets
from tests.checkpoint.nets import contentsOf, edited, outputsOf, step, tiesOf
from tests.helpers import chain, normal, stateOf

FOLDER = nets.HERE / "puzzlelib"
NETS = {
    "mlp": nets.mlp,
    "convnet_bn": nets.convnet,
    "nested_unique": nets.nested,
    "graph": nets.graph,
    "shared_vars": nets.tied,
}
WITH_BLUEPRINT = ["convnet_bn", "graph", "shared_vars"]
OPTIMIZERS = [("mlp", Adam), ("nested_unique", MomentumSGD)]
OURS_ALONE = ("formatVersion", "details", "counters")


def imageOf(name):
    return (FOLDER / f"{name}.hdf").read_bytes()


def arraysOf(name, prefix):
    with np.load(FOLDER / f"{name}.npz") as file:
        return [file[key] for key in sorted(file) if key.rstrip("01") == prefix]


def filled(name):
    net = NETS[name]()
    net.load(FOLDER / f"{name}.hdf", assumeUniqueNames=name == "nested_unique")
    return net


def assertReproduces(net, name, output="output"):
    inputs = arraysOf(name, "input")
    outputs = outputsOf(net, inputs if len(inputs) > 1 else inputs[0])
    for actual, expected in zip(outputs, arraysOf(name, output), strict=True):
        assert_allclose(actual, expected, rtol=0, atol=1e-5)


def assertSameLayout(ours, theirs):
    assert {key for key in ours if not key.startswith(OURS_ALONE)} == theirs.keys()
    for key in theirs.keys() - {"blueprint"}:
        assert_array_equal(ours[key], theirs[key], key, strict=True)


@pytest.mark.parametrize("name", NETS)
def test_a_file_fills_a_net_built_in_code(name):
    assertReproduces(filled(name), name)


@pytest.mark.parametrize("name", WITH_BLUEPRINT)
def test_a_blueprint_rebuilds_the_net_from_our_classes_with_its_ties(name):
    net, model = puzzle.load(FOLDER / f"{name}.hdf"), NETS[name]()

    assert (type(net), net.name, net.train, tiesOf(net)) == (type(model), model.name, True, tiesOf(model))
    assertReproduces(net, name)
    assertReproduces(puzzle.load(net.save()), name)


def test_a_file_without_a_blueprint_says_what_to_do():
    with pytest.raises(BlueprintError, match=r"mlp\.hdf.*no blueprint; build the net in code"):
        puzzle.load(FOLDER / "mlp.hdf")


def test_unique_names_load_into_another_nesting():
    net = chain(chain(m.Linear(7, 9, name="stem")), name="nested")
    with pytest.raises(CheckpointError, match="load it with assumeUniqueNames=True"):
        net.load(imageOf("nested_unique"))
    net.load(imageOf("nested_unique"), assumeUniqueNames=True)

    assert stateOf(net[0][0]) == stateOf(filled("nested_unique")["stem"])
    assert net.getAttr("epoch") == 7


@pytest.mark.parametrize("useGlobalState", [False, True])
@pytest.mark.parametrize(("name", "kind"), OPTIMIZERS)
def test_an_optimizer_takes_the_step_that_puzzlelib_took(name, kind, useGlobalState):
    net, optimizer = filled(name), kind()
    optimizer.setupOn(net, useGlobalState)
    optimizer.load(FOLDER / f"{name}.optimizer.hdf")
    step(net, optimizer, *arraysOf(name, "input"), *arraysOf(name, "target"))

    assertReproduces(net, name, "output_after_step")


@pytest.mark.parametrize(("kind", "rate"), [(Adam, 1e-3), (AdaDelta, 1.0)])
def test_a_learning_rate_that_meant_something_else_is_ignored(kind, rate):
    optimizer = kind()
    optimizer.setupOn(nets.small())
    optimizer.load(edited(optimizer.save(), {"formatVersion": None, ".attrs/learnRate": 0.0}))

    assert optimizer.learnRate == rate


@pytest.mark.parametrize("name", NETS)
def test_we_write_the_same_keys_types_and_values(name):
    image = filled(name).save(assumeUniqueNames=name == "nested_unique", withBlueprint=name in WITH_BLUEPRINT)
    ours, theirs = contentsOf(image), contentsOf(imageOf(name))
    if name == "graph":  # Its nodes may be visited in another order, which only renumbers the datasets.
        ours, theirs = (
            {k: file[f"params/{v}"] if "links/" in k else v for k, v in file.items() if "params/" not in k}
            for file in (ours, theirs)
        )

    assertSameLayout(ours, theirs)


@pytest.mark.parametrize("name", WITH_BLUEPRINT)
def test_we_write_the_same_blueprint(name):
    ours, theirs = (json.loads(contentsOf(x)["blueprint"].item()) for x in (NETS[name]().save(), imageOf(name)))

    assert ours == theirs


@pytest.mark.parametrize(("name", "kind"), OPTIMIZERS)
def test_we_write_the_same_optimizer_states(name, kind):
    optimizer, theirs = kind(), contentsOf(imageOf(f"{name}.optimizer"))
    optimizer.setupOn(NETS[name](), useGlobalState=kind is MomentumSGD)
    optimizer.load(imageOf(f"{name}.optimizer"))
    theirs = {key.replace(str(np.float32), "float32"): value for key, value in theirs.items()}

    assertSameLayout(contentsOf(optimizer.save()), theirs | {".attrs/learnRate": np.array(optimizer.learnRate)})


def test_loaded_statistics_outlast_the_next_batch(rng):
    net, untrained = filled("convnet_bn"), m.BatchNorm(2)
    norm, before = net["bn1"], net["bn1"].mean.get()
    net(*arraysOf("convnet_bn", "input"))
    untrained(normal(rng, 4, 2))
    untrained.load(edited(m.BatchNorm(2).save(), {"formatVersion": None, "counters": None}))

    assert (norm.numOfProps, untrained.numOfProps) == (1001, 0)
    assert_allclose(norm.mean.get(), 0.9 * before + 0.1 * norm.savemean.get(), atol=1e-6)


def unnamedNodes():
    first = m.Linear(3, 3).node()
    return Graph(first, m.Add().node(first, m.Linear(3, 3).node(first)))


def tiedToAnEmptyLayer():
    net = chain(m.Linear(3, 3), m.Linear(3, 3, empty=True))
    for name in "W", "b":
        net[1].setVar(name, net[0].getVar(name))
    return net


def sliced():
    return chain(*(m.Linear(3, 3) for _ in range(12)))[2:]


@pytest.mark.parametrize("build", [unnamedNodes, tiedToAnEmptyLayer, sliced])
@pytest.mark.parametrize("changes", [{}, dict.fromkeys(OURS_ALONE)], ids=["ours", "theirs"])
def test_nets_that_puzzlelib_could_not_rebuild_come_back(build, changes, rng):
    net, x = build(), normal(rng, 2, 3)
    rebuilt = puzzle.load(edited(net.save(), changes))

    assert isinstance(rebuilt, Sequential | Graph)
    assert (rebuilt.modules.keys(), tiesOf(rebuilt)) == (net.modules.keys(), tiesOf(net))
    assert_array_equal(outputsOf(rebuilt, x), outputsOf(net, x))


def test_slices_and_unpooling_come_back(rng):
    pool, x = m.MaxPool2D(), normal(rng, 2, 3, 6, 6)
    net = chain(m.Slice()[:, 1:], m.Slice((..., slice(4))), m.Activation("tanh", slice(5)), pool, m.MaxUnpool2D(pool))
    rebuilt = puzzle.load(net.save())

    assert rebuilt[4].maxpool2d is rebuilt[3]
    assert_array_equal(outputsOf(rebuilt, x), outputsOf(net, x))


def test_words_load_into_an_embedder_built_from_a_size():
    embedder = m.Embedder(2, 3, 4)
    embedder.load(m.Embedder({"ü": 1, "": 0}, 3, 4).save())

    assert embedder.getVocabulary() == {"": 0, "ü": 1}
