"""What Linear and the convolutions share: a weight `W` and an optional bias `b`."""

from typing import Any

import numpy as np

from puzzle.device.array import GPUArray, Shape
from puzzle.errors import ModuleError
from puzzle.gpuarray import zeros
from puzzle.modules.module import Module
from puzzle.variable import Variable


class WeightedModule(Module):
    _unreadByBackward = ("data",)

    def __init__(self, name: str | None, useBias: bool) -> None:
        super().__init__(name)
        self.useBias = useBias
        self.W: Any = None
        self.b: Any = None

    def _createVariables(self, weights: np.ndarray, biasShape: Shape) -> None:
        self.setVar("W", Variable(weights))
        if self.useBias:
            self.setVar("b", Variable(zeros(biasShape)))

    def _requireVariables(self) -> None:
        if self.W is None or (self.useBias and self.b is None):
            missing = "W" if self.W is None else "b"
            raise ModuleError(f"{self}: it was built with empty=True, and needs setVar({missing!r}, ...) before use")
        for name, var in self.vars.items():
            if var.data.dtype != self.calctype:
                raise ModuleError(
                    f"{self}: it computes in {np.dtype(self.calctype)}, but its variable {name} is {var.data.dtype}; "
                    "call calcMode on every module that shares the variable"
                )

    def _gradientOf(self, name: str) -> GPUArray | None:
        return self.vars[name].grad if name in self.vars else None
