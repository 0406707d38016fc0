from typing import Any

from puzzle.core.array import GPUArray, Shape
from puzzle.core.notices import warnOnce
from puzzle.modules.pointwise import SameShapeModule
from puzzle.ops.activation import Softmax
from puzzle.plan.trace import Array


class SoftMax(SameShapeModule):
    """y = exp(x) / the sum of exp(x) over axis 1, separately at each position of the later axes.

    `CrossEntropy` applies it itself, so a net that trains with that cost ends without one.
    """

    gradUsesOutData = True
    _readsOutput = True
    _rereadsInput = False

    def forward(self, x: Array) -> Array:
        if x.shape[1] == 1:
            warnOnce(self, "one class", "over one class it gives only ones; for two classes, give it two, or use BCE")
        return Softmax()(x)

    def _checkShape(self, shape: Shape) -> None:
        self._expect(len(shape) > 1, "(N, C, ...)", shape)

    def _checkGradient(self, grad: Any) -> Any:
        """PuzzleLib's programs may give it a gradient with more axes of one at the end."""
        shape = self._outShapes
        if isinstance(grad, GPUArray) and shape and grad.shape == shape + (1,) * (grad.ndim - len(shape)):
            grad = grad.reshape(shape) if grad.shape != shape else grad
        return super()._checkGradient(grad)
