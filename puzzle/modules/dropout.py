from typing import Any

import numpy as np

from puzzle.core.arguments import realNumber
from puzzle.core.array import GPUArray, Shape
from puzzle.gpuarray import empty
from puzzle.kernels.random import RandomGenerator, globalRng
from puzzle.modules.pointwise import PointwiseModule
from puzzle.modules.transient import Transient
from puzzle.ops.noise import DrawMask, Drop, maskSpec, partitionFor
from puzzle.ops.op import Spec
from puzzle.ops.pointwise import spanOf
from puzzle.plan.trace import Array


class Dropout(PointwiseModule):
    """In train mode y = x * (rands < partition) / (1 - p), which zeroes a share p of x. In eval mode y = x.

    `rands` is flat, in the logical order of x: uint32, or uint16 for float16. `slicing` confines the
    dropout to a slice of the flattened array.
    """

    rands: Any = Transient()
    _dropsMaps = False
    _dependsOnMode = True

    def __init__(
        self,
        p: float = 0.5,
        rng: RandomGenerator | None = globalRng,
        slicing: slice | None = None,
        inplace: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        self.registerBlueprint(locals(), exclude=["rng"])
        self.p = realNumber(self, "p", p, below=1)
        self.rng = rng or globalRng
        self.slicing = self._checkSlice("slicing", slicing)
        self._setInplace(inplace)

    @property
    def partition(self) -> int:
        return int(partitionFor(self.p, maskSpec(Spec((), np.dtype(self.calctype)), False).dtype))

    def forward(self, x: Array) -> Array:
        if not self.train:
            return x
        rands: Array | GPUArray
        if type(self.rng) is RandomGenerator:
            rands = DrawMask(self.rng._key, self._dropsMaps)(x, self.rng._nextDraw())
        else:  # The user's own.
            self.rng.fillInteger(rands := empty(*maskSpec(x.spec, self._dropsMaps)))
        return Drop(self.p, self.slicing and spanOf(self.slicing), None if self._builtIn else self.partition)(x, rands)


class Dropout2D(Dropout):
    """`Dropout` of whole maps of (N, C, H, W): `rands` has N * C values."""

    _dropsMaps = True

    def _checkShape(self, shape: Shape) -> None:
        self._expectMaps(shape, 2)


class RandomDrop:
    """Only a name, which an RNN that version 0.1.0 pickled after a pass needs in order to load."""
