import string
from typing import Any

from puzzle.containers import Parallel, Sequential
from puzzle.errors import ModuleError
from puzzle.models.weights import withWeights
from puzzle.modules import (
    Activation,
    Add,
    AvgPool2D,
    BatchNorm2D,
    Conv2D,
    Flatten,
    Identity,
    InitScheme,
    Linear,
    MaxPool2D,
    Module,
    Replicate,
    relu,
)
from puzzle.modules.init_schemes import Scheme

STAGE_DEPTHS = {"50": (3, 4, 6, 3), "101": (3, 4, 23, 3), "152": (3, 8, 36, 3)}


def loadResNet(
    modelpath: Any,
    layers: str | int,
    actInplace: bool = False,
    bnInplace: bool = False,
    initscheme: Scheme = "none",
    name: str | None = None,
) -> Sequential:
    """ResNet-50, -101 or -152 (He et al., 2016), from (N, 3, 224, 224) to 1000 logits.

    `modelpath` is a checkpoint saved with `assumeUniqueNames`, or None. `bnInplace` is for eval mode alone.
    """
    if str(layers) not in STAGE_DEPTHS:
        raise ModuleError(f"loadResNet: layers must be one of {', '.join(STAGE_DEPTHS)}, got {layers!r}")

    def build(scheme: Scheme) -> Sequential:
        def normed(inmaps: int, outmaps: int, size: int, stride: int, conv: str, norm: str) -> list[Module]:
            filters = Conv2D(inmaps, outmaps, size, stride, size // 2, useBias=False, initscheme=scheme, name=conv)
            return [filters, BatchNorm2D(outmaps, name=norm, inplace=bnInplace)]

        def bottleneck(inmaps: int, maps: int, stride: int, block: str) -> Sequential:
            def part(inmaps: int, outmaps: int, size: int, stride: int, branch: str) -> list[Module]:
                return normed(inmaps, outmaps, size, stride, f"res{block}_branch{branch}", f"bn{block}_branch{branch}")

            body = _chain(*part(inmaps, maps, 1, stride, "2a"), Activation(relu, inplace=actInplace))
            body.extend([*part(maps, maps, 3, 1, "2b"), Activation(relu, inplace=actInplace)])
            body.extend(part(maps, 4 * maps, 1, 1, "2c"))
            shortcut = Identity() if inmaps == 4 * maps else _chain(*part(inmaps, 4 * maps, 1, stride, "1"))
            branches = Parallel().append(body).append(shortcut)
            return _chain(Replicate(2), branches, Add(), Activation(relu, inplace=actInplace))

        net, inmaps = Sequential(f"ResNet-{layers}" if name is None else name), 64
        net.extend([*normed(3, 64, 7, 2, "conv1", "bn_conv1"), Activation(relu, inplace=actInplace), MaxPool2D(3, 2)])
        for stage, depth in enumerate(STAGE_DEPTHS[str(layers)], 2):
            numbered = str(layers) != "50" and stage in (3, 4)
            for index in range(depth):
                letter = f"b{index}" if numbered and index else string.ascii_lowercase[index]
                maps, stride = 16 << stage, 2 if stage > 2 and not index else 1
                net.append(bottleneck(inmaps, maps, stride, f"{stage}{letter}"))
                inmaps = 4 * maps
        net.extend([AvgPool2D(7, 1), Flatten(), Linear(inmaps, 1000, initscheme=scheme, name="fc1000")])
        return net

    return withWeights(build, modelpath, initscheme, InitScheme.he, unique=True)


def _chain(*modules: Module) -> Sequential:
    chain = Sequential()
    chain.extend(modules)
    return chain
