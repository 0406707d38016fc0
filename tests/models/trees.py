"""A net as a tree of [class, name, children or arguments], and what PuzzleLib 1.0.3's own nets gave."""

import hashlib
import inspect
import json
from typing import NamedTuple

from puzzle.containers import Container

UNLISTED = ("name", "initscheme", "inplace", "onVocabulary", "rng")


class Published(NamedTuple):
    call: str  # The file under Models.Nets, and the function.
    arguments: dict
    inshape: tuple
    outshape: tuple
    parameters: int
    digest: str


def treeOf(module, name):
    """Of a layer's arguments it has those that are not the defaults."""
    kind = type(module).__name__
    if isinstance(module, Container):
        return [kind, name, [treeOf(child, key) for key, child in module._parts()]]
    defaults = inspect.signature(type(module)).parameters
    given = {key: value for key, value in module.getBlueprint()["scheme"].items() if key not in UNLISTED}
    arguments = {key: value for key, value in given.items() if _plain(value) != _plain(defaults[key].default)}
    return [kind, name, _plain(arguments)] if arguments else [kind, name]


def digestOf(tree):
    return hashlib.sha256(json.dumps(tree, sort_keys=True).encode()).hexdigest()[:12]


def _plain(value):
    return json.loads(json.dumps(value, default=repr))


PUBLISHED = {
    "LeNet": Published("LeNet.loadLeNet", {}, (1, 28, 28), (10,), 838_858, "ac53cae9b3c4"),
    "VGG-11": Published("VGG.loadVGG", {"layers": "11"}, (3, 224, 224), (1000,), 132_863_336, "e011fb6227c8"),
    "VGG-16": Published("VGG.loadVGG", {"layers": "16"}, (3, 224, 224), (1000,), 138_357_544, "d1fc1d1b50f9"),
    "VGG-19": Published("VGG.loadVGG", {"layers": "19"}, (3, 224, 224), (1000,), 143_667_240, "ed78d007b643"),
    "ResNet-50": Published("ResNet.loadResNet", {"layers": "50"}, (3, 224, 224), (1000,), 25_557_032, "6da42c1d06e7"),
    "ResNet-101": Published("ResNet.loadResNet", {"layers": "101"}, (3, 224, 224), (1000,), 44_549_160, "074dc2e90da4"),
    "ResNet-152": Published("ResNet.loadResNet", {"layers": "152"}, (3, 224, 224), (1000,), 60_192_808, "9dfb5223d848"),
    "NiN": Published("NiN.loadNiNImageNet", {}, (3, 224, 224), (1000,), 7_595_176, "b6d17617b33c"),
    "InceptionBN": Published("Inception.loadInceptionBN", {}, (3, 224, 224), (1000,), 11_285_224, "5662142771dc"),
    "InceptionV3": Published("Inception.loadInceptionV3", {}, (3, 299, 299), (1008,), 23_850_960, "2392a9f582c2"),
    "UNet": Published("UNet.loadUNet", {}, (1, 256, 256), (1, 256, 256), 31_804_225, "5d7129275655"),
    "MiniYolo": Published(
        "MiniYolo.loadMiniYolo", {"numOutput": 1470}, (3, 448, 448), (1470,), 93_970_430, "ab29f1f868a4"
    ),
    "WaveToLetter": Published(
        "WaveToLetter.loadW2L", {"inmaps": 161, "nlabels": 29}, (161, 200), (29, 100), 106_779_293, "128004f73ebe"
    ),
    "OpenPoseCOCO": Published("OpenPoseCOCO.loadCOCO", {}, (3, 368, 368), (57, 46, 46), 52_311_446, "fb64d642161d"),
    "OpenPoseMPI": Published("OpenPoseMPI.loadMPI", {}, (3, 368, 368), (71, 46, 46), 38_425_706, "6ee3ae603e14"),
    "SentiNet": Published(
        "SentiNet.buildNet",
        {"vocabulary": 1000, "branches": [3, 4, 5], "w2v": None, "sentlength": 100, "embsize": 128, "wscale": 1.0},
        (100,),
        (2,),
        282_502,
        "5ea4a82a163e",
    ),
}
