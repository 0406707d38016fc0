"""What layers with a weight `W` and an optional bias `b` share."""

from typing import Any

import numpy as np

from puzzle.checkpoint.limits import reserveWeights
from puzzle.device.array import Shape
from puzzle.errors import ModuleError
from puzzle.gpuarray import zeros
from puzzle.modules.layer import Layer
from puzzle.variable import Variable


class WeightedModule(Layer):
    _unreadByBackward = ("data",)

    def __init__(self, name: str | None, useBias: bool, useW: bool = True) -> None:
        super().__init__(name)
        self.useW, self.useBias = useW, useBias
        self.W: Any = None
        self.b: Any = None

    def checkDataShape(self, shape: Shape) -> None:
        self._requireVariables()
        self.dataShapeFrom(shape)

    def _createVariables(self, weights: np.ndarray | None, biasShape: Shape) -> None:
        if weights is not None:
            self.setVar("W", Variable(weights))
        if self.useBias:
            reserveWeights(biasShape)
            self.setVar("b", Variable(zeros(biasShape)))

    def _requireVariables(self) -> None:
        if (self.useW and self.W is None) or (self.useBias and self.b is None):
            missing = "W" if self.useW and self.W is None else "b"
            raise ModuleError(f"{self}: it was built with empty=True, and needs setVar({missing!r}, ...) before use")
        self._checkVariableTypes()
