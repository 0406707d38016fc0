import math
from typing import Any

from puzzle.arguments import realNumber
from puzzle.device.array import Shape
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
        self._stateShapes: dict[str, Shape | None] = {}
        self.t = 0
        self.learnRate = 0.0
        self._attrNames = ["t", "learnRate"]

    def __str__(self) -> str:
        return f"Optimizer {type(self).__name__}"

    def setupOn(self, mod: Module) -> None:
        """Start afresh on a module's variables. A tied variable gets one state, under its first path.

        The optimizer follows later edits of the module: layers that are added, replaced or tied.
        """
        if not isinstance(mod, Module):
            raise OptimizerError(f"{self}: setupOn expected a module, got {type(mod).__name__}")
        mod.getVarTable()  # A faulty net is refused before anything changes.
        self.module, self.t = mod, 0
        self.states, self._stateShapes = {}, {}
        self._matchStates()

    def zeroGradParams(self) -> None:
        self._net().zeroGradParams()

    def update(self) -> None:
        """Take one step. Gradients are left as they are."""
        variables = self._matchStates()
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

    def _net(self) -> Module:
        if self.module is None:
            raise OptimizerError(f"{self}: call setupOn(net) first")
        return self.module

    def _matchStates(self) -> list[tuple[Variable, State]]:
        """Pair each variable with its state. The net may have been edited: what is new in it starts afresh."""
        variables = {paths[0]: var for var, paths in self._net().getVarTable().items()}
        shapes = {path: None if var.grad is None else var.data.shape for path, var in variables.items()}
        if shapes != self._stateShapes:
            kept = {path: self.states[path] for path, _ in shapes.items() & self._stateShapes.items()}
            self.states = {
                path: kept[path] if path in kept else {} if var.grad is None else self.setupState(var)
                for path, var in variables.items()
            }
            self._stateShapes = shapes
        return [(var, self.states[path]) for path, var in variables.items()]
