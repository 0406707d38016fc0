"""The layers. Each has an explicit forward pass, input gradient and parameter gradient."""

from puzzle.errors import ModuleError
from puzzle.modules.activation import (
    Activation,
    ActivationType,
    Gelu,
    PRelu,
    SiLU,
    SoftMax,
    clip,
    elu,
    leakyRelu,
    relu,
    sigmoid,
    softPlus,
    tanh,
)
from puzzle.modules.arrange import Flatten, MoveAxis, Pad1D, Pad2D, PadMode, Reshape, Slice, SwapAxes, Transpose
from puzzle.modules.attention import MultiHeadAttention
from puzzle.modules.batch_norm import BatchNorm, BatchNorm1D, BatchNorm2D, BatchNorm3D
from puzzle.modules.combine import Add, Concat, DepthConcat, Mul, Split, Sum, Tile
from puzzle.modules.conv import Conv1D, Conv2D, Conv3D, Deconv1D, Deconv2D, Deconv3D
from puzzle.modules.embedder import Embedder
from puzzle.modules.glue import Glue
from puzzle.modules.init_schemes import InitScheme
from puzzle.modules.linear import GroupLinear, GroupMode, Linear
from puzzle.modules.module import MemoryUnit, Module
from puzzle.modules.noise import Dropout, Dropout2D, InjectMode, NoiseInjector, NoiseType
from puzzle.modules.norm import LCN, CrossMapLRN, GroupNorm, InstanceNorm2D, LayerNorm, MapLRN, SubtractMean
from puzzle.modules.pointwise import Cast, DataType, MulAddConst, Penalty, PenaltyMode
from puzzle.modules.pool import (
    AvgPool1D,
    AvgPool2D,
    AvgPool3D,
    GlobalAvgPool,
    KMaxPool,
    MaxPool1D,
    MaxPool2D,
    MaxPool3D,
    MaxUnpool2D,
)
from puzzle.modules.resample import SpatialTf, Upsample2D, Upsample3D, UpsampleMode
from puzzle.modules.rnn import RNN, DirectionMode, RNNMode, WeightModifier, acquireRnnParams
from puzzle.modules.routing import Identity, Replicate, Select, ToList
from puzzle.modules.standardize import Standardize

__all__ = [
    "LCN",
    "RNN",
    "Activation",
    "ActivationType",
    "Add",
    "AvgPool1D",
    "AvgPool2D",
    "AvgPool3D",
    "BatchNorm",
    "BatchNorm1D",
    "BatchNorm2D",
    "BatchNorm3D",
    "Cast",
    "Concat",
    "Conv1D",
    "Conv2D",
    "Conv3D",
    "CrossMapLRN",
    "DataType",
    "Deconv1D",
    "Deconv2D",
    "Deconv3D",
    "DepthConcat",
    "DirectionMode",
    "Dropout",
    "Dropout2D",
    "Embedder",
    "Flatten",
    "Gelu",
    "GlobalAvgPool",
    "Glue",
    "GroupLinear",
    "GroupMode",
    "GroupNorm",
    "Identity",
    "InitScheme",
    "InjectMode",
    "InstanceNorm2D",
    "KMaxPool",
    "LayerNorm",
    "Linear",
    "MapLRN",
    "MaxPool1D",
    "MaxPool2D",
    "MaxPool3D",
    "MaxUnpool2D",
    "MemoryUnit",
    "Module",
    "ModuleError",
    "MoveAxis",
    "Mul",
    "MulAddConst",
    "MultiHeadAttention",
    "NoiseInjector",
    "NoiseType",
    "PRelu",
    "Pad1D",
    "Pad2D",
    "PadMode",
    "Penalty",
    "PenaltyMode",
    "RNNMode",
    "Replicate",
    "Reshape",
    "Select",
    "SiLU",
    "Slice",
    "SoftMax",
    "SpatialTf",
    "Split",
    "Standardize",
    "SubtractMean",
    "Sum",
    "SwapAxes",
    "Tile",
    "ToList",
    "Transpose",
    "Upsample2D",
    "Upsample3D",
    "UpsampleMode",
    "WeightModifier",
    "acquireRnnParams",
    "clip",
    "elu",
    "leakyRelu",
    "relu",
    "sigmoid",
    "softPlus",
    "tanh",
]
