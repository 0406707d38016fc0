"""Operations on device arrays. What is exported here is for writing your own modules and fused kernels."""

from puzzle.kernels.conv import ConvAlgo
from puzzle.kernels.dispatch import portableKernels
from puzzle.kernels.formula import exp, expm1, log, log1p, maximum, minimum, sqrt, tanh, where
from puzzle.kernels.fused import elementwise
from puzzle.kernels.matrix import matmul, sumColumns

__all__ = [
    "ConvAlgo",
    "elementwise",
    "exp",
    "expm1",
    "log",
    "log1p",
    "matmul",
    "maximum",
    "minimum",
    "portableKernels",
    "sqrt",
    "sumColumns",
    "tanh",
    "where",
]
