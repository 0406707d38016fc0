"""One net of each kind that people train, in a usual size, scaled so that a step takes about a second at most."""

from typing import Any

from benchmarks.nets import branches, chain, normed, resBlock, residual
from puzzle import modules as m
from puzzle.containers import Model, Sequential
from puzzle.modules import Activation, Conv2D, GlobalAvgPool, Linear, MaxPool2D, Module, relu


class Gate(Model):
    """Squeeze and excitation (Hu et al., 2018): each map is scaled by a gain that follows from all the maps' means."""

    def __init__(self, maps: int, narrow: int) -> None:
        super().__init__()
        squeeze = GlobalAvgPool(), Linear(maps, narrow), m.SiLU()
        self.gains = chain(*squeeze, Linear(narrow, maps), Activation(m.sigmoid))

    def forward(self, x: Any) -> Any:
        return x * self.gains(x)[:, :, None, None]


class AddPositions(Model):
    def __init__(self, tokens: int, width: int) -> None:
        super().__init__()
        self.table = m.Embedder(tokens, None, width, initscheme="gaussian", wscale=0.02)

    def forward(self, x: Any) -> Any:
        return x + self.table.W


def uNet(bilinear: bool = False, inmaps: int = 3, maps: int = 32, depth: int = 3) -> Sequential:
    """With padding and batch norm, as it is written today (Ronneberger et al., 2015)."""

    def twice(inmaps: int, outmaps: int) -> list[Module]:
        return [*normed(inmaps, outmaps, 3), *normed(outmaps, outmaps, 3)]

    def level(inmaps: int, maps: int, depth: int) -> list[Module]:
        if not depth:
            return twice(inmaps, maps)
        up = m.Resize(scale=2, mode="linear") if bilinear else m.Deconv2D(2 * maps, maps, 2, 2, initscheme="he")
        below = chain(MaxPool2D(), *level(maps, 2 * maps, depth - 1), up)
        joined = branches(m.Concat(1), m.Identity(), below)
        return [*twice(inmaps, maps), *joined, *twice((3 if bilinear else 2) * maps, maps)]

    return chain(*level(inmaps, maps, depth), Conv2D(maps, 4, 1))


def resNet50() -> Sequential:
    """As in torchvision."""
    net, inmaps = chain(*normed(3, 64, 7, 2), MaxPool2D(3, 2, 1)), 64
    for maps in (*[64] * 3, *[128] * 4, *[256] * 6, *[512] * 3):
        stride = 2 if inmaps == 2 * maps else 1
        body = *normed(inmaps, maps, 1), *normed(maps, maps, 3, stride), *normed(maps, 4 * maps, 1, then=None)
        net.append(resBlock(inmaps, 4 * maps, stride, *body))
        inmaps = 4 * maps
    net.extend([GlobalAvgPool(), Linear(2048, 1000)])
    return net


def convNeXt(widths: tuple[int, ...] = (64, 128, 256, 512), depths: tuple[int, ...] = (2, 2, 6, 2)) -> Sequential:
    """The size that timm calls pico, without layer scale (Liu et al., 2022)."""

    def byPixel(*layers: Module) -> list[Module]:
        return [m.Transpose((0, 2, 3, 1)), *layers, m.Transpose((0, 3, 1, 2))]

    net = chain(Conv2D(3, widths[0], 4, 4), *byPixel(m.LayerNorm(widths[0])))
    for stage, (maps, depth) in enumerate(zip(widths, depths, strict=True)):
        if stage:
            net.extend([*byPixel(m.LayerNorm(widths[stage - 1])), Conv2D(widths[stage - 1], maps, 2, 2)])
        for _ in range(depth):
            mixing = byPixel(m.LayerNorm(maps), Linear(maps, 4 * maps), m.Gelu(), Linear(4 * maps, maps))
            net.extend(residual(Conv2D(maps, maps, 7, pad=3, groups=maps), *mixing))
    net.extend([GlobalAvgPool(), m.LayerNorm(widths[-1]), Linear(widths[-1], 1000)])
    return net


def efficientNet() -> Sequential:
    """B0 (Tan and Le, 2019)."""

    def smooth(inmaps: int, outmaps: int, size: int, stride: int = 1, groups: int = 1) -> list[Module]:
        return [*normed(inmaps, outmaps, size, stride, groups, then=None), m.SiLU()]

    net, inmaps = chain(*smooth(3, 32, 3, 2)), 32
    stages = (16, 3, 1, 1), (24, 3, 2, 2), (40, 5, 2, 2), (80, 3, 2, 3), (112, 5, 1, 3), (192, 5, 2, 4), (320, 3, 1, 1)
    for maps, size, stride, blocks in stages:
        for block in range(blocks):
            wide = inmaps * (1 if maps == 16 else 6)
            body = smooth(inmaps, wide, 1) if wide > inmaps else []
            body += [*smooth(wide, wide, size, 1 if block else stride, wide), Gate(wide, inmaps // 4)]
            body += normed(wide, maps, 1, then=None)
            net.extend(residual(*body) if block else body)
            inmaps = maps
    net.extend([*smooth(320, 1280, 1), GlobalAvgPool(), Linear(1280, 1000)])
    return net


def diffusion(maps: int = 128) -> Sequential:
    """Residual blocks of a denoising net (Ho et al., 2020)."""

    def step(outmaps: int = maps) -> list[Module]:
        return [m.GroupNorm(32, maps), m.SiLU(), Conv2D(maps, outmaps, 3, pad=1)]

    blocks = [module for _ in range(3) for module in residual(*step(), *step())]
    return chain(Conv2D(3, maps, 3, pad=1), *blocks, *step(3))


def ganDecoder(maps: int = 64) -> Sequential:
    """DCGAN's generator of 64 by 64 pictures (Radford et al., 2016)."""
    net, inmaps = Sequential(), 100
    for outmaps in (8 * maps, 4 * maps, 2 * maps, maps):
        window = (4, 1, 0) if inmaps == 100 else (4, 2, 1)
        net.extend([m.Deconv2D(inmaps, outmaps, *window, useBias=False), m.BatchNorm2D(outmaps), Activation(relu)])
        inmaps = outmaps
    net.extend([m.Deconv2D(maps, 3, 4, 2, 1), Activation(m.tanh)])
    return net


def audio() -> Sequential:
    """M5, on raw waves (Dai et al., 2017)."""
    net = Sequential()
    for inmaps, maps, size, stride in (1, 128, 80, 4), (128, 128, 3, 1), (128, 256, 3, 1), (256, 512, 3, 1):
        net.extend([m.Conv1D(inmaps, maps, size, stride), m.BatchNorm1D(maps), Activation(relu), m.MaxPool1D(4, 4)])
    net.extend([GlobalAvgPool(), Linear(512, 35)])
    return net


def volumes() -> Sequential:
    """A classifier of scans."""
    net, inmaps = Sequential(), 1
    for maps in (32, 64, 128, 128):
        net.extend([m.Conv3D(inmaps, maps, 3, pad=1), m.BatchNorm3D(maps), Activation(relu), m.MaxPool3D()])
        inmaps = maps
    net.extend([GlobalAvgPool(), Linear(128, 10)])
    return net


def embedded(words: int, tokens: int, width: int) -> list[Module]:
    return [m.Embedder(words, None, width, initscheme="gaussian", wscale=0.02), AddPositions(tokens, width)]


def bert(words: int = 30522, tokens: int = 128, width: int = 384, layers: int = 6) -> Sequential:
    """In MiniLM's size, with BERT's dropout, and a classifier on the mean of the tokens (Devlin et al., 2019)."""
    net = chain(*embedded(words, tokens, width), m.LayerNorm(width), m.Dropout(0.1))
    for _ in range(layers):
        net.extend([*residual(m.MultiHeadAttention(width, 12, dropout=0.1), m.Dropout(0.1)), m.LayerNorm(width)])
        body = Linear(width, 4 * width), m.Gelu(), Linear(4 * width, width), m.Dropout(0.1)
        net.extend([*residual(*body), m.LayerNorm(width)])
    net.extend([m.Sum(1, useWeights=False), m.MulAddConst(1 / tokens), Linear(width, 5)])
    return net


def gpt(words: int = 32000, tokens: int = 2048, width: int = 256, layers: int = 4) -> Sequential:
    """GPT-2's form (Radford et al., 2019)."""
    net = chain(*embedded(words, tokens, width))
    for _ in range(layers):
        net.extend(residual(m.LayerNorm(width), m.MultiHeadAttention(width, 4, causal=True)))
        body = Linear(width, 4 * width), m.Gelu(approximate="tanh"), Linear(4 * width, width)
        net.extend(residual(m.LayerNorm(width), *body))
    net.extend([m.LayerNorm(width), Linear(width, words, useBias=False)])
    return net


def tagger(words: int = 20000) -> Sequential:
    both = m.RNN(128, 192, mode="gru", direction="bi", getSequences=True, batchFirst=True)
    return chain(m.Embedder(words, None, 128), both, Linear(384, 17))


def recommender(ids: int = 500_000, fields: int = 16) -> Sequential:
    """Looks up each of a sample's ids in one table, which has a dense gradient on both sides."""
    hidden = Linear(fields * 32, 256), Activation(relu), Linear(256, 128), Activation(relu)
    return chain(m.Embedder(ids, None, 32), m.Flatten(), *hidden, Linear(128, 2))
