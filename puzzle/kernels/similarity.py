"""Losses of how alike two arrays are. Each comes with minus the gradient of the losses' mean."""

import numpy as np

from puzzle.kernels.portable import portable
from puzzle.kernels.sums import summed

LEAST_SQUARED_NORM = 1e-12  # It is added to each, so that a vector of zeros has a cosine of 0.


@portable
def cosineLoss(
    a: np.ndarray, b: np.ndarray, similar: np.ndarray | None, margin: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Along the last axis, 1 - cos where `similar` is positive or None, else max(0, cos - margin)."""
    squareA, squareB = (summed(x * x, -1, keepdims=True) + LEAST_SQUARED_NORM for x in (a, b))
    norms = np.sqrt(squareA) * np.sqrt(squareB)
    cosine = summed(a * b, -1, keepdims=True) / norms
    losses, pull = 1 - cosine, np.ones_like(cosine) / cosine.size
    if similar is not None:
        losses = np.where(similar[:, None] > 0, losses, np.maximum(cosine - margin, 0))
        pull = np.where(similar[:, None] > 0, pull, -pull * (cosine >= margin))
    across, along = pull / norms, pull * cosine
    return losses[..., 0], across * b - along / squareA * a, across * a - along / squareB * b


@portable
def contrastiveLoss(
    a: np.ndarray, b: np.ndarray, similar: np.ndarray, margin: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For rows (N, C). The descent is that of `a`, and is 0 where they coincide. Last come the misjudged pairs."""
    gap = a - b
    distance = np.sqrt(summed(gap * gap, 1))
    excess = np.where(similar > 0, distance, np.minimum(distance - margin, 0))
    push = np.where(distance == 0, 0, -excess / distance / len(a))
    return excess * excess / 2, gap * push[:, None], ((distance < margin / 2) != (similar > 0)) | np.isnan(distance)


@portable
def diceLoss(
    chances: np.ndarray, truth: np.ndarray, weights: np.ndarray | None, smooth: float
) -> tuple[np.ndarray, np.ndarray]:
    """For maps (N, C, *spatial), each sample's mean of 1 - (2 sum(p t) + smooth) / (sum(p) + sum(t) + smooth).

    `weights` broadcast against the maps. Their mean in a sample multiplies its descent; and in the sums, each position
    counts by its weight over the sample's largest.
    """
    ofMap, ofSample = tuple(range(2, chances.ndim)), tuple(range(1, chances.ndim))
    scale, mask = 1 / (chances.shape[0] * chances.shape[1]), None
    if weights is not None:
        scale = scale * summed(weights, ofSample, keepdims=True) / (weights.size // len(weights))
        mask = np.where(weights > 0, weights / weights.max(ofSample, keepdims=True), 0)
        chances = np.where(weights > 0, mask * chances, 0)

    overlap = 2 * summed(chances * truth, ofMap, keepdims=True) + smooth
    area = summed(chances + (truth if mask is None else mask * truth), ofMap, keepdims=True) + smooth
    score, scale = np.where(area == 0, 1, overlap / area), np.where(area == 0, 0, scale / area)  # Two empty maps agree.
    descent = truth * (2 * scale) - score * scale
    return (1 - score).mean(ofSample), descent if mask is None else mask * descent
