import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from puzzle.errors import PuzzleError
from puzzle.gpuarray import to_gpu
from puzzle.modules import Conv2D, Flatten, Linear
from puzzle.visual import drawFilters, drawImage, drawImages, loadImage, whiten

pytest.importorskip("PIL")


def test_a_picture_comes_back_from_its_file_and_from_its_bytes(tmp_path, rng):
    pixels = rng.integers(200, size=(3, 5, 7), dtype=np.uint8)
    drawImage(pixels, path := tmp_path / "a.PNG")

    assert_allclose(loadImage(path), pixels[None] / 127.5 - 1, atol=1e-6)
    assert loadImage(path.read_bytes(), size=(4, 9)).shape == (1, 3, 4, 9)


def test_numbers_are_stretched_over_their_finite_range():
    assert_array_equal(drawImage(to_gpu(np.float32([[-2, 3, -1, np.nan, np.inf]]))), [[0, 255, 51, 0, 255]])
    assert_array_equal(drawImage(np.full((1, 2), 7.0)), [[128, 128]])
    assert_array_equal(drawImage(np.full((1, 2), np.nan)), [[0, 0]])


def test_tiles_fill_rows_on_white():
    sheet = np.array(drawImages(np.uint8([10, 20, 30]).reshape(3, 1, 1), cols=2, gap=1, zoom=2))

    assert sheet.shape == (7, 7)
    assert_array_equal(sheet[1::3, 2::3], [[10, 20], [30, 255]])
    assert (sheet[::3] == 255).all()


def test_filters_have_a_row_each_and_zero_is_grey():
    filters = np.float32([[1, 0], [-5, 3]]).reshape(2, 2, 1, 1)

    assert_array_equal(drawFilters(filters, gap=0, zoom=1), [[255, 128], [0, 204]])
    assert_array_equal(drawFilters(filters, gap=0, zoom=1, normalize=False), [[153, 128], [0, 204]])


def test_a_first_layer_is_in_colour_and_large_enough_to_see():
    image = drawFilters(Conv2D(3, 16, 3))

    assert image.mode == "RGB"
    assert 300 < image.width == image.height < 1000


@pytest.mark.parametrize("count", [5, 300])
def test_whitening_follows_the_covariance(count, rng):
    batch = rng.normal(size=(count, 12)) @ rng.normal(size=(12, 12)) + 3
    centred = batch - batch.mean(axis=0)
    variances, axes = np.linalg.eigh(centred.T @ centred / count)
    components = centred @ axes / np.sqrt(variances + 0.01)

    assert_allclose(whiten(batch.reshape(-1, 3, 4)).reshape(-1, 12), components @ axes.T, atol=1e-4)
    assert_allclose(abs(whiten(batch, PCA=True)), abs(components[:, ::-1]), atol=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: drawImage(np.zeros((5, 6, 3))), r"C of 1, 3 or 4, got \(5, 6, 3\)"),
        (lambda: drawImage(np.zeros((4, 2, 2)), "a.jpg"), "cannot write this picture as JPEG"),
        (lambda: drawImage(np.zeros((2, 2)), "a.txt"), "must end in"),
        (lambda: drawImages(np.zeros((0, 3, 2, 2))), "empty"),
        (lambda: drawImages(np.zeros((1, 2, 2)), zoom=10**6), "draw a part"),
        (lambda: drawFilters(Linear(2, 3)), r"got \(2, 3\)"),
        (lambda: drawFilters(Flatten()), "no filters"),
        (lambda: loadImage(b"text"), "not a picture"),
        (lambda: whiten([[np.nan]]), "NaN"),
    ],
)
def test_bad_input_is_named(call, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    with pytest.raises(PuzzleError, match=message):
        call()
