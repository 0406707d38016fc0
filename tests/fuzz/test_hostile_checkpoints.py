"""Files that were made to do harm: each is refused, within the sandbox's caps."""

import contextlib
import io
import json
import os
import pickle
import shutil
import struct
import subprocess
import zlib

import h5py
import numpy as np
import pytest

import puzzle
from puzzle import modules as m
from puzzle.checkpoint import BlueprintError, CheckpointError, build
from puzzle.checkpoint.limits import Allowance
from puzzle.checkpoint.screening import readText
from tests.checkpoint.nets import contentsOf, edited, small
from tests.fuzz import readers
from tests.helpers import chain, runPython, stateOf
from tests.systems import windowsLacks

needsPipes = windowsLacks("pipes in the file system")
ATTR = "attrs./.note"  # Of the root container. Nothing says what its shape or type should be.


@contextlib.contextmanager
def editing(path, net=None):
    (net or small()).save(path)
    with h5py.File(path, "r+") as file:
        yield file


def withJson(net, key, change):
    tree = json.loads(contentsOf(image := net.save())[key].item())
    change(tree)
    return edited(image, {key: json.dumps(tree)})


def loadOpened(path):
    """HDF5 can follow references to other files only from one that it has opened itself."""
    small().load(h5py.File(path))


def softLink(file, key, other):
    file["door"] = h5py.ExternalLink(other, "/")
    file[key] = h5py.SoftLink("/door/x")


def externalLink(file, key, other):
    file[key] = h5py.ExternalLink(other, "x")


def externalGroup(file, key, other):
    del file[group := key.partition("/")[0]]
    file[group] = h5py.ExternalLink(other, "/")


def externalStorage(file, key, other):
    file.create_dataset(key, (3,), "f", external=[(other, 0, 12)])


def virtual(file, key, other):
    """Without a fixed end, so that HDF5 must open the source to tell the shape."""
    layout = h5py.VirtualLayout((3,), "f", maxshape=(None,))
    layout[: h5py.h5s.UNLIMITED] = h5py.VirtualSource(other, "x", (3,), maxshape=(None,))[: h5py.h5s.UNLIMITED]
    file.create_virtual_dataset(key, layout)


@needsPipes
@pytest.mark.parametrize("key", ["params/5", ATTR])
@pytest.mark.parametrize("refer", [softLink, externalLink, externalGroup, externalStorage, virtual])
def test_no_other_file_is_even_opened(refer, key, sandbox, tmp_path):
    with editing(path := tmp_path / "net.hdf") as file:
        file.pop(key, None)
        refer(file, key, str(tmp_path / "other"))
    os.mkfifo(tmp_path / "other")  # Opening it would hang.

    for reader in (loadOpened, readers.rebuild):
        outcome = sandbox.run(reader, path)
        if refer in (externalStorage, virtual):
            assert "kept in another file" in outcome
        else:
            assert outcome is None if key == ATTR else "no dataset 'params/" in outcome


@needsPipes
def test_a_name_with_a_slash_does_not_lead_through_a_link(sandbox, tmp_path):
    with h5py.File(path := tmp_path / "net.hdf", "w") as file:  # Few names, so that no checksum covers them.
        file["door"] = h5py.ExternalLink(str(tmp_path / "other"), "/")
        file["door+x"] = 1
    path.write_bytes(path.read_bytes().replace(b"door+x", b"door/x"))
    os.mkfifo(tmp_path / "other")

    assert "no name such as b'door/x'" in sandbox.run(loadOpened, path)


@needsPipes
def test_a_pipe_is_no_checkpoint(sandbox, tmp_path):
    os.mkfifo(tmp_path / "pipe")

    assert "not a regular file" in sandbox.run(readers.rebuild, tmp_path / "pipe")


@pytest.mark.skipif(not shutil.which("cc") or os.name != "posix", reason="needs a C compiler")
def test_no_filter_plugin_is_loaded(tmp_path):
    source = '#include <stdio.h>\n__attribute__((constructor)) void hello(void) { puts("plugin"); fflush(stdout); }'
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libp.so"], input=source.encode(), check=True
    )
    with editing(path := tmp_path / "net.hdf") as file:
        dataset = file.create_dataset(ATTR, (3,), "f", compression=32123, allow_unknown_filter=True)
        dataset.id.write_direct_chunk((0,), bytes(12))
    script = f"""
        import contextlib, sys, h5py, puzzle
        try:
            puzzle.load(sys.argv[1])
        except puzzle.errors.CheckpointError as error:
            print(error, flush=True)
        with contextlib.suppress(OSError):
            h5py.File(sys.argv[1])[{ATTR!r}][()]
    """
    ours, *plain = runPython(script, path, HDF5_PLUGIN_PATH=tmp_path).stdout.splitlines()

    assert "needs HDF5's filter 32123" in ours
    assert "plugin" in plain  # Which shows that the bait works.


def test_a_pickle_stays_bytes_or_is_refused(tmp_path):
    class Bait:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    payload = pickle.dumps(Bait(), 0)
    assert puzzle.load(edited(small().save(), {ATTR: np.array(payload)})).getAttr("note") == payload
    with pytest.raises(CheckpointError, match="must be numbers or text"):
        puzzle.load(edited(small().save(), {ATTR: np.void(payload)}))
    assert not (tmp_path / "ran").exists()


def test_a_file_cannot_have_a_registered_function_called():
    calls = []
    puzzle.register(lambda weights: calls.append(weights), "bait")
    image = withJson(m.Embedder(2, 1, 2), "blueprint", lambda x: x["scheme"].update(onVocabulary={"$function": "bait"}))

    assert (puzzle.load(image).W.shape, calls) == ((2, 2), [])


@pytest.mark.parametrize("name", ["updateData", "__class__", "vars", "varLoader"])
def test_an_attribute_cannot_replace_a_part_of_the_module(name):
    image = withJson(m.Linear(2, 2), "details", lambda details: details.update(attrs={name: "host"}))

    with pytest.raises(BlueprintError, match=f"{name} would replace a part of the module"):
        puzzle.load(edited(image, {f"attrs/.{name}": 1}))


@pytest.mark.parametrize(
    "options",
    [
        {"shape": (2**31,), "dtype": "f8"},
        {"shape": (2**30, 2**30), "dtype": "u1", "chunks": (1, 1)},
        {"shape": (2**60, 0), "dtype": "u1"},
        {"shape": (1,), "dtype": "S2000000000"},
        {"shape": (10**7,), "dtype": h5py.string_dtype()},
        {"shape": (1,), "dtype": "u1", "maxshape": (None,), "chunks": (2**31,), "compression": "gzip"},
    ],
)
def test_a_claim_that_the_file_cannot_back_is_refused(options, sandbox, tmp_path):
    with editing(path := tmp_path / "net.hdf") as file:
        file.create_dataset(ATTR, **options)

    assert "bytes may claim" in sandbox.run(readers.rebuild, path, megabytes=64)


def test_small_claims_add_up(sandbox, tmp_path):
    with editing(path := tmp_path / "net.hdf") as file:
        for number in range(100):
            file.create_dataset(f"{ATTR}{number}", (10**7,), "u1")

    assert "bytes may claim" in sandbox.run(readers.rebuild, path, megabytes=256)


def test_strings_that_share_one_long_text_are_counted():
    with h5py.File(io.BytesIO(), "w") as file:
        dataset = file.create_dataset("x", (50, 40), h5py.string_dtype(), fillvalue=b"a" * 1000)

        assert readText(dataset, "x", Allowance(2_000_000, "bytes", "it"), 2000).tolist() == [["a" * 1000] * 40] * 50
        with pytest.raises(CheckpointError, match="the text of 'x' takes it past the 1,999,999 bytes"):
            readText(dataset, "x", Allowance(1_999_999, "bytes", "it"), 2000)


def test_compression_upon_compression_is_refused(sandbox, tmp_path):
    with editing(path := tmp_path / "net.hdf") as file:
        layout = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        layout.set_chunk((3,))
        layout.set_deflate(9)
        layout.set_deflate(9)
        dataset = h5py.h5d.create(file.id, ATTR.encode(), h5py.h5t.IEEE_F32LE, h5py.h5s.create_simple((3,)), layout)
        dataset.write_direct_chunk((0,), zlib.compress(zlib.compress(bytes(10**7))))

    assert "compressed more than once" in sandbox.run(readers.rebuild, path)


def test_a_compressed_blueprint_may_not_outgrow_the_file(tmp_path):
    with editing(path := tmp_path / "net.hdf") as file:
        del file["blueprint"]
        file.create_dataset("blueprint", data=np.array([b"[" + b"[]," * 10**6 + b"0]"]), compression="gzip")

    with pytest.raises(BlueprintError, match="longer than the file"):
        puzzle.load(path)


def test_tied_zeros_are_an_honest_file_however_well_they_compress():
    net = chain(*(m.Linear(3000, 3000, useBias=False, empty=True) for _ in range(3)))
    shared = puzzle.Variable(np.zeros((3000, 3000), np.float32))
    for layer in net:
        layer.setVar("W", shared)
        layer._call[1]["empty"] = False  # As if each had drawn weights of its own first, which takes time.

    assert len(image := net.save(compress="gzip")) < 100_000
    assert puzzle.load(image).numOfParams() == 3000**2


def test_other_settings_of_h5py_still_load(tmp_path):
    with editing(path := tmp_path / "net.hdf", net := small()) as file:
        values = file.pop("params/0")[()]
        file.create_dataset("params/0", data=values, compression="gzip", shuffle=True, fletcher32=True)
        file["params/loop"] = file["params"]

    assert stateOf(puzzle.load(path)) == stateOf(net)


@pytest.mark.parametrize(
    ("layer", "scheme"),
    [
        (lambda: m.Linear(2, 2), {"insize": 10**5, "outsize": 10**5}),
        (lambda: m.Conv2D(2, 2, 1), {"size": 10**5}),
        (lambda: m.GroupLinear(2, 2, None, useW=False), {"groups": 10**9}),
        (lambda: m.BatchNorm(2), {"size": 10**9}),
        (lambda: m.LayerNorm(2), {"size": [10**5, 10**4]}),
        (lambda: m.GroupNorm(1, 2), {"maps": 10**9}),
        (lambda: m.InstanceNorm2D(2), {"numOfMaps": 10**9}),
        (lambda: m.PRelu(2), {"maps": 10**9}),
        (lambda: m.RNN(2, 2), {"hsize": 10**5}),
        (lambda: m.Embedder(2, 1, 2), {"vocabulary": 10**9}),
        (lambda: m.MultiHeadAttention(2, 1), {"size": 10**5}),
    ],
)
def test_a_blueprint_may_not_ask_for_more_weights_than_the_file_could_hold(layer, scheme, sandbox):
    image = withJson(layer(), "blueprint", lambda blueprint: blueprint["scheme"].update(scheme))

    assert "weights that a file of" in sandbox.run(readers.rebuild, image, megabytes=64)


def test_a_bare_blueprint_has_a_limit_too():
    blueprint = m.Linear(2, 2).getBlueprint()
    blueprint["scheme"] |= {"insize": 2**17, "outsize": 2**17}

    with pytest.raises(BlueprintError, match="8,589,934,592 weights that a blueprint may claim"):
        build(blueprint)


@pytest.mark.parametrize("depth", [600, 100_000])
def test_a_deeply_nested_blueprint_is_refused(depth, sandbox):
    start = '{"classname": "Sequential", "scheme": {}, "modules": {"0": '
    text = start * depth + '{"classname": "Identity", "scheme": {}}' + "}}" * depth

    assert "recursion" in sandbox.run(readers.rebuild, edited(chain().save(), {"blueprint": text}))


def test_groups_may_be_a_thousand_deep_and_no_more():
    assert puzzle.load(chain(m.Linear(1, 1, name="a/" * 998 + "a")).save()).numOfParams() == 2
    with pytest.raises(CheckpointError, match=r"cannot save .* more than 1000 groups deep"):
        chain(m.Linear(1, 1, name="a/" * 1001)).save()
    with pytest.raises(CheckpointError, match=r"cannot load .* more than 1000 groups deep"):
        puzzle.load(edited(small().save(), {"a/" * 1001 + "a": 1}))


def test_a_counter_must_fit_the_type_that_it_is_saved_in():
    with pytest.raises(CheckpointError, match=r"below 2\*\*63"):
        puzzle.load(edited(small().save(), {"counters/.1.numOfProps": np.uint64(2**63)}))


@pytest.mark.parametrize("shape", [[2**31, 2**31], [0, 2**62, 2**62], [0] * 65])
def test_safetensors_with_an_impossible_shape_are_refused(shape, sandbox):
    pytest.importorskip("safetensors")
    header = json.dumps({"0.W": {"dtype": "F32", "shape": shape, "data_offsets": [0, 0]}}).encode()

    assert "cannot load" in sandbox.run(readers.fillFromSafetensors, struct.pack("<Q", len(header)) + header)
