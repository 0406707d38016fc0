import string
from collections.abc import Iterator

from puzzle.checkpoint.hdf import Place
from puzzle.containers import Sequential
from puzzle.errors import ModuleError
from puzzle.models.blocks import Blocks, Layers, fork
from puzzle.models.blocks import chain as chain
from puzzle.models.weights import withWeights
from puzzle.modules import Activation, Add, AvgPool2D, Flatten, Identity, InitScheme, Linear, MaxPool2D, Module, relu
from puzzle.modules.init_schemes import Scheme

STAGE_DEPTHS = {"18": (2, 2, 2, 2), "34": (3, 4, 6, 3), "50": (3, 4, 6, 3), "101": (3, 4, 23, 3), "152": (3, 8, 36, 3)}
WIDENING = {"18": 1, "34": 1, "50": 4, "101": 4, "152": 4}  # How many more maps a block gives than it works on.


def loadResNet(
    modelpath: Place,
    layers: str | int,
    actInplace: bool = False,
    bnInplace: bool = False,
    initscheme: Scheme = "none",
    name: str | None = None,
) -> Sequential:
    """ResNet-18, -34, -50, -101 or -152 (He et al., 2016), from (N, 3, 224, 224) to 1000 logits.

    `modelpath` is a checkpoint, a .safetensors file, or None for fresh weights. `bnInplace` is for eval mode alone.
    The layers and their names are PuzzleLib's; for trained weights, see `pretrained`.
    """
    if str(layers) not in STAGE_DEPTHS:
        raise ModuleError(f"loadResNet: layers must be one of {', '.join(STAGE_DEPTHS)}, got {layers!r}")
    widening = WIDENING[str(layers)]

    def build(scheme: Scheme) -> Sequential:
        blocks = Blocks(scheme, actInplace, bnInplace)

        def block(inmaps: int, maps: int, stride: int, tag: str) -> Sequential:
            def part(branch: str, *sizes: int) -> Layers:
                return blocks.normed(f"res{tag}_branch{branch}", f"bn{tag}_branch{branch}", *sizes)

            body = chain(*part("2a", inmaps, maps, 3 if widening == 1 else 1, stride))
            body.extend([blocks.relu(), *part("2b", maps, maps, 3)])
            if widening > 1:
                body.extend([blocks.relu(), *part("2c", maps, widening * maps, 1)])
            shortcut = None if inmaps == widening * maps else chain(*part("1", inmaps, widening * maps, 1, stride))
            return residual(body, shortcut, actInplace)

        net = Sequential(f"ResNet-{layers}" if name is None else name)
        net.extend([*blocks.normed("conv1", "bn_conv1", 3, 64, 7, 2), blocks.relu(), MaxPool2D(3, 2)])
        net.extend(block(*sizes) for sizes in blocksOf(str(layers)))
        net.extend([AvgPool2D(7, 1), Flatten(), Linear(512 * widening, 1000, initscheme=scheme, name="fc1000")])
        return net

    return withWeights(build, modelpath, initscheme, InitScheme.he, unique=True)


def blocksOf(layers: str) -> Iterator[tuple[int, int, int, str]]:
    """Each block's input maps, inner maps, stride and tag."""
    inmaps = 64
    for stage, depth in enumerate(STAGE_DEPTHS[layers], 2):
        numbered, maps = layers in ("101", "152") and stage in (3, 4), 16 << stage
        for index in range(depth):
            letter = f"b{index}" if numbered and index else string.ascii_lowercase[index]
            yield inmaps, maps, 2 if stage > 2 and not index else 1, f"{stage}{letter}"
            inmaps = WIDENING[layers] * maps


def residual(body: Module, shortcut: Module | None, actInplace: bool = False, name: str | None = None) -> Sequential:
    branches = fork(body, Identity() if shortcut is None else shortcut)
    return chain(*branches, Add(), Activation(relu, inplace=actInplace), name=name)
