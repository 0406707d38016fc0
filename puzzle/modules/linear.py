import math

from puzzle.core.arguments import wholeNumber
from puzzle.core.array import Shape
from puzzle.errors import ModuleError
from puzzle.modules.init_schemes import Scheme, createTensorWithScheme
from puzzle.modules.weighted import WeightedModule
from puzzle.ops.dense import Dense
from puzzle.plan.trace import Array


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

    def forward(self, x: Array) -> Array:
        return Dense(bool(self.transpose))(x, self.W, self.b)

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

    def _currentSizes(self) -> Shape:
        """(insize, outsize), which `setVar` may have changed."""
        if self.W is None:
            return self._sizes
        self._expectVariable("W", self.W.ndim == 2, "(outsize, insize)" if self.transpose else "(insize, outsize)")
        return tuple(self.W.shape[:: -1 if self.transpose else 1])
