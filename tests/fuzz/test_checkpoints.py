"""Damaged checkpoints and blueprints: only our own errors, within the caps, and nothing half loaded."""

import copy
import functools
import io
import json
import math
import struct

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import puzzle
from puzzle.checkpoint import saveSafetensors
from tests.checkpoint.nets import HERE, contentsOf, edited, small
from tests.fuzz import readers
from tests.fuzz.harness import fuzz, mutations
from tests.modules.cases import CASES

# Sizes in between are left out: a bare blueprint may rightly ask for gigabytes.
NUMBERS = [-(2**63), -1, 0, 1, 2, 3, 7, 2**40, 2**63, 10**30, 10**400, 0.5, -1e308, math.inf, math.nan]
FILE_SIZES = [4000, 10**5, 10**7, 10**8, 2**31]
WORDS = ["", ".", "a/b", "\0", "\ud800", "0", "W", "name", "vars", "reset", "__class__", "device", "host"]
WORDS += ["float16", "float64", "int8", "complex64", "O", "a5", "(2,", "U999999999", "Linear", "Graph", "Container"]
TAGGED = [
    *({"$module": path} for path in ([], ["0"], ["nobody"], [[]])),
    *({"$array": array} for array in (["U999999999", [1], ["a"]], ["int8", [1], [300]], ["float16", [1], [1e30]])),
    *({"$deviceArray": array} for array in (["float32", [2**40], []], ["float32", [2], [1, 2]])),
    *({"$dtype": name} for name in ("float16", "(2,", "O")),
    *({"$function": name} for name in ("os.system", "rotate")),
    *({"$dict": pairs} for pairs in ([[[], 1]], [[1]], [["a", 0]])),
    *({"$slice": bounds} for bounds in ([], [0, 1, 0], ["a", None, None])),
    {"$tuple": [1, 2]},
    {"$other": 1},
]
ARRAYS = [
    *(np.zeros(shape, dtype) for shape in [(), (0,), (1,), (3,), (2, 5)] for dtype in ["?", "u1", ">f4", "f8", "c8"]),
    *map(np.array, [-1, 2**62, 2**64 - 1, math.nan, b"\xff", [b"ab", b"c"]]),
    np.zeros(2, "i4,f4"),
    np.zeros((), "V3"),
    np.zeros(3, np.longdouble),
    np.array([["a"], ["b"]], h5py.string_dtype()),
    np.array(b"\xff", h5py.string_dtype()),
    np.dtype("f4"),
    h5py.Empty("f4"),
    h5py.SoftLink("/"),
    "text",
    None,
]

randoms = st.randoms(use_true_random=True)


@pytest.fixture(params=[pytest.param(1, id="quick"), pytest.param(16, id="long", marks=pytest.mark.slow)])
def effort(request):
    return request.param


@functools.cache
def netImage(compress="gzip"):
    return readers.taggedNet().save(compress=compress)


@functools.cache
def caseImage(name):
    puzzle.seed(0)
    return CASES[name].build().save()


def oddValue(random, numbers):
    kind = random.choice([numbers, numbers, numbers, WORDS, TAGGED, [None, True, [], {}], list, dict])
    if kind is list:
        return [oddValue(random, numbers) for _ in range(random.randint(1, 3))]
    if kind is dict:
        return {random.choice(WORDS): oddValue(random, numbers)}
    return copy.deepcopy(random.choice(kind))


def placesIn(tree):
    for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, list) else ():
        yield tree, key
        yield from placesIn(item)


def altered(text, random, numbers):
    """JSON with a value or two replaced, removed, renamed or taken from elsewhere in it."""
    tree = json.loads(text)
    for _ in range(random.randint(1, 2)):
        if not (places := list(placesIn(tree))):
            break
        (holder, key), (other, otherKey) = random.choices(places, k=2)
        match random.choices(["replace", "remove", "rename", "copy"], [7, 1, 1, 1])[0]:
            case "remove":
                del holder[key]
            case "rename" if isinstance(holder, dict):
                holder[random.choice(WORDS)] = holder.pop(key)
            case "copy":
                holder[key] = copy.deepcopy(other[otherKey])
            case _:
                holder[key] = oddValue(random, numbers)
    return json.dumps(tree)


def restructured(image, random):
    """A valid HDF5 file, with one key that holds something else."""
    key = random.choice(keysOf(image))
    if random.random() < 0.7:
        return edited(image, {key: random.choice(ARRAYS)})

    stream = io.BytesIO(edited(image, {key: None}))
    with h5py.File(stream, "r+") as file:
        shape = random.choice([(2**31,), (2**20, 2**20), (0, 2**62), (1,) * 32])
        file.create_dataset(key, shape, random.choice(["f4", "i8", "S100", h5py.string_dtype()]))
    return stream.getvalue()


@functools.cache
def keysOf(image):
    return list(contentsOf(image))


@pytest.mark.parametrize(
    ("reader", "valid"),
    [
        pytest.param(readers.rebuild, netImage, id="puzzle.load"),
        pytest.param(readers.rebuild, (HERE / "puzzlelib/graph.hdf").read_bytes, id="puzzle.load of PuzzleLib's"),
        pytest.param(readers.rebuild, (HERE / "version1/tagger.hdf").read_bytes, id="puzzle.load without checksums"),
        pytest.param(readers.fillNet, functools.partial(netImage, "lzf"), id="net.load"),
        pytest.param(readers.fillOptimizer, lambda: readers.trained().save(), id="optimizer.load"),
    ],
)
def test_damaged_bytes(reader, valid, effort, sandbox):
    image = valid()
    assert sandbox.run(reader, image) is None

    @fuzz(15 * effort)
    @given(mutations(image, hot=4096, edits=8))
    def check(content):
        outcome, text = sandbox.attempt(reader, content, seconds=3)
        if outcome == "hung" and sandbox.attempt(readers.readWithoutPuzzle, content, seconds=1)[0] == "hung":
            return  # docs/limits.md admits to both of these.
        if outcome == "crashed" and sandbox.attempt(readers.readWithoutPuzzle, content)[0] == "crashed":
            return
        if outcome not in ("returned", "refused"):
            sandbox.run(reader, content)  # With the usual patience, as the machine may only have been busy.
            assert outcome == "hung", text

    check()


@pytest.mark.parametrize(
    ("reader", "valid"),
    [
        pytest.param(readers.rebuild, netImage, id="puzzle.load"),
        pytest.param(readers.fillNet, netImage, id="net.load"),
        pytest.param(readers.fillOptimizer, lambda: readers.trained().save(), id="optimizer.load"),
        pytest.param(readers.fillOptimizer, lambda: readers.trained(True).save(), id="optimizer.load of a flat state"),
    ],
)
def test_keys_of_the_wrong_kind(reader, valid, effort, sandbox):
    image = valid()
    assert sandbox.run(reader, image) is None

    @fuzz(15 * effort)
    @given(randoms)
    def check(random):
        sandbox.run(reader, restructured(image, random))

    check()


def test_absurd_blueprints(effort, sandbox):
    @fuzz(100 * effort)
    @given(randoms)
    def check(random):
        image = netImage() if random.random() < 0.2 else caseImage(random.choice(list(CASES)))
        key = random.choice(["blueprint", "blueprint", "details"])
        with h5py.File(io.BytesIO(image)) as file:
            text = file[key][()]
        sandbox.run(readers.rebuild, edited(image, {key: altered(text, random, NUMBERS + FILE_SIZES)}), megabytes=1024)
        if key == "blueprint":
            sandbox.run(readers.buildFrom, altered(text, random, NUMBERS))

    check()


def test_damaged_safetensors(effort, sandbox, tmp_path):
    pytest.importorskip("safetensors")
    saveSafetensors(small(), path := tmp_path / "net.safetensors")
    valid = path.read_bytes()
    assert sandbox.run(readers.fillFromSafetensors, valid) is None
    end = 8 + struct.unpack_from("<Q", valid)[0]

    @fuzz(30 * effort)
    @given(mutations(valid), randoms)
    def check(content, random):
        header = altered(valid[8:end], random, NUMBERS + FILE_SIZES).encode()
        header = header.replace(b"F32", random.choice([b"F32", b"I32", b"U32"]), 1)
        sandbox.run(readers.fillFromSafetensors, content)
        sandbox.run(readers.fillFromSafetensors, struct.pack("<Q", len(header)) + header + valid[end:])

    check()
