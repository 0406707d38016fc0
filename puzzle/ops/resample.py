"""Reading maps on another grid."""

from puzzle.core.array import GPUArray, Shape
from puzzle.kernels import resample
from puzzle.ops.op import Op, Spec, Target, putEach
from puzzle.ops.pointwise import Pair


class Upsample(Op):
    """Enlarges every map by a whole `scale`: by repeating values, or if it `interpolates`, linearly."""

    scale: int
    interpolates: bool

    def infer(self, x: Spec) -> Spec:
        return Spec((*x.shape[:2], *(size * self.scale for size in x.shape[2:])), x.dtype)

    def forward(self, x: GPUArray) -> tuple[GPUArray, None]:
        return (resample.upsampleLinear if self.interpolates else resample.upsampleNearest)(x, self.scale), None

    def backward(self, saved: None, dy: GPUArray, dx: Target) -> None:
        reverse = resample.upsampleLinearBackward if self.interpolates else resample.upsampleNearestBackward
        dx.put(reverse(dy, self.scale))


class Warp(Op):
    """Samples images at theta times (u, v, 1), over a grid of `size`, or of their own."""

    size: Shape | None

    def infer(self, images: Spec, theta: Spec) -> Spec:
        return Spec((*images.shape[:2], *(self.size or images.shape[2:])), images.dtype)

    def forward(self, images: GPUArray, theta: GPUArray) -> tuple[GPUArray, Pair]:
        return resample.warp(images, theta, self.size or images.shape[2:]), (images, theta)

    def backward(self, saved: Pair, dy: GPUArray, *targets: Target | None) -> None:
        putEach(targets, resample.warpBackward(*saved, dy))
