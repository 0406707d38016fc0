"""Operations whose derivatives the user supplies."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from puzzle.autodiff.array import Array
from puzzle.autodiff.host import deviceOf, swapped
from puzzle.core.array import GPUArray
from puzzle.errors import AutodiffError, NoGradientFuncError
from puzzle.ops.algebra.graph import Node, externalNode, fromHost, undifferentiable, widestFloat
from puzzle.ops.algebra.stand_in import instancesIn, refuseStandIns
from puzzle.ops.algebra.statistics import Statistics

Maker = Callable[..., Callable[[Any], Any]]
Key = int | str  # An argument's position or keyword.

KINDS = ("numpy", "puzzle")


class CustomOp:
    """A function of raw arrays. A `maker(output, *args, **kwargs)` returns a function from the output's gradient
    to an argument's. Those have no derivatives in turn, so a second order is an error.
    """

    def __init__(self, function: Callable[..., Any], kind: str) -> None:
        functools.update_wrapper(self, function)
        self._function, self._kind, self._name = function, kind, getattr(function, "__name__", "custom op")
        self._makers: dict[Key, tuple[Maker, int | None] | None] = {}  # With its place among several results.

    def def_grad(self, func: Maker, argnum: int = 0) -> "CustomOp":
        """For one positional argument."""
        self._makers[argnum] = func, None
        return self

    def def_grad_kw(self, func: Maker, key: str) -> "CustomOp":
        """For one keyword argument."""
        self._makers[key] = func, None
        return self

    def def_grad_zero(self, argnum: int = 0) -> "CustomOp":
        """The gradient of this argument is zero."""
        self._makers[argnum] = None
        return self

    def def_multiple_grad(self, func: Maker, argnums: Iterable[int]) -> "CustomOp":
        """For several at once: the maker's function returns a gradient for each."""
        self._makers |= {argnum: (func, place) for place, argnum in enumerate(argnums)}
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Array:
        Statistics.count(self._name, "numpy" if self._kind == "numpy" else None)
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        refuseStandIns(self._name, [*given.values()])
        keyed = [(key, array) for key, value in given.items() for array in instancesIn(value, Array)]
        arrays, inputs = [array for _, array in keyed], [array._asNode() for _, array in keyed]
        if any(node.isTraced for node in inputs):  # The makers run later, and must see host arrays as they are now.
            copies = {id(value): value.copy() for value in given.values() if isinstance(value, np.ndarray)}
            given = {key: swapped(value, copies) for key, value in given.items()}
        floats, device = widestFloat(arrays), deviceOf(arrays)

        def adopt(result: Any) -> GPUArray:
            return result if isinstance(result, GPUArray) else fromHost(result, floats, device)

        def invoke(function: Callable[..., Any], *first: Node) -> Any:
            raw = {id(array): self._raw(node) for array, node in zip(arrays, inputs, strict=True)}
            values = {key: swapped(value, raw) for key, value in given.items()}
            positional = [values.pop(position) for position in range(len(args))]
            return function(*map(self._raw, first), *positional, **values)

        def vjp(node: Node, gradient: Node, wanted: list[int]) -> Iterable[Node | None]:
            pulled = functools.cache(lambda maker: invoke(maker, node)(self._raw(gradient)))
            for key, array in map(keyed.__getitem__, wanted):
                if key not in self._makers or given[key] is not array:
                    raise NoGradientFuncError(f"{self._name} has no derivative for its argument {key!r}; see def_grad")
                if (entry := self._makers[key]) is None:
                    yield None
                    continue
                share = adopt(pulled(entry[0]) if entry[1] is None else pulled(entry[0])[entry[1]])
                yield undifferentiable(f"the gradient of {self._name}", share, [gradient, *inputs], "it is first order")

        with device:
            return Array(externalNode(self._name, adopt(invoke(self._function)), inputs, vjp))

    def _raw(self, node: Node) -> Any:
        return node.array().get() if self._kind == "numpy" else node.array()


def customop(op_type: str) -> Callable[[Callable[..., Any]], CustomOp]:
    """A decorator that makes a `CustomOp` of a function of NumPy arrays ("numpy") or of GPUArrays ("puzzle")."""
    if op_type not in KINDS:
        raise AutodiffError(f'write @customop("numpy") or @customop("puzzle"), got {op_type!r}')
    return lambda function: CustomOp(function, op_type)
