import math
import operator
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from puzzle.checkpoint.limits import reserveWeights
from puzzle.core.arguments import realNumber, wholeNumber
from puzzle.core.array import GPUArray, Shape, allocate
from puzzle.core.host_copy import hostValues
from puzzle.core.notices import isFirstTime, warn, warnOnce
from puzzle.errors import ModuleError
from puzzle.gpuarray import to_gpu
from puzzle.kernels.scaling import lossScale
from puzzle.modules.norm import Normalizer
from puzzle.modules.state import fitted
from puzzle.modules.transient import Transient
from puzzle.ops.norm import BatchNorm as BatchNormOp
from puzzle.plan.trace import Array
from puzzle.variable import Variable, aboutToBeLoaded

GUESSED_BATCHES = 1000

_formOf = operator.attrgetter("shape", "dtype", "_storage.device")


class BatchNormND(Normalizer):
    """y = scale * (x - mean) / sqrt(variance + epsilon) + bias, for each map along axis 1.

    Train mode uses the batch's mean and biased variance. It also moves the running `mean` and `var`
    (unbiased), which eval mode and a frozen layer use, towards them by max(initFactor / batches so far,
    minFactor), or by minFactor if you have filled them in yourself.
    `scale` starts as N(1, sscale^2) and `bias` at zero; without `affine` they stay 1 and 0.
    All four are (1, maps, 1, 1), with one more axis for volumes. `inplace` is for eval mode alone.
    """

    _beforePass: Any = Transient()  # The count, and the version of `_earlier`.
    _earlier: tuple[GPUArray, ...] = ()  # Room for the statistics that a pass replaces.

    _usesBatchStatistics = True
    _dependsOnMode = True
    _counters = ("numOfProps",)
    _sizeOptions = ("maps", "size")
    _isRestarted = False  # The program has set the count back, so that the next batch replaces the statistics.
    _rank: ClassVar[int]

    def __init__(
        self,
        maps: int,
        epsilon: float = 1e-5,
        initFactor: float = 1.0,
        minFactor: float = 0.1,
        sscale: float = 0.01,
        affine: bool = True,
        name: str | None = None,
        empty: bool = False,
        inplace: bool = False,
    ) -> None:
        super().__init__(name, epsilon, affine)
        self.maps = wholeNumber(self, "maps", maps)
        self.initFactor = realNumber(self, "initFactor", initFactor)
        self.minFactor = realNumber(self, "minFactor", minFactor)
        self._checkFactors()
        self.numOfProps = 0
        self._setInplace(inplace)

        shape = (1, self.maps, *[1] * max(2, self._rank))
        reserveWeights((4, self.maps))
        self.mean: GPUArray
        self.var: GPUArray
        self.setAttr("mean", to_gpu(np.zeros(shape, np.float32)))
        self.setAttr("var", to_gpu(np.ones(shape, np.float32)))
        if not empty:
            drawn, spread = affine and not aboutToBeLoaded.get(), realNumber(self, "sscale", sscale)
            self._createVariables(np.random.normal(1.0, spread, shape) if drawn else np.ones(shape))

    def setAttr(self, name: str, attr: Any) -> None:
        earlier, held = self.attrs.get("mean"), self.attrs.get(name)
        if self._builtIn and name in ("mean", "var") and isinstance(held, GPUArray):
            if isinstance(attr, GPUArray) and attr.ndim == held.ndim and attr.shape != held.shape:  # As if pruned.
                warnOnce(self, name, f"{name} goes from shape {held.shape} to {attr.shape}")
            else:
                attr = fitted(self, name, attr, held)
        super().setAttr(name, attr)
        if (scale := self.vars.get("scale")) is not None and scale._trackedMean is earlier:
            scale._trackedMean = None

    def forward(self, x: Array) -> Array:
        tracks, stats = self.train and not self.frozen, self.attrs
        tracking = self._trackingOperands(math.prod(x.shape) // self.maps) if tracks else ()
        return BatchNormOp(self.epsilon, tracks)(x, None, self.scale, self.bias, stats["mean"], stats["var"], *tracking)

    def checkDataShape(self, shape: Shape) -> None:
        super().checkDataShape(shape)
        self._checkFactors()  # A subclass's options are not checked as they are assigned.
        if self.train and not self.frozen and math.prod(shape) < 2 * self.maps:
            raise ModuleError(f"{self}: training needs at least two values of each map, got data of shape {shape}")
        if self.train and self.inplace:
            raise ModuleError(f"{self}: inplace=True works only in eval mode, since backward needs the input")

    def _checkShape(self, shape: Shape) -> None:
        self._expectMaps(shape, self._rank, self.maps)

    def _checkFactors(self) -> None:
        """Statistics that moved past the batch's could make a variance negative."""
        if not (0 <= self.initFactor <= 1 and 0 <= self.minFactor <= 1):
            got = f"{self.initFactor} and {self.minFactor}"
            raise ModuleError(f"{self}: initFactor and minFactor must be from 0 to 1, got {got}")

    def _trackingOperands(self, values: int) -> tuple[Any, ...]:
        """Count a batch with so many values of each map, and return the op's last operands."""
        state, mean, scale = vars(self), self.attrs["mean"], self.vars.get("scale")
        count = self.numOfProps or self._savedCounters()["numOfProps"]
        if not self._earlier or _formOf(self._earlier[0]) != _formOf(mean):
            self._earlier = allocate(mean.shape, mean.dtype), allocate(mean.shape, mean.dtype)
        if scale is not None and scale._trackedMean is not mean:
            self._claimScale(scale)
        state["_beforePass"], state["numOfProps"] = (self.numOfProps, self._earlier[0]._storage.version), count + 1
        factor = max(self.initFactor / (count + 1), self.minFactor)
        skipsOverflow = isinstance(lossScale.get(), GPUArray)  # In mixed precision, training goes on after one.
        return *self._earlier, factor, factor * values / (values - 1), float(skipsOverflow)

    def _claimScale(self, scale: Variable) -> None:
        """Note on the variable whose statistics go with it, and warn if another layer's did."""
        if scale._trackedMean is not None and isFirstTime(scale, "statistics"):
            cure = 'to act as one layer, call second.setAttr("mean", first.mean), and the same for "var"'
            warn(self, f"it is tied to a batch norm that keeps other running statistics; {cure}")
        scale._trackedMean = self.mean

    def _undoForward(self) -> None:
        if (before := vars(self).get("_beforePass")) is not None and self._earlier:
            if self._earlier[0]._storage.version != before[1]:  # Or the op was only noted.
                self.mean.set(self._earlier[0])
                self.var.set(self._earlier[1])
            vars(self).update(numOfProps=before[0], _beforePass=None)

    def _savedCounters(self) -> dict[str, int]:
        """Statistics that were filled in by hand count as settled, or the next batch would replace them."""
        return {"numOfProps": self.numOfProps or GUESSED_BATCHES * (not self._isRestarted and self._hasMoved())}

    def _restoreCounters(self, counts: Mapping[str, int]) -> None:
        """So do those that have moved from their start, in a file that has no count."""
        vars(self)["numOfProps"] = counts["numOfProps"] if counts else GUESSED_BATCHES * self._hasMoved()
        self._isRestarted = not self.numOfProps and self._hasMoved()

    def _hasMoved(self) -> bool:
        return bool(hostValues(self.mean).any() or (hostValues(self.var) != 1).any())

    def _changeAttribute(self, name: str, value: Any) -> None:
        super()._changeAttribute(name, value)
        if name == "numOfProps":
            self._isRestarted = not value


class BatchNorm(BatchNormND):
    """Of (N, size), as `BatchNormND` describes."""

    _rank = 0
    _derivedAttributes = ("maps", "size")
    _parameterNames: ClassVar = {"maps": "size"}

    def __init__(
        self,
        size: int,
        epsilon: float = 1e-5,
        initFactor: float = 1.0,
        minFactor: float = 0.1,
        sscale: float = 0.01,
        affine: bool = True,
        name: str | None = None,
        empty: bool = False,
        inplace: bool = False,
    ) -> None:
        super().__init__(size, epsilon, initFactor, minFactor, sscale, affine, name, empty, inplace)
        self.size = self.maps


class BatchNorm1D(BatchNormND):
    """Of (N, maps, W), as `BatchNormND` describes."""

    _rank = 1


class BatchNorm2D(BatchNormND):
    """Of (N, maps, H, W), as `BatchNormND` describes."""

    _rank = 2


class BatchNorm3D(BatchNormND):
    """Of (N, maps, D, H, W), as `BatchNormND` describes."""

    _rank = 3
