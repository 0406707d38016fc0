"""Recurrent layers: where their weights lie in one flat array, and their passes through time.

The inputs of all steps are projected by one product. A step is then one product and one fused formula.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from puzzle.core.array import GPUArray, Shape, allocate, copyInto, isContiguous, permuted
from puzzle.core.devices import CPU
from puzzle.errors import ArrayError
from puzzle.kernels.dispatch import SINGLE, Tunable, tunedPathIsOn
from puzzle.kernels.formula import Value, exp, tanh, where
from puzzle.kernels.fused import ElementwiseKernel, elementwise
from puzzle.kernels.layout import contiguous
from puzzle.kernels.matrix import matmul, sumColumns
from puzzle.kernels.vector import add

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


class Loop(NamedTuple):
    """Arrays are (T, features, N), and may be views of each other.

    Those of the formula all have H features, or are (1, H, N) to serve every step. `sums` has a multiple of H, and
    feature j of the formula reads only j, j + H, ...
    """

    states: GPUArray
    sums: GPUArray
    formula: ElementwiseKernel
    inputs: list[GPUArray]
    outputs: list[GPUArray]


@Tunable
def recur(weights: GPUArray, transposed: bool, loop: Loop) -> None:
    """For each t: sums[t] += weights @ states[t - 1], unless t is 0; then outputs[t] = formula(inputs[t])."""
    states, sums, formula, inputs, outputs = loop
    for t in range(len(sums)):
        if t and isContiguous(total := sums[t]):
            matmul(weights, states[t - 1], total, transposeA=transposed, beta=1.0)
        elif t:
            total += matmul(weights, states[t - 1], transposeA=transposed)
        results = [array[t % len(array)] for array in outputs]
        formula(*(array[t % len(array)] for array in inputs), out=results)


class Sweep:
    """One direction of one layer, run on x (T, N, features). Its `output` is (T, N, H).

    Its other arrays are (T, features, N). Those of states have a slot of zeros at each end of time, so step t is
    slot t + 1 in both directions.
    """

    gates: ClassVar[str]

    def __init__(self, x: GPUArray, weights: Weights, reverse: bool) -> None:
        self._x, self._weights, self._hsize = x, weights, weights.r.shape[1]
        self._earlier, self._way = slice(2, None) if reverse else slice(None, -2), -1 if reverse else 1

        inputs = matmul(_rows(x), weights.w, transposeB=True, bias=self._inputBias())
        self._gates = _stepwise(inputs.reshape(*x.shape[:2], len(weights.w)))
        self._h = self._emptyStates()
        self._forward(self._h[1:-1])
        self._states = _bySample(self._h)
        self.output = self._states[1:-1]

    def backward(self, dy: GPUArray, into: Weights, dx: GPUArray | None) -> None:
        """Set the weights' gradients, and add the input's to `dx`. It may write over dy."""
        dInputs, dRecurrent = self._backward(_stepwise(contiguous(dy)))
        inputRows = _rows(_bySample(dInputs))
        recurrentRows = inputRows if dRecurrent is dInputs else _rows(_bySample(dRecurrent))
        matmul(inputRows, _rows(self._x), into.w, transposeA=True)
        matmul(recurrentRows, _rows(self._states[self._earlier]), into.r, transposeA=True)
        sumColumns(inputRows, into.bw)
        if dRecurrent is dInputs:
            into.br.set(into.bw)
        else:
            sumColumns(recurrentRows, into.br)
        if dx is not None:
            matmul(inputRows, self._weights.w, _rows(dx), beta=1.0)

    def _forward(self, h: GPUArray) -> None:
        """Fill h, and leave in `_gates` what backward needs."""
        raise NotImplementedError

    def _backward(self, dh: GPUArray) -> tuple[GPUArray, GPUArray]:
        """Return the gradients of the input's and of the state's terms of the gates. It may add to dh."""
        raise NotImplementedError

    def _recur(self, backward: bool, loop: Loop) -> None:
        way = -self._way if backward else self._way
        operands = ([array[::way] for array in arrays] for arrays in (loop.inputs, loop.outputs))
        recur(self._weights.r, backward, Loop(loop.states[::way], loop.sums[::way], loop.formula, *operands))

    def _inputBias(self) -> GPUArray:
        return add(self._weights.bw, self._weights.br)

    def _empty(self, steps: int, features: int) -> GPUArray:
        """In the memory order of `_stepwise`."""
        samples, dtype = self._x.shape[1], self._x.dtype
        if _keepsFeaturesInnermost(self._x):
            return permuted(allocate((steps, samples, features), dtype), (0, 2, 1))
        return allocate((steps, features, samples), dtype)

    def _emptyStates(self) -> GPUArray:
        states = self._empty(len(self._x) + 2, self._hsize)
        states[:: len(states) - 1].fill(0)
        return states

    def _emptyGates(self) -> GPUArray:
        return self._empty(*self._gates.shape[:2])

    def _zeroCarry(self) -> GPUArray:
        return self._empty(1, self._hsize).fill(0)

    def _each(self, gates: GPUArray) -> list[GPUArray]:
        return [gates[:, first : first + self._hsize] for first in range(0, gates.shape[1], self._hsize)]


def _sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


class ReluSweep(Sweep):
    gates = "i"
    step = elementwise(lambda a: where(a < 0, 0, a))
    stepBack = elementwise(lambda dh, h: where(h > 0, dh, 0))

    def _forward(self, h: GPUArray) -> None:
        self._recur(False, Loop(h, self._gates, self.step, [self._gates], [h]))

    def _backward(self, dh: GPUArray) -> tuple[GPUArray, GPUArray]:
        dGates = self._emptyGates()
        self._recur(True, Loop(dGates, dh, self.stepBack, [dh, self._h[1:-1]], [dGates]))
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

    def _forward(self, h: GPUArray) -> None:
        self._c, gates = self._emptyStates(), self._each(self._gates)
        self._recur(False, Loop(h, self._gates, lstmStep, [*gates, self._c[self._earlier]], [*gates, self._c[1:-1], h]))

    def _backward(self, dh: GPUArray) -> tuple[GPUArray, GPUArray]:
        dGates, dc = self._emptyGates(), self._zeroCarry()
        kept = *self._each(self._gates), self._c[self._earlier], self._c[1:-1]
        self._recur(True, Loop(dGates, dh, lstmStepBack, [*kept, dh, dc], [*self._each(dGates), dc]))
        return dGates, dGates


@elementwise
def gruStep(r: Value, z: Value, n: Value, hr: Value, hz: Value, hn: Value, before: Value) -> Values:
    r, z = _sigmoid(r + hr), _sigmoid(z + hz)
    n = tanh(n + r * hn)
    return r, z, n, n + z * (before - n)


@elementwise
def gruStepBack(r: Value, z: Value, n: Value, hn: Value, before: Value, dh: Value, direct: Value) -> Values:
    dh = dh + direct  # What the next step took from this one's state past its gates.
    dn = dh * (1 - z) * (1 - n * n)
    dr, dz = dn * hn * r * (1 - r), dh * (before - n) * z * (1 - z)
    return dr, dz, dn, dr, dz, dn * r, dh * z


class GruSweep(Sweep):
    """The reset gate multiplies the state's term of the candidate, so those terms are kept apart."""

    gates = "rih"

    def _inputBias(self) -> GPUArray:
        return self._weights.bw

    def _forward(self, h: GPUArray) -> None:
        self._terms, gates = self._emptyGates(), self._each(self._gates)
        copyInto(self._terms, self._weights.br[:, None])
        inputs = [*gates, *self._each(self._terms), self._h[self._earlier]]
        self._recur(False, Loop(h, self._terms, gruStep, inputs, [*gates, h]))

    def _backward(self, dh: GPUArray) -> tuple[GPUArray, GPUArray]:
        dGates, dTerms, direct = self._emptyGates(), self._emptyGates(), self._zeroCarry()
        kept = *self._each(self._gates), self._each(self._terms)[2], self._h[self._earlier]
        results = [*self._each(dGates), *self._each(dTerms), direct]
        self._recur(True, Loop(dTerms, dh, gruStepBack, [*kept, dh, direct], results))
        return dGates, dTerms


SWEEPS: dict[str, type[Sweep]] = {"relu": ReluSweep, "tanh": TanhSweep, "lstm": LstmSweep, "gru": GruSweep}


def _rows(sequence: GPUArray) -> GPUArray:
    return sequence.reshape(-1, sequence.shape[2])


def _stepwise(sequence: GPUArray) -> GPUArray:
    """(T, N, features) as (T, features, N), in the memory order that suits `recur` here.

    The CPU's kernel takes it as it lies. For the others, a step's features are contiguous blocks, one for each gate.
    """
    view = permuted(sequence, (0, 2, 1))
    return view if _keepsFeaturesInnermost(sequence) else contiguous(view)


def _keepsFeaturesInnermost(array: GPUArray) -> bool:
    return array.device is CPU and array.dtype == SINGLE and tunedPathIsOn()


def _bySample(steps: GPUArray) -> GPUArray:
    return contiguous(permuted(steps, (0, 2, 1)))
