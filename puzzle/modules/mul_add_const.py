from puzzle.arguments import anyNumber
from puzzle.device.array import GPUArray
from puzzle.kernels.vector import affine, multiply
from puzzle.modules.pointwise import PointwiseModule


class MulAddConst(PointwiseModule):
    """y = a * x + b, for two fixed numbers."""

    _unreadByBackward = ("inData", "data")

    def __init__(self, a: float = 1.0, b: float = 0.0, inplace: bool = False, name: str | None = None) -> None:
        super().__init__(name)
        self.a, self.b = anyNumber(self, "a", a), anyNumber(self, "b", b)
        self._setInplace(inplace)

    def updateData(self, data: GPUArray) -> None:
        self.data = self._apply(affine, None, data, self.a, self.b)

    def updateGrad(self, grad: GPUArray) -> None:
        self.grad = self._apply(multiply, None, grad, self.a)
