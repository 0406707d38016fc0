"""Normalising each element by its neighbours, along the maps or within one."""

from dataclasses import dataclass

import numpy as np

from puzzle.kernels.portable import portable
from puzzle.kernels.sums import sumType


@dataclass(frozen=True)
class Neighbourhood:
    """A window of `size` along each of `axes`, from (size - 1) // 2 before an element, cut at the edges."""

    axes: tuple[int, ...]
    size: int

    @property
    def volume(self) -> int:
        return int(self.size ** len(self.axes))

    def gather(self, x: np.ndarray) -> np.ndarray:
        """The sum over each element's window."""
        return self._sum(x, (self.size - 1) // 2)

    def spread(self, x: np.ndarray) -> np.ndarray:
        """The adjoint of `gather`: the sum over the windows that hold each element."""
        return self._sum(x, self.size // 2)

    def counts(self, like: np.ndarray) -> np.ndarray:
        """How many elements each window holds."""
        shape = [size if axis in self.axes else 1 for axis, size in enumerate(like.shape)]
        return self.gather(np.ones_like(like, shape=shape))

    def _sum(self, x: np.ndarray, before: int) -> np.ndarray:
        dtype = x.dtype
        for axis in self.axes:
            terms, x = x.swapaxes(0, axis), x.astype(sumType(dtype, self.size), order="K")
            sums = x.swapaxes(0, axis)
            for shift in range(1, min(before + 1, len(terms))):
                sums[shift:] += terms[:-shift]
            for shift in range(1, min(self.size - before, len(terms))):
                sums[:-shift] += terms[shift:]
        return x.astype(dtype, copy=False)


@dataclass(frozen=True)
class Response:
    """y = x / (K + alpha / volume * energy)^beta, where the energy is a sum of squares over the window."""

    window: Neighbourhood
    alpha: float
    beta: float
    K: float

    def divisor(self, energy: np.ndarray) -> np.ndarray:
        return self.K + self.alpha / self.window.volume * energy

    def gradients(self, x: np.ndarray, dy: np.ndarray, energy: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of x as the numerator, and of the energy."""
        divisor = self.divisor(energy)
        direct = dy * divisor**-self.beta
        return direct, (-self.beta * self.alpha / self.window.volume) * direct * x / divisor


@portable
def responseNorm(x: np.ndarray, rule: Response) -> np.ndarray:
    return x * rule.divisor(rule.window.gather(x * x)) ** -rule.beta


@portable
def responseNormBackward(x: np.ndarray, dy: np.ndarray, rule: Response) -> np.ndarray:
    direct, dEnergy = rule.gradients(x, dy, rule.window.gather(x * x))
    return direct + 2 * x * rule.window.spread(dEnergy)


@portable
def contrastNorm(x: np.ndarray, rule: Response, includePad: bool) -> tuple[np.ndarray, np.ndarray]:
    """As `responseNorm`, with the squares taken about each window's mean. Also returns those means."""
    means, _, energy = _contrast(x, rule.window, includePad)
    return (x * rule.divisor(energy) ** -rule.beta).astype(x.dtype), means.astype(x.dtype)


@portable
def contrastNormBackward(x: np.ndarray, dy: np.ndarray, rule: Response, includePad: bool) -> np.ndarray:
    window = rule.window
    means, excess, energy = _contrast(x, window, includePad)
    direct, dEnergy = rule.gradients(x, dy, energy)
    centred = dEnergy * (means + excess / _divisors(x, window, includePad))
    return (direct + 2 * (x * window.spread(dEnergy) - window.spread(centred))).astype(x.dtype)


@portable
def subtractMeans(x: np.ndarray, window: Neighbourhood, includePad: bool) -> tuple[np.ndarray, np.ndarray]:
    means = window.gather(x) / _divisors(x, window, includePad)
    return x - means, means


@portable
def subtractMeansBackward(dy: np.ndarray, window: Neighbourhood, includePad: bool) -> np.ndarray:
    return dy - window.spread(dy / _divisors(dy, window, includePad))


def _divisors(like: np.ndarray, window: Neighbourhood, includePad: bool) -> np.ndarray | int:
    return window.volume if includePad else window.counts(like)


def _contrast(x: np.ndarray, window: Neighbourhood, includePad: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each window's mean, and the sums of x - mean and of its square. In float64, as the terms cancel."""
    x = x.astype(np.float64)
    sums = window.gather(x)
    means = sums / _divisors(x, window, includePad)
    excess = sums - window.counts(x) * means
    return means, excess, np.maximum(window.gather(x * x) - means * (sums + excess), 0)
