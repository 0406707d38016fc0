from collections.abc import Callable, Iterable
from typing import Any, Self

import numpy as np

from puzzle.errors import ModuleError
from puzzle.kernels.layout import contiguous
from puzzle.modules.module import Module
from puzzle.modules.passes import watchers
from puzzle.modules.routing import Router

Pass = Callable[[Any, Any], Any]
ShapeRule = Callable[[Any], Any]


class Glue(Router):
    """Runs your own functions: `fwdGlue(data, modules)` gives the output, and `bwdGlue(grad, modules)` the gradient.

    `modules` is a dict for them to look at, and its modules are not children. The two shape functions take
    a shape. `puzzle.load` can rebuild it if each function was given a name by `puzzle.register`.
    """

    movesData = False
    _runsUsersCode = True

    def __init__(
        self,
        modules: dict[Any, Any] | None = None,
        fwdGlue: Pass | None = None,
        bwdGlue: Pass | None = None,
        fwdShapeGlue: ShapeRule | None = None,
        bwdShapeGlue: ShapeRule | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        if modules is not None and not isinstance(modules, dict):
            raise ModuleError(f"{self}: modules must be a dict or None, got {type(modules).__name__}")
        self.modules = modules
        self.fwdGlue, self.bwdGlue = fwdGlue, bwdGlue
        self.fwdShapeGlue, self.bwdShapeGlue = fwdShapeGlue, bwdShapeGlue
        watchers[id(self)] = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        watchers[id(self)] = self

    def __copy__(self) -> Self:
        twin = super().__copy__()
        watchers[id(twin)] = twin
        return twin

    def updateData(self, data: Any) -> None:
        self.data = self._function("fwdGlue")(data, self.modules)

    def updateGrad(self, grad: Any) -> None:
        self.grad = self._function("bwdGlue")(grad, self.modules)

    def checkDataShape(self, shape: Any) -> None:
        """The functions decide what they take."""

    def dataShapeFrom(self, shape: Any) -> Any:
        return self._function("fwdShapeGlue")(shape)

    def gradShapeFrom(self, shape: Any) -> Any:
        return self._function("bwdShapeGlue")(shape)

    def _function(self, name: str) -> Any:
        if not callable(function := getattr(self, name)):
            raise ModuleError(f"{self}: it needs a function as {name}, got {function!r}")
        return function

    def _checkType(self, what: str, dtype: Any) -> None:
        if not isinstance(dtype, np.dtype) or dtype.kind == "f":
            Module._checkType(self, what, dtype)

    def _onDevice(self, array: Any) -> Any:
        """The functions are the user's, and get what a user's module would."""
        return contiguous(super()._onDevice(array))

    def _modulesRead(self) -> Iterable[Module]:
        return [module for module in (vars(self).get("modules") or {}).values() if isinstance(module, Module)]

    def _learnsInUpdateGrad(self) -> bool:
        """It may run the backward passes of the modules that it holds."""
        return self.bwdGlue is not None and any(module.getVarTable() for module in self._modulesRead())
