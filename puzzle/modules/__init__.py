"""The layers. Each has an explicit forward pass, input gradient and parameter gradient."""

from puzzle.errors import ModuleError
from puzzle.modules.activation import Activation, ActivationType, clip, elu, leakyRelu, relu, sigmoid, softPlus, tanh
from puzzle.modules.batch_norm import BatchNorm2D
from puzzle.modules.conv import Conv2D
from puzzle.modules.dropout import Dropout
from puzzle.modules.flatten import Flatten
from puzzle.modules.init_schemes import InitScheme
from puzzle.modules.linear import Linear
from puzzle.modules.module import MemoryUnit, Module
from puzzle.modules.pool import AvgPool2D, MaxPool2D
from puzzle.modules.softmax import SoftMax

__all__ = [
    "Activation",
    "ActivationType",
    "AvgPool2D",
    "BatchNorm2D",
    "Conv2D",
    "Dropout",
    "Flatten",
    "InitScheme",
    "Linear",
    "MaxPool2D",
    "MemoryUnit",
    "Module",
    "ModuleError",
    "SoftMax",
    "clip",
    "elu",
    "leakyRelu",
    "relu",
    "sigmoid",
    "softPlus",
    "tanh",
]
