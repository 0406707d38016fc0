"""Converter.Examples.Common."""

import numpy as np
import pytest
from PIL import Image

from puzzle.errors import PuzzleError
from tests.compat.support import installed
from tests.helpers import assertClose, chain, tensor

with installed():
    from PuzzleLib.Converter.Examples import Common


def test_a_sample_is_blue_first_and_less_its_nets_mean(tmp_path):
    Image.new("RGB", (4, 2), (10, 20, 30)).save(colour := tmp_path / "colour.png")
    Image.new("L", (4, 2), 7).save(grey := tmp_path / "grey.png")
    (net := chain()).setAttr("mean", np.ones((1, 3, 3, 5)))
    centred = np.array([30 - 103.939, 20 - 116.779, 10 - 123.68])

    np.testing.assert_array_equal(Common.loadSample(grey), np.full((1, 3, 2, 4), 7, np.float32), strict=True)
    assertClose(Common.loadVGGSample(colour)[0, :, 0, 0], centred)
    assertClose(Common.loadVGGSample(colour, normalize=True)[0, :, 0, 0], centred * 2 / 255 - 1)
    assert Common.loadResNetSample(net, colour, (5, 3))[0, :, 2, 4].tolist() == [29, 19, 9]
    with pytest.raises(PuzzleError, match="give shape"):
        Common.loadResNetSample(net, colour)


@pytest.mark.parametrize(("encoding", "end", "gap"), [("utf-8", "\n", " "), ("utf-8-sig", " \r\n", "\t")])
def test_labels_go_by_their_lines(encoding, end, gap, tmp_path):
    (ids := tmp_path / "ids.txt").write_bytes(end.join(["n2", "n1", "", ""]).encode(encoding))
    (words := tmp_path / "words.txt").write_bytes(end.join([f"n1{gap}café, bar", "", f"n2{gap}cat"]).encode(encoding))

    assert Common.loadV3Labels(ids) == {0: "n2", 1: "n1"}
    assert Common.loadLabels(ids, words) == {0: "cat", 1: "café, bar"}


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"n1\nn3", "line 2 of .* 'n3'"), (b"\nn1", "line 1 .* is empty"), (b"\n", "no labels"), (b"\xe9", "not UTF-8")],
)
def test_a_bad_list_of_ids_is_named(content, message, tmp_path):
    (tmp_path / "ids.txt").write_bytes(content)
    (tmp_path / "words.txt").write_text("n1 cat")

    with pytest.raises(PuzzleError, match=message):
        Common.loadLabels(tmp_path / "ids.txt", tmp_path / "words.txt")


def test_the_best_labels_are_printed_in_order(capsys):
    Common.showLabelResults(tensor([[0.25, 0, 0.75]]), {0: "cat", 1: "dog"}, limit=2, header="NiN")

    assert capsys.readouterr().out == "NiN top 2:\n#1 class 2 (0.75)\n#2 cat (0.25)\n"
