"""Fully connected layers."""

import functools
import math
from enum import StrEnum

from puzzle.core.arguments import oneOf, wholeNumber
from puzzle.core.array import Shape
from puzzle.errors import ModuleError
from puzzle.kernels.matrix import isThin
from puzzle.kernels.weight_cache import WeightCache
from puzzle.modules.init_schemes import Scheme, createTensorWithScheme
from puzzle.modules.weighted import WeightedModule
from puzzle.ops.dense import Dense, GroupDense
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
        op, w = Dense(bool(self.transpose)), self.W
        if self.train or not isThin(math.prod(x.shape[:-1]), math.prod(w.shape)) or x.trace.servesAnySize:
            return op(x, w, self.b)
        return op(x, w, self.b, self._narrowCopy)

    @functools.cached_property
    def _narrowCopy(self) -> WeightCache:
        return WeightCache()

    def trainMode(self) -> None:
        vars(self).pop("_narrowCopy", None)
        super().trainMode()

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


class GroupMode(StrEnum):
    """Whether `GroupLinear` has an input, or weights, for each group or one for all."""

    full = "full"
    one = "one"


class GroupLinear(WeightedModule):
    """A fully connected layer for each group: y[n, g] = x[n, g] W[g] + b[g].

    Shapes: data (N, groups, insize) -> (N, groups, outsize), with the first two axes swapped if `batchDim`
    is 1. W is (groups, insize, outsize), or (groups, outsize, insize) with `transpW`; b is (groups, outsize).
    With `wmode="one"` they have one group, which serves any number. With `inmode="one"` the data has one
    group, which all share. Without `useW`, y = x + b.
    """

    def __init__(
        self,
        groups: int | None,
        insize: int,
        outsize: int | None,
        wscale: float = 1.0,
        useW: bool = True,
        useBias: bool = True,
        initscheme: Scheme = None,
        inmode: GroupMode | str = "full",
        wmode: GroupMode | str = "full",
        batchDim: int = 0,
        name: str | None = None,
        empty: bool = False,
        transpW: bool = False,
    ) -> None:
        super().__init__(name, useBias, useW)
        if not (useW or useBias):
            raise ModuleError(f"{self}: it needs useW or useBias")
        if batchDim not in (0, 1):
            raise ModuleError(f"{self}: batchDim must be 0 or 1, got {batchDim!r}")
        self.groups = 1 if groups is None else wholeNumber(self, "groups", groups)
        self.inmode, self.wmode = oneOf(self, "inmode", inmode, GroupMode), oneOf(self, "wmode", wmode, GroupMode)
        self.batchDim, self.transpW = batchDim, transpW

        insize = wholeNumber(self, "insize", insize)
        self._sizes = insize, wholeNumber(self, "outsize", outsize) if useW else insize
        if not empty:
            own = 1 if self.wmode == GroupMode.one else self.groups
            shape = (own, *self._sizes[:: -1 if transpW else 1])
            weights = createTensorWithScheme(initscheme, shape, wscale, self._sizes) if useW else None
            self._createVariables(weights, (own, self._sizes[1]))

    @property
    def _sampleAxis(self) -> int:  # type: ignore[override]
        return self.batchDim

    def forward(self, x: Array) -> Array:
        op = GroupDense(self._groupsFor(x.shape), bool(self.batchDim), bool(self.transpW))
        return op(x, self.W if self.useW else None, self.b if self.useBias else None)

    def dataShapeFrom(self, shape: Shape) -> Shape:
        insize, outsize = self._currentSizes()
        groups = None if self.wmode == GroupMode.one else self._ownGroups()  # Shared weights serve any number.
        groups = 1 if self.inmode == GroupMode.one else groups
        fits = len(shape) == 3 and shape[2] == insize and groups in (None, shape[1 - self.batchDim])
        self._expect(fits, "({}, {}, {})".format(*self._ordered("N", groups or "G"), insize), shape)
        return (*self._ordered(shape[self.batchDim], self._groupsFor(shape)), outsize)

    def gradShapeFrom(self, shape: Shape) -> Shape:
        groups = 1 if self.inmode == GroupMode.one else shape[1 - self.batchDim]
        return (*self._ordered(shape[self.batchDim], groups), self._currentSizes()[0])

    def _multiplyAdds(self, shape: Shape) -> tuple[int, int, int]:
        return math.prod(self.dataShapeFrom(shape)) * shape[-1] if self.useW else 0, 0, 0

    def _requireVariables(self) -> None:
        super()._requireVariables()
        shared, held = self.wmode == GroupMode.one, self.W if self.useW else self.b
        own = (1,) if shared or not held.ndim else held.shape[:1]
        if self.useBias:
            wanted = (*own, self._currentSizes()[1])
            self._expectVariable("b", self.b.shape == wanted, wanted)
        if self.useW:
            self._expectVariable("W", self.W.shape[:1] == own, (*own, *self.W.shape[-2:]))

    def _groupsFor(self, shape: Shape) -> int:
        return self._ownGroups() if self.inmode == GroupMode.one else shape[1 - self.batchDim]

    def _ownGroups(self) -> int:
        held = self.W if self.useW else self.b
        return self.groups if held is None or self.wmode == GroupMode.one else len(held)

    def _currentSizes(self) -> Shape:
        if self.W is None:
            return self._sizes
        self._expectVariable("W", self.W.ndim == 3, "(groups, rows, columns)")
        return tuple(self.W.shape[1:][:: -1 if self.transpW else 1])

    def _ordered(self, batch: object, groups: object) -> tuple:
        return (groups, batch) if self.batchDim else (batch, groups)
