"""A module whose passes are PyCUDA kernels, trained on PyCUDA arrays. Nothing is copied in either direction."""

from typing import Any

import numpy as np
import pycuda.autoprimaryctx  # Not autoinit, whose context CuPy would not share.
import pycuda.gpuarray
from pycuda.compiler import SourceModule

import puzzle
from puzzle.containers import Sequential
from puzzle.cost import MSE
from puzzle.gpuarray import GPUArray, empty
from puzzle.handlers import Trainer
from puzzle.modules import Linear, Module, ModuleError
from puzzle.optimizers import Adam

THREADS = 256
KERNELS = SourceModule("""
__global__ void forward(long long size, float *y, const float *x)
{
    const long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
    if (i < size)
        y[i] = x[i] / (1 + fabsf(x[i]));
}

__global__ void backward(long long size, float *dx, const float *dy, const float *x)
{
    const long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
    if (i < size)
        dx[i] = dy[i] / ((1 + fabsf(x[i])) * (1 + fabsf(x[i])));
}
""")


def launch(name: str, *inputs: GPUArray) -> GPUArray:
    out = empty(inputs[0].shape)
    blocks = -(-out.size // THREADS)
    KERNELS.get_function(name)(np.int64(out.size), out, *inputs, block=(THREADS, 1, 1), grid=(blocks, 1))
    return out


class SoftSign(Module):
    """y = x / (1 + |x|). Like any module of your own, it is given C-contiguous arrays."""

    def updateData(self, data: GPUArray) -> None:
        self.data = launch("forward", data)

    def updateGrad(self, grad: GPUArray) -> None:
        self.grad = launch("backward", grad, self.inData)

    def checkDataType(self, dtype: Any) -> None:
        if dtype != np.float32:
            raise ModuleError(f"{self}: its kernels take float32, got {dtype}")


def main() -> None:
    puzzle.seed(0)
    x = np.random.uniform(-2, 2, (512, 1)).astype(np.float32)
    data, target = pycuda.gpuarray.to_gpu(x), pycuda.gpuarray.to_gpu(np.sin(x))

    net, cost, optimizer = (
        Sequential().append(Linear(1, 16)).append(SoftSign()).append(Linear(16, 1)),
        MSE(),
        Adam(0.02),
    )
    optimizer.setupOn(net)
    print(puzzle.gradientCheck(net, x[:4], x[:4], cost))
    trainer = Trainer(net, cost, optimizer, batchsize=64)
    for _ in range(10):
        trainer.train(data, target)
    print(f"error {cost.getMeanError():.4f}")


if __name__ == "__main__":
    main()
