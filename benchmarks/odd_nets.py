"""Convolutional nets of many kinds, in sizes that suit no vector width or tile."""

from benchmarks.nets import branches, chain, normed, resBlock, residual
from puzzle import modules as m
from puzzle.containers import Sequential
from puzzle.modules import Activation, AvgPool2D, Conv2D, Flatten, GlobalAvgPool, Linear, MaxPool2D, Module, clip, relu


def rectified(inmaps: int, outmaps: int, size: int, stride: int = 1) -> list[Module]:
    return [Conv2D(inmaps, outmaps, size, stride, size // 2, initscheme="he"), Activation(relu)]


def plain() -> Sequential:
    return chain(
        *(*rectified(3, 27, 3), *rectified(27, 45, 3), MaxPool2D()),
        *(*rectified(45, 70, 3), *rectified(70, 70, 3), MaxPool2D()),
        *(*rectified(70, 115, 3), MaxPool2D(), Flatten(), Linear(115 * 6 * 7, 37)),
    )


def leaky() -> Sequential:
    return chain(
        *(*normed(1, 21, 3, then=m.leakyRelu), *normed(21, 43, 3, then=m.leakyRelu), AvgPool2D()),
        *(*normed(43, 77, 3, then=m.leakyRelu), AvgPool2D(), *normed(77, 101, 3, then=m.leakyRelu)),
        *(GlobalAvgPool(), Linear(101, 13)),
    )


def alex() -> Sequential:
    return chain(
        *(*rectified(3, 50, 11, 4), MaxPool2D(3, 2), *rectified(50, 118, 5), MaxPool2D(3, 2)),
        *(*rectified(118, 170, 3), *rectified(170, 110, 3), MaxPool2D(3, 2)),
        *(Flatten(), Linear(110 * 4 * 4, 300), Activation(relu), Linear(300, 101)),
    )


def bottlenecks() -> Sequential:
    def block(inmaps: int, maps: int, outmaps: int, stride: int) -> Sequential:
        body = *normed(inmaps, maps, 1), *normed(maps, maps, 3, stride), *normed(maps, outmaps, 1, then=None)
        return resBlock(inmaps, outmaps, stride, *body)

    return chain(
        *(*normed(3, 35, 7, 2), MaxPool2D(3, 2, 1), block(35, 30, 116, 1), block(116, 30, 116, 1)),
        *(block(116, 55, 222, 2), block(222, 55, 222, 1), GlobalAvgPool(), Linear(222, 47)),
    )


def grouped() -> Sequential:
    return chain(
        *(*normed(3, 42, 5, 2), *normed(42, 78, 3, groups=2), *normed(78, 90, 3, 2, groups=3)),
        resBlock(90, 90, 1, *normed(90, 126, 1), *normed(126, 126, 3, groups=18), *normed(126, 90, 1, then=None)),
        *(GlobalAvgPool(), Linear(90, 21)),
    )


def inception() -> Sequential:
    def block(inmaps: int, maps: int) -> list[Module]:
        """Gives five times `maps`."""
        return branches(
            m.Concat(1),
            chain(*rectified(inmaps, maps, 1)),
            chain(*rectified(inmaps, maps + 6, 1), *rectified(maps + 6, 2 * maps, 3)),
            chain(*rectified(inmaps, maps // 2, 1), *rectified(maps // 2, maps, 5)),
            chain(MaxPool2D(3, 1, 1), *rectified(inmaps, maps, 1)),
        )

    return chain(
        *(*rectified(3, 41, 7, 2), MaxPool2D(3, 2), *block(41, 23), *block(115, 34)),
        *(MaxPool2D(3, 2), *block(170, 51), GlobalAvgPool(), Linear(255, 67)),
    )


def inverted() -> Sequential:
    def block(inmaps: int, outmaps: int, size: int, stride: int) -> list[Module]:
        wide = 5 * inmaps
        body = *normed(inmaps, wide, 1, then=clip), *normed(wide, wide, size, stride, wide, clip)
        return [*body, *normed(wide, outmaps, 1, then=None)]

    return chain(
        *(*normed(3, 14, 3, 2, then=clip), *block(14, 22, 3, 2), *residual(*block(22, 22, 3, 1))),
        *(*block(22, 38, 5, 2), *residual(*block(38, 38, 5, 1)), *normed(38, 210, 1, then=clip)),
        *(GlobalAvgPool(), Linear(210, 53)),
    )


def dilated() -> Sequential:
    net = chain(*rectified(5, 38, 3))
    for dilation in (2, 3, 5):
        net.extend([Conv2D(38, 38, 3, pad=dilation, dilation=dilation, initscheme="he"), Activation(relu)])
    net.extend([AvgPool2D(3, 2), *rectified(38, 59, 3, 2), GlobalAvgPool(), Linear(59, 7)])
    return net
