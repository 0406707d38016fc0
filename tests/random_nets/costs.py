"""The costs in PyTorch, as docs/reference.md defines them, and targets that suit each."""

import numpy as np

from tests.random_nets.oracle import F


def signs(labels, pred):
    return F.one_hot(labels, pred.shape[1]).movedim(-1, 1) * 2 - 1


COSTS = {  # The error, and the distance from its kinks.
    "CrossEntropy": (F.cross_entropy, None),
    "MSE": (lambda p, t: F.mse_loss(p, t) / 2, None),
    "BCE": (F.binary_cross_entropy_with_logits, None),
    "SmoothL1": (F.smooth_l1_loss, None),
    "KLDivergence": (lambda p, t: F.kl_div(p.flatten(1).log_softmax(1), t.flatten(1), reduction="batchmean"), None),
    "Abs": (F.l1_loss, lambda p, t: p - t),
    "Hinge": (lambda p, t: F.relu(1 - t * p).mean(), lambda p, t: 1 - t * p),
    "SVM": (lambda p, t: F.relu(1 - signs(t, p) * p).mean(), lambda p, t: 1 - signs(t, p) * p),
}


def targetFor(cost, shape, draw):
    if cost in ("CrossEntropy", "SVM"):
        return draw.integers(0, shape[1], (shape[0], *shape[2:]), np.int32)
    values = draw.random(shape, np.float32) + np.float32(1e-3)
    if cost == "KLDivergence":
        return values / values.sum(tuple(range(1, len(shape))), keepdims=True)
    return {"BCE": values.round(), "Hinge": values.round() * 2 - 1}.get(cost, values * 3 - 1.5)
