import math
from collections.abc import Iterator
from typing import Any

from puzzle.arguments import realNumber
from puzzle.errors import OptimizerError
from puzzle.modules.module import Module
from puzzle.variable import Variable

State = dict[str, Any]


class Optimizer:
    """The base of every optimizer. Hyperparameters are attributes, and may be changed between steps.

    A subclass overrides `updateVar` and, if it keeps arrays for each variable, `setupState`.
    """

    learnRate: float

    def __init__(self) -> None:
        self.module: Module | None = None
        self.states: dict[str, State] = {}
        self.t = 0
        self.learnRate = 0.0
        self._attrNames = ["t", "learnRate"]

    def __str__(self) -> str:
        return f"Optimizer {type(self).__name__}"

    def setupOn(self, mod: Module) -> None:
        """Start afresh on a module's variables. A tied variable gets one state, under its first path."""
        if not isinstance(mod, Module):
            raise OptimizerError(f"{self}: setupOn expected a module, got {type(mod).__name__}")
        table = mod.getVarTable()
        self.states = {paths[0]: {} if var.grad is None else self.setupState(var) for var, paths in table.items()}
        self.module, self.t = mod, 0

    def zeroGradParams(self) -> None:
        for var, _ in self._variables():
            if var.grad is not None:
                var.grad.fill(0)

    def update(self) -> None:
        """Take one step. Gradients are left as they are."""
        variables = list(self._variables())
        self.t += 1
        for var, state in variables:
            if var.hasUpdater:
                var.update(self.learnRate)
            elif var.grad is not None and var.learnRate > 0:
                self.updateVar(var, state)

    def setupState(self, var: Variable) -> State:
        return {}

    def updateVar(self, var: Variable, state: State, stream: None = None) -> None:
        raise NotImplementedError(f"{self} does not define updateVar")

    def setAttr(self, name: str, value: Any) -> None:
        """Set a hyperparameter, and list it in `getAttrDict`."""
        setattr(self, name, value)
        if name not in self._attrNames:
            self._attrNames.append(name)

    def getAttrDict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._attrNames}

    def _setRate(self, name: str, value: float, below: float = math.inf) -> None:
        self.setAttr(name, realNumber(self, name, value, below, OptimizerError))

    def _variables(self) -> Iterator[tuple[Variable, State]]:
        """Looked up anew each time, so that a variable may be replaced between steps."""
        if self.module is None:
            raise OptimizerError(f"{self}: call setupOn(net) first")
        for path, state in self.states.items():
            yield self.module.getVar(path), state
