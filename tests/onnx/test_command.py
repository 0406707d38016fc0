"""`puzzle export`."""

import pytest

from puzzle import modules as m
from puzzle.cli import main
from tests.helpers import chain, normal, side
from tests.onnx.runtime import assertAgrees, dimensions, onnx


@pytest.fixture(autouse=True)
def inEmptyFolder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("shape", ["N,2,3", "1,2,3", "Nx2x3", "(None, 2, 3)"])
def test_it_writes_beside_the_checkpoint_and_says_what_the_model_takes(shape, capsys, rng):
    net = chain(m.Flatten(), m.Dropout(), m.Linear(6, 4))
    net.save("model.hdf")

    assert main(["export", "model.hdf", "--input-shape", shape]) == 0
    lines = ["Wrote model.onnx", "  input: float32 (batch, 2, 3)", "  output: float32 (batch, 4)"]
    assert capsys.readouterr().out.splitlines() == lines
    assertAgrees(net, onnx.load("model.onnx"), normal(rng, 5, 2, 3))


def test_it_takes_nested_inputs_a_fixed_batch_and_another_file():
    side(m.Concat(1), m.Gelu()).save("model.hdf")
    shapes = ["--input-shape", "[2,4],[2,1]", "--input-shape", "2,3"]

    assert main(["export", "model.hdf", *shapes, "--fixed-batch", "-o", "other.onnx"]) == 0
    assert [dimensions(value) for value in onnx.load("other.onnx").graph.output] == [[2, 5], [2, 3]]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent.hdf", "--input-shape", "N,3"], "absent.hdf"),
        (["model.hdf", "--input-shape", "N,4"], "expected data of shape (N, 3)"),
        (["model.hdf", "--input-shape", "N,0"], "positive whole numbers"),
        (["model.hdf", "--input-shape", "N,3", "-o", "./model.hdf"], "is the checkpoint itself"),
        (["model.hdf", "--input-shape", "N,3", "-o", "model.hdf/model.onnx"], "cannot write"),
    ],
)
def test_a_failure_is_one_line_and_writes_nothing(arguments, cause, capsys, tmp_path):
    m.Linear(3, 2).save("model.hdf")
    saved = (tmp_path / "model.hdf").read_bytes()

    assert main(["export", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [saved]


def test_an_unreadable_shape_is_a_usage_error(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["export", "model.hdf", "--input-shape", "wide"])
    assert "expected a shape such as N,3,224,224, got 'wide'" in capsys.readouterr().err


@pytest.mark.parametrize("shape", ["n,2,h,width_x", "('n', 2, 'h', 'width_x')"])
def test_it_takes_names(shape, capsys):
    m.Conv2D(2, 4, 3, pad=1).save("model.hdf")

    assert main(["export", "model.hdf", "--input-shape", shape]) == 0
    assert capsys.readouterr().out.splitlines()[-1] == "  output: float32 (n, 4, h, width_x)"
