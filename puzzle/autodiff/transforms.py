"""Functions that turn a function into its gradient."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from puzzle.autodiff.array import Array, nodesOf
from puzzle.autodiff.graph import Node, Tape, asFloat, inOrder, leaf, settle
from puzzle.autodiff.ops.structure import astype, identity
from puzzle.autodiff.program import apart
from puzzle.autodiff.replay import computePending, replayed
from puzzle.autodiff.reverse import gradients
from puzzle.device.devices import currentDevice
from puzzle.errors import AutodiffError
from puzzle.nesting import isNest


class Trace:
    """One call of function(*arguments), kept so that gradients can be pulled back through it.

    Arguments and results are arrays, or lists, tuples and dicts of them. An integer argument is passed on as
    it is, with no gradient, unless `asFloats`. Without `keepsResult`, work that only the result needs may be spared.
    """

    def __init__(
        self, function: Callable[..., Any], arguments: Sequence[Any], asFloats: bool = True, keepsResult: bool = True
    ) -> None:
        self._tape = Tape(computePending, sparesResult=not keepsResult)
        self._sources, self._asFloats = list[Node](), asFloats
        with self._tape:
            self._arguments = [mapLeaves(self._watched, argument) for argument in arguments]
            result = function(*self._arguments)
            if result is None:
                raise AutodiffError(f"{getattr(function, '__name__', function)} returned None, which has no gradient")
            self._outputs = list[Node]()
            result = mapLeaves(self._noted, result)
            if not keepsResult:
                result = {}  # The tape computes whatever is still held when it ends.
        self.result = mapLeaves(lambda array: Array(_released(array._node)), result)

    @property
    def isWatched(self) -> bool:
        """Whether a differentiation around this one needs its results."""
        return any(node.isTraced for node in self._outputs)

    def __deepcopy__(self, memo: Any) -> Trace:
        return self  # Nothing in it changes.

    def pullBack(self, seeds: Sequence[Node | None] | None = None) -> list[Any]:
        """For each argument, the gradient of the sum of the results, each times its seed."""
        with self._outputs[0].value.device if self._outputs else currentDevice():
            seeds = seeds or [None] * len(self._outputs)
            values = replayed(self._outputs, seeds, self._sources, self._tape)
            found = iter(self._stepByStep(seeds) if values is None else map(leaf, values))
        return [mapLeaves(lambda _: Array(next(found)), argument) for argument in self._arguments]

    def _stepByStep(self, seeds: Sequence[Node | None]) -> list[Node]:
        settle(inOrder(self._outputs, lambda node: self._tape in node.tapes))
        nodes = gradients(self._outputs, seeds, self._sources, self._tape)
        values = apart([node.array() for node in nodes], [seed.value for seed in seeds if seed is not None])
        return [node if node.isTraced else leaf(value) for node, value in zip(nodes, values, strict=True)]

    def _watched(self, argument: Any) -> Array:
        (node,) = nodesOf([argument])
        node = Array(astype(node, dtype=asFloat(node.dtype)) if self._asFloats else node)._node
        source = identity(node)  # A node of its own, which tells this use of the array from any other.
        source.tapes += (self._tape,) * (source.dtype.kind == "f")
        self._sources.append(source)
        return Array(source)

    def _noted(self, output: Any) -> Array:
        array = Array(nodesOf([output])[0])
        if not (array._node.pending and self._tape.sparesResult):
            array._node.current()
        self._outputs.append(array._node)
        return array


def grad_and_loss(func: Callable[..., Any], argnum: int | Sequence[int] = 0) -> Callable[..., tuple[Any, Any]]:
    """As `grad`, but the new function returns (gradient, what `func` returned)."""
    return _differentiated(func, argnum, keepsResult=True)


def _differentiated(func: Callable[..., Any], argnum: int | Sequence[int], keepsResult: bool) -> Callable[..., Any]:
    positions = np.atleast_1d(argnum).tolist()

    @functools.wraps(func)
    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if not all(isinstance(position, int) and -len(args) <= position < len(args) for position in positions):
            raise AutodiffError(f"argnum is {argnum!r}, but there are {len(args)} positional arguments")
        chosen = list(dict.fromkeys(position % len(args) for position in positions))

        @functools.wraps(func)
        def ofChosen(*traced: Any) -> Any:
            given = dict(zip(chosen, traced, strict=True))
            return func(*(given.get(position, arg) for position, arg in enumerate(args)), **kwargs)

        trace = Trace(ofChosen, [args[position] for position in chosen], keepsResult=keepsResult)
        found = dict(zip(chosen, trace.pullBack(), strict=True))
        results = [found[position % len(args)] for position in positions]
        return results[0] if len(results) == 1 else results, trace.result

    return differentiated


def grad(func: Callable[..., Any], argnum: int | Sequence[int] = 0) -> Callable[..., Any]:
    """A function with the arguments of `func`, which returns the gradient of the sum of all that `func` returns.

    It is with respect to the positional argument `argnum`; two or more of them give a list. Such an argument is a
    number, an array, or a list, tuple or dict of arrays. `grad` may be applied to its own result.
    """
    both = _differentiated(func, argnum, keepsResult=False)
    return functools.wraps(func)(lambda *args, **kwargs: both(*args, **kwargs)[0])


def quick_grad_check(
    fun: Callable[[Any], Any],
    arg: Any,
    verbose: bool = True,
    eps: float = 1e-2,
    rtol: float = 1e-2,
    atol: float = 1e-2,
    rs: np.random.RandomState | None = None,
) -> bool:
    """Whether the gradient agrees with a central difference, over a step of `eps` along one random direction."""
    starts = [np.asarray(array, np.float64) for array in _leavesOf(arg)]
    directions = [(rs or np.random.RandomState()).standard_normal(start.shape) for start in starts]
    length = math.hypot(*map(np.linalg.norm, directions))

    def at(step: float) -> Any:
        moved = (np.asarray(x + step / length * direction) for x, direction in zip(starts, directions, strict=True))
        return mapLeaves(lambda _: Array(nodesOf([next(moved)], np.dtype(np.float64))[0]), arg)

    def total(step: float) -> float:
        return float(sum(np.asarray(output, np.float64).sum() for output in _leavesOf(fun(at(step)))))

    numeric = (total(eps / 2) - total(-eps / 2)) / eps
    slopes = zip(_leavesOf(grad(fun)(at(0))), directions, strict=True)
    analytic = sum(np.sum(slope.asnumpy() * direction) for slope, direction in slopes) / length
    passed = bool(np.isclose(numeric, analytic, rtol, atol))
    if verbose:
        print(
            f"The gradient {'agrees' if passed else 'is wrong'}: {analytic:.6g}, against {numeric:.6g} by differences"
        )
    return passed


def mapLeaves(function: Callable[[Any], Any], data: Any) -> Any:
    """Like `mapArrays`, but it keeps tuples and also enters dicts."""
    if isinstance(data, dict):
        return {key: mapLeaves(function, item) for key, item in data.items()}
    if isinstance(data, list | tuple) and any(isinstance(item, dict) or isNest([item]) for item in data):
        items = [mapLeaves(function, item) for item in data]
        return type(data)(*items) if hasattr(data, "_fields") else type(data)(items)
    return function(data)


def _leavesOf(data: Any) -> list[Any]:
    leaves: list[Any] = []
    mapLeaves(leaves.append, data)
    return leaves


def _released(node: Node) -> Node:
    """Without its history, unless an outer differentiation needs that."""
    return node if node.isTraced else leaf(node.value)
