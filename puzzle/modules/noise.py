from collections.abc import Sequence
from enum import StrEnum
from typing import Any, ClassVar

import numpy as np

from puzzle.core.arguments import anyNumber, oneOf
from puzzle.errors import ModuleError
from puzzle.gpuarray import empty
from puzzle.kernels.random import RandomGenerator, globalRng
from puzzle.modules.construction import ConflictError
from puzzle.modules.pointwise import PointwiseModule
from puzzle.modules.transient import Transient
from puzzle.ops.noise import Inject
from puzzle.ops.pointwise import spanOf
from puzzle.plan.trace import Array


class InjectMode(StrEnum):
    """How `NoiseInjector` combines the noise with its input."""

    add = "add"
    mul = "mul"


class NoiseType(StrEnum):
    """The distribution that `NoiseInjector` draws from."""

    gaussian = "gaussian"
    uniform = "uniform"


class NoiseInjector(PointwiseModule):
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
