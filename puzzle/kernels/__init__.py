"""Operations on device arrays. What is exported here is for writing your own modules, optimizers and fused kernels."""

from puzzle.kernels.conv import ConvAlgo, allowWinograd
from puzzle.kernels.dispatch import allowGraphs, allowTF32, portableKernels
from puzzle.kernels.formula import erf, exp, expm1, log, log1p, maximum, minimum, sqrt, tanh, where
from puzzle.kernels.fused import elementwise
from puzzle.kernels.matrix import matmul, sumColumns
from puzzle.kernels.updates import (
    adadeltaKer,
    adagradKer,
    adamKer,
    classicMomSGDKer,
    nesterovMomSGDKer,
    rmspropGravesKer,
    rmspropKer,
    smorms3Ker,
    toVectorAddVectorKer,
)

__all__ = [
    "ConvAlgo",
    "adadeltaKer",
    "adagradKer",
    "adamKer",
    "allowGraphs",
    "allowTF32",
    "allowWinograd",
    "classicMomSGDKer",
    "elementwise",
    "erf",
    "exp",
    "expm1",
    "log",
    "log1p",
    "matmul",
    "maximum",
    "minimum",
    "nesterovMomSGDKer",
    "portableKernels",
    "rmspropGravesKer",
    "rmspropKer",
    "smorms3Ker",
    "sqrt",
    "sumColumns",
    "tanh",
    "toVectorAddVectorKer",
    "where",
]
