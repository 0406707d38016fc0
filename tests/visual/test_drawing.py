import sys

import pytest

from puzzle.containers import Graph
from puzzle.errors import MissingExtraError, PuzzleError
from puzzle.modules import Add, Concat, Identity, Linear, Replicate, Split
from puzzle.visual import drawNet
from tests.helpers import chain, side
from tests.modules.cases import CASES
from tests.visual.support import AWKWARD_NAMES, arrowsIn, needsDot, textsIn

pytest.importorskip("graphviz")


def residual():
    block = chain(Replicate(2), side(Linear(4, 4, name="body"), Identity()), Add(name="sum"), name="block")
    return chain(Linear(3, 4, name="stem"), block)


@needsDot
def test_a_shortcut_is_an_arrow_and_boxes_show_their_shapes(tmp_path):
    drawNet(residual(), path := tmp_path / "new" / "net.svg", shape=(5, 3))

    assert arrowsIn(path) == [("body", "sum"), ("input", "stem"), ("stem", "body"), ("stem", "sum"), ("sum", "output")]
    assert {"block", "(5, 3)", "(5, 4)", "Linear(3, 4)"} <= set(textsIn(path))


@needsDot
def test_depth_makes_a_block_one_box(tmp_path):
    drawNet(residual(), path := tmp_path / "net.svg", depth=1)

    assert arrowsIn(path) == [("block", "output"), ("input", "stem"), ("stem", "block")]
    assert "20 parameters" in textsIn(path)


@needsDot
def test_a_graph_shows_its_inputs_and_slots(tmp_path):
    cut, other = Split(1, (2, 2), name="cut").node(), Linear(2, 2, name="other").node()
    drawNet(Graph([cut, other], Concat(1, name="join").node((cut, 1), other)), path := tmp_path / "net.svg")

    expected = [("cut", "join"), ("input 0", "cut"), ("input 1", "other"), ("join", "output"), ("other", "join")]
    assert arrowsIn(path) == expected
    assert "[1]" in map(str.strip, textsIn(path))


@needsDot
def test_names_stay_text(tmp_path):
    blocks = [chain(Linear(1, 1, name=name), name=name) for name in [*AWKWARD_NAMES, "two\nlines\0"]]
    drawNet(chain(*blocks, name="<i>net</i>"), path := tmp_path / "net.svg")

    texts = textsIn(path)
    assert {texts.count(name) for name in [*AWKWARD_NAMES, "two\\nlines\\x00"]} == {2}
    assert "<i>net</i>" in texts


@pytest.mark.parametrize("name", CASES)
def test_every_module_is_drawn_with_arrows(name):
    assert "->" in drawNet(CASES[name].build()).source


def test_without_dot_the_error_says_what_to_install_and_a_dot_file_is_still_written(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))

    with pytest.raises(MissingExtraError, match="apt install graphviz"):
        drawNet(residual(), tmp_path / "net.png")
    drawNet(residual(), tmp_path / "net.dot")

    assert [path.read_text()[:7] for path in tmp_path.iterdir()] == ["digraph"]


def test_without_the_package_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "graphviz", None)

    with pytest.raises(MissingExtraError, match=r"\[plots\]"):
        drawNet(residual())


def test_bad_arguments_are_named(tmp_path):
    (tmp_path / "folder.dot").mkdir()
    for options, message in [
        ({"path": tmp_path / "net"}, r"must end in one of \.svg"),
        ({"path": tmp_path / "folder.dot"}, "not a regular file"),
        ({"depth": 0}, "depth must be"),
        ({"shape": (5, 7)}, "at stem"),
    ]:
        with pytest.raises(PuzzleError, match=message):
            drawNet(residual(), **options)
