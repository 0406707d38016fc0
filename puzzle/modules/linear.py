import math

from puzzle.arguments import wholeNumber
from puzzle.device.array import GPUArray, Shape
from puzzle.errors import ModuleError
from puzzle.kernels.layout import contiguous
from puzzle.kernels.matrix import matmul, sumColumns
from puzzle.modules.init_schemes import Scheme, createTensorWithScheme
from puzzle.modules.weighted import WeightedModule


class Linear(WeightedModule):
    """A fully connected layer on the last axis: y = x W + b.

    Shapes: data (..., insize) -> (..., outsize). W is (insize, outsize), or its transpose with `transpose`;
    b is (outsize,) and starts at zero. With `empty`, the variables are left for `setVar` to supply.
    """

    _sizeOptions = ("transpose",)

    def __init__(
        self,
        insize: int,
        outsize: int,
        wscale: float = 1.0,
        useBias: bool = True,
        initscheme: Scheme = None,
        name: str | None = None,
        empty: bool = False,
        transpose: bool = False,
    ) -> None:
        super().__init__(name, useBias)
        self.transpose = transpose
        self._sizes = wholeNumber(self, "insize", insize), wholeNumber(self, "outsize", outsize)
        if not empty:
            shape = self._sizes[::-1] if transpose else self._sizes
            self._createVariables(createTensorWithScheme(initscheme, shape, wscale, self._sizes), self._sizes[1:])

    def updateData(self, data: GPUArray) -> None:
        self.data = self._project(data)

    def updateGrad(self, grad: GPUArray) -> None:
        self.grad = likeRows(matmul(asMatrix(grad), self.W, transposeB=not self.transpose), grad)

    def accGradParams(self, grad: GPUArray, scale: float = 1.0, momentum: float = 0.0) -> None:
        grad = asMatrix(grad)
        if (dw := self._gradientOf("W")) is not None:
            left, right = (grad, asMatrix(self.inData)) if self.transpose else (asMatrix(self.inData), grad)
            matmul(left, right, dw, transposeA=True, alpha=scale, beta=momentum)
        if (db := self._gradientOf("b")) is not None:
            sumColumns(grad, db, alpha=scale, beta=momentum)

    def dataShapeFrom(self, shape: Shape) -> Shape:
        insize, outsize = self._currentSizes()
        if not shape or shape[-1] != insize:
            wanted, hint = ("N, ...", "; put a Flatten before it") if len(shape) > 2 else ("N", "")
            raise ModuleError(f"{self}: expected data of shape ({wanted}, {insize}), got {shape}{hint}")
        return (*shape[:-1], outsize)

    def gradShapeFrom(self, shape: Shape) -> Shape:
        return (*shape[:-1], self._currentSizes()[0])

    def _multiplyAdds(self, shape: Shape) -> tuple[int, int, int]:
        return math.prod(self.dataShapeFrom(shape)) * shape[-1], 0, 0

    def _project(self, data: GPUArray, relu: bool = False) -> GPUArray:
        return likeRows(matmul(asMatrix(data), self.W, transposeB=self.transpose, bias=self.b, relu=relu), data)

    def _currentSizes(self) -> Shape:
        """(insize, outsize), which `setVar` may have changed."""
        if self.W is None:
            return self._sizes
        self._expectVariable("W", self.W.ndim == 2, "(outsize, insize)" if self.transpose else "(insize, outsize)")
        return tuple(self.W.shape[:: -1 if self.transpose else 1])


def asMatrix(array: GPUArray) -> GPUArray:
    """One row for each vector along the last axis."""
    return array if array.ndim == 2 else contiguous(array).reshape(-1, array.shape[-1])


def likeRows(matrix: GPUArray, array: GPUArray) -> GPUArray:
    """The reverse of `asMatrix(array)`, for rows of any length."""
    return matrix if array.ndim == 2 else matrix.reshape(*array.shape[:-1], matrix.shape[1])
