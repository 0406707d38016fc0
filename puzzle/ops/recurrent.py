"""A stack of recurrent layers."""

import math
from typing import Any, NamedTuple

import numpy as np

from puzzle.core.array import GPUArray, Shape, allocate
from puzzle.kernels.layout import fill
from puzzle.kernels.portable import asType, widened
from puzzle.kernels.random import WORD, drawIntegers
from puzzle.kernels.rearrange import concatenate, split
from puzzle.kernels.recurrent import SWEEPS, RnnLayout, Sweep, zeroPastEnds
from puzzle.kernels.vector import add
from puzzle.ops.noise import Drop
from puzzle.ops.op import Op, Spec, Target, putEach


class RecurSaved(NamedTuple):
    fulldata: GPUArray
    layers: list[tuple[GPUArray | None, list[Sweep]]]  # Each one's dropout mask, and its directions.


class Recur(Op):
    """Over x (T, N, insize), with all the weights in one flat w. It gives the `sequences`, or each direction's end.

    The `lengths` (N,), from 0 to T, and the initial h and c (layers * directions, N, hsize) may be None. If it
    `givesState`, the final h, and an LSTM's c, follow its other results.
    With `dropout`, each layer after the first takes the number of a draw, from the generator with this `key`.
    """

    layout: RnnLayout
    sequences: bool
    dropout: float = 0.0
    key: int = 0
    givesState: bool = False

    def infer(self, x: Spec, *others: Spec) -> Spec | list[Spec]:
        (steps, samples, _), hsize, directions = x.shape, self.layout.hsize, self.layout.directions
        shapes: list[Shape] = (
            [(steps, samples, directions * hsize)] if self.sequences else [(samples, hsize)] * directions
        )
        shapes += [(self.layout.layers * directions, samples, hsize)] * len(self.layout.states) * self.givesState
        specs = [Spec(shape, x.dtype) for shape in shapes]
        return specs if len(specs) > 1 else specs[0]

    def forward(
        self,
        x: GPUArray,
        w: GPUArray,
        lengths: GPUArray | None,
        h: GPUArray | None,
        c: GPUArray | None,
        *draws: GPUArray | int,
    ) -> tuple[GPUArray | list[GPUArray], RecurSaved]:
        weights, directions, kind = self.layout.stacked(widened(w)), self.layout.directions, SWEEPS[self.layout.mode]
        sequence, initial, layers, live = (
            widened(x),
            [widened(state) for state in (h, c) if state is not None],
            [],
            None,
        )
        if lengths is not None:
            sequence = zeroPastEnds(sequence, lengths)  # NaN in the padding would reach the weights' gradient.
            live = zeroPastEnds(allocate((*x.shape[:2], self.layout.hsize), sequence.dtype).fill(1), lengths)
        for layer in range(self.layout.layers):
            rands = drawIntegers(self.key, draws[layer - 1], sequence.shape, WORD, 1) if draws and layer else None
            sequence = self._dropped(sequence, rands)
            sweeps = [
                kind(sequence, weights[n], j == 1, [state[n] for state in initial], live)
                for j, n in enumerate(range(layer * directions, (layer + 1) * directions))
            ]
            outputs = [sweep.output for sweep in sweeps]
            isPrivate = directions == 1 and not self.sequences  # Then no later layer can write to it.
            sequence = outputs[0] if isPrivate else concatenate(outputs, axis=2)
            layers.append((rands, sweeps))

        saved = RecurSaved(asType(sequence, x.dtype), layers)
        results = [saved.fulldata] if self.sequences else [asType(sweep.final[0].copy(), x.dtype) for sweep in sweeps]
        if self.givesState:
            results += _stacked([sweep.final for _, sweeps in layers for sweep in sweeps], x.dtype)
        return results if len(results) > 1 else results[0], saved

    def backward(
        self, saved: RecurSaved, dy: Any, dx: Target | None, dw: Target | None, *others: Target | None
    ) -> None:
        directions, dtype = self.layout.directions, saved.layers[0][1][0].output.dtype
        given = dy if isinstance(dy, list) else [dy]
        gradient = widened(given[0]) if self.sequences else fill(allocate(saved.fulldata.shape, dtype), 0)
        dFinal, dInitial = self._finalGradients(list(map(widened, given))), {}

        flat = allocate((self.layout.size,), dtype)  # Not rounded to float16, in which it may overflow until scaled.
        into = self.layout.stacked(flat)
        for layer, (rands, sweeps) in reversed(list(enumerate(saved.layers))):
            shape = (*gradient.shape[:2], into[layer * directions].w.shape[1])
            below = fill(allocate(shape, dtype), 0) if layer or dx is not None else None
            isOurs = directions == 1 and gradient is not given[0]
            for j, part in enumerate([gradient] if isOurs else split(gradient, [self.layout.hsize] * directions, 2)):
                n = layer * directions + j
                dInitial[n] = sweeps[j].backward(part, dFinal[n], into[n], below)
            gradient = gradient if below is None else self._dropped(below, rands)
        if dx is not None:
            dx.put(asType(gradient, saved.fulldata.dtype))
        if dw is not None:
            dw.put(flat)
        putEach(others[1:3], _stacked([dInitial[n] for n in sorted(dInitial)], saved.fulldata.dtype))

    def _multiplyAdds(self, result: Any, *operands: Any) -> int:
        matrices = [shape for shape in self.layout._shapes() if len(shape) == 2]
        return math.prod(operands[0].shape[:2]) * sum(map(math.prod, matrices))

    def _dropped(self, array: GPUArray, rands: GPUArray | None) -> GPUArray:
        return array if rands is None else Drop(self.dropout)(array, rands)

    def _finalGradients(self, given: list[GPUArray]) -> list[list[GPUArray]]:
        """For each sweep, given those of the results. Each direction's end is the last layer's final h."""
        directions = self.layout.directions
        ofStates = given[1 if self.sequences else directions :]
        found = [[state[n] for state in ofStates] for n in range(self.layout.layers * directions)]
        for own, end in zip(found[-directions:], () if self.sequences else given, strict=False):
            own[:1] = [add(own[0], end) if own else end]
        return found


def _stacked(bySweep: list[list[GPUArray]], dtype: np.dtype) -> list[GPUArray]:
    """Each kind of state as one new array."""
    return [asType(concatenate([state[None] for state in kind], 0), dtype) for kind in zip(*bySweep, strict=True)]
