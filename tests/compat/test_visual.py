import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from puzzle.modules import Linear
from tests.helpers import chain
from tests.visual.support import needsDot, textsIn


@pytest.fixture
def Image():
    return pytest.importorskip("PIL.Image")


def test_statistics_are_plain_lists_and_an_empty_class_counts_one(capsys):
    from PuzzleLib import Statistics

    cm, precision, recall, precisions, recalls = Statistics.fullstats([0, 0, 1], [0, 1, 1], dim=3, printing=False)

    assert (cm, precisions, recalls) == ([[1, 1, 0], [0, 1, 0], [0, 0, 0]], [1, 0.5, 1], [0.5, 1, 1])
    assert (precision, recall, Statistics.accuracy(cm, log=False)) == (2.5 / 3, 2.5 / 3, 2 / 3)
    assert not capsys.readouterr().out
    Statistics.recall(cm, verbose=False)
    assert capsys.readouterr().out == "Mean recall: 0.833333\n"


def test_loading_scales_by_the_maximum_and_resizes_by_width_and_height(Image, tmp_path):
    from PuzzleLib import Visual

    Image.fromarray(np.uint8([[0, 50, 100]])).save(path := tmp_path / "a.png")

    assert_array_equal(Visual.loadImage(path), np.float32([[[[-1, 0, 1]]]]), strict=True)
    raw = Visual.loadImageFromBytes(path.read_bytes(), shape=(6, 2), normalize=False, mapsToFront=False)
    assert (raw.shape, raw.dtype) == ((2, 6, 1), np.uint8)
    assert_array_equal(Visual.imageToArray(Image.new("RGBA", (1, 1), (8, 4, 0, 0))).ravel(), [1, 0, -1])
    assert_array_equal(Visual.imageToArray(Image.new("L", (1, 1))), [[[[-1]]]])


def test_a_batch_is_written_as_numbered_files(Image, tmp_path, rng):
    from PuzzleLib import Visual

    batch = rng.integers(256, size=(2, 5, 6, 3), dtype=np.uint8)
    Visual.showImageBatch(batch, tmp_path / "b", ext=".png", rollMaps=False)

    assert_array_equal(Visual.loadImage(tmp_path / "b-2.png", normalize=False, mapsToFront=False), batch[1])
    with pytest.raises(Visual.VisualError, match=r"got \(2, 3, 5, 6\)"):
        Visual.showImage(batch, tmp_path / "c.png", rollMaps=False)


def test_filters_keep_their_size_and_offset(Image, tmp_path, rng):
    from PuzzleLib import Visual

    filters = rng.normal(size=(6, 3, 5, 5))
    Visual.showFilters(filters, tmp_path / "grey.png")
    Visual.showImageBasedFilters(filters, tmp_path / "colour.png", cols=4, offset=1)

    assert Visual.loadImage(tmp_path / "grey.png").shape == (1, 1, 6 * 9 + 4, 3 * 9 + 4)
    assert Visual.loadImage(tmp_path / "colour.png").shape == (1, 3, 2 * 6 + 1, 4 * 6 + 1)


def test_whitening_gives_unit_covariance(rng):
    from PuzzleLib.Visual import whiten

    white = whiten(rng.normal(size=(50, 4)) @ rng.normal(size=(4, 4)), epsilon=0)

    assert_allclose(white.T @ white / 50, np.eye(4), atol=1e-5)


@needsDot
def test_a_board_is_a_source_and_a_picture_with_full_names(tmp_path):
    pytest.importorskip("graphviz")
    from PuzzleLib.Board import drawBoard

    drawBoard(chain(chain(Linear(2, 2, name="fc"), name="block")), tmp_path / "net.gv", view=False, name="title")

    assert "Consolas" in (tmp_path / "net.gv").read_text()
    assert {"title", "block", "block.fc"} <= set(textsIn(tmp_path / "net.gv.svg"))


def test_a_batch_is_stretched_made_bytes_and_shown_in_a_new_folder(tmp_path):
    from PuzzleLib import Visual

    batch, constant = np.array([-2.0, 0, 2, 2]).reshape(2, 1, 1, 2), np.full(2, 7.0)
    for image in batch, constant:
        Visual.normalizeImageInplace(image)
    Visual.showImageBatchInFolder(levels := Visual.imageToInt(batch), tmp_path / "new", "x")

    assert (levels.dtype, levels.ravel().tolist(), constant.tolist()) == (np.uint8, [0, 127, 255, 255], [0, 0])
    assert sorted(path.name for path in (tmp_path / "new").iterdir()) == ["x-1.png", "x-2.png"]
