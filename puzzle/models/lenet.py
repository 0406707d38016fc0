from puzzle.checkpoint.hdf import Place
from puzzle.containers import Sequential
from puzzle.models.weights import withWeights
from puzzle.modules import Activation, Conv2D, Flatten, InitScheme, Linear, MaxPool2D, relu
from puzzle.modules.init_schemes import Scheme


def loadLeNet(modelpath: Place, initscheme: Scheme = "none", name: str | None = "lenet-5-like") -> Sequential:
    """A net like LeNet-5, from (N, 1, 28, 28) to 10 logits. `modelpath` is a checkpoint, or None for fresh weights."""

    def build(scheme: Scheme) -> Sequential:
        net = Sequential(name)
        net.extend([Conv2D(1, 16, 3, initscheme=scheme), MaxPool2D(), Activation(relu)])
        net.extend([Conv2D(16, 32, 4, initscheme=scheme), MaxPool2D(), Activation(relu)])
        net.extend([Flatten(), Linear(32 * 5 * 5, 1024, initscheme=scheme), Activation(relu)])
        return net.append(Linear(1024, 10, initscheme=scheme))

    return withWeights(build, modelpath, initscheme, InitScheme.xavierUniform)
