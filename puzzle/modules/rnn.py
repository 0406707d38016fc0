import math
from enum import StrEnum
from typing import Any, ClassVar

import numpy as np

from puzzle.checkpoint.limits import reserveWeights
from puzzle.core.access import overlap
from puzzle.core.arguments import oneOf, realNumber, wholeNumber
from puzzle.core.array import GPUArray, Shape
from puzzle.core.nesting import Nest, isNest, leaves
from puzzle.errors import ModuleError
from puzzle.gpuarray import zeros
from puzzle.kernels.random import globalRng
from puzzle.kernels.recurrent import RnnLayout
from puzzle.modules.init_schemes import Scheme, createTensorWithScheme
from puzzle.modules.layer import plainShapes, valuesToCheck
from puzzle.modules.routing import asIndices
from puzzle.modules.transient import Transient
from puzzle.modules.weighted import WeightedModule
from puzzle.ops.arrange import Permute
from puzzle.ops.op import Spec
from puzzle.ops.recurrent import Recur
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
    """A stack of recurrent layers over x (T, N, insize), or with `batchFirst` (N, T, insize).

    With a(k) = x wk^T + bwk + h rk^T + brk for a gate k, and s the sigmoid, a step is:

        relu, tanh   h' = relu(a(i)), or tanh(a(i))
        lstm         c' = s(a(f)) c + s(a(i)) tanh(a(c));  h' = s(a(o)) tanh(c')
        gru          n = tanh(x wh^T + bwh + s(a(r)) (h rh^T + brh));  h' = (1 - s(a(i))) n + s(a(i)) h

    With `getSequences` the output is (T, N, hsize), or (T, N, 2 hsize) for "bi", forward half first.
    Without, it is the last state (N, hsize), or for "bi" a list of each direction's last. `fulldata` is
    always the whole sequence, time first. `dropout` acts between layers, and `hintBatchSize` insists on N.

    With `useLengths` the input is [x, lengths], with integers (N,) from 0 to T. Both directions then pass over
    what follows each sample's end, and the sequence has zeros there.

    States start at zero, unless with `useState` the input list ends in h, or an LSTM's h and c. With `getState` the
    output is a list that ends in their final values. Each is (layers * directions, N, hsize), and has a gradient.
    `batchFirst` puts N first in them too, as it does in the output.

    The one variable is the flat `W`. `params[j]` has views of it by name, such as "wi" and "bri", where j
    counts the directions of each layer in turn. After backward, `dw` is that call's own gradient of W.
    """

    fulldata: Any = Transient()
    dw: Any = Transient()

    batchFirst = useLengths = useState = getState = False

    gradUsesOutData = True
    _derivedAttributes = ("descRnn",)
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
        *,
        batchFirst: bool = False,
        useLengths: bool = False,
        useState: bool = False,
        getState: bool = False,
    ) -> None:
        super().__init__(name, useBias=False)
        self.insize, self.hsize = wholeNumber(self, "insize", insize), wholeNumber(self, "hsize", hsize)
        self.layers = wholeNumber(self, "layers", layers)
        if self.layers > MOST_LAYERS:
            raise ModuleError(f"{self}: layers must be at most {MOST_LAYERS}, got {layers}")
        self.mode = oneOf(self, "mode", mode, RNNMode)
        self.direction = oneOf(self, "direction", direction, DirectionMode)
        self.dropout = realNumber(self, "dropout", dropout, below=1)
        self.getSequences, self.batchFirst, self.useLengths = getSequences, batchFirst, useLengths
        self.useState, self.getState = useState, getState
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

    def zeroState(self, samples: int) -> list[GPUArray]:
        """[h], or an LSTM's [h, c], with which `useState` starts a batch as it would start without."""
        shape = self._stateShape(wholeNumber(self, "samples", samples, least=0))
        return [zeros(shape, self.calctype) for _ in self.descRnn.states]

    def forward(self, data: Any) -> Any:
        given = dict(zip(self._inputNames(), data if isinstance(data, list) else [data], strict=True))
        if self.useLengths:
            self._checkLengths(valuesToCheck(given["lengths"]), given["x"].shape[1 - self._sampleAxis])
        x, h, c = (self._swapped(given.get(name)) for name in "xhc")
        dropout, key = (self.dropout, globalRng._key) if self.train and self.dropout else (0.0, 0)
        draws = [globalRng._nextDraw() for _ in range(self.descRnn.layers - 1)] if dropout else ()
        op = Recur(self.descRnn, bool(self.getSequences), dropout, key, bool(self.getState))
        result = op(x, self.W, given.get("lengths"), h, c, *draws)
        return list(map(self._swapped, result)) if isinstance(result, list) else self._swapped(result)

    def checkDataType(self, dtype: Any) -> None:
        if not (self.useLengths and isinstance(dtype, list) and len(dtype) > 1):
            return super().checkDataType(dtype)
        super().checkDataType([dtype[0], *dtype[2:]])
        if not isinstance(dtype[1], list) and dtype[1].kind not in "iu":
            raise ModuleError(f"{self}: expected lengths of an integer type, got {dtype[1]}; use astype(np.int32)")

    def dataShapeFrom(self, shape: Nest[Shape]) -> Nest[Shape]:
        names, shapes = self._inputNames(), plainShapes(shape)
        if len(names) > 1 and not (isinstance(shapes, list) and len(shapes) == len(names)):
            raise ModuleError(f"{self}: expected the list [{', '.join(names)}], got data of shape {shapes}")
        x = shapes[0] if len(names) > 1 else shapes
        steps, batch = self._swappedShape(x), self.hintBatchSize or "N"
        fits = len(x) == 3 and x[2] == self.insize and steps[0] > 0 and self.hintBatchSize in (None, steps[1])
        form = f"({batch}, T, {self.insize})" if self.batchFirst else f"(T, {batch}, {self.insize}), time first"
        self._expect(fits, form, x)
        for name, given, wanted in zip(names[1:], shapes[1:], self._otherShapes(steps[1]), strict=False):
            if given != wanted:
                raise ModuleError(f"{self}: expected {name} of shape {wanted}, got {given}, as its data {x} is {form}")
        op = Recur(self.descRnn, bool(self.getSequences), givesState=bool(self.getState))
        result = op.infer(Spec(steps, np.dtype(self.calctype)))
        return (
            [self._swappedShape(spec.shape) for spec in result]
            if isinstance(result, list)
            else self._swappedShape(result.shape)
        )

    def gradShapeFrom(self, shape: Any) -> Nest[Shape]:
        first = leaves(plainShapes(shape))[0]
        if self.getSequences:
            steps, samples, _ = self._swappedShape(first)
        elif self._inShapes is None:
            raise ModuleError(f"{self}: the length of its input is known only after a forward pass")
        else:
            steps, samples = leaves(self._inShapes)[0][1 - self._sampleAxis], first[0]
        x, others = self._swappedShape((steps, samples, self.insize)), self._otherShapes(samples)
        return [x, *others] if others else x

    @property
    def _sampleAxis(self) -> int:  # type: ignore[override]
        return 0 if self.batchFirst else 1

    @property
    def _takesLists(self) -> bool:  # type: ignore[override]
        return bool(self.useLengths or self.useState)

    def _inputsNeeded(self) -> int:
        return len(self._inputNames())

    def _inputNames(self) -> list[str]:
        return ["x", *["lengths"] * bool(self.useLengths), *self.descRnn.states * bool(self.useState)]

    def _otherShapes(self, samples: int) -> list[Shape]:
        """Of the inputs after x."""
        return [(samples,) if name == "lengths" else self._stateShape(samples) for name in self._inputNames()[1:]]

    def _stateShape(self, samples: int) -> Shape:
        return self._swappedShape((self.descRnn.layers * self.descRnn.directions, samples, self.hsize))

    def _swappedShape(self, shape: Shape) -> Shape:
        """From the layer's order of axes to the op's, or back."""
        return (shape[1], shape[0], shape[2]) if self.batchFirst and len(shape) == 3 else shape

    def _swapped(self, array: Any) -> Any:
        return Permute((1, 0, 2))(array) if self.batchFirst and array is not None and array.ndim == 3 else array

    def _checkInput(self, data: Any) -> Any:
        if isNest(data) and not self._takesLists:
            hint = "to give it more, build it with useLengths=True or useState=True"
            raise ModuleError(f"{self}: expected one array, got a list of {len(data)}; {hint}")
        if self.useLengths and isNest(data) and len(data) > 1:
            data = [data[0], asIndices(self, data[1]), *data[2:]]
        return super()._checkInput(data)

    def _checkLengths(self, lengths: np.ndarray, steps: int) -> None:
        for extreme in (int(lengths.min(initial=0)), int(lengths.max(initial=0))):
            if not 0 <= extreme <= steps:
                raise ModuleError(f"{self}: expected lengths from 0 to the {steps} steps of its data, got {extreme}")

    def _multiplyAdds(self, shape: Any) -> tuple[int, int, int]:
        steps, weights = math.prod(leaves(plainShapes(shape))[0][:2]), self.descRnn.stacked(self.W)
        first = sum(part.w.size for part in weights[: self.descRnn.directions])
        return steps * first, steps * (sum(part.w.size + part.r.size for part in weights) - first), 0


def acquireRnnParams(descRnn: RnnLayout, w: GPUArray) -> tuple[GPUArray, list[Params]]:
    """Return a flat array in the layout of `rnn.descRnn`, such as `rnn.dw`, and views of it named as in `params`."""
    return w, descRnn.byGate(w)


def _orthogonal(size: int) -> np.ndarray:
    q, r = np.linalg.qr(np.random.normal(size=(size, size)))
    return q * np.copysign(1, r.diagonal())  # type: ignore[no-any-return]
