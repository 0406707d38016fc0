"""Rules that scale each element's step by the size of its past gradients g. lr is the learning rate."""

from typing import Any

from puzzle.kernels.updates import adadeltaKer, adagradKer, rmspropGravesKer, rmspropKer, smorms3Ker
from puzzle.optimizers.optimizer import Optimizer, runningSums
from puzzle.optimizers.ranks import NodeInfo
from puzzle.optimizers.states import State
from puzzle.variable import Variable


class AdaGrad(Optimizer):
    """h += g^2; W += lr * g / (sqrt(h) + epsilon)."""

    epsilon: float

    def __init__(self, learnRate: float = 1e-3, epsilon: float = 1e-8, nodeinfo: NodeInfo | None = None) -> None:
        super().__init__(nodeinfo)
        self._setRate("learnRate", learnRate)
        self._setRate("epsilon", epsilon)

    def setupState(self, var: Variable) -> State:
        return runningSums(var, "h")

    def updateVar(self, var: Any, state: State, stream: None = None) -> None:
        adagradKer.apply(var.data, var.grad, state["h"], self.learnRate * var.learnRate, self.epsilon)


class AdaDelta(Optimizer):
    """W += lr * d, where d = g * sqrt((msdx + epsilon) / (msg + epsilon)) and `learnRate` starts at 1.

    msg and msdx are running means of g^2 and d^2 that keep a share `rho`.
    """

    rho: float
    epsilon: float
    _ownsLearnRate = False

    def __init__(self, rho: float = 0.95, epsilon: float = 1e-6, nodeinfo: NodeInfo | None = None) -> None:
        super().__init__(nodeinfo)
        self._setRate("learnRate", 1.0)
        self._setRate("rho", rho, below=1)
        self._setRate("epsilon", epsilon)

    def setupState(self, var: Variable) -> State:
        return runningSums(var, "msg", "msdx")

    def updateVar(self, var: Any, state: State, stream: None = None) -> None:
        rates = self.rho, self.epsilon, self.learnRate * var.learnRate
        adadeltaKer.apply(var.data, var.grad, state["msg"], state["msdx"], *rates)


class RMSProp(Optimizer):
    """ms = factor * ms + (1 - factor) * g^2; W += lr * g / (sqrt(ms) + epsilon)."""

    factor: float
    epsilon: float

    def __init__(
        self, learnRate: float = 1e-3, factor: float = 0.9, epsilon: float = 1e-5, nodeinfo: NodeInfo | None = None
    ) -> None:
        super().__init__(nodeinfo)
        self._setRate("learnRate", learnRate)
        self._setRate("factor", factor, below=1)
        self._setRate("epsilon", epsilon)

    def setupState(self, var: Variable) -> State:
        return runningSums(var, "ms")

    def updateVar(self, var: Any, state: State, stream: None = None) -> None:
        rmspropKer.apply(var.data, var.grad, state["ms"], self.learnRate * var.learnRate, self.factor, self.epsilon)


class RMSPropGraves(Optimizer):
    """delta = momRate * delta + lr * g / sqrt(ms - mg^2 + epsilon); W += delta (Graves, 2013).

    mg and ms are running means of g and g^2 that keep a share `alpha`.
    """

    alpha: float
    momRate: float
    epsilon: float

    def __init__(
        self,
        learnRate: float = 1e-4,
        alpha: float = 0.95,
        momRate: float = 0.9,
        epsilon: float = 1e-4,
        nodeinfo: NodeInfo | None = None,
    ) -> None:
        super().__init__(nodeinfo)
        self._setRate("learnRate", learnRate)
        self._setRate("alpha", alpha, below=1)
        self._setRate("momRate", momRate)
        self._setRate("epsilon", epsilon)

    def setupState(self, var: Variable) -> State:
        return runningSums(var, "mg", "ms", "delta")

    def updateVar(self, var: Any, state: State, stream: None = None) -> None:
        rates = self.learnRate * var.learnRate, self.alpha, self.momRate * var.momRate, self.epsilon
        rmspropGravesKer.apply(var.data, var.grad, state["mg"], state["ms"], state["delta"], *rates)


class SMORMS3(Optimizer):
    """W += g * min(lr, x) / (sqrt(ms) + epsilon), where x = mg^2 / (ms + epsilon) says how steady g has been.

    mg and ms are running means of g and g^2 that take in a share 1 / (1 + mem); then mem = 1 + mem * (1 - x).
    """

    epsilon: float

    def __init__(self, learnRate: float = 1e-3, epsilon: float = 1e-16, nodeinfo: NodeInfo | None = None) -> None:
        super().__init__(nodeinfo)
        self._setRate("learnRate", learnRate)
        self._setRate("epsilon", epsilon)

    def setupState(self, var: Variable) -> State:
        state = runningSums(var, "mem", "mg", "ms")
        state["mem"].fill(1)
        return state

    def updateVar(self, var: Any, state: State, stream: None = None) -> None:
        rates = self.learnRate * var.learnRate, self.epsilon
        smorms3Ker.apply(var.data, var.grad, state["mem"], state["mg"], state["ms"], *rates)
