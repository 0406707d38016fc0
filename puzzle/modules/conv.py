from collections.abc import Sequence

import numpy as np

from puzzle.arguments import pair, wholeNumber
from puzzle.device.array import GPUArray, Shape
from puzzle.errors import ArrayError, ModuleError
from puzzle.kernels.conv import ConvAlgo, Convolution, conv2d, conv2dBackward
from puzzle.kernels.conv_search import fastestAlgorithms
from puzzle.kernels.window import windowOf
from puzzle.modules.init_schemes import Scheme, createTensorWithScheme
from puzzle.modules.weighted import WeightedModule


class Conv2D(WeightedModule):
    """Cross-correlation with zero padding: y[n, k] = b[k] + the sum over c of x[n, c] * W[k, c].

    Shapes: data (N, inmaps, H, W) -> (N, outmaps, H', W'), with
    H' = (H + 2 pad - dilation (size - 1) - 1) // stride + 1. Each of those is an integer or a pair.
    W is (outmaps, inmaps / groups, *size); b is (1, outmaps, 1, 1) and starts at zero.

    `fwdAlgo`, `bwdDataAlgo` and `bwdFilterAlgo` are a `ConvAlgo`, or None to let a fixed rule choose.
    """

    def __init__(
        self,
        inmaps: int,
        outmaps: int,
        size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        pad: int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        wscale: float = 1.0,
        useBias: bool = True,
        name: str | None = None,
        initscheme: Scheme = None,
        empty: bool = False,
        groups: int = 1,
    ) -> None:
        super().__init__(name, useBias)
        self.registerBlueprint(locals())
        self.stride = pair(self, "stride", stride)
        self.pad = pair(self, "pad", pad, least=0)
        self.dilation = pair(self, "dilation", dilation)
        self.groups = wholeNumber(self, "groups", groups)
        self.fwdAlgo: ConvAlgo | None = None
        self.bwdDataAlgo: ConvAlgo | None = None
        self.bwdFilterAlgo: ConvAlgo | None = None

        inmaps, outmaps = wholeNumber(self, "inmaps", inmaps), wholeNumber(self, "outmaps", outmaps)
        if inmaps % groups or outmaps % groups:
            raise ModuleError(f"{self}: inmaps ({inmaps}) and outmaps ({outmaps}) must divide by groups ({groups})")
        self._filterShape = (outmaps, inmaps // self.groups, *pair(self, "size", size))
        if not empty:
            self._createVariables(createTensorWithScheme(initscheme, self._filterShape, wscale), (1, outmaps, 1, 1))

    def updateData(self, data: GPUArray) -> None:
        self.data, _ = conv2d(data, self.W, self.b, self._convolution(), self.fwdAlgo)

    def updateGrad(self, grad: GPUArray) -> None:
        self.grad = conv2dBackward(self.inData, self.W, grad, self._convolution(), self.bwdDataAlgo)

    def accGradParams(self, grad: GPUArray, scale: float = 1.0, momentum: float = 0.0) -> None:
        dw, db = self._gradientOf("W"), self._gradientOf("b")
        conv, algo = self._convolution(), self.bwdFilterAlgo
        conv2dBackward(
            self.inData, self.W, grad, conv, algo, wantInput=False, dw=dw, dbias=db, scale=scale, momentum=momentum
        )

    def checkDataShape(self, shape: Shape) -> None:
        self._requireVariables()
        self.dataShapeFrom(shape)

    def dataShapeFrom(self, shape: Shape) -> Shape:
        outmaps, inmaps = self._filters()[0], self._filters()[1] * self.groups
        if len(shape) != 4 or shape[1] != inmaps:
            raise ModuleError(f"{self}: expected data of shape (N, {inmaps}, H, W), got {shape}")
        try:
            return self._convolution().outputShape(shape, outmaps)
        except ArrayError as error:
            raise ModuleError(f"{self}: {error}") from None

    def gradShapeFrom(self, shape: Shape) -> Shape:
        return (shape[0], self._filters()[1] * self.groups, *self._convolution().window.inputSize(*shape[2:]))

    def optimizeForShape(self, shape: Shape, memlimit: int | None = None) -> None:
        outmaps = self.dataShapeFrom(shape)[1]
        if self.calctype != np.float64:
            self.fwdAlgo, backward = fastestAlgorithms(tuple(shape), outmaps, self._convolution(), memlimit)
            self.bwdDataAlgo = self.bwdFilterAlgo = backward

    def _filters(self) -> Shape:
        return self._filterShape if self.W is None else tuple(self.W.shape)

    def _convolution(self, relu: bool = False, pool: bool = False) -> Convolution:
        size = self._filters()[-2], self._filters()[-1]
        return Convolution(windowOf(size, self.stride, self.pad, self.dilation), self.groups, relu, pool)
