import contextlib

import numpy as np
import onnx
import pytest

import puzzle
from puzzle.errors import CheckpointError, PuzzleError
from tests.onnx.importing.files import model, written
from tests.systems import canLink, needsLinks

DENSE = "(float[n, 3] x) => (float[n, 2] y) { h = MatMul(x, w)  y = Softmax<axis = 1>(h) }"
WEIGHTS = np.arange(6.0).reshape(3, 2) / 10


def refused(path, message):
    with pytest.raises(CheckpointError, match=message) as caught:
        puzzle.onnx.load(path)
    assert repr(str(path)) in str(caught.value)


def withExternalData(folder):
    folder.mkdir(exist_ok=True)
    return written(model(DENSE, w=WEIGHTS), folder, save_as_external_data=True, location="w.bin", size_threshold=0)


def edited(path, **entries):
    made = onnx.load(path, load_external_data=False)
    for entry in made.graph.initializer[0].external_data:
        entry.value = str(entries.get(entry.key, entry.value))
    path.write_bytes(made.SerializeToString())
    return path


@pytest.mark.parametrize(
    ("body", "opset", "message"),
    [
        ("a = Hardmax(x)  b = com.other.Swirl(a)  y = Shrink(b)", 17, "supported: Hardmax, Shrink, com.other.Swirl$"),
        ("y = Relu(ghost)", 17, "reads 'ghost', which nothing before it gives"),
        ("y = Relu(x)  y = Neg(x)", 17, "two values named 'y'"),
        ("y = Relu<slope = 2>(x)", 17, "the Relu that gives 'y' is malformed.*slope"),
        ("y = Add(x)", 17, "the Add that gives 'y' is malformed"),
        ("y = Cast<to = 8>(x)", 17, "type object, which is not supported"),
        ("y = Clip(x)", 9, "opset 9 is outside 11 to .* another Clip; convert"),
        ("y = Relu(x)", 9999, "opset 9999 is newer"),
        ("y = LSTM<hidden_size = 2, clip = 1.0>(x, x, x)", 17, "not supported.*clip"),
    ],
)
def test_what_is_wrong_with_a_graph_is_named(body, opset, message, tmp_path):
    refused(written(model(f"(float[2] x) => (float[2] y) {{ {body} }}", opset), tmp_path), message)


@pytest.mark.parametrize(
    ("content", "message"), [(b"", "cut short"), (b"version https://git-lfs.github.com/spec/v1\n", "not an ONNX file")]
)
def test_other_files_are_refused(content, message, tmp_path):
    (tmp_path / "net.onnx").write_bytes(content)

    refused(tmp_path / "net.onnx", message)
    refused(tmp_path / "absent.onnx", "no such file")
    refused(tmp_path, "not a file")


@pytest.mark.parametrize("outputs", [0, [1]])
def test_outputs_are_chosen_by_name(outputs):
    with pytest.raises(PuzzleError, match="outputs must be a value's name"):
        puzzle.onnx.load("net.onnx", outputs)


def test_a_file_past_the_limit_is_not_read(tmp_path):
    with open(tmp_path / "net.onnx", "wb") as file:
        file.truncate(2**31)

    refused(tmp_path / "net.onnx", "limit of 2 GiB")


@pytest.mark.parametrize(
    ("shape", "message"),
    [((2**40, 2**20), "may claim"), ((0, 2**60), "may claim"), ((3, 3), "lacks the data"), ((-3, -2), "cannot have")],
)
def test_a_size_that_is_only_claimed_is_refused(shape, message, tmp_path):
    made = model(DENSE, w=WEIGHTS)
    made.graph.initializer[0].dims[:] = shape

    refused(written(made, tmp_path), f"'w'.*{message}")


def test_weights_that_double_at_each_node_are_refused(tmp_path):
    doublings = " ".join(f"w{n + 1} = Concat<axis = 1>(w{n}, w{n})" for n in range(60))
    text = f"(float[1, 1, 1] x) => (float[] y) {{ {doublings} y = RNN<hidden_size = 1>(x, w60, w0) }}"

    refused(written(model(text, w0=np.ones((1, 1, 1))), tmp_path), "may claim")


@needsLinks
def test_external_data_is_read_from_beside_the_file_or_its_link(tmp_path):
    path, links = withExternalData(tmp_path / "blobs"), tmp_path / "snapshot"
    links.mkdir()
    for name in ("net.onnx", "w.bin"):
        (links / name).symlink_to(path.parent / name)

    for source in (path, links / "net.onnx"):
        np.testing.assert_array_equal(puzzle.onnx.load(source).w.get(), np.float32(WEIGHTS))


def test_external_data_elsewhere_is_refused(tmp_path):
    path, outside = withExternalData(tmp_path / "model"), tmp_path / "w.bin"
    (path.parent / "w.bin").rename(outside)
    refused(path, "'w.bin', which is missing")

    for location in ("../w.bin", outside):
        refused(edited(path, location=location), "outside the file's folder")

    if canLink():
        (path.parent / "w.bin").symlink_to(outside)
        refused(edited(path, location="w.bin"), "outside the file's folder")
        (path.parent / "loop").symlink_to("loop")
        refused(edited(path, location="loop"), "'loop', which is missing")


@pytest.mark.parametrize("entries", [{"offset": 4}, {"offset": -4}, {"length": 2**50}])
def test_external_data_must_have_the_tensors_size(entries, tmp_path):
    refused(edited(withExternalData(tmp_path), **entries), "needs 24 bytes")


def test_damage_anywhere_gives_one_of_our_errors_or_a_net(rng, tmp_path):
    content, path, loaded = model(DENSE, w=WEIGHTS).SerializeToString(), tmp_path / "net.onnx", 0
    for place in range(len(content)):
        path.write_bytes(content[:place])
        refused(path, ".")
        path.write_bytes(content[:place] + bytes([content[place] ^ 1 << rng.integers(8)]) + content[place + 1 :])
        with contextlib.suppress(PuzzleError):
            loaded += puzzle.onnx.load(path)(np.ones((1, 3))).size > 0

    assert 0 < loaded < len(content) / 2
