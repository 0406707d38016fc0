"""A stack of recurrent layers."""

from typing import Any, NamedTuple

from puzzle.core.array import GPUArray, allocate
from puzzle.kernels.portable import asType, widened
from puzzle.kernels.random import WORD, drawIntegers
from puzzle.kernels.rearrange import concatenate, split
from puzzle.kernels.recurrent import SWEEPS, RnnLayout, Sweep
from puzzle.ops.noise import Drop
from puzzle.ops.op import Op, Spec, Target


class RecurSaved(NamedTuple):
    fulldata: GPUArray
    layers: list[tuple[GPUArray | None, list[Sweep]]]  # Each one's dropout mask, and its directions.


class Recur(Op):
    """Over x (T, N, insize), with all the weights in one flat w. It gives the `sequences`, or each direction's end.

    With `dropout`, each layer after the first takes the number of a draw, from the generator with this `key`.
    """

    layout: RnnLayout
    sequences: bool
    dropout: float = 0.0
    key: int = 0

    def infer(self, x: Spec, *others: Spec) -> Spec | list[Spec]:
        hsize, directions = self.layout.hsize, self.layout.directions
        if self.sequences:
            return Spec((*x.shape[:2], directions * hsize), x.dtype)
        end = Spec((x.shape[1], hsize), x.dtype)
        return [end] * directions if directions > 1 else end

    def forward(self, x: GPUArray, w: GPUArray, *draws: GPUArray | int) -> tuple[GPUArray | list[GPUArray], RecurSaved]:
        weights, directions, kind = self.layout.stacked(widened(w)), self.layout.directions, SWEEPS[self.layout.mode]
        sequence, layers = widened(x), []
        for layer in range(self.layout.layers):
            rands = drawIntegers(self.key, draws[layer - 1], sequence.shape, WORD, 1) if draws and layer else None
            sequence = self._dropped(sequence, rands)
            sweeps = [kind(sequence, weights[layer * directions + j], reverse=j == 1) for j in range(directions)]
            outputs = [sweep.output for sweep in sweeps]
            isPrivate = directions == 1 and not self.sequences  # Then no later layer can write to it.
            sequence = outputs[0] if isPrivate else concatenate(outputs, axis=2)
            layers.append((rands, sweeps))

        saved = RecurSaved(asType(sequence, x.dtype), layers)
        if self.sequences:
            return saved.fulldata, saved
        ends = [view.copy() for view in self._ends(saved.fulldata)]
        return ends if directions > 1 else ends[0], saved

    def backward(self, saved: RecurSaved, dy: Any, dx: Target | None, dw: Target | None, *draws: None) -> None:
        directions, dtype = self.layout.directions, saved.layers[0][1][0].output.dtype
        gradient = widened(dy) if self.sequences else allocate(saved.fulldata.shape, dtype).fill(0)
        if not self.sequences:
            for view, part in zip(self._ends(gradient), dy if directions > 1 else [dy], strict=True):
                view.set(part)

        flat = allocate((self.layout.size,), dtype)  # Not rounded to float16, in which it may overflow until scaled.
        into = self.layout.stacked(flat)
        for layer, (rands, sweeps) in reversed(list(enumerate(saved.layers))):
            shape = (*gradient.shape[:2], into[layer * directions].w.shape[1])
            below = allocate(shape, dtype).fill(0) if layer or dx is not None else None
            isOurs = directions == 1 and gradient is not dy
            for j, part in enumerate([gradient] if isOurs else split(gradient, [self.layout.hsize] * directions, 2)):
                sweeps[j].backward(part, into[layer * directions + j], below)
            gradient = gradient if below is None else self._dropped(below, rands)
        if dx is not None:
            dx.put(asType(gradient, saved.fulldata.dtype))
        if dw is not None:
            dw.put(flat)

    def _dropped(self, array: GPUArray, rands: GPUArray | None) -> GPUArray:
        return array if rands is None else Drop(self.dropout)(array, rands)

    def _ends(self, sequence: GPUArray) -> list[GPUArray]:
        """Views of each direction's last state."""
        hsize = self.layout.hsize
        return [sequence[-1, :, :hsize], sequence[0, :, hsize:]][: self.layout.directions]
