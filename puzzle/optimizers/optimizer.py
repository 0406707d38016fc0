import math
from collections.abc import Callable
from typing import Any, ClassVar

from puzzle.checkpoint import hdf as files
from puzzle.core.access import misplaced
from puzzle.core.arguments import realNumber
from puzzle.core.configurable import Configurable
from puzzle.core.devices import currentDevice
from puzzle.errors import OptimizerError
from puzzle.modules.module import Module
from puzzle.modules.ownership import tellOfLooseState, tellOfStepInEvalMode
from puzzle.optimizers import storage
from puzzle.optimizers.ranks import NodeInfo
from puzzle.optimizers.states import GlobalStates, LocalStates, State, Step
from puzzle.plan.replay import Replays
from puzzle.variable import Variable


class Optimizer(Configurable):
    """The base of every optimizer. Hyperparameters are attributes, and may be changed between steps.

    `schedule`, if set, is a function from the number of steps taken to a factor on `learnRate`. With the
    `nodeinfo` of `puzzle.distributed.runGrid`, each step takes the mean of the nodes' gradients.
    A subclass overrides `updateVar` and, if it keeps arrays for each variable, `setupState`.
    """

    learnRate: float
    nodeinfo: NodeInfo | None = None
    _refusal = OptimizerError
    _comingFactor: float | None = None  # The schedule's, where a Trainer has asked for it ahead of the step.
    _uncheckedNames = frozenset(["t", "learnRate"])
    _ownsLearnRate: ClassVar[bool] = True  # False where PuzzleLib's files hold something else by that name.
    _countsMissedSteps: ClassVar[bool] = False  # True where the rule reads `_missed`.

    def __init__(self, nodeinfo: NodeInfo | None = None) -> None:
        if not isinstance(nodeinfo, NodeInfo | None):
            raise OptimizerError(f"{self}: nodeinfo must be None or what runGrid gives its target, got {nodeinfo!r}")
        self.nodeinfo = nodeinfo
        self.module: Module | None = None
        self.hooks: list[Callable[..., object]] = []
        self.schedule: Callable[[int], float] | None = None
        self.t = 0
        self.learnRate = 0.0
        self._attrNames = ["t", "learnRate"]
        self._limits = {"learnRate": math.inf}  # What each hyperparameter must stay below.
        self._states = LocalStates()
        self._replays = Replays()
        self._missed = 0  # Of the `t` steps, by the variable that is being updated.

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _replays=Replays())

    def __str__(self) -> str:
        return f"Optimizer {type(self).__name__}"

    @property
    def states(self) -> dict[Any, State]:
        """The arrays kept for each variable, by its first path; or with global state, for each dtype."""
        return self._states.public

    @property
    def currentRate(self) -> float:
        """The rate of the next step: `learnRate`, under the schedule."""
        if self.schedule is None:
            return self.learnRate
        factor = self.schedule(self.t) if self._comingFactor is None else self._comingFactor
        return self.learnRate * realNumber(self, "the schedule's factor", factor, error=OptimizerError)

    def setupOn(self, mod: Module, useGlobalState: bool = False) -> None:
        """Start afresh on a module's variables, and follow later edits: layers that are added, replaced or tied.

        With `useGlobalState` the variables of each dtype move into one flat array, and neighbours with equal
        rates take their step together, which is quicker for many small ones. With a hook of your own, each
        takes its step alone.
        """
        if not isinstance(mod, Module):
            raise OptimizerError(f"{self}: setupOn expected a module, got {type(mod).__name__}")
        for var in mod.getVarTable():
            if var.data.device is not currentDevice():
                raise OptimizerError(f"{self}: {misplaced(var.data)}")
        if self.nodeinfo is not None:
            self.nodeinfo.comm._copyFromFirst(self, [var.data for var in mod.getVarTable()])
        tellOfLooseState(mod)
        states = GlobalStates() if useGlobalState else LocalStates()
        states.match(mod, self.setupState)
        self.module, self.t, self._states = mod, 0, states

    def addHook(self, hook: Callable[..., object]) -> None:
        """Call hook(var, state, stream=None) before each variable's step. See `Hook`."""
        if not callable(hook) or isinstance(hook, type):
            raise OptimizerError(f"{self}: expected a hook, such as WeightDecay(1e-4), got {hook!r}")
        self.hooks.append(hook)

    def zeroGradParams(self) -> None:
        self._net().zeroGradParams()

    def update(self, useStreams: bool = False, sync: bool = True) -> None:
        """Take one step. Gradients are not cleared. The arguments change nothing: all work is on one stream."""
        self._checkRates()
        if self.module is not None and not self.module.train:
            tellOfStepInEvalMode(self.module)
        states, base, rate = self._matched(), self.learnRate, self.currentRate
        # Our hooks treat all elements alike, and by rules alone.
        areHooksOurs = all(getattr(hook, "_builtIn", False) for hook in self.hooks)
        steps = [step for step in states.steps(areHooksOurs) if not step[0].frozen]
        if self.nodeinfo is not None and self.nodeinfo.gridsize > 1:
            gradients = [var.grad for var, _, _ in steps if var.grad is not None]
            self.nodeinfo.comm._allReduce(gradients, 1 / self.nodeinfo.gridsize)
        for hook in self.hooks:
            if hasattr(hook, "beforeStep"):
                hook.beforeStep([var for var, _, _ in steps if var._learns])

        vars(self)["t"] += 1
        if self.schedule is not None:
            self.learnRate = rate  # Subclasses read it, so it is where a schedule acts.
        try:
            self._takeSteps(steps, states.missed)
        finally:
            vars(self)["_missed"] = 0
            states.gather()
            if self._countsMissedSteps:
                states.countMissed()
            if self.schedule is not None:
                self.learnRate = base

    def setupState(self, var: Variable) -> State:
        return {}

    def updateVar(self, var: Variable, state: State, stream: None = None) -> None:
        raise NotImplementedError(f"{self} does not define updateVar")

    def setAttr(self, name: str, value: Any) -> None:
        """Set a hyperparameter, and have it listed by `getAttrDict` and saved."""
        if self._builtIn and not self._isBuilding and not hasattr(self, name):
            self._refuseMisspelt(name, value)
        object.__setattr__(self, name, value)
        if name not in self._attrNames:
            self._attrNames.append(name)

    def getAttrDict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._attrNames}

    def save(self, hdf: Any = None, name: str | None = None) -> bytes | None:
        """Write the hyperparameters, the step count and the states: to a path, into an open h5py file, or as bytes."""
        self._matched()
        with files.explaining(self, "save", hdf):
            return storage.save(hdf, self.getAttrDict(), self._states, name or "")

    def load(self, hdf: Any, name: str | None = None) -> None:
        """Restore all that `save` wrote, or nothing. Call `setupOn` first; hooks and the schedule are yours to set."""
        self._matched()
        with files.explaining(self, "load", hdf), files.reading(hdf) as file:
            values = storage.readAttrs(file, self.getAttrDict(), name or "")
            if not (file.version or self._ownsLearnRate):
                del values["learnRate"]
            storage.loadStates(file, self._states, name or "", self._net())
        for attr, value in values.items():
            setattr(self, attr, value)

    def _matched(self) -> LocalStates:
        self._states.match(self._net(), self.setupState, self.t if self._countsMissedSteps else 0)
        return self._states

    def _takeSteps(self, steps: list[Step], missed: dict[str, int]) -> None:
        own = vars(self)
        for var, state, path in steps:
            own["_missed"] = missed.get(path, 0)
            if var.updater is not None:
                var.update(self.learnRate)
            elif var.grad is not None:
                for hook in self.hooks:
                    hook(var, state, stream=None)
                if var.learnRate > 0:
                    self.updateVar(var, state)

    def _setRate(self, name: str, value: float, below: float = math.inf) -> None:
        self.setAttr(name, realNumber(self, name, value, below, OptimizerError))
        self._limits[name] = below

    def _checkRates(self) -> None:
        for name, below in self._limits.items():
            if type(value := getattr(self, name)) is not float or not 0 <= value < below:
                realNumber(self, name, value, below, OptimizerError)

    def _net(self) -> Module:
        if self.module is None:
            raise OptimizerError(f"{self}: call setupOn(net) first")
        return self.module
