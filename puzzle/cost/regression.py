"""Costs of the difference between a prediction and a target of its shape. Each is its own validation measure.

A target of shape (N,) suits a prediction of shape (N, 1).
"""

from puzzle.cost.array_cost import MeanCost
from puzzle.kernels.formula import Value, maximum, minimum, sign, where
from puzzle.kernels.fused import elementwise


@elementwise
def halfSquare(pred: Value, target: Value) -> Value:
    return (pred - target) ** 2 / 2


@elementwise
def towardsTarget(pred: Value, target: Value, scale: Value) -> Value:
    return (target - pred) * scale


@elementwise
def distance(pred: Value, target: Value) -> Value:
    return abs(pred - target)


@elementwise
def stepToTarget(pred: Value, target: Value, scale: Value) -> Value:
    return sign(target - pred) * scale


@elementwise
def smoothDistance(pred: Value, target: Value) -> Value:
    gap = abs(pred - target)
    return where(gap < 1, gap * gap / 2, gap - 0.5)


@elementwise
def clippedToTarget(pred: Value, target: Value, scale: Value) -> Value:
    return minimum(maximum(target - pred, -1), 1) * scale


class MSE(MeanCost):
    """Half the mean of (pred - target)^2 over all elements."""

    _loss, _descent = halfSquare, towardsTarget


class Abs(MeanCost):
    """The mean of |pred - target| over all elements. Where they are equal, the gradient is zero."""

    _loss, _descent = distance, stepToTarget


class SmoothL1(MeanCost):
    """With d = |pred - target|, the mean of d^2 / 2 where d < 1, and of d - 1/2 elsewhere."""

    _loss, _descent = smoothDistance, clippedToTarget
