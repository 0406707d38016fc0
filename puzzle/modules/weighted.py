"""What layers with a weight `W` and an optional bias `b` share."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from puzzle.checkpoint.limits import reserveWeights
from puzzle.core.array import Shape
from puzzle.errors import ModuleError
from puzzle.gpuarray import zeros
from puzzle.modules.layer import Layer
from puzzle.variable import Variable

SWITCHES = {"useW": "W", "useBias": "b"}


class WeightedModule(Layer):
    _optionalVariables = ("W", "b")
    _switchedOff: Mapping[str, Variable] = {}

    def __init__(self, name: str | None, useBias: bool, useW: bool = True) -> None:
        super().__init__(name)
        self.useW, self.useBias = useW, useBias
        self.W: Any = None
        self.b: Any = None

    def setVar(self, name: str, var: Variable) -> None:
        super().setVar(name, var)
        if name == "b" and not self.useBias and self._isOption("useBias"):
            self.useBias = True

    def checkDataShape(self, shape: Shape) -> None:
        self._requireVariables()
        self.dataShapeFrom(shape)

    def _changeAttribute(self, name: str, value: Any) -> None:
        super()._changeAttribute(name, value)
        if name in SWITCHES and self._isOption(name):
            self._switchVariable(SWITCHES[name], bool(value))

    def _switchVariable(self, name: str, isOn: bool) -> None:
        """A variable that is switched off is neither trained nor saved, but comes back as it was."""
        if not isOn and name in self.vars:
            self._switchedOff = {**self._switchedOff, name: self.vars.pop(name)}
            vars(self)[name] = None
        elif isOn and name not in self.vars and name in self._switchedOff:
            self.setVar(name, self._switchedOff[name])

    def _removeVar(self, name: str) -> None:
        if name == "b" and self._isOption("useBias"):
            self.useBias = False
        else:
            super()._removeVar(name)

    def _createVariables(self, weights: np.ndarray | None, biasShape: Shape) -> None:
        if weights is not None:
            self.setVar("W", Variable(weights))
        if self.useBias:
            reserveWeights(biasShape)
            self.setVar("b", Variable(zeros(biasShape)))

    def _requireVariables(self) -> None:
        if (self.useW and self.W is None) or (self.useBias and self.b is None):
            missing = "W" if self.useW and self.W is None else "b"
            built = "with empty=True" if self.W is None else "without a bias"
            raise ModuleError(f"{self}: it was built {built}, and needs setVar({missing!r}, ...) before use")
        self._checkVariableTypes()
