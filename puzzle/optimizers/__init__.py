"""Update rules. Gradients are descent directions, so every rule adds."""

from puzzle.errors import OptimizerError
from puzzle.optimizers.adam import Adam, AdamW
from puzzle.optimizers.adaptive import SMORMS3, AdaDelta, AdaGrad, RMSProp, RMSPropGraves
from puzzle.optimizers.hooks import ClipGradNorm, Hook, WeightDecay, clipGradNorm
from puzzle.optimizers.optimizer import Optimizer
from puzzle.optimizers.schedules import CosineDecay, StepDecay, WarmUp
from puzzle.optimizers.sgd import SGD, MomentumSGD, NesterovSGD

__all__ = [
    "SGD",
    "SMORMS3",
    "AdaDelta",
    "AdaGrad",
    "Adam",
    "AdamW",
    "ClipGradNorm",
    "CosineDecay",
    "Hook",
    "MomentumSGD",
    "NesterovSGD",
    "Optimizer",
    "OptimizerError",
    "RMSProp",
    "RMSPropGraves",
    "StepDecay",
    "WarmUp",
    "WeightDecay",
    "clipGradNorm",
]
