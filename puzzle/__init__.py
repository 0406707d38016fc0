"""puzzle: a deep-learning toolkit whose every gradient can be read."""

from puzzle import containers, cost, datasets, errors, gpuarray, handlers, kernels, models, modules, optimizers
from puzzle.gradient_check import gradientCheck
from puzzle.seeding import seed
from puzzle.timing import timeKernel
from puzzle.variable import Variable

__version__ = "0.1.0"

__all__ = [
    "Variable",
    "containers",
    "cost",
    "datasets",
    "errors",
    "gpuarray",
    "gradientCheck",
    "handlers",
    "kernels",
    "models",
    "modules",
    "optimizers",
    "seed",
    "timeKernel",
]
