"""Functions that turn a function into its gradient."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from puzzle.autodiff.advice import MATRIX, isLabelled, reaches, warnCaller
from puzzle.autodiff.array import Array, nodeOf
from puzzle.autodiff.unlabelled import Unlabelled
from puzzle.core.array import GPUArray, numbersIn
from puzzle.core.console import say
from puzzle.core.devices import currentDevice
from puzzle.core.nesting import isNest
from puzzle.errors import AutodiffError
from puzzle.kernels.dispatch import DOUBLE, HALF
from puzzle.ops.algebra.graph import Node, asFloat, constant, inOrder, leaf, recorded
from puzzle.ops.algebra.structure import astype, identity
from puzzle.ops.algebra.tape import Tape, dropsGradient

DROPPED = (
    "an argument has a gradient of zero, as its values are used only by way of asnumpy(), item(), float() or the "
    "like; compute with puzzle.autodiff.numpy, or read them from np.stop_gradient(x) if that is meant"
)
UNFOLLOWED = (
    "the gradient is zero, as the function ignores its argument, and reading the same array from elsewhere counts "
    "only for floats from puzzle.autodiff.numpy; use the argument, or make the array with that np.array"
)
OVERFLOWED = "a float16 gradient is not finite; float16 overflows above 65504, so scale the loss down, or use float32"


class GradientCall:
    """One call of function(*arguments), kept so that gradients can be pulled back through it.

    Arguments and results are arrays, or lists, tuples and dicts of them. An integer argument is passed on as
    it is, with no gradient, unless `asFloats`. Without `keepsResult`, work that only the result needs may be spared.

    The function gets stand-ins. It may ignore one and read the array itself, as from a model; such uses then give
    its gradient, unless the array is among the `constants` that the function is also given.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        asFloats: bool = True,
        keepsResult: bool = True,
        constants: Sequence[Any] = (),
    ) -> None:
        self._dropped, self._outputs = list[Node](), list[Node]()
        self._tape, self._followingTape = Tape(self._dropped), Tape(self._dropped)
        self._held = _arraysApartFrom(constants, arguments)
        self._followingTape.followed = {id(x): self._followed(x) for x in self._held if _canBeFollowed(x)}
        self._sources: dict[Node, Node | None] = {}  # Each stand-in's node, and that of the array if it is followed.
        with self._tape:
            self._arguments = [mapLeaves(lambda x: self._standIn(x, function, asFloats), nest) for nest in arguments]
            with self._followingTape:
                # It gets lists and dicts of its own, which it may change.
                result = function(*[mapLeaves(lambda x: x, nest) for nest in self._arguments])
                if result is None:
                    name = getattr(function, "__name__", function)
                    raise AutodiffError(f"{name} returned None, which has no gradient")
                result = mapLeaves(lambda output: self._noted(output, keepsResult), result)
                if not keepsResult:
                    result = {}  # The tape computes whatever is still held when it ends.
        # Without their history, unless an outer differentiation needs that.
        self.result = mapLeaves(lambda x: Array(x._node if x._node.isTraced else leaf(x._node.value)), result)

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # Nothing in it changes.

    @property
    def isEnclosed(self) -> bool:
        """Whether a differentiation around this one needs its results."""
        return dropsGradient(*self._outputs)

    @property
    def hasHalves(self) -> bool:
        return HALF in [source.dtype for source in self._sources]

    def pullBack(self, seeds: Sequence[Node] = ()) -> list[Any]:
        """For each argument, the gradient of the sum of the results, each times its seed."""
        seeds, sources = seeds or [constant(1.0, y) for y in self._outputs], list(self._sources)
        with self._outputs[0].value.device if self._outputs else currentDevice():
            found = dict(zip(sources, self._tape.gradients(self._outputs, seeds, sources), strict=True))
            if instead := self._readFromElsewhere():
                shares = self._followingTape.gradients(self._outputs, seeds, list(instead.values()))
                found.update(zip(instead, shares, strict=True))
        nodes = iter(found.values())
        return [mapLeaves(lambda _: Array(next(nodes)), argument) for argument in self._arguments]

    def warnIfDropped(self, function: Any) -> None:
        """If an argument's values were read, but only by ways that no gradient follows."""
        if self._dropped:
            used, read = (set(inOrder(ends, self._isOnTape)) for ends in (self._outputs, self._dropped))
            for argument in self._arguments:
                nodes = {x for array in _leavesOf(argument) for x in (array._node, self._sources.get(array._node))}
                if nodes & read and not nodes & used:
                    warnCaller(DROPPED, function)

    def warnIfUnfollowed(self, function: Any) -> None:
        """If it ignores all its arguments, and can get at one in a form whose uses are not followed."""
        if not any(self._tape in node.tapes for node in self._outputs):
            lost = [x for x in self._held if isinstance(x, np.ndarray) or x.dtype.kind != "f"]
            if not any(map(self._isOnTape, self._outputs)):  # A GPUArray's own operators are not followed.
                lost += [x for x in self._held if isinstance(x, GPUArray)]
            if reaches(function, lost):
                warnCaller(UNFOLLOWED, function)

    def _isOnTape(self, node: Node) -> bool:
        return self._tape in node.tapes or self._followingTape in node.tapes

    def _readFromElsewhere(self) -> dict[Node, Node]:
        """For each stand-in that is not used while its array is, the node of that."""
        if not any(self._followingTape in node.tapes for node in self._outputs):
            return {}
        used = set(inOrder(self._outputs, self._isOnTape))
        return {source: node for source, node in self._sources.items() if node and node in used and source not in used}

    def _followed(self, array: Array | GPUArray) -> Node:
        node = nodeOf(array)
        node = recorded(node.array(), identity, [node])
        node.tapes += (self._followingTape,)
        return node

    def _standIn(self, argument: Any, function: Any, asFloats: bool) -> Array:
        node = nodeOf(argument)
        node = Array(astype(node, dtype=asFloat(node.dtype)) if asFloats else node)._node
        source = identity(node)  # A node of its own, which tells this use of the array from any other.
        if source.dtype.kind == "f":
            source.tapes += (self._tape,)
        self._sources[source] = self._followingTape.followed.get(id(argument))
        if isinstance(argument, np.matrix):
            warnCaller(MATRIX, function)
        return Unlabelled(source, argument, function) if isLabelled(argument) else Array(source)

    def _noted(self, output: Any, isKept: bool) -> Array:
        array = Array(output)
        if isKept or not array._node.pending:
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

        @functools.wraps(func)  # For its name in an error.
        def ofChosen(*traced: Any) -> Any:
            given = dict(zip(chosen, traced, strict=True))
            return func(*(given.get(position, arg) for position, arg in enumerate(args)), **kwargs)

        arguments = [args[position] for position in chosen]
        constants = [x for key, x in (*enumerate(args), *kwargs.items()) if key not in chosen]
        call = GradientCall(ofChosen, arguments, keepsResult=keepsResult, constants=constants)
        found = dict(zip(chosen, call.pullBack(), strict=True))

        call.warnIfDropped(func)
        call.warnIfUnfollowed(func)
        if call.hasHalves and not all(np.isfinite(x._values()._forReading()).all() for x in _leavesOf(found)):
            warnCaller(OVERFLOWED, func)
        results = [found[position % len(args)] for position in positions]
        return results[0] if len(results) == 1 else results, call.result

    return differentiated


def _arraysApartFrom(constants: Sequence[Any], arguments: Sequence[Any]) -> list[Any]:
    """Those in the arguments that the function is not also given as constants."""
    ids = set(map(id, constants))
    leaves = [x for argument in arguments if id(argument) not in ids for x in _leavesOf(argument)]
    return [x for x in leaves if id(x) not in ids and isinstance(x, Array | GPUArray | np.ndarray)]


def _canBeFollowed(array: Any) -> bool:
    """What an outer differentiation traces is a constant to this one."""
    if isinstance(array, np.ndarray) or array.dtype.kind != "f":
        return False
    return not (isinstance(array, Array) and array._node.needsGradient)


def grad(func: Callable[..., Any], argnum: int | Sequence[int] = 0) -> Callable[..., Any]:
    """A function with the arguments of `func`, which returns the gradient of the sum of all that `func` returns.

    It is with respect to the positional argument `argnum`; two or more of them give a list. Such an argument is a
    number, an array, or a list, tuple or dict of arrays. `grad` may be applied to its own result.
    If `func` ignores an `Array` argument and reads that same `Array` from elsewhere, those uses are differentiated.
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
    rs: "np.random.RandomState | None" = None,  # Quoted, or `import puzzle` would load numpy.random.
) -> bool:
    """Whether the gradient agrees with a central difference, over a step of `eps` along one random direction."""
    starts = [numbersIn("quick_grad_check", array, AutodiffError).astype(np.float64) for array in _leavesOf(arg)]
    directions = [(rs or np.random.RandomState()).standard_normal(start.shape) for start in starts]
    length = math.hypot(*map(np.linalg.norm, directions))

    def at(step: float) -> Any:
        moved = (np.asarray(x + step / length * direction) for x, direction in zip(starts, directions, strict=True))
        return mapLeaves(lambda _: Array(nodeOf(next(moved), DOUBLE)), arg)

    def bothSlopes(function: Callable[[Any], Any]) -> tuple[float, float]:
        high, low = (sum(np.asarray(y, DOUBLE).sum() for y in _leavesOf(function(at(x)))) for x in (eps / 2, -eps / 2))
        pairs = zip(_leavesOf(grad(function)(at(0))), directions, strict=True)
        return (high - low) / eps, sum(np.sum(slope.asnumpy() * direction) for slope, direction in pairs) / length

    def inPlaceOfArg(moved: Any) -> Any:
        tape = Tape([])
        tape.followed = {id(x): y._node for x, y in zip(_leavesOf(arg), _leavesOf(moved), strict=True)}
        with tape:
            return mapLeaves(Array, fun(moved))

    numeric, analytic = bothSlopes(fun)
    if numeric == analytic == 0:  # It may ignore its argument and read `arg` itself, which would pass unchecked.
        numeric, analytic = bothSlopes(inPlaceOfArg)
        if numeric == analytic == 0 and reaches(fun, [x for x in _leavesOf(arg) if isinstance(x, np.ndarray)]):
            warnCaller(UNFOLLOWED, fun)
    passed = bool(np.isclose(numeric, analytic, rtol, atol))
    if verbose:
        say(f"The gradient {'agrees' if passed else 'is wrong'}: {analytic:.6g}, against {numeric:.6g} by differences")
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
