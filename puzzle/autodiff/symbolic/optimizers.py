"""Aurora's optimizers, on the toolkit's update kernels. Those add a descent direction, so the rates are negated."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from puzzle.autodiff.advice import Settings
from puzzle.autodiff.array import Array
from puzzle.autodiff.symbolic import ndarray
from puzzle.autodiff.symbolic.executor import Executor
from puzzle.autodiff.symbolic.nodes import Node, Parameter, gradients
from puzzle.core.arguments import realNumber
from puzzle.core.array import GPUArray, numbersIn
from puzzle.core.exchange import asarray
from puzzle.core.nesting import zerosLike
from puzzle.errors import AutodiffError, OptimizerError
from puzzle.kernels.updates import adamKer, classicMomSGDKer


class Optimizer(Settings):
    """Its rates may be assigned between steps."""

    time = 0
    _rateNames: tuple[str, ...] = ()
    _fixedNames = ("cost", "params", "use_gpu")

    def __init__(self, cost: Node, params: Sequence[Parameter], lr: float, use_gpu: bool, states: int) -> None:
        self.cost, self.params, self.use_gpu = cost, list(dict.fromkeys(params)), use_gpu
        self.lr = lr
        if strangers := [node for node in self.params if not isinstance(node, Parameter)]:
            raise AutodiffError(f"{type(self).__name__}: expected Parameters, got {strangers[0]!r}")
        self.executor = Executor([cost, *gradients(cost, self.params)], use_gpu)
        with self.executor.ctx:
            self._states = [[zerosLike(self._weights(param)) for _ in range(states)] for param in self.params]
        self._shapes = [(param, states[0].shape) for param, states in zip(self.params, self._states, strict=True)]

    def __repr__(self) -> str:
        return type(self).__name__

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._rateNames:
            value = value.item() if isinstance(value, np.ndarray | Array) and value.size == 1 else value
            value = realNumber(self, name, value, 1 if name.startswith("beta") else math.inf, OptimizerError)
        super().__setattr__(name, value)

    def step(self, feed_dict: Mapping[Node, Any] = {}) -> np.ndarray:
        """Update each parameter's `const` in place, and return the cost from before that."""
        with self.executor.ctx:
            weights = list(map(self._weights, self.params))
            if [(param, x.shape) for param, x in zip(self.params, weights, strict=True)] != self._shapes:
                raise AutodiffError(f"{self}: its parameters or their shapes have changed; make a new {self}")
            cost, *found = self.executor._compute(feed_dict)
            self.time += 1
            for weight, gradient, states in zip(weights, found, self._states, strict=True):
                self._update(weight, gradient, *states)
        return cost.get()

    def _update(self, weight: GPUArray, gradient: GPUArray, *states: GPUArray) -> None:
        raise NotImplementedError

    def _weights(self, param: Parameter) -> GPUArray:
        """`const`'s own memory, which is first moved to the device if it is elsewhere."""
        const, context = param.const, self.executor.ctx
        isElsewhere = const.context != context if isinstance(const, Array) else self.use_gpu
        isWritable = isinstance(const, np.ndarray) and const.dtype.kind == "f" and const.flags.writeable
        if isElsewhere:
            param.const = ndarray.array(const, context)
        elif not (isWritable or isinstance(const, Array)):
            param.const = np.array(numbersIn(param, const, AutodiffError), np.float32)
        return param.const.asgpuarray() if isinstance(param.const, Array) else asarray(param.const)


class SGD(Optimizer):
    """v = momentum * v - lr * g; p += v."""

    _rateNames = ("lr", "momentum")

    def __init__(
        self, cost: Node, params: Sequence[Parameter], lr: float = 0.1, momentum: float = 0.9, use_gpu: bool = False
    ) -> None:
        self.momentum = momentum
        super().__init__(cost, params, lr, use_gpu, states=1)

    def _update(self, weight: GPUArray, gradient: GPUArray, *states: GPUArray) -> None:
        classicMomSGDKer.apply(weight, gradient, *states, -self.lr, self.momentum)


class Adam(Optimizer):
    """p -= lr * m / (sqrt(v) + eps), with m and v the bias-corrected running means of g and g^2."""

    _rateNames = ("lr", "beta1", "beta2", "eps")

    def __init__(
        self,
        cost: Node,
        params: Sequence[Parameter],
        lr: float = 1e-3,
        beta1: float = 0.9,
        beta2: float = 0.995,
        eps: float = 1e-5,
        use_gpu: bool = False,
    ) -> None:
        self.beta1, self.beta2, self.eps = beta1, beta2, eps
        super().__init__(cost, params, lr, use_gpu, states=2)

    def _update(self, weight: GPUArray, gradient: GPUArray, *states: GPUArray) -> None:
        root = math.sqrt(1 - self.beta2**self.time)  # The kernel's sqrt(v) is uncorrected.
        rate = -self.lr * root / (1 - self.beta1**self.time)
        adamKer.apply(weight, gradient, *states, rate, 1 - self.beta1, 1 - self.beta2, self.eps * root)
