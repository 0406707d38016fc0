"""Connectionist temporal classification (Graves et al., 2006), for all samples at once, in float64 logarithms."""

import numpy as np

from puzzle.kernels.dispatch import Tunable
from puzzle.kernels.portable import portable
from puzzle.kernels.softmax import logSoftmax, logSum


@Tunable
@portable
def ctcLoss(
    scores: np.ndarray,
    lengths: np.ndarray,
    labels: np.ndarray,
    counts: np.ndarray,
    blank: int,
    normalized: bool,
    ofLogits: bool,
    scale: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each sample's negative log-likelihood, and -scale times the gradient of their sum.

    scores: (T, N, V), logits or, if `normalized`, probabilities. labels: (N, L), of which sample n has
    counts[n] and then blanks. Steps from lengths[n] on are ignored, whatever they hold. The gradient
    is that of the logits if `ofLogits`, else of the probabilities.
    """
    steps, samples, classes = scores.shape
    live = (np.arange(steps, like=lengths)[:, None] < lengths)[..., None]
    logs = np.log(scores, dtype=np.float64) if normalized else logSoftmax(scores.astype(np.float64))

    # A path runs through the labels with a blank before and after each.
    symbols = np.full_like(labels, blank, shape=(samples, 2 * labels.shape[1] + 1))
    symbols[:, 1::2] = labels
    states, last = np.arange(symbols.shape[1], like=symbols), 2 * counts[:, None]
    emitted = np.where(live & (states <= last), np.take_along_axis(logs, symbols[None], axis=2), -np.inf)

    starts = np.where(states < 2, 0.0, -np.inf)
    ends = np.where((states == last) | (states == last - 1), 0.0, -np.inf)
    before = _arrivals(emitted, symbols, starts, np.zeros_like(lengths))
    after = _arrivals(emitted[::-1, :, ::-1], symbols[:, ::-1], ends[:, ::-1], steps - lengths)[::-1, :, ::-1]
    likelihood = np.where(live[0], logSum(before[0] + emitted[0] + after[0]), 0)

    # Without its own emission, a state's share is the derivative by that probability, even where it is zero.
    shares = np.exp(before + after - likelihood + (emitted if ofLogits else 0))
    descent = np.zeros_like(logs, order="C")
    places = np.arange(steps * samples, like=symbols).reshape(steps, samples, 1) * classes + symbols
    np.add.at(descent.reshape(-1), places.ravel(), shares.ravel())
    return -likelihood[:, 0], scale * np.where(live, descent - np.exp(logs) if ofLogits else descent, 0)


def _arrivals(emitted: np.ndarray, symbols: np.ndarray, starts: np.ndarray, firstSteps: np.ndarray) -> np.ndarray:
    """The log-probability of reaching each state at each step, before it emits."""
    skips = np.where(symbols[:, 2:] != symbols[:, :-2], 0.0, -np.inf)
    arrivals = np.full_like(emitted, -np.inf)
    for step, now in enumerate(arrivals):
        if step:
            now[...] = earlier = arrivals[step - 1] + emitted[step - 1]
            np.logaddexp(now[:, 1:], earlier[:, :-1], out=now[:, 1:])
            np.logaddexp(now[:, 2:], earlier[:, :-2] + skips, out=now[:, 2:])
        np.copyto(now, starts, where=(firstSteps == step)[:, None])
    return arrivals
