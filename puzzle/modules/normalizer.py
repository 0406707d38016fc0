"""What layers that standardise, and then apply a `scale` and a `bias`, share."""

from typing import Any, ClassVar

import numpy as np

from puzzle.core.arguments import realNumber
from puzzle.core.array import GPUArray, Shape
from puzzle.errors import ModuleError
from puzzle.gpuarray import zeros
from puzzle.kernels.norm import statisticsType
from puzzle.modules.layer import LearningSwitch
from puzzle.modules.pointwise import SameShapeModule
from puzzle.modules.transient import Transient
from puzzle.variable import Variable


class Normalizer(SameShapeModule):
    savemean: Any = Transient()
    saveinvvar: Any = Transient()
    scalegrad: Any = Transient()
    biasgrad: Any = Transient()
    affine: Any = LearningSwitch()

    _freshGradients: ClassVar = {"scale": "scalegrad", "bias": "biasgrad"}

    def __init__(self, name: str | None, epsilon: float, affine: bool) -> None:
        super().__init__(name)
        self.epsilon = realNumber(self, "epsilon", epsilon)
        self.affine = affine
        self.scale: Any = None
        self.bias: Any = None

    def setVar(self, name: str, var: Variable) -> None:
        if isinstance(var, Variable) and name in self.vars and var.data.size != (held := self.vars[name].data).size:
            raise ModuleError(f"{self}: expected {name} of shape {held.shape}, got {var.data.shape}")
        super().setVar(name, var)

    def _changeAttribute(self, name: str, value: Any) -> None:
        if name in ("scale", "bias") and isinstance(value, Variable | GPUArray):  # It was built empty.
            self.setVar(name, value if isinstance(value, Variable) else Variable(value))
        else:
            super()._changeAttribute(name, value)

    @property
    def _trainsVariables(self) -> bool:  # type: ignore[override]
        return bool(self.affine)

    def checkDataShape(self, shape: Shape) -> None:
        if self.scale is None or self.bias is None:
            raise ModuleError(f"{self}: it was built with empty=True, and needs setVar for 'scale' and 'bias'")
        self._checkShape(shape)

    def _createVariables(self, scale: np.ndarray) -> None:
        self.setVar("scale", Variable(scale.astype(np.float32)))
        self.setVar("bias", Variable(zeros(scale.shape)))
        for var in self.vars.values():
            var.learnRate = float(self.affine)

    def _stateType(self) -> np.dtype:
        return statisticsType(np.dtype(self.calctype))
