import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from puzzle.errors import PuzzleError
from puzzle.gpuarray import to_gpu
from puzzle.statistics import confusion
from tests.helpers import runPython
from tests.visual.support import AWKWARD_NAMES, textsIn

LABELS, GUESSES = [0, 0, 0, 1, 1, 2], [0, 0, 1, 1, 1, 1]


def test_rows_are_true_classes_and_empty_classes_give_nan():
    found = confusion(LABELS, GUESSES, classes=4)

    assert_array_equal(found.counts, [[2, 1, 0, 0], [0, 2, 0, 0], [0, 1, 0, 0], [0, 0, 0, 0]])
    assert_allclose(found.precision, [1, 0.5, np.nan, np.nan])
    assert_allclose(found.recall, [2 / 3, 1, 0, np.nan])
    assert found.accuracy == 4 / 6


def test_scores_on_the_device_set_the_number_of_classes():
    found = confusion(to_gpu(np.int32(LABELS)), to_gpu(np.eye(4, dtype=np.float32)[GUESSES]))

    assert_array_equal(found.counts, confusion(LABELS, GUESSES, 4).counts)


def test_each_pixel_of_a_segmentation_counts(rng):
    labels = rng.integers(3, size=(2, 4, 5))

    assert_array_equal(confusion(labels, np.eye(3)[labels].transpose(0, 3, 1, 2)).counts.trace(), 40)


def test_small_integer_types_do_not_overflow():
    assert confusion(np.uint8([255]), np.uint8([254])).counts[255, 254] == 1


def test_names_cannot_steer_the_terminal_and_wide_ones_line_up():
    lines = repr(confusion(LABELS, GUESSES, ["a\x1b[2J\nb", "猫猫", "abcd"])).splitlines()

    assert lines[2].startswith("a\\x1b[2J\\nb ")
    assert len(lines[3]) == len(lines[4]) - 2


def test_many_classes_print_as_the_worst_few():
    labels = np.arange(500)
    lines = repr(confusion(labels, np.where(labels == 321, 7, labels))).splitlines()

    assert len(lines) < 25
    assert lines[3].split() == ["321", "7", "(1)", "1", "-", "0.0%"]


def test_names_stay_text_in_the_plot(tmp_path):
    matplotlib = pytest.importorskip("matplotlib")
    names = [*AWKWARD_NAMES, "$5 or $6"]
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        confusion(LABELS, GUESSES, names).plot(path := tmp_path / "matrix.svg")

    assert {textsIn(path).count(name) for name in names} == {2}


@pytest.mark.parametrize("count", [2, 3, 10, 37])
def test_the_plot_gives_precision_and_recall_and_clips_no_label(count):
    pytest.importorskip("matplotlib")
    figure = confusion([0, *range(count)], [1, *range(count)], [f"c{index}" for index in range(count)]).plot()
    figure.canvas.draw()

    right, top = figure.axes[0].child_axes
    assert [label.get_text() for label in right.get_yticklabels()[:2]] == ["50%", "100%"]
    assert [label.get_text() for label in top.get_xticklabels()[:2]] == ["100%", "50%"]
    assert all(figure.bbox_inches.contains(*corner) for corner in figure.get_tightbbox().corners())


def test_a_lone_mistake_among_many_classes_is_still_drawn():
    pytest.importorskip("matplotlib")
    labels = np.arange(1000)
    cells = confusion(labels, np.where(labels == 901, 7, labels)).plot().axes[0].images[0].get_array()

    assert np.tril(cells, -1).sum() == 1


def test_plotting_imports_matplotlib_late_and_pyplot_never(tmp_path):
    pytest.importorskip("matplotlib")
    code = """
        import sys, puzzle
        assert not {"matplotlib", "PIL", "graphviz"} & sys.modules.keys()
        puzzle.statistics.confusion([0, 1], [0, 0]).plot(sys.argv[1])
        assert "matplotlib.pyplot" not in sys.modules
    """
    runPython(code, tmp_path / "matrix.png")

    assert (tmp_path / "matrix.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0, 1], [0]), r"got \(2,\) and \(1,\)"),
        (([], []), "at least 1"),
        (([0, -1], [0, 0]), "labels must be class numbers from 0 .* got -1"),
        (([0, 1], [0, 2], 2), "predictions must be class numbers from 0 to 1, got 2"),
        (([0, 10**9], [0, 0]), r"got 1e\+09"),
        (([0, 1], [[0.2], [0.9]]), "threshold"),
        (([0], [[np.nan, 1]]), "NaN"),
        (([0], [[0, 1]], ["a", "b", "c"]), "scores are for 2 classes"),
        ((["cat"], [0]), "array of numbers"),
        (([0], [0], "ab"), "list of names"),
        (([0], [0], 0), "at least 1"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(PuzzleError, match=message):
        confusion(*arguments)
