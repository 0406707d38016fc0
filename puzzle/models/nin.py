from typing import Any

from puzzle.checkpoint.hdf import Place
from puzzle.containers import Sequential
from puzzle.models.blocks import Blocks, poolFor
from puzzle.models.weights import withWeights
from puzzle.modules import AvgPool2D, Flatten, InitScheme
from puzzle.modules.init_schemes import Scheme

# Each convolution's name and maps, and then its size, stride and padding.
STAGES: tuple[Any, ...] = (
    (("conv1", 96, 11, 4, 0), ("cccp1", 96, 1), ("cccp2", 96, 1)),
    (("conv2", 256, 5), ("cccp3", 256, 1), ("cccp4", 256, 1)),
    (("conv3", 384, 3), ("cccp5", 384, 1), ("cccp6", 384, 1)),
    (("conv4-1024", 1024, 3), ("cccp7-1024", 1024, 1), ("cccp8-1024", 1000, 1)),
)


def loadNiNImageNet(
    modelpath: Place,
    poolmode: str = "max",
    actInplace: bool = False,
    initscheme: Scheme = "none",
    name: str | None = "CaffeNet",
) -> Sequential:
    """Network in Network (Lin et al., 2014), from (N, 3, 224, 224) to 1000 logits.

    `modelpath` is a checkpoint, or None for fresh weights.
    """
    pool = poolFor("loadNiNImageNet", poolmode)

    def build(scheme: Scheme) -> Sequential:
        net, blocks, inmaps = Sequential(name), Blocks(scheme, actInplace), 3
        for stage, rows in enumerate(STAGES, 1):
            for number, (conv, maps, *window) in enumerate(rows, 3 * (stage - 1)):
                net.extend([blocks.conv(conv, inmaps, maps, *window), blocks.relu(f"relu{number}")])
                inmaps = maps
            net.append(pool(3, 2, name=f"pool{stage}") if stage < len(STAGES) else AvgPool2D(5, 1, name="pool4"))
        return net.append(Flatten())

    return withWeights(build, modelpath, initscheme, InitScheme.he)
