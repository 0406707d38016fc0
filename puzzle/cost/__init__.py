"""Costs. Each returns an error and its negative gradient, the direction in which the error falls."""

from puzzle.cost.bce import BCE
from puzzle.cost.cosine import Cosine
from puzzle.cost.cost import Cost
from puzzle.cost.cross_entropy import CrossEntropy
from puzzle.cost.ctc import CTC
from puzzle.cost.dice import BinaryDice, Dice
from puzzle.cost.focal import BinaryFocal, Focal
from puzzle.cost.kl_divergence import KLDivergence
from puzzle.cost.l1_hinge import L1Hinge
from puzzle.cost.margin import SVM, Hinge
from puzzle.cost.multi import Multi
from puzzle.cost.pairs import Contrastive, CosineEmbedding
from puzzle.cost.regression import MSE, Abs, SmoothL1
from puzzle.cost.sum import Sum
from puzzle.errors import CostError

__all__ = [
    "BCE",
    "CTC",
    "MSE",
    "SVM",
    "Abs",
    "BinaryDice",
    "BinaryFocal",
    "Contrastive",
    "Cosine",
    "CosineEmbedding",
    "Cost",
    "CostError",
    "CrossEntropy",
    "Dice",
    "Focal",
    "Hinge",
    "KLDivergence",
    "L1Hinge",
    "Multi",
    "SmoothL1",
    "Sum",
]
