import math

from puzzle.kernels.updates import adamKer
from puzzle.optimizers.by_rule import RuleOptimizer
from puzzle.optimizers.ranks import NodeInfo
from puzzle.variable import Variable


class Adam(RuleOptimizer):
    """Adam in the step-size form of Kingma and Ba (2015), with mg and ms the running means of g and g^2:

    W += alpha * sqrt(1 - beta2^t) / (1 - beta1^t) * mg / (sqrt(ms) + epsilon).

    t counts the variable's own steps, so one that was frozen or added late starts as any other did.
    `learnRate` is another name for `alpha`.
    """

    alpha: float
    beta1: float
    beta2: float
    epsilon: float
    weightDecay: float
    _updateRule, _stateNames = adamKer, ("mg", "ms")
    _decaysWeights = False
    _ownsLearnRate = False
    _countsMissedSteps = True

    def __init__(
        self,
        alpha: float = 1e-3,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        nodeinfo: NodeInfo | None = None,
    ) -> None:
        super().__init__(nodeinfo)
        self._setRate("alpha", alpha)
        self._setRate("beta1", beta1, below=1)
        self._setRate("beta2", beta2, below=1)
        self._setRate("epsilon", epsilon)

    @property
    def learnRate(self) -> float:
        return self.alpha

    @learnRate.setter
    def learnRate(self, value: float) -> None:
        self.alpha = value

    def _ruleRates(self, var: Variable) -> tuple[float, ...]:
        t = max(self.t - self._missed, 1)
        rate = var.learnRate * self.alpha * math.sqrt(1 - self.beta2**t) / (1 - self.beta1**t)
        kept = 1 - self.alpha * var.learnRate * self.weightDecay * var._decay if self._decaysWeights else 1.0
        return rate, 1 - self.beta1, 1 - self.beta2, self.epsilon, kept


class AdamW(Adam):
    """`Adam`, after W *= 1 - alpha * weightDecay * var.wc (Loshchilov and Hutter, 2019)."""

    _decaysWeights = True

    def __init__(
        self,
        alpha: float = 1e-3,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        weightDecay: float = 1e-2,
        nodeinfo: NodeInfo | None = None,
    ) -> None:
        super().__init__(alpha, beta1, beta2, epsilon, nodeinfo)
        self._setRate("weightDecay", weightDecay)
