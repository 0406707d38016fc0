import itertools

from puzzle.checkpoint.hdf import Place
from puzzle.containers import Sequential
from puzzle.models.blocks import Blocks, Layers, chain, fork, shortcut
from puzzle.models.weights import withWeights
from puzzle.modules import Concat, Deconv2D, Dropout, InitScheme, MaxPool2D
from puzzle.modules.init_schemes import Scheme

LEVELS = 5


def loadUNet(modelpath: Place, actInplace: bool = False, initscheme: Scheme = "none") -> Sequential:
    """U-Net (Ronneberger et al., 2015), from (N, 1, H, W) to a logit for each pixel. H and W are multiples of 16.

    `modelpath` is a checkpoint, or None for fresh weights.
    """

    def build(scheme: Scheme) -> Sequential:
        blocks, relus = Blocks(scheme, actInplace), (f"relu{number}" for number in itertools.count(1))

        def unit(name: str, inmaps: int, outmaps: int) -> Layers:
            return [blocks.conv(name, inmaps, outmaps, 3), blocks.relu(next(relus))]

        def level(down: int, inmaps: int, maps: int) -> Layers:
            """The way down through this level, all the levels below it, and the way up."""
            up = 2 * LEVELS - down
            layers: Layers = [MaxPool2D(name=f"pool{down - 1}")] if down > 1 else []
            layers += unit(f"conv_{down}_1", inmaps, maps) + unit(f"conv_{down}_2", maps, maps)
            if down >= LEVELS - 1:
                layers.append(Dropout(name=f"drop{down}"))
            if down < LEVELS:
                below = chain(*level(down + 1, maps, 2 * maps), name=f"block_{down + 1}")
                layers += fork(below, shortcut(f"shortcut_{down + 1}"), name=f"fork_{down}")
                layers.append(Concat(1, name=f"concat{LEVELS - down}"))
                layers += unit(f"conv_{up}_1", 2 * maps, maps) + unit(f"conv_{up}_2", maps, maps)
            if down == 1:
                return [*layers, blocks.conv("score", maps, 1, 1)]
            layers.append(Deconv2D(maps, inmaps, 2, 2, useBias=False, initscheme=scheme, name=f"upscore{up - 4}"))
            return layers + ([blocks.relu(next(relus))] if down == LEVELS else unit(f"conv_{up}_3", inmaps, inmaps))

        return chain(*level(1, 1, 64), name="unet")

    return withWeights(build, modelpath, initscheme, InitScheme.he)
