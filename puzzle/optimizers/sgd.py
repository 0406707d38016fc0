"""Stochastic gradient descent, plain and with momentum. Below, g is the gradient and lr the learning rate."""

from typing import Any

from puzzle.gpuarray import zeros
from puzzle.kernels.formula import Value
from puzzle.kernels.fused import elementwise
from puzzle.kernels.vector import addScaled
from puzzle.optimizers.optimizer import Optimizer, State
from puzzle.variable import Variable


@elementwise
def momentumStep(w: Value, g: Value, mom: Value, learnRate: Value, momRate: Value) -> tuple[Value, Value]:
    mom = momRate * mom + learnRate * g
    return w + mom, mom


@elementwise
def nesterovStep(w: Value, g: Value, mom: Value, learnRate: Value, momRate: Value) -> tuple[Value, Value]:
    mom = momRate * mom + learnRate * g
    return w + (momRate * mom + learnRate * g), mom


class SGD(Optimizer):
    """W += lr * g."""

    def __init__(self, learnRate: float = 1e-3) -> None:
        super().__init__()
        self._setRate("learnRate", learnRate)

    def updateVar(self, var: Any, state: State, stream: None = None) -> None:
        addScaled(var.data, var.grad, self.learnRate * var.learnRate, out=var.data)


class MomentumSGD(SGD):
    """mom = momRate * mom + lr * g; W += mom."""

    momRate: float
    _step = momentumStep

    def __init__(self, learnRate: float = 1e-3, momRate: float = 0.9) -> None:
        super().__init__(learnRate)
        self._setRate("momRate", momRate)

    def setupState(self, var: Variable) -> State:
        return {"mom": zeros(var.data.shape, var.data.dtype)}

    def updateVar(self, var: Any, state: State, stream: None = None) -> None:
        rates = self.learnRate * var.learnRate, self.momRate * var.momRate
        self._step(var.data, var.grad, state["mom"], *rates, out=(var.data, state["mom"]))


class NesterovSGD(MomentumSGD):
    """mom = momRate * mom + lr * g; W += momRate * mom + lr * g, which needs no look-ahead gradient."""

    _step = nesterovStep
