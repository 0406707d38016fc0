"""puzzle: a deep-learning toolkit whose every gradient can be read."""

from puzzle import (
    autodiff,
    checkpoint,
    containers,
    cost,
    datasets,
    distributed,
    errors,
    gpuarray,
    handlers,
    kernels,
    models,
    modules,
    onnx,
    ops,
    optimizers,
    statistics,
    visual,
)
from puzzle.checkpoint import load
from puzzle.core.devices import Device, cpu, currentDevice, gpu
from puzzle.gradient_check import gradientCheck
from puzzle.profiling import profile
from puzzle.registry import register
from puzzle.seeding import seed
from puzzle.timing import timeKernel
from puzzle.variable import Variable

__version__ = "0.1.0"

__all__ = [
    "Device",
    "Variable",
    "autodiff",
    "checkpoint",
    "containers",
    "cost",
    "cpu",
    "currentDevice",
    "datasets",
    "distributed",
    "errors",
    "gpu",
    "gpuarray",
    "gradientCheck",
    "handlers",
    "kernels",
    "load",
    "models",
    "modules",
    "onnx",
    "ops",
    "optimizers",
    "profile",
    "register",
    "seed",
    "statistics",
    "timeKernel",
    "visual",
]
