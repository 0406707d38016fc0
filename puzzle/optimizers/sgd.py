"""Stochastic gradient descent, plain and with momentum. Below, g is the gradient and lr the learning rate."""

from typing import ClassVar

from puzzle.gpuarray import zeros
from puzzle.kernels.updates import classicMomSGDKer, nesterovMomSGDKer, toVectorAddVectorKer
from puzzle.optimizers.by_rule import RuleOptimizer
from puzzle.optimizers.ranks import NodeInfo
from puzzle.optimizers.states import State
from puzzle.variable import Variable


class SGD(RuleOptimizer):
    """W += lr * g."""

    _updateRule = toVectorAddVectorKer
    _stateNames: ClassVar[tuple[str, ...]] = ()

    def __init__(self, learnRate: float = 1e-3, nodeinfo: NodeInfo | None = None) -> None:
        super().__init__(nodeinfo)
        self._setRate("learnRate", learnRate)

    def _ruleRates(self, var: Variable) -> tuple[float, ...]:
        return (self.learnRate * var.learnRate,)


class MomentumSGD(SGD):
    """mom = momRate * mom + lr * g; W += mom."""

    momRate: float
    _updateRule, _stateNames = classicMomSGDKer, ("mom",)

    def __init__(self, learnRate: float = 1e-3, momRate: float = 0.9, nodeinfo: NodeInfo | None = None) -> None:
        super().__init__(learnRate, nodeinfo)
        self._setRate("momRate", momRate)

    def setupState(self, var: Variable) -> State:
        return {"mom": zeros(var.data.shape, var.data.dtype)}

    def _ruleRates(self, var: Variable) -> tuple[float, ...]:
        return self.learnRate * var.learnRate, self.momRate * var.momRate


class NesterovSGD(MomentumSGD):
    """mom = momRate * mom + lr * g; W += momRate * mom + lr * g, which needs no look-ahead gradient."""

    _updateRule = nesterovMomSGDKer
