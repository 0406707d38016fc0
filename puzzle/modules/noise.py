"""Dropout and other noise, which act in train mode alone."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Any, ClassVar

import numpy as np

from puzzle.core.arguments import anyNumber, oneOf, realNumber
from puzzle.core.array import GPUArray, Shape
from puzzle.errors import ModuleError
from puzzle.gpuarray import empty
from puzzle.kernels.random import RandomGenerator, globalRng
from puzzle.modules.construction import ConflictError
from puzzle.modules.layer import SameShapeLayer
from puzzle.modules.transient import Transient
from puzzle.ops.noise import DrawMask, Drop, Inject, maskSpec, partitionFor
from puzzle.ops.op import Spec
from puzzle.ops.pointwise import spanOf
from puzzle.plan.trace import Array


class Dropout(SameShapeLayer):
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


class InjectMode(StrEnum):
    """How `NoiseInjector` combines the noise with its input."""

    add = "add"
    mul = "mul"


class NoiseType(StrEnum):
    """The distribution that `NoiseInjector` draws from."""

    gaussian = "gaussian"
    uniform = "uniform"


class NoiseInjector(SameShapeLayer):
    """In train mode y = x + `rands`, or x * `rands`. In eval mode y = x.

    `params` are (low, high) for uniform noise, and (mean, sigma) for gaussian. `slicing` confines the noise
    to a slice of the flattened array.
    """

    rands: Any = Transient()
    _rereadsInput = False
    _parameterNames: ClassVar = {"type": "noisetype"}
    _dependsOnMode = True

    def __init__(
        self,
        mode: InjectMode | str = "add",
        noisetype: NoiseType | str = "uniform",
        params: Sequence[float] = (0.0, 1.0),
        rng: RandomGenerator | None = globalRng,
        inplace: bool = False,
        slicing: slice | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        self.registerBlueprint(locals(), exclude=["rng"])
        self.mode, self.type = oneOf(self, "mode", mode, InjectMode), oneOf(self, "noisetype", noisetype, NoiseType)
        self.params = tuple(anyNumber(self, "each of params", value) for value in np.ravel(params).tolist())
        isUniform = self.type == NoiseType.uniform
        if len(self.params) != 2 or self.params[1] < (self.params[0] if isUniform else 0):
            error = ConflictError if len(self.params) == 2 else ModuleError
            raise error(f"{self}: params must be {'(low, high)' if isUniform else '(mean, sigma)'}, got {params}")
        self.rng = rng or globalRng
        self.slicing = self._checkSlice("slicing", slicing)
        self._setInplace(inplace)

    def forward(self, x: Array) -> Array:
        if not self.train:
            return x
        rands = empty(x.shape, x.dtype)
        (self.rng.fillUniform if self.type == NoiseType.uniform else self.rng.fillNormal)(rands, *self.params)
        return Inject(self.mode != InjectMode.add, self.slicing and spanOf(self.slicing))(x, x.trace.input(rands))
