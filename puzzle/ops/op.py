"""The unit of mathematics, and what its two passes are given."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any, ClassVar, NamedTuple, TypeVar, dataclass_transform

import numpy as np

from puzzle.core.array import GPUArray, Shape, upload, valuesOf
from puzzle.kernels.rearrange import Piece, assembled
from puzzle.kernels.vector import blendInto

Operand = TypeVar("Operand")

# While it is set, calling an op only notes it there.
currentTrace = ContextVar[Any]("currentTrace", default=None)


class Spec(NamedTuple):
    """The `shape` and the `dtype` of an array that need not exist yet."""

    shape: Shape
    dtype: np.dtype


class Target:
    """Where the gradient of one operand goes. An op's `backward` hands it over by `put`.

    An op that lists the operand in `blendsInto` may instead set `array` to momentum * array + scale * gradient.
    """

    __slots__ = ("array", "gradient", "momentum", "scale")

    def __init__(self, array: Any = None, scale: float = 1.0, momentum: float = 0.0) -> None:
        self.array, self.scale, self.momentum = array, scale, momentum
        self.gradient: Any = None

    def put(self, gradient: GPUArray | np.ndarray) -> None:
        """Take the operand's gradient, which has its shape."""
        self.gradient = gradient
        if self.array is not None:
            if not isinstance(gradient, GPUArray):  # A user's code may give it on the host.
                gradient = upload(valuesOf(gradient), self.array.dtype)
            blendInto(self.array, gradient, self.scale, self.momentum)

    def _putPiece(self, piece: Piece) -> None:
        """The gradients of an array's slices are added up later, in one array, as each would be mostly zeros."""
        if self.array is None and piece.values.dtype != np.float16:  # That could not add many one by one.
            self.gradient = piece
        else:
            self.put(assembled([piece]))


class Interning(type):
    """Ops with equal fields are one object, so a trace finds its plan by comparing addresses."""

    _living: ClassVar[weakref.WeakValueDictionary[Any, Any]] = weakref.WeakValueDictionary()

    @functools.lru_cache(maxsize=4096, typed=True)  # noqa: B019  Classes live for ever anyway.
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        op = super().__call__(*args, **kwargs)
        return Interning._living.setdefault((cls, *vars(op).values()), op)


@dataclass_transform(frozen_default=True, eq_default=False)
class Op(metaclass=Interning):
    """A function of arrays, with its derivative. A subclass's annotated attributes are its fields, which never change.

    Call an instance on its operands, in a module's `forward`. An operand is an array, None, or a number, which
    arrives as an array of no dimensions. All state is in operands: an op keeps nothing from one call to the next.
    """

    blendsInto: ClassVar[tuple[int, ...]] = ()  # The operands whose `Target` must come with an array.
    replayable: ClassVar[bool] = False  # Its passes read only its fields and operands, so a step may skip their Python.
    _builtIn: ClassVar[bool] = False
    _passesGradient: ClassVar[bool] = True
    _writesState: ClassVar[bool] = False  # At every step, even in evaluation.

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(cls, frozen=True, eq=False)
        cls._builtIn = cls.__module__.startswith("puzzle.")
        cls.replayable = vars(cls).get("replayable", cls._builtIn)
        if not cls._builtIn:
            from puzzle.ops.guards import guardMethods  # Late, as it needs this file.

            guardMethods(cls)

    def __call__(self, first: Operand, /, *others: Any) -> Operand:
        """In a module's `forward`, a stand-in for the result; anywhere else, the result itself."""
        trace = currentTrace.get()
        result: Operand = self.forward(first, *others)[0] if trace is None else trace.apply(self, (first, *others))
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(vars(self).values())

    def infer(self, *operands: Any) -> Any:
        """The result's `Spec`, or a list of them, given the operands'. By default it is that of the first."""
        return operands[0]

    def forward(self, *operands: Any) -> tuple[Any, Any]:
        """Return the result, or a list of them, and whatever `backward` will need."""
        raise NotImplementedError(f"{type(self).__name__} does not define forward")

    def backward(self, saved: Any, dy: Any, *targets: Any) -> None:
        """Given the result's gradient, `put` each operand's in its `Target`; that is None if nothing wants it."""
        raise NotImplementedError(f"{type(self).__name__} does not define backward")

    def _copying(self) -> Op:
        """If a plan has let its result be a view of its first operand, the form of it that copies instead."""
        return self

    def _multiplyAdds(self, result: Any, *operands: Any) -> int:
        """Those of its matrix products and convolutions, done the direct way. Only shapes are read."""
        return 0


def mayOverwrite(dy: GPUArray) -> bool:
    """Whether nothing but this backward pass holds the gradient. Whoever shares one pins it."""
    return not (dy._storage.pinned or dy._storage.readOnly)


def blendingOf(*targets: Target | None) -> tuple[float, float]:
    """The scale and the momentum, which the `blendsInto` targets of one op share."""
    for target in targets:
        if target is not None:
            return target.scale, target.momentum
    return 1.0, 0.0


def putEach(targets: Iterable[Target | None], gradients: Iterable[GPUArray | None]) -> None:
    """Operands beyond the last gradient have none."""
    for target, gradient in zip(targets, gradients, strict=False):
        if target is not None and gradient is not None:
            target.put(gradient)
