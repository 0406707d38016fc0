import numpy as np

from puzzle.checkpoint.limits import reserveWeights
from puzzle.core.arguments import wholeNumber
from puzzle.core.array import GPUArray, Shape
from puzzle.errors import ModuleError
from puzzle.modules.passes import PlainPass
from puzzle.modules.pointwise import SameShapeModule
from puzzle.ops.activation import SlopeBelowZero
from puzzle.plan.trace import Array
from puzzle.variable import Variable


class PRelu(SameShapeModule):
    """y = x where x > 0, and elsewhere x times a learned slope for each map of (N, maps, ...).

    `slopes` is (maps,), or (1,) with `sharedMaps`, and starts at 0.25. With `inplace` there is no backward.
    """

    slopes: GPUArray

    def __init__(self, maps: int, inplace: bool = False, sharedMaps: bool = False, name: str | None = None) -> None:
        super().__init__(name)
        self.maps, self.sharedMaps = wholeNumber(self, "maps", maps), sharedMaps
        reserveWeights(shape := (1 if sharedMaps else self.maps,))
        self.setVar("slopes", Variable(np.full(shape, 0.25, np.float32)))
        self._setInplace(inplace)

    def forward(self, x: Array) -> Array:
        return SlopeBelowZero()(x, self.slopes)

    def checkDataShape(self, shape: Shape) -> None:
        self._checkVariableTypes()
        wanted = (1 if self.sharedMaps else self.slopes.size,)
        self._expectVariable("slopes", self.slopes.shape == wanted, wanted)
        self._checkShape(shape)

    def _checkShape(self, shape: Shape) -> None:
        fits = len(shape) > 1 and (self.sharedMaps or shape[1] == self.slopes.size)
        self._expect(fits, f"(N, {'C' if self.sharedMaps else self.slopes.size}, ...)", shape)

    def _lastPass(self) -> PlainPass:
        if self.inplace:
            raise ModuleError(f"{self}: with inplace=True it has overwritten the input that backward needs")
        return super()._lastPass()
