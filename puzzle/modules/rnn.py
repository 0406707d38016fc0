from enum import StrEnum
from typing import Any, ClassVar

import numpy as np

from puzzle.checkpoint.limits import reserveWeights
from puzzle.core.arguments import oneOf, realNumber, wholeNumber
from puzzle.core.array import GPUArray, Shape, overlap
from puzzle.core.nesting import Nest
from puzzle.errors import ModuleError
from puzzle.gpuarray import zeros
from puzzle.kernels.random import globalRng
from puzzle.kernels.recurrent import RnnLayout
from puzzle.modules.init_schemes import Scheme, createTensorWithScheme
from puzzle.modules.layer import plainShapes
from puzzle.modules.transient import Transient
from puzzle.modules.weighted import WeightedModule
from puzzle.ops.op import Spec
from puzzle.ops.recurrent import Recur
from puzzle.plan.trace import Array
from puzzle.variable import Variable, aboutToBeLoaded

Params = dict[str, GPUArray]

MOST_LAYERS = 4096


class RNNMode(StrEnum):
    """The cell of an `RNN`."""

    relu = "relu"
    tanh = "tanh"
    lstm = "lstm"
    gru = "gru"


class DirectionMode(StrEnum):
    """Whether an `RNN` also runs from the last step to the first."""

    uni = "uni"
    bi = "bi"


class WeightModifier(StrEnum):
    """How an `RNN`'s recurrent matrices start."""

    orthogonal = "orthogonal"
    identity = "identity"


class RNN(WeightedModule):
    """A stack of recurrent layers over time-major data (T, N, insize). States start at zero on every call.

    With a(k) = x wk^T + bwk + h rk^T + brk for a gate k, and s the sigmoid, a step is:

        relu, tanh   h' = relu(a(i)), or tanh(a(i))
        lstm         c' = s(a(f)) c + s(a(i)) tanh(a(c));  h' = s(a(o)) tanh(c')
        gru          n = tanh(x wh^T + bwh + s(a(r)) (h rh^T + brh));  h' = (1 - s(a(i))) n + s(a(i)) h

    With `getSequences` the output is (T, N, hsize), or (T, N, 2 hsize) for "bi", forward half first.
    Without, it is the last state (N, hsize), or for "bi" a list of each direction's last. `fulldata` is
    always the whole sequence. `dropout` acts between layers, and `hintBatchSize` insists on N.

    The one variable is the flat `W`. `params[j]` has views of it by name, such as "wi" and "bri", where j
    counts the directions of each layer in turn. After backward, `dw` is that call's own gradient of W.
    """

    fulldata: Any = Transient()
    dw: Any = Transient()

    gradUsesOutData = True
    _derivedAttributes = ("descRnn",)
    _sampleAxis = 1
    _freshGradients: ClassVar = {"W": "dw"}
    _rereadsInput = False

    def __init__(
        self,
        insize: int,
        hsize: int,
        layers: int = 1,
        mode: RNNMode | str = "relu",
        direction: DirectionMode | str = "uni",
        dropout: float = 0.0,
        getSequences: bool = False,
        initscheme: Scheme = None,
        modifier: WeightModifier | str = "orthogonal",
        wscale: float = 1.0,
        hintBatchSize: int | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name, useBias=False)
        self.insize, self.hsize = wholeNumber(self, "insize", insize), wholeNumber(self, "hsize", hsize)
        self.layers = wholeNumber(self, "layers", layers)
        if self.layers > MOST_LAYERS:
            raise ModuleError(f"{self}: layers must be at most {MOST_LAYERS}, got {layers}")
        self.mode = oneOf(self, "mode", mode, RNNMode)
        self.direction = oneOf(self, "direction", direction, DirectionMode)
        self.dropout = realNumber(self, "dropout", dropout, below=1)
        self.getSequences = getSequences
        self.hintBatchSize = None if hintBatchSize is None else wholeNumber(self, "hintBatchSize", hintBatchSize)
        modifier = oneOf(self, "modifier", modifier, WeightModifier)

        directions = 2 if self.direction == DirectionMode.bi else 1
        self.descRnn = RnnLayout(self.insize, self.hsize, self.layers, directions, self.mode.value)
        self._params: tuple[GPUArray, dict[int, Params]] | None = None
        reserveWeights(shape := (self.descRnn.size,))
        self.setVar("W", Variable(zeros(shape)))
        for views in () if aboutToBeLoaded.get() else self.descRnn.byGate(self.W):
            for key, view in views.items():
                if key.startswith("w"):
                    view.set(createTensorWithScheme(initscheme, view.shape, wscale, factorTranspose=True))
                elif key.startswith("r"):
                    view.set(np.eye(hsize) if modifier == WeightModifier.identity else _orthogonal(hsize))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_params": None}  # Copies of views would no longer be views.

    @property
    def params(self) -> dict[int, Params]:
        if self._params is None or not overlap(self._params[0], self.W):  # W may have been moved.
            self._params = self.W[...], dict(enumerate(self.descRnn.byGate(self.W)))
        return self._params[1]

    def setVar(self, name: str, var: Variable) -> None:
        if name == "W" and isinstance(var, Variable):
            with self._blamed():
                self.descRnn.stacked(var.data)
        super().setVar(name, var)
        self._params = None

    def updateDeviceMemory(self) -> None:
        """Copy into W the arrays that were put in place of views in `params`. Writing to a view needs no call."""
        flat = self.W.copy()
        with self._blamed():
            for j, views in enumerate(self.descRnn.byGate(flat)):
                for key, view in views.items():
                    view.set(self.params[j][key])
        self.W.set(flat)
        self._params = None

    def forward(self, x: Array) -> Any:
        if not (self.train and self.dropout):
            return Recur(self.descRnn, bool(self.getSequences))(x, self.W)
        draws = [globalRng._nextDraw() for _ in range(self.descRnn.layers - 1)]
        return Recur(self.descRnn, bool(self.getSequences), self.dropout, globalRng._key)(x, self.W, *draws)

    def dataShapeFrom(self, shape: Shape) -> Nest[Shape]:
        fits = len(shape) == 3 and shape[0] > 0 and shape[2] == self.insize and self.hintBatchSize in (None, shape[1])
        self._expect(fits, f"(T, {self.hintBatchSize or 'N'}, {self.insize}), time first", shape)
        result = Recur(self.descRnn, bool(self.getSequences)).infer(Spec(tuple(shape), np.dtype(self.calctype)))
        return [spec.shape for spec in result] if isinstance(result, list) else result.shape

    def gradShapeFrom(self, shape: Any) -> Shape:
        if self.getSequences:
            return (*shape[:2], self.insize)
        if self._inShapes is None:
            raise ModuleError(f"{self}: the length of its input is known only after a forward pass")
        last = shape[0] if isinstance(plainShapes(shape), list) else shape
        return self._inShapes[0], last[0], self.insize

    def _multiplyAdds(self, shape: Shape) -> tuple[int, int, int]:
        steps, weights = shape[0] * shape[1], self.descRnn.stacked(self.W)
        first = sum(part.w.size for part in weights[: self.descRnn.directions])
        return steps * first, steps * (sum(part.w.size + part.r.size for part in weights) - first), 0


def acquireRnnParams(descRnn: RnnLayout, w: GPUArray) -> tuple[GPUArray, list[Params]]:
    """Return a flat array in the layout of `rnn.descRnn`, such as `rnn.dw`, and views of it named as in `params`."""
    return w, descRnn.byGate(w)


def _orthogonal(size: int) -> np.ndarray:
    q, r = np.linalg.qr(np.random.normal(size=(size, size)))
    return q * np.copysign(1, r.diagonal())  # type: ignore[no-any-return]
