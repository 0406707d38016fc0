"""puzzle: a deep-learning toolkit whose every gradient can be read."""

import importlib
from typing import TYPE_CHECKING

from puzzle import (
    autodiff,
    checkpoint,
    containers,
    cost,
    distributed,
    errors,
    gpuarray,
    handlers,
    kernels,
    metrics,
    modules,
    ops,
    optimizers,
)
from puzzle.checkpoint import load
from puzzle.core.devices import Device, cpu, currentDevice, gpu
from puzzle.gradient_check import gradientCheck
from puzzle.profiling import profile
from puzzle.registry import register
from puzzle.seeding import seed
from puzzle.timing import timeKernel
from puzzle.variable import Variable

if TYPE_CHECKING:
    from puzzle import datasets, models, onnx, statistics, visual
    from puzzle import sklearn as sklearn
else:

    def __getattr__(name: str) -> object:
        """The parts that training does not need are imported at their first use, which saves time and memory."""
        if name not in __all__ and name != "sklearn":  # Unlisted, or `import *` would need its extra.
            raise AttributeError(f"module 'puzzle' has no attribute {name!r}")
        return importlib.import_module(f"puzzle.{name}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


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
    "metrics",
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
