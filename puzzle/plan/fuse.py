"""Which neighbours run as one. A fused op is the first of them, with a field set."""

import collections
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from puzzle.kernels.conv import POOL_WINDOW
from puzzle.kernels.norm import Clamp
from puzzle.ops.activation import Activate
from puzzle.ops.arrange import Permute
from puzzle.ops.conv import Conv
from puzzle.ops.dense import Dense
from puzzle.ops.norm import BatchNorm
from puzzle.ops.op import Op
from puzzle.ops.pointwise import AddAll
from puzzle.ops.pool import MaxPool

Slots = tuple[int, ...]

NOTHING = 0  # The slot of every operand that is None.
RELU = Activate("relu")


class Step(NamedTuple):
    """An op, the slots that it reads and fills, and the places in the trace of the ops that it stands for."""

    op: Any
    operands: Slots
    results: Slots
    dtype: np.dtype | None  # Of its first result.
    members: tuple[int, ...]


class Aim(NamedTuple):
    forBackward: bool
    isOnCpu: bool


Fused = tuple[Op, Slots] | None
Rule = Callable[[Step, Step, Aim], Fused]


def fused(steps: Iterable[Step], live: frozenset[int], aim: Aim) -> list[Step]:
    """A fused step stands where the last of its members did, since by then all its operands are there."""
    steps = list(steps)
    readers = collections.Counter(slot for step in steps for slot in step.operands)
    kept: dict[int, Step] = {}
    producers: dict[int, int] = {}  # For a value with one reader, and which Python does not hold, the key of its step.
    for key, step in enumerate(steps):
        for slot in step.operands:
            first = kept.get(producers.get(slot, -1))
            rule = first and RULES.get((type(first.op), type(step.op)))
            if first and rule and first.dtype == step.dtype and (found := rule(first, step, aim)):
                del kept[producers[slot]]
                step = Step(*found, step.results, step.dtype, first.members + step.members)
                break
        kept[key] = step
        producers |= {slot: key for slot in step.results if readers[slot] == 1 and slot not in live}
    return [
        _asView(step) if type(step.op) is Permute and step.results[0] not in live else step for step in kept.values()
    ]


def _asView(step: Step) -> Step:
    """No op writes to what another has computed, so only Python could tell. The trace still copies an older array."""
    return step._replace(op=replace(step.op, mayShare=True))


def _rectifiedProduct(dense: Step, then: Step, aim: Aim) -> Fused:
    return (replace(dense.op, relu=True), dense.operands) if then.op is RELU and not dense.op.relu else None


def _rectifiedSum(add: Step, then: Step, aim: Aim) -> Fused:
    return _rectifiedProduct(add, then, aim) if len(add.operands) == 2 else None


def _rectifiedConv(conv: Step, then: Step, aim: Aim) -> Fused:
    return _rectifiedProduct(conv, then, aim) if conv.op.geometry.window.depth is None else None


def _pooledConv(conv: Step, pool: Step, aim: Aim) -> Fused:
    op, window = conv.op, pool.op.window
    suits = not op.isDepthwise and op.geometry.window.plane.dilation == (1, 1)  # The others' best kernels do not pool.
    if suits and window.depth is None and window.plane == POOL_WINDOW and not op.pool and not _hasShortcut(conv):
        return replace(op, pool=True), conv.operands
    return None


def _foldedNorm(conv: Step, norm: Step, aim: Aim) -> Fused:
    isPlain = len(conv.operands) == 4 and not (conv.op.relu or conv.op.pool) and _isOverImages(conv)
    if isPlain and not (aim.forBackward or norm.op.tracks or conv.dtype == np.float16):
        return replace(conv.op, epsilon=norm.op.epsilon), (*conv.operands, NOTHING, *norm.operands[2:6])
    return None


def _convOntoShortcut(conv: Step, add: Step, aim: Aim) -> Fused:
    isPlain = not (conv.op.relu or conv.op.pool or _hasShortcut(conv)) and _isOverImages(conv)
    if isPlain and aim.isOnCpu and not aim.forBackward and len(add.operands) == 2 and conv.dtype != np.float16:
        return conv.op, (*conv.operands[:4], _otherTerm(conv, add), *conv.operands[5:])
    return None


def _normOntoShortcut(norm: Step, add: Step, aim: Aim) -> Fused:
    if _takesInNeighbours(norm, aim) and not norm.op.adds and len(add.operands) == 2:
        return replace(norm.op, adds=True), (norm.operands[0], _otherTerm(norm, add), *norm.operands[2:])
    return None


def _clampedNorm(norm: Step, then: Step, aim: Aim) -> Fused:
    kind, args = then.op.kind, [float(np.dtype(then.dtype).type(arg)) for arg in then.op.args]
    # A `Clamp` takes a slope of zero for none, and so would hide an infinity that the layer turns into NaN.
    isClamp = (
        kind in ("relu", "clip") or (kind == "leakyRelu" and args[0] != 0) or (kind == "silu" and not norm.op.adds)
    )
    return (
        (replace(norm.op, clamp=Clamp.of(kind, args)), norm.operands)
        if isClamp and then.op.span is None and _takesInNeighbours(norm, aim)
        else None
    )


def _pooledNorm(norm: Step, pool: Step, aim: Aim) -> Fused:
    keepsOrder = not (norm.op.adds or (norm.op.clamp or Clamp()).smooth)  # No leaky slope is negative.
    if keepsOrder and norm.op.pool is None and _hasFusedKernels(norm, aim):
        return replace(norm.op, pool=pool.op.window), norm.operands
    return None


def _takesInNeighbours(norm: Step, aim: Aim) -> bool:
    return _hasFusedKernels(norm, aim) and norm.op.clamp is None


def _hasFusedKernels(norm: Step, aim: Aim) -> bool:
    """Only the CPU has kernels that do a norm and its neighbours at once, and not in float16."""
    return aim.isOnCpu and norm.dtype != np.float16


def _isOverImages(conv: Step) -> bool:
    return len(conv.op.geometry.window.size) == 2


def _hasShortcut(conv: Step) -> bool:
    return conv.operands[4:5] not in ((), (NOTHING,))


def _otherTerm(term: Step, add: Step) -> int:
    return add.operands[add.operands[0] == term.results[0]]


RULES: dict[tuple[type, type], Rule] = {
    (Dense, Activate): _rectifiedProduct,
    (AddAll, Activate): _rectifiedSum,
    (Conv, Activate): _rectifiedConv,
    (Conv, MaxPool): _pooledConv,
    (Conv, BatchNorm): _foldedNorm,
    (Conv, AddAll): _convOntoShortcut,
    (BatchNorm, AddAll): _normOntoShortcut,
    (BatchNorm, Activate): _clampedNorm,
    (BatchNorm, MaxPool): _pooledNorm,
}
