"""Costs. Each returns an error and its negative gradient, the direction in which the error falls."""

from puzzle.cost.bce import BCE
from puzzle.cost.cost import Cost
from puzzle.cost.cross_entropy import CrossEntropy
from puzzle.cost.ctc import CTC
from puzzle.cost.kl_divergence import KLDivergence
from puzzle.cost.l1_hinge import L1Hinge
from puzzle.cost.margin import SVM, Hinge
from puzzle.cost.multi import Multi
from puzzle.cost.regression import MSE, Abs, SmoothL1
from puzzle.errors import CostError

__all__ = [
    "BCE",
    "CTC",
    "MSE",
    "SVM",
    "Abs",
    "Cost",
    "CostError",
    "CrossEntropy",
    "Hinge",
    "KLDivergence",
    "L1Hinge",
    "Multi",
    "SmoothL1",
]
