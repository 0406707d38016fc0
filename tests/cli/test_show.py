import h5py
import numpy as np
import pytest

from puzzle import registry
from puzzle.cli import main
from puzzle.containers import Model
from puzzle.modules import Add, Linear
from puzzle.optimizers import Adam
from tests.helpers import chain, side


@pytest.fixture
def path(tmp_path):
    chain(Linear(3, 4, name="zed"), Linear(4, 2, name="head"), name="net").save(tmp_path / "model.hdf")
    return tmp_path / "model.hdf"


@pytest.fixture
def show(capsys):
    return lambda *args: (main(["show", *map(str, args)]), *capsys.readouterr())


def test_it_prints_the_structure(show, path):
    assert show(path) == (0, "Sequential(name='net')\n  zed: Linear(3, 4)\n  head: Linear(4, 2)\n\n26 parameters\n", "")


def test_a_shape_for_each_input_gives_the_summary(show, path):
    net = chain(side(Linear(3, 4), Linear(2, 4)), Add())
    net.save(path)

    assert show(path, "--shape", "5,3", "--shape", "5x2") == (0, f"{net.summary([(5, 3), (5, 2)])}\n", "")


def test_it_draws(show, path):
    pytest.importorskip("graphviz")

    assert show(path, "--shape", "(5, 3)", "--draw", path.with_suffix(".dot"))[0] == 0
    assert "(5, 2)" in path.with_suffix(".dot").read_text()


def test_without_a_blueprint_it_lists_the_variables(show, path):
    net = chain(Linear(3, 3, name="a\x1b[2J"), Linear(3, 3, name="b"))
    net["b"].setVar("W", net[0].getVar("W"))
    net.save(path, withBlueprint=False)

    status, out, _ = show(path)

    assert status == 0
    assert all(text in out for text in ("a\\x1b[2J.W", "(3, 3)", "(tied) 9", " 15\n", "no blueprint"))


def test_with_an_unknown_class_it_prints_the_saved_structure(show, path):
    class Forgotten(Linear):
        pass

    chain(Linear(3, 4, name="zed"), Forgotten(4, 2, name="head")).save(path)
    del registry._users["Forgotten"]

    status, out, _ = show(path)

    assert status == 0
    assert out.index("zed: Linear(") < out.index("head: Forgotten(") < out.index("no module class is named 'Forgotten'")
    assert "--shape needs the net itself" in show(path, "--shape", "1,3")[2]


def saveOptimizer(path):
    optimizer = Adam()
    optimizer.setupOn(chain(Linear(1, 1)))
    optimizer.save(path)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.unlink(), "No such file"),
        (lambda path: path.write_bytes(path.read_bytes()[:500]), "cut short"),
        (lambda path: h5py.File(path, "w").close(), "holds no net"),
        (saveOptimizer, "optimizer's state"),
    ],
)
def test_a_bad_file_is_one_line(show, path, spoil, message):
    spoil(path)

    status, out, error = show(path)

    assert (status, out, error.count("\n")) == (1, "", 1)
    assert message in error
    assert "model.hdf" in error


def test_bad_options_are_named(show, path, capsys):
    assert "at zed" in show(path, "--shape", "1,5")[2]
    assert "add --draw" in show(path, "--depth", "1")[2]
    with pytest.raises(SystemExit):
        show(path, "--shape", "1,,0")
    assert "as in 1,3,224,224" in capsys.readouterr().err


def test_the_arguments_of_a_net_that_cannot_be_rebuilt_read_as_they_were_written(show, path):
    class Wrapper(Model):
        def __init__(self, template, own, sizes, table, act):
            super().__init__()
            self.own = own

        def forward(self, x):
            return self.own(x)

    Wrapper([Linear(2, 2)], Linear(2, 2), (3, np.float32), {1: np.ones(2)}, lambda x: x).save(path)
    heading = show(path)[1].splitlines()[0]

    for text in ("template=[<Linear>]", "own=<own>", "sizes=(3, float32)", "{1: <float64 (2,)>}", "act=<not saved>"):
        assert text in heading
