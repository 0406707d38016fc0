"""What the well-known convolutional nets are made of."""

from dataclasses import dataclass

from puzzle.containers import Parallel, Sequential
from puzzle.errors import ModuleError
from puzzle.modules import Activation, AvgPool2D, BatchNorm2D, Conv2D, Identity, MaxPool2D, Module, Replicate
from puzzle.modules.init_schemes import Scheme

Size = int | tuple[int, int]
Layers = list[Module]

POOLS: dict[str, type[MaxPool2D] | type[AvgPool2D]] = {"max": MaxPool2D, "avg": AvgPool2D}


@dataclass(frozen=True)
class Blocks:
    """Makes layers with one net's options. Unless `pad` is given, a convolution is padded by half of its size."""

    scheme: Scheme
    actInplace: bool = False
    bnInplace: bool = False

    def relu(self, name: str | None = None) -> Module:
        return Activation("relu", inplace=self.actInplace, name=name)

    def conv(
        self,
        name: str,
        inmaps: int,
        outmaps: int,
        size: Size,
        stride: Size = 1,
        pad: Size | None = None,
        useBias: bool = True,
    ) -> Module:
        if pad is None:
            pad = size // 2 if isinstance(size, int) else (size[0] // 2, size[1] // 2)
        return Conv2D(inmaps, outmaps, size, stride, pad, useBias=useBias, initscheme=self.scheme, name=name)

    def normed(
        self, conv: str, norm: str, inmaps: int, outmaps: int, size: Size, stride: Size = 1, pad: Size | None = None
    ) -> Layers:
        """A convolution and its batch norm, which has the bias."""
        filters = self.conv(conv, inmaps, outmaps, size, stride, pad, useBias=False)
        return [filters, BatchNorm2D(outmaps, name=norm, inplace=self.bnInplace)]


def chain(*modules: Module, name: str | None = None) -> Sequential:
    net = Sequential(name)
    net.extend(modules)
    return net


def shortcut(name: str | None = None) -> Sequential:
    return chain(Identity(), name=name)


def fork(*branches: Module, name: str | None = None) -> Layers:
    """Gives the input to each branch. The next layer gets the list of their outputs."""
    side = Parallel(name)
    side.extend(branches)
    return [Replicate(len(branches)), side]


def addBlock(net: Sequential, *layers: Module) -> Sequential:
    """A layer without a name is called by its place in the block, if that is free, as in PuzzleLib's checkpoints."""
    for place, layer in enumerate(layers):
        layer.name = layer.name or str(place)
    net.extend(layers)
    return net


def poolFor(user: str, poolmode: str) -> type[MaxPool2D] | type[AvgPool2D]:
    if poolmode not in POOLS:
        raise ModuleError(f"{user}: poolmode must be one of {', '.join(POOLS)}, got {poolmode!r}")
    return POOLS[poolmode]
