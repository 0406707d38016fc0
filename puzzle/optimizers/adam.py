import math
from typing import Any

from puzzle.gpuarray import zeros
from puzzle.kernels.formula import Value, sqrt
from puzzle.kernels.fused import elementwise
from puzzle.kernels.norm import statisticsType
from puzzle.optimizers.optimizer import Optimizer, State
from puzzle.variable import Variable


@elementwise
def adamStep(
    w: Value, g: Value, mg: Value, ms: Value, rate: Value, fix1: Value, fix2: Value, epsilon: Value
) -> tuple[Value, Value, Value]:
    mg = mg + fix1 * (g - mg)
    ms = ms + fix2 * (g * g - ms)
    return w + rate * mg / (sqrt(ms) + epsilon), mg, ms


class Adam(Optimizer):
    """Adam in the step-size form of Kingma and Ba (2015), with mg and ms the running means of g and g^2:

    W += alpha * sqrt(1 - beta2^t) / (1 - beta1^t) * mg / (sqrt(ms) + epsilon).

    `learnRate` is another name for `alpha`. The means of a float16 variable are kept in float32.
    """

    alpha: float
    beta1: float
    beta2: float
    epsilon: float

    def __init__(self, alpha: float = 1e-3, beta1: float = 0.9, beta2: float = 0.999, epsilon: float = 1e-8) -> None:
        super().__init__()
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

    def setupState(self, var: Variable) -> State:
        return {name: zeros(var.data.shape, statisticsType(var.data.dtype)) for name in ("mg", "ms")}

    def updateVar(self, var: Any, state: State, stream: None = None) -> None:
        rate = var.learnRate * self.alpha * math.sqrt(1 - self.beta2**self.t) / (1 - self.beta1**self.t)
        means = state["mg"], state["ms"]
        adamStep(var.data, var.grad, *means, rate, 1 - self.beta1, 1 - self.beta2, self.epsilon, out=(var.data, *means))
