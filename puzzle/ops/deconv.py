"""The transpose of a convolution."""

from puzzle.core.array import GPUArray, Shape
from puzzle.errors import ArrayError
from puzzle.kernels.conv import ConvAlgo
from puzzle.kernels.conv_nd import (
    ConvolutionND,
    addBias,
    biasGradient,
    convFilterGradient,
    convForward,
    convInputGradient,
)
from puzzle.kernels.rearrange import Margins, padConstant, unpad
from puzzle.ops.op import Op, Spec, Target


class Deconv(Op):
    """The transpose of the convolution with w, plus a bias. `postpad` extends the far end of each axis of the maps."""

    geometry: ConvolutionND
    postpad: Shape
    algorithms: tuple[ConvAlgo | None, ConvAlgo | None, ConvAlgo | None]  # Forward, of x, and of w.

    blendsInto = (1, 2)

    @property
    def margins(self) -> Margins:
        """A postpad of a whole stride or more makes room for windows that the input has no values for."""
        strides = self.geometry.window.stride[-len(self.postpad) :]
        return [(0, extra // stride) for extra, stride in zip(self.postpad, strides, strict=True)]

    def infer(self, x: Spec | GPUArray, w: Spec | GPUArray, b: Spec | None = None) -> Spec:
        sizes = self.geometry.window.inputSize(x.shape[2:])
        sizes = tuple(size + extra for size, extra in zip(sizes, self.postpad, strict=True))
        if min(*sizes, *x.shape[2:]) < 1:
            raise ArrayError(f"data of shape {x.shape} is too small, as its output's maps would be {sizes}")
        return Spec((x.shape[0], w.shape[1] * self.geometry.groups, *sizes), x.dtype)

    def forward(self, x: GPUArray, w: GPUArray, b: GPUArray | None) -> tuple[GPUArray, tuple[GPUArray, GPUArray]]:
        y = convInputGradient(self._extended(x), w, self.infer(x, w).shape, self.geometry, self.algorithms[0])
        if b is not None:
            addBias(y, b)
        return y, (x, w)

    def backward(
        self, saved: tuple[GPUArray, GPUArray], dy: GPUArray, dx: Target | None, dw: Target | None, db: Target | None
    ) -> None:
        (x, w), (_, ofInput, ofFilters) = saved, self.algorithms
        if dx is not None:
            gradient = convForward(dy, w, None, self.geometry, ofInput)
            dx.put(gradient if gradient.shape == x.shape else unpad(gradient, self.margins))
        if dw is not None:
            convFilterGradient(
                dy, w, self._extended(x), self.geometry, ofFilters, dw.array, None, dw.scale, dw.momentum
            )
        if db is not None:
            biasGradient(dy, db.array, db.scale, db.momentum)

    def _extended(self, x: GPUArray) -> GPUArray:
        return padConstant(x, self.margins) if any(extra for _, extra in self.margins) else x
