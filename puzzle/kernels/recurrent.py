"""Recurrent layers: where their weights lie in one flat array, and their passes through time.

The inputs of all steps are projected by one product. A step is then one product and one fused formula.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from puzzle.core.access import copyInto, isContiguous
from puzzle.core.array import GPUArray, Shape, allocate, permuted
from puzzle.core.devices import CPU
from puzzle.errors import ArrayError
from puzzle.kernels.dispatch import SINGLE, Tunable, tunedPathIsOn
from puzzle.kernels.formula import Value, exp, tanh, where
from puzzle.kernels.fused import ElementwiseKernel, elementwise
from puzzle.kernels.layout import broadcast, contiguous, copyStrided
from puzzle.kernels.matrix import matmul, sumColumns
from puzzle.kernels.portable import portable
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

    @property
    def states(self) -> str:
        """A letter for each state of a cell."""
        return SWEEPS[self.mode].states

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


@portable
def zeroPastEnds(x: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Of x (T, N, features), whose sample n has lengths[n] steps."""
    return np.where((np.arange(len(x), like=x)[:, None] < lengths)[..., None], x, 0)


@elementwise
def whereLive(x: Value, live: Value) -> Value:
    return where(live > 0, x, 0)


@functools.cache
def _holding(step: ElementwiseKernel, count: int, states: int) -> ElementwiseKernel:
    """A step of `count` arguments whose last results are states. It then takes `live`, and the states to hold."""

    def holdingStep(*args: Value) -> Values:
        results, (live, *earlier) = _asTuple(step._formula(*args[:count])), args[count:]
        held = (where(live > 0, new, old) for new, old in zip(results[-states:], earlier, strict=True))
        return *results[:-states], *held

    return ElementwiseKernel(holdingStep, count + 1 + states)


@functools.cache
def _passing(stepBack: ElementwiseKernel, kept: int, carries: int) -> ElementwiseKernel:
    """The reverse of `_holding`, for a formula of what was kept, dh and the carries, which are its last results too.

    It then takes `live`, and one more carry: the dh that held steps have passed on.
    """

    def passingStep(*args: Value) -> Values:
        dh, *carried, live, passed = args[kept:]
        dh = dh + passed
        results = _asTuple(stepBack._formula(*args[:kept], dh, *carried))
        idle = [0] * (len(results) - carries) + carried
        return *(where(live > 0, new, old) for new, old in zip(results, idle, strict=True)), where(live > 0, 0, dh)

    return ElementwiseKernel(passingStep, kept + carries + 3)


class Sweep:
    """One direction of one layer, run on x (T, N, features). Its `output` is (T, N, H).

    Its `states`, each (N, H), start as `initial` or at zero, and end as `final`. Where `live` (T, N, H) is 0, a step
    holds them and gives zeros, so both directions pass over a sample's padding.

    Its other arrays are (T, features, N). Those of states have a slot at each end of time, for the initial one, so
    step t is slot t + 1 in both directions.
    """

    gates: ClassVar[str]
    states: ClassVar[str] = "h"

    def __init__(
        self, x: GPUArray, weights: Weights, reverse: bool, initial: Sequence[GPUArray], live: GPUArray | None
    ) -> None:
        self._x, self._weights, self._hsize = x, weights, weights.r.shape[1]
        self._earlier, self._way = slice(2, None) if reverse else slice(None, -2), -1 if reverse else 1
        self._initial, self._live = initial, live

        inputs = matmul(_rows(x), weights.w, transposeB=True, bias=self._inputBias())
        self._gates = _stepwise(inputs.reshape(*x.shape[:2], len(weights.w)))
        self._histories = [self._emptyStates() for _ in self.states]
        for history, state in zip(self._histories, initial, strict=False):
            copyInto(self._atStep(history, 0), state)
        self._h = self._histories[0]
        self._runForward(self._forward(self._h[1:-1]))
        self._states = _bySample(self._h)
        self.output = self._states[1:-1] if live is None else whereLive(self._states[1:-1], live)

    @property
    def final(self) -> list[GPUArray]:
        """Views, which backward needs intact."""
        return [self._atStep(history, -2) for history in self._histories]

    def backward(self, dy: GPUArray, dFinal: Sequence[GPUArray], into: Weights, dx: GPUArray | None) -> list[GPUArray]:
        """Set the weights' gradients, add the input's to `dx`, and return the `initial` states'. It may write over dy.

        `dFinal` may leave out the later states, or all.
        """
        dh = _stepwise(contiguous(dy) if self._live is None else whereLive(contiguous(dy), self._live))
        carry = self._zeroCarry()
        for total, term in zip((dh, carry), dFinal, strict=False):
            add(end := self._atStep(total, -1), term, out=end)
        loop, dInputs = self._backward(dh, carry)
        dRecurrent, passed = loop.states, self._runBackward(loop)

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
        if not self._initial:
            return []
        throughGates = matmul(contiguous(self._atStep(dRecurrent, 0)), self._weights.r)
        dFirst, carried = add(throughGates, self._atStep(passed, 0)), self._atStep(carry, 0)
        return [dFirst, carried] if "c" in self.states else [add(dFirst, carried)]

    def _forward(self, h: GPUArray) -> Loop:
        """The loop that fills h, and leaves in `_gates` what backward needs. Its outputs end with c, if any, and h."""
        raise NotImplementedError

    def _backward(self, dh: GPUArray, carry: GPUArray) -> tuple[Loop, GPUArray]:
        """The loop whose `states` are the gradient of the state's terms of the gates; and that of the input's terms.

        Its inputs end with dh, and with `carry` if it has a use for one: c's gradient, or else a term of h's.
        """
        raise NotImplementedError

    def _runForward(self, loop: Loop) -> None:
        if self._initial:  # The loop takes no product at its first step.
            terms = matmul(contiguous(self._initial[0]), self._weights.r, transposeB=True)
            add(first := self._atStep(loop.sums, 0), terms, out=first)
        if self._live is not None:
            earlier = [history[self._earlier] for history in reversed(self._histories)]
            formula = _holding(loop.formula, len(loop.inputs), len(earlier))
            loop = loop._replace(formula=formula, inputs=[*loop.inputs, _stepwise(self._live), *earlier])
        self._recur(False, loop)

    def _runBackward(self, loop: Loop) -> GPUArray:
        """Returns the gradient that held steps have passed on to the initial h."""
        passed = self._zeroCarry()
        if self._live is not None:
            carries = int(loop.inputs[-1] is not loop.sums)
            formula = _passing(loop.formula, len(loop.inputs) - 1 - carries, carries)
            inputs = [*loop.inputs, _stepwise(self._live), passed]
            loop = Loop(loop.states, loop.sums, formula, inputs, [*loop.outputs, passed])
        self._recur(True, loop)
        return passed

    def _recur(self, backward: bool, loop: Loop) -> None:
        way = -self._way if backward else self._way
        operands = ([array[::way] for array in arrays] for arrays in (loop.inputs, loop.outputs))
        recur(self._weights.r, backward, Loop(loop.states[::way], loop.sums[::way], loop.formula, *operands))

    def _atStep(self, steps: GPUArray, index: int) -> GPUArray:
        """A view (N, features), with the index counted in this direction."""
        return permuted(steps[:: self._way][index], (1, 0))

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
    stepBack = elementwise(lambda h, dh: where(h > 0, dh, 0))

    def _forward(self, h: GPUArray) -> Loop:
        return Loop(h, self._gates, self.step, [self._gates], [h])

    def _backward(self, dh: GPUArray, carry: GPUArray) -> tuple[Loop, GPUArray]:
        dGates = self._emptyGates()
        return Loop(dGates, dh, self.stepBack, [self._h[1:-1], dh], [dGates]), dGates


class TanhSweep(ReluSweep):
    step = elementwise(tanh)
    stepBack = elementwise(lambda h, dh: dh * (1 - h * h))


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
    states = "hc"

    def _forward(self, h: GPUArray) -> Loop:
        self._c, gates = self._histories[1], self._each(self._gates)
        return Loop(h, self._gates, lstmStep, [*gates, self._c[self._earlier]], [*gates, self._c[1:-1], h])

    def _backward(self, dh: GPUArray, carry: GPUArray) -> tuple[Loop, GPUArray]:
        dGates = self._emptyGates()
        kept = *self._each(self._gates), self._c[self._earlier], self._c[1:-1]
        return Loop(dGates, dh, lstmStepBack, [*kept, dh, carry], [*self._each(dGates), carry]), dGates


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

    def _forward(self, h: GPUArray) -> Loop:
        self._terms, gates = self._emptyGates(), self._each(self._gates)
        copyStrided(self._terms, broadcast(self._weights.br[:, None], self._terms.shape))
        inputs = [*gates, *self._each(self._terms), self._h[self._earlier]]
        return Loop(h, self._terms, gruStep, inputs, [*gates, h])

    def _backward(self, dh: GPUArray, carry: GPUArray) -> tuple[Loop, GPUArray]:
        dGates, dTerms = self._emptyGates(), self._emptyGates()
        kept = *self._each(self._gates), self._each(self._terms)[2], self._h[self._earlier]
        results = [*self._each(dGates), *self._each(dTerms), carry]
        return Loop(dTerms, dh, gruStepBack, [*kept, dh, carry], results), dGates


SWEEPS: dict[str, type[Sweep]] = {"relu": ReluSweep, "tanh": TanhSweep, "lstm": LstmSweep, "gru": GruSweep}


def _asTuple(results: Value | Values) -> Values:
    return results if isinstance(results, tuple) else (results,)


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
