from puzzle.arguments import wholeNumber
from puzzle.device.array import GPUArray, Shape
from puzzle.errors import ModuleError
from puzzle.kernels.matrix import matmul, sumColumns
from puzzle.modules.init_schemes import Scheme, createTensorWithScheme
from puzzle.modules.weighted import WeightedModule


class Linear(WeightedModule):
    """A fully connected layer: y = x W + b.

    Shapes: data (N, insize) -> (N, outsize). W is (insize, outsize), or its transpose with `transpose`;
    b is (outsize,) and starts at zero. With `empty`, the variables are left for `setVar` to supply.
    """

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
        self.registerBlueprint(locals())
        self.transpose = transpose
        self._sizes = wholeNumber(self, "insize", insize), wholeNumber(self, "outsize", outsize)
        if not empty:
            shape = self._sizes[::-1] if transpose else self._sizes
            self._createVariables(createTensorWithScheme(initscheme, shape, wscale, self._sizes), self._sizes[1:])

    def updateData(self, data: GPUArray) -> None:
        self.data = matmul(data, self.W, transposeB=self.transpose, bias=self.b)

    def updateGrad(self, grad: GPUArray) -> None:
        self.grad = matmul(grad, self.W, transposeB=not self.transpose)

    def accGradParams(self, grad: GPUArray, scale: float = 1.0, momentum: float = 0.0) -> None:
        if (dw := self._gradientOf("W")) is not None:
            left, right = (grad, self.inData) if self.transpose else (self.inData, grad)
            matmul(left, right, dw, transposeA=True, alpha=scale, beta=momentum)
        if (db := self._gradientOf("b")) is not None:
            sumColumns(grad, db, alpha=scale, beta=momentum)

    def checkDataShape(self, shape: Shape) -> None:
        self._requireVariables()
        self.dataShapeFrom(shape)

    def dataShapeFrom(self, shape: Shape) -> Shape:
        if tuple(shape[1:]) != self._currentSizes()[:1]:
            hint = "; put a Flatten before it" if len(shape) > 2 else ""
            raise ModuleError(f"{self}: expected data of shape (N, {self._currentSizes()[0]}), got {shape}{hint}")
        return shape[0], self._currentSizes()[1]

    def gradShapeFrom(self, shape: Shape) -> Shape:
        return shape[0], self._currentSizes()[0]

    def _currentSizes(self) -> Shape:
        """(insize, outsize), which `setVar` may have changed."""
        return self._sizes if self.W is None else tuple(self.W.shape[:: -1 if self.transpose else 1])
