from enum import StrEnum
from typing import Any

import numpy as np

from puzzle.arguments import oneOf, realNumber, wholeNumber
from puzzle.checkpoint.limits import reserveWeights
from puzzle.device.array import GPUArray, Shape, overlap
from puzzle.errors import ModuleError
from puzzle.gpuarray import concatenate, empty, split, zeros
from puzzle.kernels.portable import asType, widened
from puzzle.kernels.recurrent import SWEEPS, RnnLayout, Sweep
from puzzle.modules.dropout import RandomDrop
from puzzle.modules.init_schemes import Scheme, createTensorWithScheme
from puzzle.modules.layer import plainShapes
from puzzle.modules.transient import Transient
from puzzle.modules.weighted import WeightedModule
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
    _layers: Any = Transient()
    _unroundedDw: Any = Transient()  # In float16, `dw` may overflow before it is scaled.

    gradUsesOutData = True
    _derivedAttributes = ("descRnn",)
    _sampleAxis = 1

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

    def updateData(self, data: GPUArray) -> None:
        weights, directions = self.descRnn.stacked(widened(self.W)), self.descRnn.directions
        sequence = widened(data)
        layers: list[tuple[RandomDrop, list[Sweep]]] = []
        for first in range(0, len(weights), directions):
            drop = RandomDrop(sequence.shape, self.dropout if self.train and first else 0, batchAxis=1)
            sequence = drop(sequence)
            sweeps = [SWEEPS[self.mode](sequence, weights[first + j], reverse=j == 1) for j in range(directions)]
            outputs = [sweep.output for sweep in sweeps]
            isPrivate = directions == 1 and not self.getSequences  # Then no later layer can write to it.
            sequence = outputs[0] if isPrivate else concatenate(outputs, axis=2)
            layers.append((drop, sweeps))

        self._layers, self.fulldata = layers, asType(sequence, data.dtype)
        ends = [view.copy() for view in self._ends(self.fulldata)]
        self.data = self.fulldata if self.getSequences else ends if len(ends) > 1 else ends[0]

    def updateGrad(self, grad: Any) -> None:
        self.grad = self._once(grad, self._throughTime, afresh=True)

    def accGradParams(self, grad: Any, scale: float = 1.0, momentum: float = 0.0) -> None:
        if self._gradientOf("W") is not None:
            self._once(grad, lambda grad: self._throughTime(grad, wantInput=False))
            self._blendGradient("W", self._unroundedDw, scale, momentum)

    def dataShapeFrom(self, shape: Shape) -> Any:
        fits = len(shape) == 3 and shape[0] > 0 and shape[2] == self.insize and self.hintBatchSize in (None, shape[1])
        self._expect(fits, f"(T, {self.hintBatchSize or 'N'}, {self.insize}), time first", shape)
        if self.getSequences:
            return (*shape[:2], self.descRnn.directions * self.hsize)
        return [(shape[1], self.hsize)] * 2 if self.direction == DirectionMode.bi else (shape[1], self.hsize)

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

    def _ends(self, sequence: GPUArray) -> list[GPUArray]:
        """Views of each direction's last state."""
        return [sequence[-1, :, : self.hsize], sequence[0, :, self.hsize :]][: self.descRnn.directions]

    def _throughTime(self, grad: Any, wantInput: bool = True) -> GPUArray | None:
        """Set `dw`, and return the input's gradient."""
        dtype, directions = np.promote_types(self.calctype, np.float32), self.descRnn.directions
        dy: Any = widened(grad) if self.getSequences else zeros(self.fulldata.shape, dtype)
        if not self.getSequences:
            for view, part in zip(self._ends(dy), grad if directions > 1 else [grad], strict=True):
                view.set(part)

        dw = empty(self.W.shape, dtype)
        into = self.descRnn.stacked(dw)
        for layer, (drop, sweeps) in reversed(list(enumerate(self._layers))):
            dx = zeros((*dy.shape[:2], into[layer * directions].w.shape[1]), dtype) if layer or wantInput else None
            isOurs = directions == 1 and dy is not grad
            for j, part in enumerate([dy] if isOurs else split(dy, [self.hsize] * directions, axis=2)):
                sweeps[j].backward(part, into[layer * directions + j], dx)
            dy = None if dx is None else drop(dx)
        self._unroundedDw, self.dw = dw, asType(dw, self.W.dtype)
        return None if dy is None else asType(dy, self.W.dtype)


def acquireRnnParams(descRnn: RnnLayout, w: GPUArray) -> tuple[GPUArray, list[Params]]:
    """Return a flat array in the layout of `rnn.descRnn`, such as `rnn.dw`, and views of it named as in `params`."""
    return w, descRnn.byGate(w)


def _orthogonal(size: int) -> np.ndarray:
    q, r = np.linalg.qr(np.random.normal(size=(size, size)))
    return q * np.copysign(1, r.diagonal())  # type: ignore[no-any-return]
