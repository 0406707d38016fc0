"""Two Inceptions, with the layers' names of MXNet's trained models."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from puzzle.checkpoint.hdf import Place
from puzzle.containers import Sequential
from puzzle.models.blocks import Blocks, Layers, addBlock, chain, fork
from puzzle.models.weights import withWeights
from puzzle.modules import AvgPool2D, Concat, Flatten, InitScheme, Linear, MaxPool2D, Module, ToList
from puzzle.modules.init_schemes import Scheme

Row = tuple[Any, ...]  # A convolution's maps and size, and perhaps its stride and padding.

# The maps of a block: its input; the 1x1; the 3x3 and its reduction; the double 3x3 and its reduction; the projection.
# A block with neither a 1x1 nor a projection halves the image.
BN_BLOCKS = {
    "3a": (192, 64, 64, 64, 96, 64, 32),
    "3b": (256, 64, 96, 64, 96, 64, 64),
    "3c": (320, 0, 160, 128, 96, 64, 0),
    "4a": (576, 224, 96, 64, 128, 96, 128),
    "4b": (576, 192, 128, 96, 128, 96, 128),
    "4c": (576, 160, 160, 128, 160, 128, 128),
    "4d": (608, 96, 192, 128, 192, 160, 128),
    "4e": (608, 0, 192, 128, 256, 192, 0),
    "5a": (1056, 352, 320, 192, 224, 160, 128),
    "5b": (1024, 352, 320, 192, 224, 192, 128),
}
WIDE, TALL = (1, 7), (7, 1)


def loadInceptionBN(
    modelpath: Place,
    actInplace: bool = False,
    bnInplace: bool = False,
    initscheme: Scheme = "none",
    name: str | None = "Inception-BN-0126",
) -> Sequential:
    """Inception with batch norm (Ioffe and Szegedy, 2015), from (N, 3, 224, 224) to 1000 logits.

    `modelpath` is a checkpoint, or None for fresh weights. `bnInplace` is for eval mode alone.
    """

    def build(scheme: Scheme) -> Sequential:
        blocks = Blocks(scheme, actInplace, bnInplace)

        def unit(tag: str, *sizes: int) -> Layers:
            return [*blocks.normed(f"conv_{tag}", f"bn_{tag}", *sizes), blocks.relu(f"relu_{tag}")]

        net = chain(*unit("1", 3, 64, 7, 2), MaxPool2D(3, 2, 1, name="pool_1"), name=name)
        net.extend([*unit("2_red", 64, 64, 1), *unit("2", 64, 192, 3), MaxPool2D(3, 2, 1, name="pool_2")])
        for tag, (inmaps, point, single, beforeSingle, double, beforeDouble, projected) in BN_BLOCKS.items():
            stride = 1 if point else 2
            branches = [unit(f"{tag}_1x1", inmaps, point, 1)] if point else []
            branches += [
                unit(f"{tag}_3x3_reduce", inmaps, beforeSingle, 1)
                + unit(f"{tag}_3x3", beforeSingle, single, 3, stride),
                unit(f"{tag}_double_3x3_reduce", inmaps, beforeDouble, 1)
                + unit(f"{tag}_double_3x3_0", beforeDouble, double, 3)
                + unit(f"{tag}_double_3x3_1", double, double, 3, stride),
                [AvgPool2D(3, 1, 1), *unit(f"{tag}_proj", inmaps, projected, 1)] if point else [MaxPool2D(3, 2, 1)],
            ]
            addBlock(net, *_joined(tag, branches))
        net.extend(_head(7, Linear(1024, 1000, initscheme=scheme, name="fc1")))
        return net

    return withWeights(build, modelpath, initscheme, InitScheme.he, unique=True)


def loadInceptionV3(
    modelpath: Place,
    actInplace: bool = False,
    bnInplace: bool = False,
    initscheme: Scheme = "none",
    name: str | None = "Inception-7-0001",
) -> Sequential:
    """Inception V3 (Szegedy et al., 2016), from (N, 3, 299, 299) to 1008 logits, as many as its trained model has.

    `modelpath` is a checkpoint, or None for fresh weights. `bnInplace` is for eval mode alone.
    """

    def build(scheme: Scheme) -> Sequential:
        towers = Towers(scheme, actInplace, bnInplace)
        net = chain(*towers.tower("", 3, (32, 3, 2, 0), (32, 3, 1, 0), (64, 3)), MaxPool2D(3, name="pool"), name=name)
        net.extend([*towers.tower("", 64, (80, 1), (192, 3, 1, 0), first=3), MaxPool2D(3, name="pool1")])
        for tag, inmaps, projected in ("mixed", 192, 32), ("mixed_1", 256, 64), ("mixed_2", 288, 64):
            addBlock(net, *towers.square(tag, inmaps, projected))
        addBlock(net, *towers.firstHalving("mixed_3", 288))
        for number, maps in enumerate((128, 160, 160, 192), 4):
            addBlock(net, *towers.factored(f"mixed_{number}", 768, maps))
        addBlock(net, *towers.secondHalving("mixed_8", 768))
        addBlock(net, *towers.forked("mixed_9", 1280, AvgPool2D(3, 1, 1)))
        addBlock(net, *towers.forked("mixed_10", 2048, MaxPool2D(3, 1, 1)))
        net.extend(_head(8, Linear(2048, 1008, name="fc1")))
        return net

    return withWeights(build, modelpath, initscheme, InitScheme.he, unique=True)


@dataclass(frozen=True)
class Towers(Blocks):
    """The five kinds of block in Inception V3."""

    def tower(self, prefix: str, inmaps: int, *rows: Row, first: int = 0) -> Layers:
        layers: Layers = []
        for number, (maps, *window) in enumerate(rows, first):
            tag = f"{prefix}conv_{number}" if number else f"{prefix}conv"
            layers += self.normed(f"{tag}_conv2d", f"{tag}_batchnorm", inmaps, maps, *window)
            layers.append(self.relu(f"{tag}_relu"))
            inmaps = maps
        return layers

    def towers(self, tag: str, inmaps: int, *columns: Sequence[Row]) -> list[Layers]:
        """Side by side, under the names that each has in every block. An empty one is left out."""
        prefixes = f"{tag}_", f"{tag}_tower_", f"{tag}_tower_1_"
        return [self.tower(prefix, inmaps, *rows) for prefix, rows in zip(prefixes, columns, strict=True) if rows]

    def projection(self, tag: str, pool: Module, inmaps: int, maps: int) -> Layers:
        return [pool, *self.tower(f"{tag}_tower_2_", inmaps, (maps, 1))]

    def square(self, tag: str, inmaps: int, projected: int) -> Layers:
        branches = self.towers(tag, inmaps, [(64, 1)], [(48, 1), (64, 5)], [(64, 1), (96, 3), (96, 3)])
        return _joined(tag, [*branches, self.projection(tag, AvgPool2D(3, 1, 1), inmaps, projected)])

    def firstHalving(self, tag: str, inmaps: int) -> Layers:
        branches = self.towers(tag, inmaps, [(384, 3, 2, 0)], [(64, 1), (96, 3), (96, 3, 2, 0)], [])
        return _joined(tag, [*branches, [MaxPool2D(3)]])

    def factored(self, tag: str, inmaps: int, maps: int) -> Layers:
        once = [(maps, 1), (maps, WIDE), (192, TALL)]
        twice = [(maps, 1), (maps, TALL), (maps, WIDE), (maps, TALL), (192, WIDE)]
        branches = self.towers(tag, inmaps, [(192, 1)], once, twice)
        return _joined(tag, [*branches, self.projection(tag, AvgPool2D(3, 1, 1), inmaps, 192)])

    def secondHalving(self, tag: str, inmaps: int) -> Layers:
        short, long = [(192, 1), (320, 3, 2, 0)], [(192, 1), (192, WIDE), (192, TALL), (192, 3, 2, 0)]
        return _joined(tag, [*self.towers(tag, inmaps, [], short, long), [MaxPool2D(3)]])

    def forked(self, tag: str, inmaps: int, pool: Module) -> Layers:
        def tips(prefix: str) -> Layers:
            wide, tall = self.tower(prefix, 384, (384, (1, 3))), self.tower(prefix, 384, (384, (3, 1)), first=1)
            return fork(chain(*wide), chain(*tall))

        point, short, long = self.towers(tag, inmaps, [(320, 1)], [(384, 1)], [(448, 1), (384, 3)])
        branches = [point, short + tips(f"{tag}_tower_mixed_"), long + tips(f"{tag}_tower_1_mixed_")]
        return _joined(tag, [*branches, self.projection(tag, pool, inmaps, 192)], ToList())


def _joined(tag: str, branches: list[Layers], *between: Module) -> Layers:
    return [*fork(*(chain(*layers) for layers in branches)), *between, Concat(1, name=f"ch_concat_{tag}_chconcat")]


def _head(size: int, classifier: Module) -> Layers:
    return [AvgPool2D(size, 1, name="global_pool"), Flatten(name="flatten"), classifier]
