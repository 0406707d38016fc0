"""The twin of the CTC loss: ctc.c."""

from typing import Any

import numpy as np

from puzzle.backends.cpu.library import Binding, target
from puzzle.core.array import GPUArray, allocate
from puzzle.kernels import ctc
from puzzle.kernels.dispatch import DOUBLE, SINGLE
from puzzle.kernels.portable import asType

CTC = Binding(
    "steps samples classes width blank normalized ofLogits", "scores lengths labels counts descent losses", "scale"
)


@ctc.ctcLoss.onCpu
def ctcLoss(scores: GPUArray, lengths: GPUArray, labels: GPUArray, counts: GPUArray, *options: Any) -> Any:
    fits = scores.ndim == 3 and lengths.shape == labels.shape[:-1] == counts.shape == scores.shape[1:2]
    if not fits or scores.dtype != SINGLE:
        return NotImplemented
    *indices, scale = options
    losses, descent = allocate(lengths.shape, DOUBLE), allocate(scores.shape, SINGLE)
    integers = {"lengths": lengths, "labels": labels, "counts": counts}
    read = {name: asType(array, np.dtype(np.int64)) for name, array in integers.items()}
    written = {"descent": target(descent), "losses": target(losses)}
    CTC("alignLabels", *scores.shape, labels.shape[1], *indices, scores=scores, **read, **written, scale=scale)
    return losses, descent
