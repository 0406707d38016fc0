"""Scaling a net's input by fixed statistics, which then travel with the net."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from puzzle.checkpoint.limits import reserveWeights
from puzzle.core.arguments import integer, wholeNumber
from puzzle.core.array import GPUArray, Shape, allocate, numbersIn
from puzzle.core.columns import Columns
from puzzle.core.host_copy import hostValues
from puzzle.core.notices import warnOnce
from puzzle.errors import ModuleError
from puzzle.kernels.dispatch import DOUBLE
from puzzle.modules.layer import SameShapeLayer
from puzzle.modules.state import fitted
from puzzle.ops.norm import Rescale
from puzzle.plan.trace import Array

VALUES_AT_ONCE = 1 << 20
ROUNDING = 1e-14  # A deviation below this share of the mean is only float64's noise.


class Standardize(SameShapeLayer):
    """y = (x - mean) / std, for each of the `size` features or maps along `axis`. With `fillNaN`, NaN gives 0.

    `mean` and `std` are one number for all or one for each, 0 and 1 by default; `fromData` measures them. They are
    kept as (size,) in float64, and are saved and exported, but never trained.
    """

    mean: GPUArray
    std: GPUArray

    def __init__(
        self,
        size: int,
        mean: Any = None,
        std: Any = None,
        axis: int = 1,
        fillNaN: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        self.registerBlueprint(locals(), exclude=["mean", "std"])
        self.size, self.axis, self.fillNaN = wholeNumber(self, "size", size), integer(self, "axis", axis), fillNaN
        reserveWeights((4, self.size))
        self.setAttr("mean", 0 if mean is None else mean)
        self.setAttr("std", 1 if std is None else std)

    @classmethod
    def fromData(cls, data: Any, axis: int = 1, fillNaN: bool | None = None, name: str | None = None) -> Self:
        """A layer with the mean and the biased deviation of the data over all other axes, measured in float64.

        NaN is left out, and turns `fillNaN` on unless that is given. A constant feature gets a deviation of 1.
        A frame's column names are kept, and a `Sequential` that starts with the layer takes later frames by them.
        """
        owner = "Standardize.fromData"
        values = data.get() if isinstance(data, GPUArray) else numbersIn(owner, data, ModuleError)
        if values.ndim < 2 or not values.size or integer(owner, "axis", axis) not in _featureAxes(values.ndim):
            raise ModuleError(f"{owner}: expected samples with features along axis {axis}, got shape {values.shape}")
        mean, std, counts = _moments(np.moveaxis(values, axis, -1))
        if not (isFinite := np.isfinite(std)).all():
            raise ModuleError(f"{owner}: feature {isFinite.argmin()} holds infinity; make it NaN to leave it out")
        fillNaN = bool(counts.sum() < values.size) if fillNaN is None else fillNaN
        layer = cls(len(mean), mean, np.where(std > ROUNDING * abs(mean), std, 1), axis, fillNaN, name)
        layer._learnColumns(Columns().aligned(layer, "data", data)[1])
        return layer

    def setAttr(self, name: str, attr: Any) -> None:
        if name in ("mean", "std"):
            isOneForAll = np.isscalar(attr) or getattr(attr, "shape", None) == ()
            attr = fitted(self, name, np.full(self.size, attr) if isOneForAll else attr, allocate((self.size,), DOUBLE))
            values = hostValues(attr)
            if not (fits := np.isfinite(values) & ((values > 0) | (name == "mean"))).all():
                wanted, place = "finite" if name == "mean" else "finite and above 0", fits.argmin()
                raise ModuleError(f"{self}: {name} must be {wanted}, got {values[place]} for feature {place}")
        super().setAttr(name, attr)

    def forward(self, x: Array) -> Array:
        return Rescale(self.axis % x.ndim, bool(self.fillNaN))(x, self.attrs["mean"], self.attrs["std"])

    def checkDataType(self, dtype: Any) -> None:
        super().checkDataType(dtype)
        mean, std, limits = hostValues(self.attrs["mean"]), hostValues(self.attrs["std"]), np.finfo(self.calctype)
        isLost = (abs(mean) + std > limits.max) | ((abs(mean) * limits.eps > std) & (std != 1))
        if isLost.any():
            n = isLost.argmax()
            fault = f"feature {n} varies by {std[n]:.3g} about {mean[n]:.3g}, which {limits.dtype} cannot resolve"
            warnOnce(self, "precision", f"{fault}; subtract its offset from the data, or use calcMode(np.float64)")

    def _checkShape(self, shape: Shape) -> None:
        fits = -len(shape) <= self.axis < len(shape) and shape[self.axis] == self.size
        self._expect(fits, f"(N, ...) with {self.size} features along axis {self.axis}", shape)

    def _stateType(self) -> np.dtype:
        return DOUBLE  # So that a later calcMode(np.float64) finds every digit of a large offset.


def _featureAxes(ndim: int) -> set[int]:
    return set(range(1 - ndim, ndim)) - {0}


def _moments(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean, deviation and count of each feature along the last axis, without NaN."""

    def blocks() -> Iterator[np.ndarray]:
        step = max(1, VALUES_AT_ONCE // values[0].size)
        for first in range(0, len(values), step):
            yield values[first : first + step].astype(DOUBLE).reshape(-1, values.shape[-1])

    counts = np.sum([(~np.isnan(block)).sum(axis=0) for block in blocks()], axis=0)

    def meanOf(terms: Iterator[np.ndarray]) -> np.ndarray:
        return np.asarray(sum(np.nansum(block, axis=0) for block in terms) / np.maximum(counts, 1))

    with np.errstate(all="ignore"):
        mean = meanOf(blocks())
        mean += meanOf(block - mean for block in blocks())  # What rounding took from the first sum.
        variance = meanOf((block - mean) ** 2 for block in blocks())
    return mean, np.where(np.isfinite(mean), np.sqrt(variance), np.inf), counts
