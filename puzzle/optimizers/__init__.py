"""Update rules. Gradients are descent directions, so every rule adds."""

from puzzle.errors import OptimizerError
from puzzle.optimizers.adam import Adam
from puzzle.optimizers.optimizer import Optimizer
from puzzle.optimizers.sgd import SGD, MomentumSGD, NesterovSGD

__all__ = ["SGD", "Adam", "MomentumSGD", "NesterovSGD", "Optimizer", "OptimizerError"]
