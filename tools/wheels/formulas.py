"""The formulas that a wheel's libraries hold: every one that puzzle defines."""

import gc
import importlib
from pathlib import Path

import numpy as np

import puzzle
from puzzle.backends.cpu.fused import overFloats, prebuiltName, writeLoop
from puzzle.kernels import portableKernels
from puzzle.kernels.fused import ElementwiseKernel
from puzzle.kernels.recurrent import SWEEPS
from puzzle.modules import RNN


def builtInLoops() -> dict[str, str]:
    """The C of each, by its name. Importing its file makes a kernel, unless it is a cell's that heeds lengths."""
    package = Path(puzzle.__file__).parent
    for path in package.rglob("[!.]*.py"):
        if "@elementwise" in path.read_text(encoding="utf-8"):
            importlib.import_module(".".join(path.relative_to(package.parent).with_suffix("").parts))
    for mode in SWEEPS:
        with portableKernels():
            layer = RNN(1, 1, mode=mode, useLengths=True)
            layer.backward(layer([np.zeros((2, 1, 1), np.float32), np.ones(1, np.int32)]))
    kernels = [item for item in gc.get_objects() if type(item) is ElementwiseKernel]
    formulas = {prebuiltName(x._trace): x._trace for x in kernels if x.__module__.startswith("puzzle.")}
    return {name: writeLoop(formulas[name], overFloats(formulas[name]), name) for name in sorted(formulas)}
