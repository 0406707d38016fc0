"""Normalising each element by its neighbours."""

from typing import NamedTuple

from puzzle.core.array import GPUArray
from puzzle.kernels import local_norm
from puzzle.kernels.local_norm import Neighbourhood, Response
from puzzle.ops.op import Op, Target


class ResponseNorm(Op):
    rule: Response

    def forward(self, x: GPUArray) -> tuple[GPUArray, GPUArray]:
        return local_norm.responseNorm(x, self.rule), x

    def backward(self, x: GPUArray, dy: GPUArray, dx: Target) -> None:
        dx.put(local_norm.responseNormBackward(x, dy, self.rule))


class MeansSaved(NamedTuple):
    x: GPUArray | None
    means: GPUArray | None  # Only to be shown.


class ContrastNorm(Op):
    """As `ResponseNorm`, with the squares taken about each window's mean."""

    rule: Response
    includePad: bool

    def forward(self, x: GPUArray) -> tuple[GPUArray, MeansSaved]:
        y, means = local_norm.contrastNorm(x, self.rule, self.includePad)
        return y, MeansSaved(x, means)

    def backward(self, saved: MeansSaved, dy: GPUArray, dx: Target) -> None:
        dx.put(local_norm.contrastNormBackward(saved.x, dy, self.rule, self.includePad))


class SubtractMeans(Op):
    window: Neighbourhood
    includePad: bool
    keepsMeans: bool

    def forward(self, x: GPUArray) -> tuple[GPUArray, MeansSaved]:
        y, means = local_norm.subtractMeans(x, self.window, self.includePad)
        return y, MeansSaved(None, means if self.keepsMeans else None)

    def backward(self, saved: MeansSaved, dy: GPUArray, dx: Target) -> None:
        dx.put(local_norm.subtractMeansBackward(dy, self.window, self.includePad))
