"""Well-known nets, and the blocks that they are made of."""

from puzzle import modules as m
from puzzle.containers import Parallel, Sequential
from puzzle.modules import Activation, ActivationType, Conv2D, Flatten, Linear, MaxPool2D, Module, relu


def chain(*modules: Module) -> Sequential:
    net = Sequential()
    net.extend(modules)
    return net


def branches(join: Module, *paths: Module) -> list[Module]:
    parallel = Parallel()
    parallel.extend(paths)
    return [m.Replicate(len(paths)), parallel, join]


def residual(*body: Module, shortcut: Module | None = None) -> list[Module]:
    return branches(m.Add(), chain(*body), m.Identity() if shortcut is None else shortcut)


def normed(
    inmaps: int, outmaps: int, size: int, stride: int = 1, groups: int = 1, then: ActivationType | None = relu
) -> list[Module]:
    """A padded convolution without bias, batch norm, and perhaps an activation."""
    conv = Conv2D(inmaps, outmaps, size, stride, size // 2, useBias=False, initscheme="he", groups=groups)
    return [conv, m.BatchNorm2D(outmaps), *([Activation(then)] if then else [])]


def resBlock(inmaps: int, outmaps: int, stride: int, *body: Module) -> Sequential:
    keepsShape = inmaps == outmaps and stride == 1
    shortcut = None if keepsShape else chain(*normed(inmaps, outmaps, 1, stride, then=None))
    return chain(*residual(*body, shortcut=shortcut), Activation(relu))


def resNet18() -> Sequential:
    """As in torchvision."""
    net, inmaps = chain(*normed(3, 64, 7, 2), MaxPool2D(3, 2, 1)), 64
    for maps in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = maps // inmaps
        net.append(resBlock(inmaps, maps, stride, *normed(inmaps, maps, 3, stride), *normed(maps, maps, 3, then=None)))
        inmaps = maps
    net.extend([m.GlobalAvgPool(), Linear(512, 1000)])
    return net


def smallConv() -> Sequential:
    return chain(
        *(Conv2D(3, 16, 9), MaxPool2D(), Activation(relu)),
        *(Conv2D(16, 32, 5), MaxPool2D(), Activation(relu)),
        *(Flatten(), Linear(288, 10)),
    )


def fashion() -> Sequential:
    return chain(
        *(Conv2D(1, 32, 5, pad=2), Activation(relu), MaxPool2D()),
        *(Conv2D(32, 64, 5, pad=2), Activation(relu), MaxPool2D()),
        *(Flatten(), Linear(3136, 1024), Activation(relu), Linear(1024, 10)),
    )


def mlp() -> Sequential:
    return chain(Linear(784, 512), Activation(relu), Linear(512, 256), Activation(relu), Linear(256, 10))


def tabular() -> Sequential:
    """Two narrow layers with batch norm and dropout. At a small batch, nearly all of its time is overhead."""
    net = Sequential()
    for insize in (32, 64):
        net.extend([Linear(insize, 64), m.BatchNorm(64), Activation(relu), m.Dropout(0.1)])
    return net.append(Linear(64, 10))


def lstm() -> Sequential:
    return chain(m.SwapAxes(0, 1), m.RNN(128, 256, mode="lstm"), Linear(256, 10))


def mobileNet() -> Sequential:
    """Version 1, at full width (Howard et al., 2017)."""
    net, inmaps = chain(*normed(3, 32, 3, 2)), 32
    for maps in (64, 128, 128, 256, 256, *[512] * 6, 1024, 1024):
        stride = 2 if maps > max(inmaps, 64) else 1
        net.extend([*normed(inmaps, inmaps, 3, stride, groups=inmaps), *normed(inmaps, maps, 1)])
        inmaps = maps
    net.extend([m.GlobalAvgPool(), Linear(1024, 1000)])
    return net


def transformer(tokens: int = 128) -> Sequential:
    """Four post-norm encoder layers without dropout, and a classifier on the mean of the tokens."""
    net = Sequential()
    for _ in range(4):
        net.extend([*residual(m.MultiHeadAttention(256, 4)), m.LayerNorm(256)])
        net.extend([*residual(Linear(256, 1024), Activation(relu), Linear(1024, 256)), m.LayerNorm(256)])
    net.extend([m.Sum(1, useWeights=False), m.MulAddConst(1 / tokens), Linear(256, 10)])
    return net
