"""Recurrent layers: where their weights lie in one flat array, and their passes through time.

The inputs of all steps are projected by one product. A step is then one product and one fused formula.
Within a sweep each step's arrays are (features, N), which makes every gate a contiguous block and lets
the product read the recurrent weights where they lie.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from puzzle.device.array import GPUArray, Shape, allocate, permuted
from puzzle.errors import ArrayError
from puzzle.kernels.broadcast import repeatTo
from puzzle.kernels.formula import Value, exp, tanh, where
from puzzle.kernels.fused import elementwise
from puzzle.kernels.layout import contiguous
from puzzle.kernels.matrix import matmul, sumColumns

Values = tuple[Value, ...]


class Weights(NamedTuple):
    """Views for one direction of one layer, with the gates stacked along the first axis."""

    w: GPUArray
    r: GPUArray
    bw: GPUArray
    br: GPUArray


@dataclass(frozen=True)
class RnnLayout:
    """The flat array holds w and r of every layer and direction, and after them all bw and br."""

    insize: int
    hsize: int
    layers: int
    directions: int
    mode: str

    @property
    def size(self) -> int:
        return sum(map(math.prod, self._shapes()))

    def stacked(self, flat: GPUArray) -> list[Weights]:
        if flat.shape != (self.size,):
            raise ArrayError(f"expected recurrent weights of shape ({self.size},), got {flat.shape}")
        shapes = self._shapes()
        bounds = itertools.pairwise(itertools.accumulate(map(math.prod, shapes), initial=0))
        views = [flat[first:end].reshape(shape) for (first, end), shape in zip(bounds, shapes, strict=True)]
        half = len(views) // 2
        return [Weights(*views[j : j + 2], *views[half + j : half + j + 2]) for j in range(0, half, 2)]

    def byGate(self, flat: GPUArray) -> list[dict[str, GPUArray]]:
        gates = list(enumerate(SWEEPS[self.mode].gates))
        return [
            {
                kind + gate: view[k * self.hsize : (k + 1) * self.hsize]
                for kind, view in weights._asdict().items()
                for k, gate in gates
            }
            for weights in self.stacked(flat)
        ]

    def _shapes(self) -> list[Shape]:
        rows = len(SWEEPS[self.mode].gates) * self.hsize
        widths = [self.insize] * self.directions + [self.directions * self.hsize] * self.directions * (self.layers - 1)
        return [(rows, size) for width in widths for size in (width, self.hsize)] + [(rows,)] * (2 * len(widths))


class Sweep:
    """One direction of one layer, run on x (T, N, features). Its `output` is (T, N, H).

    Arrays of states have a slot of zeros at each end of time, so step t is slot t + 1 in both directions.
    """

    gates: ClassVar[str]

    def __init__(self, x: GPUArray, weights: Weights, reverse: bool) -> None:
        self._x, self._weights = x, weights
        steps, self._count = x.shape[:2]
        self._hsize = weights.r.shape[1]
        self._earlier = slice(2, None) if reverse else slice(None, -2)
        self._order = [(t, t + 2 if reverse else t) for t in range(steps)][:: -1 if reverse else 1]

        inputs = matmul(_rows(x), weights.w, transposeB=True, bias=self._inputBias())
        self._gates = _swapped(inputs.reshape(steps, self._count, len(weights.w)))
        self._h = self._zeroStates()
        self._forward()
        self._states = _swapped(self._h)
        self.output = self._states[1:-1]

    def backward(self, dy: GPUArray, into: Weights, dx: GPUArray | None) -> None:
        """Set the weights' gradients, and add the input's to `dx`."""
        dh = self._zeroStates()
        dh[1:-1] = _swapped(dy)
        dInputs, dRecurrent = self._backward(dh, contiguous(permuted(self._weights.r, (1, 0))))

        inputRows = _rows(_swapped(dInputs))
        recurrentRows = inputRows if dRecurrent is dInputs else _rows(_swapped(dRecurrent))
        matmul(inputRows, _rows(self._x), into.w, transposeA=True)
        matmul(recurrentRows, _rows(self._states[self._earlier]), into.r, transposeA=True)
        sumColumns(inputRows, into.bw)
        sumColumns(recurrentRows, into.br)
        if dx is not None:
            matmul(inputRows, self._weights.w, _rows(dx), beta=1.0)

    def _forward(self) -> None:
        """Fill `_h`, and leave in `_gates` what backward needs."""
        raise NotImplementedError

    def _backward(self, dh: GPUArray, rTransposed: GPUArray) -> tuple[GPUArray, GPUArray]:
        """Return the gradients of the input's and of the state's terms of the gates."""
        raise NotImplementedError

    def _inputBias(self) -> GPUArray:
        return self._weights.bw + self._weights.br

    def _zeroStates(self) -> GPUArray:
        return allocate((len(self._x) + 2, self._hsize, self._count), self._x.dtype).fill(0)

    def _emptyGates(self) -> GPUArray:
        return allocate(self._gates.shape, self._gates.dtype)

    def _each(self, gates: GPUArray) -> list[GPUArray]:
        return [gates[first : first + self._hsize] for first in range(0, len(gates), self._hsize)]


def _sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


class ReluSweep(Sweep):
    gates = "i"
    step = elementwise(lambda a: where(a < 0, 0, a))
    stepBack = elementwise(lambda dh, h: where(h > 0, dh, 0))

    def _forward(self) -> None:
        for t, before in self._order:
            self.step(matmul(self._weights.r, self._h[before], self._gates[t], beta=1.0), out=self._h[t + 1])

    def _backward(self, dh: GPUArray, rTransposed: GPUArray) -> tuple[GPUArray, GPUArray]:
        dGates = self._emptyGates()
        for t, before in reversed(self._order):
            matmul(rTransposed, self.stepBack(dh[t + 1], self._h[t + 1], out=dGates[t]), dh[before], beta=1.0)
        return dGates, dGates


class TanhSweep(ReluSweep):
    step = elementwise(tanh)
    stepBack = elementwise(lambda dh, h: dh * (1 - h * h))


@elementwise
def lstmStep(i: Value, f: Value, g: Value, o: Value, before: Value) -> Values:
    i, f, g, o = _sigmoid(i), _sigmoid(f), tanh(g), _sigmoid(o)
    c = f * before + i * g
    return i, f, g, o, c, o * tanh(c)


@elementwise
def lstmStepBack(i: Value, f: Value, g: Value, o: Value, before: Value, c: Value, dh: Value, dc: Value) -> Values:
    squashed = tanh(c)
    dc = dc + dh * o * (1 - squashed * squashed)
    return dc * g * i * (1 - i), dc * before * f * (1 - f), dc * i * (1 - g * g), dh * squashed * o * (1 - o), dc * f


class LstmSweep(Sweep):
    gates = "ifco"

    def _forward(self) -> None:
        self._c = self._zeroStates()
        for t, before in self._order:
            gates = self._each(matmul(self._weights.r, self._h[before], self._gates[t], beta=1.0))
            lstmStep(*gates, self._c[before], out=(*gates, self._c[t + 1], self._h[t + 1]))

    def _backward(self, dh: GPUArray, rTransposed: GPUArray) -> tuple[GPUArray, GPUArray]:
        dGates, dc = self._emptyGates(), dh[0].copy()
        for t, before in reversed(self._order):
            kept = *self._each(self._gates[t]), self._c[before], self._c[t + 1]
            lstmStepBack(*kept, dh[t + 1], dc, out=(*self._each(dGates[t]), dc))
            matmul(rTransposed, dGates[t], dh[before], beta=1.0)
        return dGates, dGates


@elementwise
def gruStep(r: Value, z: Value, n: Value, hr: Value, hz: Value, hn: Value, before: Value) -> Values:
    r, z = _sigmoid(r + hr), _sigmoid(z + hz)
    n = tanh(n + r * hn)
    return r, z, n, n + z * (before - n)


@elementwise
def gruStepBack(r: Value, z: Value, n: Value, hn: Value, before: Value, dh: Value, dBefore: Value) -> Values:
    dn = dh * (1 - z) * (1 - n * n)
    dr, dz = dn * hn * r * (1 - r), dh * (before - n) * z * (1 - z)
    return dr, dz, dn, dr, dz, dn * r, dBefore + dh * z


class GruSweep(Sweep):
    """The reset gate multiplies the state's term of the candidate, so those terms are kept apart."""

    gates = "rih"

    def _inputBias(self) -> GPUArray:
        return self._weights.bw

    def _forward(self) -> None:
        self._terms = repeatTo(self._weights.br.reshape(-1, 1), self._gates.shape)
        for t, before in self._order:
            gates, h = self._each(self._gates[t]), self._h[before]
            terms = self._each(matmul(self._weights.r, h, self._terms[t], beta=1.0))
            gruStep(*gates, *terms, h, out=(*gates, self._h[t + 1]))

    def _backward(self, dh: GPUArray, rTransposed: GPUArray) -> tuple[GPUArray, GPUArray]:
        dGates, dTerms = self._emptyGates(), self._emptyGates()
        for t, before in reversed(self._order):
            kept = *self._each(self._gates[t]), self._terms[t, 2 * self._hsize :], self._h[before]
            dBefore = dh[before]
            gruStepBack(*kept, dh[t + 1], dBefore, out=(*self._each(dGates[t]), *self._each(dTerms[t]), dBefore))
            matmul(rTransposed, dTerms[t], dBefore, beta=1.0)
        return dGates, dTerms


SWEEPS: dict[str, type[Sweep]] = {"relu": ReluSweep, "tanh": TanhSweep, "lstm": LstmSweep, "gru": GruSweep}


def _rows(sequence: GPUArray) -> GPUArray:
    return sequence.reshape(-1, sequence.shape[2])


def _swapped(matrices: GPUArray) -> GPUArray:
    return contiguous(permuted(matrices, (0, 2, 1)))
