"""Costs. Each returns an error and its negative gradient, the direction in which the error falls."""

from puzzle.cost.bce import BCE
from puzzle.cost.cost import Cost
from puzzle.cost.cross_entropy import CrossEntropy
from puzzle.cost.mse import MSE
from puzzle.errors import CostError

__all__ = ["BCE", "MSE", "Cost", "CostError", "CrossEntropy"]
