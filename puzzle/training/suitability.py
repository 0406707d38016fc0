"""Telling of a net, a handler and data that run together, but can hardly be meant to."""

from typing import Any

import numpy as np

from puzzle.core.nesting import arraysIn
from puzzle.core.notices import isFirstTime, warnOnce
from puzzle.core.row_labels import areInOtherOrder, isPandas, warnOfOtherOrder
from puzzle.modules import RNN, Module
from puzzle.modules.arrange import Permutation, Reshape
from puzzle.modules.tracing import partsIn
from puzzle.training.samples import isFolder


def tellOfSampleAxes(net: Module, samples: int) -> None:
    """After a batch: of a layer that has found the samples along the wrong one of its first two axes."""
    mayHaveMoved = False
    for _, module in partsIn(net):
        shape, axis = module._inShapes, module._sampleAxis
        while isinstance(shape, list) and shape:
            shape = shape[0]
        found = [n for n in (0, 1) if shape and len(shape) > 2 and shape[n] == samples > 1]
        found = found if mayHaveMoved else [n for n in found if n == 0]
        if axis is not None and found == [1 - axis]:
            fault = f"it takes the samples along axis {axis}, but a handler's {samples} lie along axis {1 - axis}"
            hasOption = isinstance(module, RNN)
            cure = "put SwapAxes(0, 1) before it" + f", or give it batchFirst={bool(axis)}" * hasOption
            warnOnce(module, "samples", f"{fault} of {shape}, so they are mixed; {cure}")
        mayHaveMoved |= isinstance(module, Permutation | Reshape) or module._hasUsersPass()


def tellOfNormalisation(net: Module, data: Any) -> None:
    """Of an image folder that scales its pixels otherwise than a pretrained net expects."""
    for folder in filter(isFolder, arraysIn(data)):
        for _, module in net._walk():
            if module._children() is not None and module.hasAttr("mean") and module.hasAttr("std"):
                wanted = [np.ravel(module.getAttr(name)) for name in ("mean", "std")]  # type: ignore[attr-defined]
                if not all(map(_isClose, wanted, (folder.mean, folder.std))):
                    mean, std = (tuple(values.tolist()) for values in wanted)
                    fault = f"it was trained on pictures normalised by mean={mean}, std={std}"
                    given = f"the ImageFolder uses mean={folder.mean}, std={folder.std}"
                    warnOnce(module, "normalisation", f"{fault}, but {given}; give the folder the net's")


def tellOfRowOrder(owner: object, arrays: list[Any]) -> None:
    tables = list(filter(isPandas, arrays))
    for other in tables[1:]:
        if areInOtherOrder(tables[0], other) and isFirstTime(owner, "rows"):
            warnOfOtherOrder(owner, tables[0], other)


def tellOfLoneWeights(owner: object, weights: Any) -> None:
    """Given those of a step of one sample."""
    if weights is not None and weights.size == 1:
        fault = "a step is a weighted mean, so with one sample in each, the samples' weights change nothing unless 0"
        warnOnce(owner, "weights", f"{fault}; raise batchsize or accumulate")


def _isClose(wanted: np.ndarray, given: Any) -> bool:
    """Grey pictures have one value for the net's three, and there is no telling which it should be."""
    return wanted.dtype.kind not in "iuf" or len(wanted) not in (1, len(given)) or np.allclose(wanted, given, 0, 5e-3)
