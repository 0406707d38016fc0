"""The nets that are timed."""

from collections.abc import Callable
from dataclasses import dataclass

from puzzle.containers import Sequential
from puzzle.models import loadVGG
from puzzle.modules import Activation, Conv2D, Flatten, Linear, MaxPool2D, Module, relu
from puzzle.optimizers import SGD, Adam, NesterovSGD, Optimizer


@dataclass(frozen=True)
class Case:
    build: Callable[[], Sequential]
    batchShape: tuple[int, ...]
    optimizer: type[Optimizer]


def chain(*modules: Module) -> Sequential:
    net = Sequential()
    net.extend(modules)
    return net


def smallConv() -> Sequential:
    return chain(
        *(Conv2D(3, 16, 9), MaxPool2D(), Activation(relu)),
        *(Conv2D(16, 32, 5), MaxPool2D(), Activation(relu)),
        *(Flatten(), Linear(288, 10)),
    )


def fashion() -> Sequential:
    return chain(
        *(Conv2D(1, 32, 5, pad=2), Activation(relu), MaxPool2D()),
        *(Conv2D(32, 64, 5, pad=2), Activation(relu), MaxPool2D()),
        *(Flatten(), Linear(3136, 1024), Activation(relu), Linear(1024, 10)),
    )


def mlp() -> Sequential:
    return chain(Linear(784, 512), Activation(relu), Linear(512, 256), Activation(relu), Linear(256, 10))


CASES = {
    "vgg16": Case(lambda: loadVGG(None, "16"), (16, 3, 224, 224), SGD),
    "small-conv": Case(smallConv, (128, 3, 28, 28), NesterovSGD),
    "fashion": Case(fashion, (128, 1, 28, 28), Adam),
    "mlp": Case(mlp, (128, 784), Adam),
}
