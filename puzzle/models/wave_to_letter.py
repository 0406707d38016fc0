from typing import NamedTuple

from puzzle.checkpoint.hdf import Place
from puzzle.containers import Sequential
from puzzle.core.arguments import wholeNumber
from puzzle.models.blocks import Layers, addBlock
from puzzle.models.weights import withWeights
from puzzle.modules import Activation, BatchNorm1D, Conv1D, Dropout, InitScheme, Pad1D
from puzzle.modules.init_schemes import Scheme


class Row(NamedTuple):
    maps: int
    size: int
    dropout: float
    stride: int = 1
    dilation: int = 1


ROWS = [
    Row(256, 11, 0.2, stride=2),
    *[Row(256, 11, 0.2)] * 3,
    *[Row(384, 13, 0.2)] * 3,
    *[Row(512, 17, 0.2)] * 3,
    *[Row(640, 21, 0.3)] * 3,
    *[Row(768, 25, 0.3)] * 3,
    Row(896, 29, 0.4, dilation=2),
    Row(1024, 1, 0.4),
]


def loadW2L(
    modelpath: Place, inmaps: int, nlabels: int, initscheme: Scheme = None, name: str | None = "w2l"
) -> Sequential:
    """A Wav2Letter net for speech, from (N, inmaps, T) to logits (N, nlabels, ceil(T / 2)). T is at least 57.

    `modelpath` is a checkpoint, or None for fresh weights.
    """
    wholeNumber("loadW2L", "nlabels", nlabels)

    def build(scheme: Scheme) -> Sequential:
        net, given = Sequential(name), inmaps
        for number, (maps, size, dropout, stride, dilation) in enumerate(ROWS):
            tag = f"conv1d_{number}"
            layers: Layers = [Pad1D(size // 2 * dilation, mode="reflect")] if size > 1 else []
            layers.append(Conv1D(given, maps, size, stride, dilation=dilation, initscheme=scheme, name=f"{tag}_conv"))
            layers.append(BatchNorm1D(maps, epsilon=0.001, name=f"{tag}_bn"))
            addBlock(net, *layers, Activation("clip", args=(0.0, 20.0)), Dropout(dropout))
            given = maps
        return net.append(Conv1D(given, nlabels, 1, initscheme=scheme, name=f"conv1d_{len(ROWS)}_conv"))

    return withWeights(build, modelpath, initscheme, InitScheme.he)
