"""Nets whose arithmetic between the layers is their author's own, as research code has it."""

from collections.abc import Callable
from typing import Any

import puzzle.autodiff.numpy as xp
from benchmarks import formulas
from benchmarks.nets import chain, normed, residual
from puzzle import modules as m
from puzzle.containers import Model, Sequential
from puzzle.modules import Activation, Conv1D, Conv2D, GlobalAvgPool, Linear, Module, relu


class Written(Model):
    """formula(xp, x, *parts), for one of `formulas`."""

    def __init__(self, formula: Callable[..., Any], *parts: Module) -> None:
        super().__init__()
        self.formula, self.parts = formula, list(parts)

    def forward(self, x: Any) -> Any:
        return self.formula(xp, x, *self.parts)


def _classifierOfTokens(width: int, tokens: int) -> list[Module]:
    return [m.Sum(1, useWeights=False), m.MulAddConst(1 / tokens), Linear(width, 10)]


def attention(width: int = 192, tokens: int = 128) -> Sequential:
    net = Sequential()
    for _ in range(2):
        net.append(Written(formulas.attention, m.LayerNorm(width), Linear(width, 3 * width), Linear(width, width)))
        net.extend(residual(m.LayerNorm(width), Linear(width, 4 * width), m.Gelu(), Linear(4 * width, width)))
    net.extend(_classifierOfTokens(width, tokens))
    return net


def gated(width: int = 256, tokens: int = 128) -> Sequential:
    blocks = [Written(formulas.gatedBlock, Linear(width, 4 * width), Linear(2 * width, width)) for _ in range(2)]
    return chain(*blocks, *_classifierOfTokens(width, tokens))


def cell(features: int = 64, units: int = 128) -> Sequential:
    gates, first = Linear(features + units, 4 * units), Linear(features, units)
    return chain(Written(formulas.recurrence, gates, first), Linear(units, 10))


def waveNet(maps: int = 32) -> Sequential:
    def block(gap: int) -> Module:
        return Written(formulas.waveBlock, Conv1D(maps, 2 * maps, 2, pad=gap, dilation=gap), Conv1D(maps, maps, 1))

    return chain(Conv1D(1, maps, 1), *(block(2**n) for n in range(6)), Conv1D(maps, 1, 1))


def pointNet() -> Sequential:
    features = chain(Conv1D(3, 64, 1), Activation(relu), Conv1D(64, 128, 1), Activation(relu), Conv1D(128, 256, 1))
    return chain(Written(formulas.largestOfPoints, features), Linear(256, 40))


def siren(width: int = 128) -> Sequential:
    return chain(*(Written(formulas.sine, Linear(size, width)) for size in (2, width, width)), Linear(width, 3))


def graph(features: int = 256, width: int = 64) -> Sequential:
    first, second = (Written(formulas.messages, Linear(size, width)) for size in (features, width))
    return chain(first, Activation(relu), second, Linear(width, 7))


def shuffleNet(half: int = 58) -> Sequential:
    def block() -> Module:
        depthwise = normed(half, half, 3, groups=half, then=None)
        return Written(formulas.shuffleBlock, chain(*normed(half, half, 1), *depthwise, *normed(half, half, 1)))

    return chain(*normed(3, 2 * half, 3, 2), block(), block(), block(), GlobalAvgPool(), Linear(2 * half, 10))


def weighing(maps: int = 64) -> Sequential:
    ofMaps = chain(Linear(maps, maps // 8), Activation(relu), Linear(maps // 8, maps))
    gains = Written(formulas.weighedMaps, ofMaps, Conv2D(2, 1, 7, pad=3))
    return chain(*normed(3, maps, 3), Conv2D(maps, maps, 3, pad=1), gains, GlobalAvgPool(), Linear(maps, 10))


def superResolution(maps: int = 32) -> Sequential:
    """It has no formula, but the layers that only move or scale elements."""

    def mirrored(inmaps: int, outmaps: int) -> list[Module]:
        return [m.Pad2D((1, 1, 1, 1), "reflect"), Conv2D(inmaps, outmaps, 3)]

    body = *mirrored(3, maps), m.PRelu(maps), *mirrored(maps, maps), m.PRelu(maps)
    return chain(*body, *mirrored(maps, 4 * maps), m.PixelShuffle(2), m.PRelu(maps), *mirrored(maps, 3))
