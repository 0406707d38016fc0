"""Rules that scale each element's step by the size of its past gradients g. lr is the learning rate."""

from puzzle.kernels.updates import adadeltaKer, adagradKer, rmspropGravesKer, rmspropKer, smorms3Ker
from puzzle.optimizers.by_rule import RuleOptimizer, runningSums
from puzzle.optimizers.ranks import NodeInfo
from puzzle.optimizers.states import State
from puzzle.variable import Variable


class AdaGrad(RuleOptimizer):
    """h += g^2; W += lr * g / (sqrt(h) + epsilon)."""

    epsilon: float
    _updateRule, _stateNames = adagradKer, ("h",)

    def __init__(self, learnRate: float = 1e-3, epsilon: float = 1e-8, nodeinfo: NodeInfo | None = None) -> None:
        super().__init__(nodeinfo)
        self._setRate("learnRate", learnRate)
        self._setRate("epsilon", epsilon)

    def _ruleRates(self, var: Variable) -> tuple[float, ...]:
        return self.learnRate * var.learnRate, self.epsilon


class AdaDelta(RuleOptimizer):
    """W += lr * d, where d = g * sqrt((msdx + epsilon) / (msg + epsilon)) and `learnRate` starts at 1.

    msg and msdx are running means of g^2 and d^2 that keep a share `rho`.
    """

    rho: float
    epsilon: float
    _updateRule, _stateNames = adadeltaKer, ("msg", "msdx")
    _ownsLearnRate = False

    def __init__(self, rho: float = 0.95, epsilon: float = 1e-6, nodeinfo: NodeInfo | None = None) -> None:
        super().__init__(nodeinfo)
        self._setRate("learnRate", 1.0)
        self._setRate("rho", rho, below=1)
        self._setRate("epsilon", epsilon)

    def _ruleRates(self, var: Variable) -> tuple[float, ...]:
        return self.rho, self.epsilon, self.learnRate * var.learnRate


class RMSProp(RuleOptimizer):
    """ms = factor * ms + (1 - factor) * g^2; W += lr * g / (sqrt(ms) + epsilon)."""

    factor: float
    epsilon: float
    _updateRule, _stateNames = rmspropKer, ("ms",)

    def __init__(
        self, learnRate: float = 1e-3, factor: float = 0.9, epsilon: float = 1e-5, nodeinfo: NodeInfo | None = None
    ) -> None:
        super().__init__(nodeinfo)
        self._setRate("learnRate", learnRate)
        self._setRate("factor", factor, below=1)
        self._setRate("epsilon", epsilon)

    def _ruleRates(self, var: Variable) -> tuple[float, ...]:
        return self.learnRate * var.learnRate, self.factor, self.epsilon


class RMSPropGraves(RuleOptimizer):
    """delta = momRate * delta + lr * g / sqrt(ms - mg^2 + epsilon); W += delta (Graves, 2013).

    mg and ms are running means of g and g^2 that keep a share `alpha`.
    """

    alpha: float
    momRate: float
    epsilon: float
    _updateRule, _stateNames = rmspropGravesKer, ("mg", "ms", "delta")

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

    def _ruleRates(self, var: Variable) -> tuple[float, ...]:
        return self.learnRate * var.learnRate, self.alpha, self.momRate * var.momRate, self.epsilon


class SMORMS3(RuleOptimizer):
    """W += g * min(lr, x) / (sqrt(ms) + epsilon), where x = mg^2 / (ms + epsilon) says how steady g has been.

    mg and ms are running means of g and g^2 that take in a share 1 / (1 + mem); then mem = 1 + mem * (1 - x).
    """

    epsilon: float
    _updateRule, _stateNames = smorms3Ker, ("mem", "mg", "ms")

    def __init__(self, learnRate: float = 1e-3, epsilon: float = 1e-16, nodeinfo: NodeInfo | None = None) -> None:
        super().__init__(nodeinfo)
        self._setRate("learnRate", learnRate)
        self._setRate("epsilon", epsilon)

    def setupState(self, var: Variable) -> State:
        state = runningSums(var, *SMORMS3._stateNames)
        state["mem"].fill(1)
        return state

    def _ruleRates(self, var: Variable) -> tuple[float, ...]:
        return self.learnRate * var.learnRate, self.epsilon
