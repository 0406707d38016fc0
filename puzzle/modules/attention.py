import math
from typing import Any

import numpy as np

from puzzle.core.arguments import realNumber, wholeNumber
from puzzle.core.array import GPUArray, Shape, numbersIn, to_gpu
from puzzle.core.nesting import Nest, isNest
from puzzle.errors import ModuleError
from puzzle.gpuarray import zeros
from puzzle.kernels.attention import attentionWeights
from puzzle.kernels.random import globalRng
from puzzle.modules.init_schemes import Scheme, createTensorWithScheme
from puzzle.modules.layer import Layer, plainShapes, valuesToCheck
from puzzle.modules.transient import Transient
from puzzle.ops.attention import Attend, Project, asFourAxes
from puzzle.ops.dense import Dense
from puzzle.plan.trace import Array
from puzzle.variable import Variable

SOURCES = {1: (0, 0, 0), 2: (0, 1, 1), 3: (0, 1, 2)}  # Which input gives the queries, the keys and the values.


class WeightsOnDemand(Transient):
    """No pass keeps the weights, which grow with the square of the length, so reading them works them out."""

    def __set_name__(self, owner: Any, name: str) -> None:
        self.name = name

    def __get__(self, module: Any, owner: Any = None) -> Any:
        if module is None or "scoring" not in vars(module):
            return super().__get__(module, owner)
        return module.scoring and attentionWeights(module.scoring)


class MultiHeadAttention(Layer):
    """softmax(Q K^T / sqrt(size / heads)) V for each head, with the heads joined and projected (Vaswani et al., 2017).

    Shapes: x (N, T, size) attends to itself; [x, memory] and [x, keys, values] attend to (N, S, size). The
    output is (N, T, size). With `causal`, position t sees only positions up to t. With `masked`, the list
    ends in a mask of any type, 1 or True where attention is allowed: (N, S) to hide padding, (N, T, S) or
    (N, heads, T, S), where any axis but the last may be 1. A position that sees nothing gives `bo`.

    The variables are Wq, Wk, Wv and Wo (size, size), applied as x W, and bq, bk, bv and bo (size,).
    `weights` (N, heads, T, S) are those of the last pass, before `dropout` zeroes some in train mode.
    """

    scoring: Any = Transient()
    weights: Any = WeightsOnDemand()

    _takesLists = True
    _sampleAxis = 0
    _rereadsInput = False

    def __init__(
        self,
        size: int,
        heads: int,
        causal: bool = False,
        masked: bool = False,
        dropout: float = 0.0,
        useBias: bool = True,
        initscheme: Scheme = None,
        wscale: float = 1.0,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        self.size, self.heads = wholeNumber(self, "size", size), wholeNumber(self, "heads", heads)
        if self.size % self.heads:
            raise ModuleError(f"{self}: size ({size}) must divide by heads ({heads})")
        self.causal, self.masked, self.useBias = causal, masked, useBias
        self.dropout = realNumber(self, "dropout", dropout, below=1)
        for part in "qkvo":
            self.setVar(f"W{part}", Variable(createTensorWithScheme(initscheme, (self.size, self.size), wscale)))
            if useBias:
                self.setVar(f"b{part}", Variable(zeros(self.size)))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"scoring": None} | state)
        vars(self).pop("weights", None)  # Version 0.1.0 kept them.

    def setVar(self, name: str, var: Variable) -> None:
        wanted = self.vars[name].data.shape if name in self.vars else None
        if isinstance(var, Variable) and wanted not in (None, var.data.shape):
            raise ModuleError(f"{self}: expected {name} of shape {wanted}, got {var.data.shape}")
        super().setVar(name, var)

    def forward(self, data: Any) -> Array:
        inputs, mask = self._inputs(data), data[-1] if self.masked else None
        if mask is not None and mask.dtype.kind != "b" and not np.all(abs(valuesToCheck(mask) - 0.5) < 1):
            raise ModuleError(f"{self}: a mask holds 1 where attention is allowed and 0 elsewhere, not scores to add")
        q, k, v = Project(SOURCES[len(inputs)])(*self._weights("q"), *self._weights("k"), *self._weights("v"), *inputs)
        dropout = self.dropout if self.train else 0.0
        key, draw = (globalRng._key, globalRng._nextDraw()) if dropout else (0, None)
        y = Attend(self.heads, bool(self.causal), dropout, key)(q, k, v, mask, draw)
        result: Array = Dense()(y, *self._weights("o"))
        return result

    def checkDataType(self, dtype: Any) -> None:
        super().checkDataType(self._inputs(dtype))

    def dataShapeFrom(self, shape: Nest[Shape]) -> Shape:
        shape = plainShapes(shape)
        shapes = self._expectList(shape) if self.masked or isinstance(shape, list) else shape
        hint = "" if self.masked else "; to give it a mask, build it with masked=True"
        if len(self._inputs(shapes)) not in SOURCES:
            raise ModuleError(f"{self}: expected one to three arrays{' and a mask' * self.masked}, got {shape}{hint}")
        queries, keys, values = self._sources(shapes)
        fits = all(len(x) == 3 and x[::2] == (queries[0], self.size) for x in (queries, keys)) and keys == values
        if not fits or not keys[1]:
            wanted = f"queries (N, T, {self.size}), and keys and values (N, S, {self.size})"
            raise ModuleError(f"{self}: expected {wanted}, got {shape}{hint * isinstance(shape, list)}")

        if self.masked:
            full, mask = (queries[0], self.heads, queries[1], keys[1]), asFourAxes(shapes[-1])
            if len(mask) != 4 or mask[3] != full[3] or any(n not in (1, m) for n, m in zip(mask, full, strict=True)):
                forms = f"{full[::3]}, {full[:1] + full[2:]} or {full}"
                raise ModuleError(f"{self}: expected a mask of shape {forms}, got {shapes[-1]}")
        return tuple(queries)

    def gradShapeFrom(self, shape: Shape) -> Nest[Shape]:
        return shape if self._inShapes is None and not self.masked else super().gradShapeFrom(shape)

    def _checkInput(self, data: Any) -> Any:
        if self.masked and isNest(data) and not isinstance(data[-1], GPUArray | Array):
            data = [*data[:-1], to_gpu(numbersIn(self, data[-1], ModuleError))]
        return super()._checkInput(data)

    def _multiplyAdds(self, shape: Any) -> tuple[int, int, int]:
        queries, keys, _ = self._sources(shape)
        ofQueries, ofKeys = (math.prod(part) * self.size for part in (queries, keys))
        return ofQueries + 2 * ofKeys, ofQueries, 2 * math.prod(queries) * keys[1]

    def _inputsNeeded(self) -> int:
        return 1 + bool(self.masked)

    def _inputs(self, data: Any) -> list[Any]:
        """All but the mask."""
        if not isinstance(data, list):
            return [data]
        return data[:-1] if self.masked else data

    def _sources(self, data: Any) -> list[Any]:
        inputs = self._inputs(data)
        return [inputs[index] for index in SOURCES[len(inputs)]]

    def _weights(self, part: str) -> tuple[Any, Any]:
        return getattr(self, f"W{part}"), getattr(self, f"b{part}") if self.useBias else None
