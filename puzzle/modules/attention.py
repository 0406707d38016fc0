import math
from typing import Any

import numpy as np

from puzzle.arguments import realNumber, wholeNumber
from puzzle.device.array import GPUArray, Shape, numbersIn, to_gpu
from puzzle.device.recall import recalled
from puzzle.errors import ModuleError
from puzzle.gpuarray import zeros
from puzzle.kernels.attention import Attention
from puzzle.kernels.matrix import matmul, sumColumns
from puzzle.modules.dropout import RandomDrop
from puzzle.modules.init_schemes import Scheme, createTensorWithScheme
from puzzle.modules.layer import Layer, plainShapes
from puzzle.modules.transient import Transient
from puzzle.nesting import isNest, zerosLike
from puzzle.ops.dense import asMatrix, likeRows
from puzzle.variable import Variable

SOURCES = {1: (0, 0, 0), 2: (0, 1, 1), 3: (0, 1, 2)}  # Which input gives the queries, the keys and the values.


class MultiHeadAttention(Layer):
    """softmax(Q K^T / sqrt(size / heads)) V for each head, with the heads joined and projected (Vaswani et al., 2017).

    Shapes: x (N, T, size) attends to itself; [x, memory] and [x, keys, values] attend to (N, S, size). The
    output is (N, T, size). With `causal`, position t sees only positions up to t. With `masked`, the list
    ends in a mask of any type, 1 or True where attention is allowed: (N, S) to hide padding, (N, T, S) or
    (N, heads, T, S), where any axis but the last may be 1. A position that sees nothing gives `bo`.

    The variables are Wq, Wk, Wv and Wo (size, size), applied as x W, and bq, bk, bv and bo (size,).
    `weights` (N, heads, T, S) are those of the last pass, before `dropout` zeroes some in train mode.
    """

    weights: Any = Transient()
    _attention: Any = Transient()

    _takesLists = True
    _sampleAxis = 0
    _unreadByBackward = ("data",)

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

    def setVar(self, name: str, var: Variable) -> None:
        wanted = self.vars[name].data.shape if name in self.vars else None
        if isinstance(var, Variable) and wanted not in (None, var.data.shape):
            raise ModuleError(f"{self}: expected {name} of shape {wanted}, got {var.data.shape}")
        super().setVar(name, var)

    def updateData(self, data: Any) -> None:
        projections = [self._project(part, x) for part, x in zip("qkv", self._sources(data), strict=True)]
        count, length, _ = projections[0].shape
        kept = None
        if self.dropout and self.train:
            shape = count * self.heads, length, projections[1].shape[1]
            kept = RandomDrop(shape, self.dropout)(zeros(shape, np.promote_types(self.calctype, np.float32)).fill(1))
        mask = self._checkedMask(data[-1]) if self.masked else None
        self._attention = Attention(projections, self.heads, mask, self.causal, kept)
        self.weights, self.data = self._attention.weights, self._project("o", self._attention.output)

    def updateGrad(self, grad: GPUArray) -> None:
        inputs, gradients = self._inputs(self.inData), self._once(grad, self._projectionGradients)
        sums: list[Any] = [None] * len(inputs)
        for part, dy, index in zip("qkv", gradients, SOURCES[len(inputs)], strict=True):
            sums[index] = self._projectBack(part, dy, sums[index])
        self.grad = sums + [zerosLike(self.inData[-1])] * self.masked if isinstance(self.inData, list) else sums[0]

    def accGradParams(self, grad: GPUArray, scale: float = 1.0, momentum: float = 0.0) -> None:
        inputs = [*self._sources(self.inData), self._attention.output]
        for part, x, dy in zip("qkvo", inputs, [*self._once(grad, self._projectionGradients), grad], strict=True):
            if (dw := self._gradientOf(f"W{part}")) is not None:
                matmul(asMatrix(x), asMatrix(dy), dw, transposeA=True, alpha=scale, beta=momentum)
            if (db := self._gradientOf(f"b{part}")) is not None:
                sumColumns(asMatrix(dy), db, alpha=scale, beta=momentum)

    def checkDataType(self, dtype: Any) -> None:
        super().checkDataType(self._inputs(dtype))

    def dataShapeFrom(self, shape: Any) -> Shape:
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
            full, mask = (queries[0], self.heads, queries[1], keys[1]), _asFourAxes(shapes[-1])
            if len(mask) != 4 or mask[3] != full[3] or any(n not in (1, m) for n, m in zip(mask, full, strict=True)):
                forms = f"{full[::3]}, {full[:1] + full[2:]} or {full}"
                raise ModuleError(f"{self}: expected a mask of shape {forms}, got {shapes[-1]}")
        return tuple(queries)

    def gradShapeFrom(self, shape: Shape) -> Any:
        return shape if self._inShapes is None and not self.masked else super().gradShapeFrom(shape)

    def _admit(self, data: Any) -> Any:
        if self.masked and isNest(data) and not isinstance(data[-1], GPUArray):
            data = [*data[:-1], to_gpu(numbersIn(self, data[-1], ModuleError))]
        return super()._admit(data)

    def _multiplyAdds(self, shape: Any) -> tuple[int, int, int]:
        queries, keys, _ = self._sources(shape)
        ofQueries, ofKeys = (math.prod(part) * self.size for part in (queries, keys))
        return ofQueries + 2 * ofKeys, ofQueries, 2 * math.prod(queries) * keys[1]

    def _inputs(self, data: Any) -> list[Any]:
        return [data] if not isinstance(data, list) else data[:-1] if self.masked else data

    def _sources(self, data: Any) -> list[Any]:
        inputs = self._inputs(data)
        return [inputs[index] for index in SOURCES[len(inputs)]]

    def _checkedMask(self, mask: GPUArray) -> GPUArray:
        if mask.dtype.kind != "b" and not np.all(abs(recalled(mask) - 0.5) < 1):
            raise ModuleError(f"{self}: a mask holds 1 where attention is allowed and 0 elsewhere, not scores to add")
        return mask.reshape(_asFourAxes(mask.shape))

    def _project(self, part: str, x: GPUArray) -> GPUArray:
        bias = self.vars[f"b{part}"].data if self.useBias else None
        return likeRows(matmul(asMatrix(x), self.vars[f"W{part}"].data, bias=bias), x)

    def _projectBack(self, part: str, dy: GPUArray, addTo: GPUArray | None = None) -> GPUArray:
        out, beta = (None, 0.0) if addTo is None else (asMatrix(addTo), 1.0)
        return likeRows(matmul(asMatrix(dy), self.vars[f"W{part}"].data, out, transposeB=True, beta=beta), dy)

    def _projectionGradients(self, grad: GPUArray) -> list[GPUArray]:
        gradients: list[GPUArray] = self._attention.backward(self._projectBack("o", grad))
        return gradients


def _asFourAxes(shape: Shape) -> Shape:
    return (shape[0], *[1] * (4 - len(shape)), *shape[1:]) if len(shape) > 1 else shape
