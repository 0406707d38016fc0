"""Weights from Caffe and MXNet."""

import io
import json
import struct

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from puzzle import modules as m
from puzzle.errors import CheckpointError
from tests.compat.foreign_files import blob, caffeClass, layer, mxnetBytes, oldBlob, symbolsOf
from tests.compat.support import installed
from tests.helpers import assertClose, chain, normal

with installed():
    from PuzzleLib.Converter.Caffe.ConvertBlob import saveAttr
    from PuzzleLib.Converter.Caffe.ConvertModel import js2hdf, pb2json
    from PuzzleLib.Converter.Caffe.Parsers import parseNewCaffeFormat, parseOldCaffeFormat
    from PuzzleLib.Converter.MXNet.ConvertModel import buildHdf, loadSymbols, readData, readHeader, readKeys

ONES = np.ones((2, 2))


@pytest.fixture(autouse=True)
def inFolder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def caffeFile(folder, packed=True, **fields):
    message = caffeClass("Net", packed)(**fields)
    (path := folder / "net.caffemodel").write_bytes(message.SerializeToString())
    return path, message


def stored(path="out.hdf"):
    """Each variable and statistic, by its key."""
    with h5py.File(path) as file:
        found = {key: file[f"params/{link[()]}"][:] for key, link in file["links"].items()}
        return found | {key: array[:] for key, array in file["attrs"].items()}


def assertStored(expected):
    found = stored()
    assert found.keys() == expected.keys()
    for key, values in expected.items():
        assert_array_equal(found[key], np.asarray(values, np.float32), strict=True)


@pytest.mark.parametrize("source", ["packed", "oneByOne", "message"])
def test_a_caffe_net_computes_what_caffe_defines(source, rng, tmp_path, caplog):
    W, up, fc, x = normal(rng, 3, 2, 1, 1), normal(rng, 3, 2, 1, 1), normal(rng, 4, 2), normal(rng, 5, 2)
    (b, mean, scale, shift, slopes), var, upBias = normal(rng, 5, 3), rng.random(3, np.float32), normal(rng, 2)
    layers = [
        {"name": "data", "type": "Input", "loss_weight": [1, 2], "bottom": ["x"]},
        layer("a/1x1", "Convolution", W, b),
        layer("bn", "BatchNorm", 4 * mean, 4 * var, [4]),
        layer("scale", "Scale", scale, shift),
        layer("act", "PReLU", slopes),
        layer("lone", "Scale", scale),
        layer("up", "Deconvolution", up, upBias),
        {"name": "fc", "type": "InnerProduct", "blobs": [blob(fc, "double_data") | {"diff": [1.0] * 8}]},
    ]
    path, message = caffeFile(tmp_path, source != "oneByOne", name="net", input_dim=[1, -2], layer=layers)
    assert js2hdf(pb2json(message) if source == "message" else path, "out.hdf") is None

    inner = chain(m.Conv2D(2, 3, 1, name="a/1x1"), m.BatchNorm2D(3, name="bn"), m.PRelu(3, name="act"))
    net = chain(
        inner, m.Deconv2D(3, 2, 1, name="up"), m.Flatten(), m.Linear(2, 4, useBias=False, name="fc"), name="net"
    )
    net.load("out.hdf", assumeUniqueNames=True)
    normed = (x @ W[..., 0, 0].T + b - mean) / np.sqrt(var + 1e-5) * scale + shift
    expected = (np.where(normed > 0, normed, slopes * normed) @ up[..., 0, 0] + upBias) @ fc.T
    assertClose(net.predict(x[..., None, None]), expected)
    assert caplog.messages == ["Converter.Caffe: the weights of 'lone' are left out, as it follows no BatchNorm"]
    with h5py.File("out.hdf", "r+") as file:  # Which it could not be, had it been left open.
        assert (len(file["params"]), file["links/net.fc.W"][()], file["params/0"].compression) == (8, 7, "gzip")


@pytest.mark.parametrize("isOldest", [False, True])
def test_old_blobs_go_by_their_places(isOldest, rng, tmp_path):
    W, b, row, one = normal(rng, 2, 3, 2, 2), normal(rng, 2), normal(rng, 1, 4), normal(rng, 1)
    kinds = ["conv", "relu", "innerproduct"] if isOldest else [4, 18, 14]
    blobs = [[oldBlob(W), oldBlob(b)], [], [oldBlob(row), oldBlob(one)]]
    layers = [{"name": name, "type": kind, "blobs": own} for name, kind, own in zip("crf", kinds, blobs, strict=True)]
    path, message = caffeFile(tmp_path, layers=[{"layer": x} for x in layers] if isOldest else layers)

    for convert in js2hdf, lambda _, *args: parseOldCaffeFormat(pb2json(message), *args):
        convert(path, "out.hdf", None, "x")
        assertStored({"x.c.W": W, "x.c.b": b.reshape(1, 2, 1, 1), "x.f.W": row.T, "x.f.b": one})


def test_the_options_of_caffe_layers_are_followed(tmp_path, caplog):
    turned = layer("fc", "InnerProduct", [[1, 2]]) | {"inner_product_param": {"num_output": 2, "transpose": True}}
    layers = [layer("a", "BatchNorm", [1], [3]), layer("b", "BatchNorm", [1], [3], [0]), turned, layer("r", "RNN", [1])]
    parseNewCaffeFormat(caffeFile(tmp_path, layer=layers)[0], "out.hdf", batchNormVarInverse=True, eps=1)

    statistics = {".a.mean": 1, ".a.var": 0.5, ".b.mean": 0, ".b.var": 1}
    assertStored({key: np.full((1, 1, 1, 1), value) for key, value in statistics.items()} | {".fc.W": [[1, 2]]})
    assert "weights of 'r' are left out" in caplog.text


def test_a_mean_picture_joins_a_checkpoint(rng, tmp_path):
    net, mean = chain(m.Linear(1, 1, name="fc"), name="net"), normal(rng, 1, 3, 2, 4)
    net.save("out.hdf")
    (tmp_path / "mean.binaryproto").write_bytes(caffeClass("Blob")(**oldBlob(mean)).SerializeToString())
    for given, expected in (2 * mean, 2 * mean), ("mean.binaryproto", mean):
        saveAttr(given, "mean", "out.hdf")
        net.load("out.hdf")
        assert_array_equal(net.getAttr("mean"), expected, strict=True)

    with pytest.raises(CheckpointError, match="not HDF5"):
        saveAttr(mean, "mean", "mean.binaryproto")


@pytest.mark.parametrize("name", ["squeezenet_v1.1", "a.b.c", "a/b", ""])
@pytest.mark.parametrize("writer", ["caffe", "mxnet", "save"])
def test_any_name_of_a_net_finds_its_weights_and_its_mean(writer, name, tmp_path):
    net = chain(chain(m.Linear(2, 2, useBias=False, name="fc")), name=name)
    if writer == "caffe":
        js2hdf(caffeFile(tmp_path, name=name, layer=[layer("fc", "InnerProduct", ONES)])[0], "out.hdf")
    elif writer == "mxnet":
        buildHdf(["arg:fc_weight"], [np.float32(ONES)], symbolsOf(fc="FullyConnected"), "out.hdf", name)
    else:
        net.getByName("fc").W.fill(1)
        net.save("out.hdf", assumeUniqueNames=True)
    saveAttr([3, 4], "mean", "out.hdf")
    net.load("out.hdf", assumeUniqueNames=True)

    assert (net.getByName("fc").W.get().tolist(), net.getAttr("mean").tolist()) == (ONES.tolist(), [3, 4])


def test_a_caffe_model_is_not_written_over(tmp_path):
    path, message = caffeFile(tmp_path, layer=[layer("p", "PReLU", ONES)])
    with pytest.raises(CheckpointError, match="the Caffe model itself"):
        js2hdf(path, path.name)

    assert path.read_bytes() == message.SerializeToString()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no layers"),
        (b'name: "net"\nlayer {', "not a binary file of Caffe: at byte 0"),
        (b"\xa2\x06\xff\xff\xff\xff\x7f", "claims 34,359,738,367 bytes, and only 0"),
        (b"\x18" + b"\xff" * 20, "a number does not end"),
        (b"\x0a\x01\xff", "'name' is not UTF-8"),
        (b"\x08\x01", "'name' has the wrong type"),
        ([layer("c", "Convolution", ONES, ONES, ONES)], "layer 'c', a Convolution should have 1 to 2 blobs"),
        ([layer("n", "BatchNorm", ONES, [1])], "not a mean, a variance and a factor"),
        ([layer("f", "InnerProduct", [ONES, ONES])], "no matrix"),
        ([{"type": "PReLU", "blobs": [{"shape": {"dim": [1 << 40] * 2}, "data": [1]}]}], "but has 1 values"),
        ([layer("p", "PReLU", ONES)] * 2, "two things would have the key"),
        ([layer("p", "PReLU", ONES), layer("p.slopes/q", "PReLU", ONES)], "inside another array"),
    ],
)
def test_a_bad_caffe_file_is_named_and_the_target_left_alone(content, message, tmp_path):
    path, _ = caffeFile(tmp_path, layer=content if isinstance(content, list) else [])
    if isinstance(content, bytes):
        path.write_bytes(content)
    (earlier := tmp_path / "out.hdf").write_text("earlier")

    with h5py.File(io.BytesIO(), "w") as file:
        for target in earlier, file:
            with pytest.raises(CheckpointError, match=message):
                js2hdf(path, target)
        assert (earlier.read_text(), list(file)) == ("earlier", [])


def test_a_file_of_countless_fields_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("puzzle.compat.caffe_file.MOST_FIELDS", 100)
    js2hdf(caffeFile(tmp_path, packed=False, layer=[layer("p", "PReLU", np.arange(999))])[0], "out.hdf")
    assertStored({".p.slopes": np.arange(999)})

    with pytest.raises(CheckpointError, match="more than 100 fields"):
        js2hdf(caffeFile(tmp_path, layer=[{}] * 101)[0], "out.hdf")


def readParams(content):
    readHeader(file := io.BytesIO(content))
    return readData(file), readKeys(file)


@pytest.mark.parametrize("magic", [None, 0xF993FAC8, 0xF993FAC9, 0xF993FACA])
def test_arrays_of_every_type_are_read_from_every_version_of_mxnet(magic):
    arrays = {f"é{kind}": np.arange(6, dtype=kind).reshape(2, 1, 3) for kind in ("f4", "f8", "f2", "u1", "i4")}
    tensors, keys = readParams(mxnetBytes(arrays, magic))

    assert keys == list(arrays)
    for tensor, array in zip(tensors, arrays.values(), strict=True):
        assert_array_equal(tensor, array, strict=True)


def test_an_mxnet_net_computes_what_mxnet_defines(rng, tmp_path):
    W, fc, fcBias, x = normal(rng, 3, 2, 1, 1), normal(rng, 4, 3), normal(rng, 4), normal(rng, 5, 2)
    (b, gamma, beta, mean), var = normal(rng, 4, 3), rng.random(3, np.float32)
    arrays = {"aux:n_moving_var": var, "aux:n_moving_mean": mean, "arg:n_gamma": gamma, "arg:n_beta": beta}
    arrays |= {"arg:f_weight": fc, "arg:f_bias": fcBias, "arg:c_weight": W, "arg:c_bias": b}
    symbols = symbolsOf(data="null", c="Convolution", n="BatchNorm", flat="Flatten", f="FullyConnected")
    (tmp_path / "net-symbol.json").write_text(json.dumps(symbols), "utf-8-sig")
    tensors, keys = readParams(mxnetBytes(arrays))

    net = chain(m.Conv2D(2, 3, 1, name="c"), m.BatchNorm2D(3, name="n"), m.Flatten(), m.Linear(3, 4, name="f"))
    with h5py.File("out.hdf", "w") as file:
        buildHdf(keys, tensors, loadSymbols("net-symbol.json"), file, "net")
        net.load(file, name="net", assumeUniqueNames=True)
    normed = (x @ W[..., 0, 0].T + b - mean) / np.sqrt(var + 1e-5) * gamma + beta
    assertClose(net.predict(x[..., None, None]), normed @ fc.T + fcBias)


def test_the_arrays_of_other_nodes_are_left_out_with_a_warning(caplog):
    symbols = symbolsOf(c="Convolution", d="Deconvolution")
    buildHdf(["arg:d_weight", "arg:c_weight"], np.float32([ONES, ONES]), symbols, "out.hdf", "net")

    assertStored({"net.c.W": ONES})
    assert "1 of the 2 arrays, such as 'arg:d_weight', are left out" in caplog.text


def test_every_cut_of_a_params_file_is_refused():
    whole = mxnetBytes({"arg:a_weight": ONES}, 0xF993FAC9)
    for end in range(len(whole)):
        with pytest.raises(CheckpointError, match="cut short"):
            readParams(whole[:end])


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: readParams(bytes(16)), "starts with 0x0, not 0x112"),
        (lambda: readParams(struct.pack("<3Q", 0x112, 0, 1 << 60)), "arrays, and the limit"),
        (lambda: readParams(struct.pack("<3QI", 0x112, 0, 1, 1 << 30)), "axes, and the limit"),
        (lambda: readParams(struct.pack("<3Q6I", 0x112, 0, 1, 2, 1 << 30, 1 << 30, 1, 0, 0)), "claims the shape"),
        (lambda: readParams(struct.pack("<3Q5I", 0x112, 0, 1, 1, 1, 1, 0, 9)), "the type 9"),
        (lambda: readParams(mxnetBytes({"a": ONES}, 0xF993FAC9, storage=1)), "only dense"),
        (lambda: readHeader(io.StringIO()), "opened with 'rb'"),
        (lambda: loadSymbols(__file__), "not JSON"),
        (lambda: buildHdf(["a"], [], symbolsOf(), "out.hdf", "net"), "1 keys for 0 arrays"),
        (lambda: buildHdf([], [], {"nodes": [{}]}, "out.hdf", "net"), "each with an 'op'"),
        (lambda: buildHdf(["a"], [ONES], symbolsOf(c="Convolution"), "out.hdf", "net"), "of one model"),
        (lambda: buildHdf([], [], symbolsOf(), "out.hdf", None), "name must be text"),
        (lambda: buildHdf([], [], symbolsOf(), None, "net"), "a path or an open h5py file"),
    ],
)
def test_bad_input_from_mxnet_is_named(misuse, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        misuse()
    assert not list(tmp_path.iterdir())
