"""Attention on tensor cores, in float16 or bfloat16, by cuDNN's fused `sdpa` and `sdpa_backward`."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from puzzle.backends.cuda.attention import maskSteps
from puzzle.backends.cuda.bfloat16 import BFLOAT16, bfloat16Obstacle, converted, operandType
from puzzle.backends.cuda.columns import dense
from puzzle.backends.cuda.cudnn_plan import USUAL_WORKSPACE, CudnnPlan, cudnn
from puzzle.backends.cuda.launch import blocksFor, kernel
from puzzle.core.array import GPUArray, Shape, allocate
from puzzle.core.devices import Device, currentDevice
from puzzle.kernels.attention import Dropping, Scoring
from puzzle.kernels.dispatch import HALF, SINGLE
from puzzle.kernels.layout import contiguous
from puzzle.kernels.random import drawWords

BITS, LENGTH, SEED = np.dtype(np.uint16), np.dtype(np.int32), np.dtype(np.int64)
# About -65,500 is added to a hidden score. Minus infinity would give NaN for a query that sees nothing.
HIDING_BITS = {HALF: 0xFBFF, BFLOAT16: 0xC780}
MOST_SEQUENCES = 65_535  # The limit of a grid's y and z. The frontend does not check it, so a launch might fail.

Tensor = tuple[Shape, Shape, np.dtype]  # With its strides.


class Form(NamedTuple):
    """All that a graph depends on. The shapes are (sequences, heads, rows, size), and rows lie outside heads."""

    queries: Shape
    keys: Shape
    dtype: np.dtype
    causal: bool
    mask: Shape | None
    hasLengths: bool
    dropout: float | None


class AttentionPlan(CudnnPlan):
    """Its inputs are q, k and v; for backward y, dy and the softmaxes; and then those of the `Form`'s options."""

    def __init__(self, form: Form, isBackward: bool) -> None:
        self._form, self._isBackward = form, isBackward
        super().__init__(form.dtype)
        self.index = next((n for n in self._buildable() if self.workspaceBytes(n) <= USUAL_WORKSPACE), None)

    def __call__(self, inputs: list[GPUArray], outputs: list[GPUArray]) -> None:
        self._launch(self.index, inputs, outputs)

    def _describe(self, graph: Any) -> None:
        form = self._form
        queries, keys = _byRow(form.queries, form.dtype), _byRow(form.keys, form.dtype)
        softmaxes = _inOrder((*form.queries[:3], 1), SINGLE)
        tensors = {"q": queries, "k": keys, "v": keys}
        tensors |= {"o": queries, "dO": queries, "stats": softmaxes} if self._isBackward else {}
        tensors |= {"bias": _inOrder(form.mask, form.dtype)} if form.mask else {}
        if form.hasLengths:
            tensors |= dict.fromkeys(("seq_len_q", "seq_len_kv"), _inOrder((form.queries[0], 1, 1, 1), LENGTH))

        arguments = {name: self._input(graph, *tensor) for name, tensor in tensors.items()}
        arguments |= {"attn_scale": form.queries[3] ** -0.5, "use_padding_mask": form.hasLengths}
        arguments |= {"diagonal_band_right_bound": 0} if form.causal else {}
        if form.dropout is not None:
            seed, offset = (self._input(graph, *_inOrder((1, 1, 1, 1), SEED)) for _ in range(2))
            arguments["dropout"] = form.dropout, seed, offset
        if self._isBackward:
            results, forms = graph.sdpa_backward(**arguments, use_deterministic_algorithm=True), [queries, keys, keys]
        else:
            results, forms = graph.sdpa(**arguments, generate_stats=True), [queries, softmaxes]
        for result, described in zip(results, forms, strict=True):
            self._output(result, *described)


class FusedAttention:
    """Both passes of one call. Spans are padded to one length, since cuDNN's packed form is not always repeatable."""

    def __init__(self, form: Form, scoring: Scoring, dropping: Dropping | None) -> None:
        self._form, self._scoring, self._dropping = form, scoring, dropping
        self._hidden, self._spans = dense(scoring.hidden), dense(scoring.spans)

    def forward(self, v: GPUArray) -> tuple[GPUArray, GPUArray]:
        q, k, v = map(self._given, (self._scoring.q, self._scoring.k, v))
        y, softmaxes = allocate(q.shape, q.dtype), allocate(self._form.queries[:3], SINGLE)
        if self._spans is not None:
            softmaxes.fill(0)  # cuDNN need not write those of the padding.
        _planOf(currentDevice(), self._form, False)([q, k, v, *self._options()], [y, softmaxes])
        self._zeroBlindRows(y)
        return self._taken(y, self._scoring.q), softmaxes

    def backward(self, v: GPUArray, y: GPUArray, softmaxes: GPUArray, dy: GPUArray) -> list[GPUArray] | None:
        """None if cuDNN has no plan for it."""
        if (plan := _planOf(currentDevice(), self._form, True)).index is None:
            return None
        operands = self._scoring.q, self._scoring.k, v
        given = list(map(self._given, (*operands, y, dy)))
        if self._hidden is not None:
            given[-1] = dy.copy() if given[-1] is dy else given[-1]
            self._zeroBlindRows(given[-1])
        gradients = [allocate(x.shape, x.dtype) for x in given[:3]]
        plan([*given, softmaxes, *self._options()], gradients)
        return list(map(self._taken, gradients, operands))

    def _given(self, x: GPUArray) -> GPUArray:
        x = converted(contiguous(x), self._form.dtype)
        if self._spans is None:
            return x
        padded = allocate((len(self._spans), self._form.queries[2], x.shape[-1]), x.dtype)
        self._moveRows("padSpans", padded.shape, x, padded)
        return padded

    def _taken(self, x: GPUArray, like: GPUArray) -> GPUArray:
        """The reverse of `_given`."""
        if self._spans is not None:
            padded, x = x, allocate(like.shape, x.dtype)
            self._moveRows("packSpans", padded.shape, padded, x)
        return converted(x, like.dtype)

    def _moveRows(self, name: str, padded: Shape, source: GPUArray, target: GPUArray) -> None:
        arguments = padded[1], self._spans, source.view(BITS), target.view(BITS)
        kernel("tokens", name).overPacks(math.prod(padded), padded[2], *arguments)

    def _options(self) -> list[GPUArray]:
        arrays = []
        if self._hidden is not None:
            arrays.append(bias := allocate(self._hidden.shape, BITS))
            bits = HIDING_BITS[self._form.dtype]
            kernel("tokens", "maskAsBias")([blocksFor(bias.size)], bias.size, self._hidden, bits, bias)
        if self._spans is not None:
            arrays += [lengths := allocate((len(self._spans),), LENGTH)] * 2
            kernel("tokens", "spanLengths")([blocksFor(lengths.size)], lengths.size, self._spans, lengths)
        if (dropping := self._dropping) is not None:  # cuDNN draws for itself, so our draw's first words are its seed.
            seed = drawWords(dropping.key, dropping.draw, dropping.firstWord, (2,)).copy()
            arrays += [seed, allocate((1,), SEED).fill(0)]
        return arrays

    def _zeroBlindRows(self, x: GPUArray) -> None:
        """A query that sees no key gives zeros and passes no gradient, whereas cuDNN spreads its weights."""
        if self._hidden is not None:
            (sequences, heads, queries, size), keys = self._form.queries, self._form.keys[2]
            sizes = sequences * heads * queries, queries, heads, size, keys, self._form.causal
            kernel("tokens", "zeroBlindRows").byWarp(*sizes, *maskSteps(self._hidden), self._hidden, x.view(BITS))


def attentionFor(scoring: Scoring, dropping: Dropping | None, longest: int) -> FusedAttention | None:
    """None unless cuDNN can do the forward pass; and with dropout the backward one too, as only it knows the masks."""
    q, k, heads, causal, hidden, spans = scoring
    dtype, size = operandType(q.dtype), q.shape[-1] // heads
    if dtype not in HIDING_BITS or k.dtype != q.dtype or not (q.size and k.size) or bfloat16Obstacle() or not cudnn():
        return None
    sequences, queries, keys = (len(q), q.shape[1], k.shape[1]) if spans is None else (len(spans), longest, longest)
    # A decoder's single queries meet more keys each time, and each shape takes a plan.
    if min(queries, keys) < 2 or size % 8 or sequences > MOST_SEQUENCES:
        return None
    shapes = (sequences, heads, queries, size), (sequences, k.shape[-1] // size, keys, size)
    mask, dropout = None if hidden is None else hidden.shape, None if dropping is None else float(dropping.share)
    form = Form(*shapes, dtype, causal, mask, spans is not None, dropout)
    needed = [False] if dropping is None else [False, True]
    isPlanned = all(_planOf(currentDevice(), form, isBackward).index is not None for isBackward in needed)
    return FusedAttention(form, scoring, dropping) if isPlanned else None


@functools.lru_cache(maxsize=1024)
def _planOf(device: Device, form: Form, isBackward: bool) -> AttentionPlan:
    return AttentionPlan(form, isBackward)


def _byRow(shape: Shape, dtype: np.dtype) -> Tensor:
    _, heads, rows, size = shape
    return shape, (rows * heads * size, size, heads * size, 1), dtype


def _inOrder(shape: Shape, dtype: np.dtype) -> Tensor:
    return shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), dtype
