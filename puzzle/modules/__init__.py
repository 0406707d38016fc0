"""The layers. Each has an explicit forward pass, input gradient and parameter gradient."""

from puzzle.errors import ModuleError
from puzzle.modules.activation import Activation, ActivationType, clip, elu, leakyRelu, relu, sigmoid, softPlus, tanh
from puzzle.modules.attention import MultiHeadAttention
from puzzle.modules.batch_norm import BatchNorm, BatchNorm1D, BatchNorm2D, BatchNorm3D
from puzzle.modules.cast import Cast, DataType
from puzzle.modules.combine import Add, Mul, Sum
from puzzle.modules.concat import Concat, DepthConcat, Split, Tile
from puzzle.modules.conv import Conv1D, Conv2D, Conv3D
from puzzle.modules.deconv import Deconv1D, Deconv2D, Deconv3D
from puzzle.modules.dropout import Dropout, Dropout2D
from puzzle.modules.embedder import Embedder
from puzzle.modules.gated import Gelu, SiLU
from puzzle.modules.glue import Glue
from puzzle.modules.group_linear import GroupLinear, GroupMode
from puzzle.modules.group_norm import GroupNorm, InstanceNorm2D, LayerNorm
from puzzle.modules.init_schemes import InitScheme
from puzzle.modules.kmax_pool import KMaxPool
from puzzle.modules.linear import Linear
from puzzle.modules.local_norm import LCN, CrossMapLRN, MapLRN, SubtractMean
from puzzle.modules.module import MemoryUnit, Module
from puzzle.modules.mul_add_const import MulAddConst
from puzzle.modules.noise import InjectMode, NoiseInjector, NoiseType
from puzzle.modules.pad import Pad1D, Pad2D, PadMode
from puzzle.modules.penalty import Penalty, PenaltyMode
from puzzle.modules.pool import AvgPool1D, AvgPool2D, AvgPool3D, GlobalAvgPool, MaxPool1D, MaxPool2D, MaxPool3D
from puzzle.modules.prelu import PRelu
from puzzle.modules.reshape import Flatten, Reshape
from puzzle.modules.rnn import RNN, DirectionMode, RNNMode, WeightModifier, acquireRnnParams
from puzzle.modules.routing import Identity, Replicate, Select, ToList
from puzzle.modules.slice import Slice
from puzzle.modules.softmax import SoftMax
from puzzle.modules.spatial_tf import SpatialTf
from puzzle.modules.transpose import MoveAxis, SwapAxes, Transpose
from puzzle.modules.unpool import MaxUnpool2D
from puzzle.modules.upsample import Upsample2D, Upsample3D, UpsampleMode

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
