"""Matrix products through cuBLAS. CuPy's `matmul` lacks alpha and beta, and takes batches of float16 as float32."""

import cupy
import numpy as np
from cupy.cuda import cublas

from puzzle.backends.cuda import blas
from puzzle.backends.cuda.bfloat16 import BFLOAT16, converted, operandType
from puzzle.backends.cuda.columns import blendSums, finishRows
from puzzle.core import settings
from puzzle.core.access import addressOf, countWrite
from puzzle.core.array import GPUArray
from puzzle.core.recording import keep, launch
from puzzle.kernels import matrix
from puzzle.kernels.dispatch import HALF, SINGLE
from puzzle.kernels.layout import contiguous
from puzzle.kernels.vector import wherePositive

LARGEST_SIDE = (1 << 31) - 1
DATA_TYPES = {SINGLE: "CUDA_R_32F", HALF: "CUDA_R_16F", BFLOAT16: "CUDA_R_16BF"}


@matrix.multiplyInto.onCuda
def multiplyInto(out: GPUArray, call: matrix.Product) -> None:
    a, b, transposeA, transposeB, alpha, beta, bias, relu, _ = call
    if max(*a.shape, *b.shape) > LARGEST_SIDE:
        return NotImplemented
    # Copies in bfloat16, since CUBLAS_COMPUTE_32F_FAST_16BF only allows the rounding, and may be served by TF32.
    a, b = (converted(contiguous(array), operandType(array.dtype)) for array in (a, b))
    factors = np.array([alpha, beta], np.float32)
    (rows, columns), depth = out.shape[-2:], a.shape[-2 if transposeA else -1]
    rounds = settings.tf32 and a.dtype == SINGLE

    def described(array: GPUArray) -> tuple[int, ...]:
        dataType = getattr(cupy.cuda.runtime, DATA_TYPES[array.dtype])
        return addressOf(array), dataType, array.shape[-1], array.shape[-2] * array.shape[-1]

    # cuBLAS is column-major, so it sees each matrix transposed, and is asked for out^T = b^T a^T.
    countWrite(out)
    keep(factors)
    launch(
        blas.gemmStridedBatched if settings.graphs else _gemmByCupy,
        *(cublas.CUBLAS_OP_T if flipped else cublas.CUBLAS_OP_N for flipped in (transposeB, transposeA)),
        *(columns, rows, depth, factors.ctypes.data, *described(b), *described(a)),
        *(factors[1:].ctypes.data, *described(out), out.size // (rows * columns)),
        cublas.CUBLAS_COMPUTE_32F_FAST_TF32 if rounds else cublas.CUBLAS_COMPUTE_32F,
        cublas.CUBLAS_GEMM_DEFAULT,
    )
    finishRows(out, bias, relu)


@matrix.sumColumnsInto.onCuda
def sumColumnsInto(out: GPUArray, a: GPUArray, alpha: float, beta: float, relu: matrix.Rectifier | None) -> None:
    blendSums(out, contiguous(a) if relu is None else wherePositive(a, relu[0], out=relu[1]), alpha, beta)


def _gemmByCupy(*arguments: int) -> None:
    cublas.gemmStridedBatchedEx(cupy.cuda.Device().cublas_handle, *arguments)
