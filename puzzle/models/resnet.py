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

STAGE_DEPTHS = {"18": (2, 2, 2, 2), "34": (3, 4, 6, 3), "50": (3, 4, 6, 3), "101": (3, 4, 23, 3), "152": (3, 8, 36, 3)}


def loadResNet(
    modelpath: Any,
    layers: str | int,
    actInplace: bool = False,
    bnInplace: bool = False,
    initscheme: Scheme = "none",
    name: str | None = None,
) -> Sequential:
    """ResNet-18, -34, -50, -101 or -152 (He et al., 2016), from (N, 3, 224, 224) to 1000 logits.

    `modelpath` is a checkpoint saved with `assumeUniqueNames`, a .safetensors file, or None. `bnInplace` is for eval
    mode alone. The layers and their names are PuzzleLib's; for trained weights, see `pretrained`.
    """
    if str(layers) not in STAGE_DEPTHS:
        raise ModuleError(f"loadResNet: layers must be one of {', '.join(STAGE_DEPTHS)}, got {layers!r}")
    widening = 1 if str(layers) in ("18", "34") else 4

    def build(scheme: Scheme) -> Sequential:
        def normed(inmaps: int, outmaps: int, size: int, stride: int, conv: str, norm: str) -> list[Module]:
            filters = Conv2D(inmaps, outmaps, size, stride, size // 2, useBias=False, initscheme=scheme, name=conv)
            return [filters, BatchNorm2D(outmaps, name=norm, inplace=bnInplace)]

        def block(inmaps: int, maps: int, stride: int, tag: str) -> Sequential:
            def part(inmaps: int, outmaps: int, size: int, stride: int, branch: str) -> list[Module]:
                return normed(inmaps, outmaps, size, stride, f"res{tag}_branch{branch}", f"bn{tag}_branch{branch}")

            body = chain(*part(inmaps, maps, 3 if widening == 1 else 1, stride, "2a"))
            body.extend([Activation(relu, inplace=actInplace), *part(maps, maps, 3, 1, "2b")])
            if widening > 1:
                body.extend([Activation(relu, inplace=actInplace), *part(maps, widening * maps, 1, 1, "2c")])
            shortcut = None if inmaps == widening * maps else chain(*part(inmaps, widening * maps, 1, stride, "1"))
            return residual(body, shortcut, actInplace)

        net, inmaps = Sequential(f"ResNet-{layers}" if name is None else name), 64
        net.extend([*normed(3, 64, 7, 2, "conv1", "bn_conv1"), Activation(relu, inplace=actInplace), MaxPool2D(3, 2)])
        for stage, depth in enumerate(STAGE_DEPTHS[str(layers)], 2):
            numbered = str(layers) in ("101", "152") and stage in (3, 4)
            for index in range(depth):
                letter = f"b{index}" if numbered and index else string.ascii_lowercase[index]
                maps, stride = 16 << stage, 2 if stage > 2 and not index else 1
                net.append(block(inmaps, maps, stride, f"{stage}{letter}"))
                inmaps = widening * maps
        net.extend([AvgPool2D(7, 1), Flatten(), Linear(inmaps, 1000, initscheme=scheme, name="fc1000")])
        return net

    return withWeights(build, modelpath, initscheme, InitScheme.he, unique=True)


def residual(body: Module, shortcut: Module | None, actInplace: bool = False, name: str | None = None) -> Sequential:
    branches = Parallel().append(body).append(Identity() if shortcut is None else shortcut)
    return chain(Replicate(2), branches, Add(), Activation(relu, inplace=actInplace), name=name)


def chain(*modules: Module, name: str | None = None) -> Sequential:
    net = Sequential(name)
    net.extend(modules)
    return net
