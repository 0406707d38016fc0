"""The nets in PuzzleLib's form: they end in probabilities, and the ResNets have no container around a block."""

import functools
from collections.abc import Callable
from typing import Any

from puzzle import models
from puzzle.checkpoint.hdf import Place
from puzzle.containers import Sequential
from puzzle.models.blocks import Blocks, Layers, addBlock, chain, fork, shortcut
from puzzle.models.resnet import WIDENING, blocksOf
from puzzle.models.weights import withWeights
from puzzle.modules import Activation, Add, AvgPool2D, Flatten, InitScheme, Linear, MaxPool2D, Module, SoftMax
from puzzle.modules.init_schemes import Scheme

Loader = Callable[..., Sequential]

STEM_LAYERS = BLOCK_LAYERS = 4


def _endingIn(last: Callable[[], Module], loader: Loader) -> Loader:
    @functools.wraps(loader, assigned=("__name__", "__qualname__"))  # A pickle then finds it in this file.
    def loadNet(*args: Any, **kwargs: Any) -> Sequential:
        net = loader(*args, **kwargs)
        return net if net[-1].name == "pool5" else net.append(last())  # A VGG without its head gives features.

    return loadNet


loadVGG = _endingIn(SoftMax, models.loadVGG)
loadNiNImageNet = _endingIn(SoftMax, models.loadNiNImageNet)
loadMiniYolo = _endingIn(SoftMax, models.loadMiniYolo)
loadInceptionBN = _endingIn(lambda: SoftMax(name="softmax"), models.loadInceptionBN)
loadInceptionV3 = _endingIn(lambda: SoftMax(name="softmax"), models.loadInceptionV3)
loadUNet = _endingIn(lambda: Activation("sigmoid", name="5"), models.loadUNet)


def loadResNet(
    modelpath: Place,
    layers: str | int,
    actInplace: bool = False,
    bnInplace: bool = False,
    initscheme: Scheme = "none",
    name: str | None = None,
) -> Sequential:
    """It also loads what was saved of `puzzle.models.loadResNet`, whose form it had in release 0.1.0."""
    if WIDENING.get(str(layers)) != 4:  # PuzzleLib has no such net, so there is no other form to follow.
        return models.loadResNet(modelpath, layers, actInplace, bnInplace, initscheme, name).append(SoftMax())

    def build(scheme: Scheme) -> Sequential:
        blocks, sizes = Blocks(scheme, actInplace, bnInplace), list(blocksOf(str(layers)))
        net = Sequential(f"ResNet-{layers}" if name is None else name)
        net.extend([*blocks.normed("conv1", "bn_conv1", 3, 64, 7, 2), blocks.relu("conv1_relu")])
        net.append(MaxPool2D(3, name="pool1"))
        for inmaps, maps, stride, tag in sizes:
            addBlock(net, *_bottleneck(blocks, inmaps, maps, stride, tag, convShortcut=inmaps != 4 * maps))
        net.extend([AvgPool2D(7, 1), Flatten(), Linear(2048, 1000, initscheme=scheme, name="fc1000"), SoftMax()])
        net._formerName = functools.partial(nestedName, len(sizes))
        return net

    return withWeights(build, modelpath, initscheme, InitScheme.he, unique=True)


def nestedName(blocks: int, name: str) -> str:
    """The path in a nested ResNet of a flat one's child, such as a block's branches or a new head."""
    if not name.isdecimal():
        return name
    place = int(name) + STEM_LAYERS * (int(name) < BLOCK_LAYERS)  # The first block kept the numbers from 0.
    block, inner = divmod(place - STEM_LAYERS, BLOCK_LAYERS)
    return f"{STEM_LAYERS + block}.{inner}" if block < blocks else str(place - (BLOCK_LAYERS - 1) * blocks)


def residMiniBlock(
    inmaps: int,
    outmaps: int,
    size: int,
    stride: int,
    pad: int,
    blockname: str,
    mininame: str,
    addAct: bool,
    actInplace: bool,
    bnInplace: bool,
    initscheme: Scheme,
) -> Sequential:
    blocks = Blocks(initscheme, actInplace, bnInplace)
    return chain(*_part(blocks, blockname, mininame, addAct, inmaps, outmaps, size, stride, pad))


def residBlock(
    inmaps: int,
    hmaps: int,
    stride: int,
    blockname: str,
    convShortcut: bool,
    actInplace: bool,
    bnInplace: bool,
    initscheme: Scheme,
) -> Sequential:
    blocks = Blocks(initscheme, actInplace, bnInplace)
    return chain(*_bottleneck(blocks, inmaps, hmaps, stride, blockname, convShortcut))


def _part(blocks: Blocks, tag: str, branch: str, addAct: bool, *sizes: int) -> Layers:
    name = f"{tag}_branch{branch}"
    return blocks.normed(f"res{name}", f"bn{name}", *sizes) + ([blocks.relu(f"res{name}_relu")] if addAct else [])


def _bottleneck(blocks: Blocks, inmaps: int, maps: int, stride: int, tag: str, convShortcut: bool) -> Layers:
    part = functools.partial(_part, blocks, tag)
    body = chain(*part("2a", True, inmaps, maps, 1, stride), *part("2b", True, maps, maps, 3))
    body.extend(part("2c", False, maps, 4 * maps, 1))
    side = chain(*part("1", False, inmaps, 4 * maps, 1, stride)) if convShortcut else shortcut()
    return [*fork(body, side), Add(), blocks.relu()]
