from puzzle.device.array import GPUArray, Shape
from puzzle.errors import ModuleError
from puzzle.kernels.softmax import softmax, softmaxBackward
from puzzle.modules.pointwise import SameShapeModule


class SoftMax(SameShapeModule):
    """y = exp(x) / the sum of exp(x) over axis 1, separately at each position of the later axes.

    `CrossEntropy` applies it itself, so a net that trains with that cost ends without one.
    """

    gradUsesOutData = True
    _readsOutput = True
    _unreadByBackward = ("inData",)

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)
        self.registerBlueprint(locals())

    def updateData(self, data: GPUArray) -> None:
        self.data = softmax(data)

    def updateGrad(self, grad: GPUArray) -> None:
        self.grad = softmaxBackward(self.data, grad)

    def checkDataShape(self, shape: Shape) -> None:
        if len(shape) < 2:
            raise ModuleError(f"{self}: expected data of shape (N, C, ...), got {shape}")
