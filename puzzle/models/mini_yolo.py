import itertools
from typing import Any

from puzzle.checkpoint.hdf import Place
from puzzle.containers import Sequential
from puzzle.core.arguments import wholeNumber
from puzzle.models.blocks import Blocks, Layers, addBlock
from puzzle.models.weights import withWeights
from puzzle.modules import Activation, Flatten, InitScheme, Linear, MaxPool2D
from puzzle.modules.init_schemes import Scheme

# Each convolution's maps and size, and perhaps its stride. Pooling halves the image between stages.
STAGES: tuple[list[Any], ...] = (
    [(64, 7, 2)],
    [(192, 3)],
    [(128, 1), (256, 3), (256, 1), (512, 3)],
    [*[(256, 1), (512, 3)] * 4, (512, 1), (1024, 3)],
    [*[(512, 1), (1024, 3)] * 2, (1024, 3), (1024, 3, 2), (1024, 3), (1024, 3)],
)


def loadMiniYolo(modelpath: Place, numOutput: int, actInplace: bool = False, initscheme: Scheme = "none") -> Sequential:
    """The small form of YOLO (Redmon et al., 2016), from (N, 3, 448, 448) to `numOutput` numbers.

    `modelpath` is a checkpoint, or None for fresh weights.
    """
    wholeNumber("loadMiniYolo", "numOutput", numOutput)

    def build(scheme: Scheme) -> Sequential:
        net, blocks, inmaps = Sequential("YOLONet"), Blocks(scheme, actInplace), 3
        names = (f"conv{number}" for number in itertools.count(1))
        for rows in STAGES:
            layers: Layers = []
            for (maps, *window), name in zip(rows, names, strict=False):
                layers.append(blocks.conv(name, inmaps, maps, *window))
                layers.append(Activation("leakyRelu", inplace=actInplace, args=(0.01,)))
                inmaps = maps
            addBlock(net, *layers, *([] if rows is STAGES[-1] else [MaxPool2D(name=f"{name}_pool")]))

        net.extend([Flatten(), Linear(inmaps * 7 * 7, 512, initscheme=scheme, name="fc25"), blocks.relu("fc_relu24")])
        net.extend([Linear(512, 4096, initscheme=scheme, name="fc26"), blocks.relu("fc_relu25")])
        return net.append(Linear(4096, numOutput, initscheme=scheme, name="fc27"))

    return withWeights(build, modelpath, initscheme, InitScheme.he)
