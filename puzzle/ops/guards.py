"""Checks of what the methods of a user's op give, so that a slip is named where it is made."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from puzzle.errors import ArrayError
from puzzle.ops.op import Op, Spec, Target


def guardMethods(cls: type[Op]) -> None:
    for name, guard in (("infer", _infer), ("forward", _forward), ("backward", _backward)):
        if name in vars(cls):
            setattr(cls, name, functools.partialmethod(guard, getattr(cls, name)))


def _infer(op: Op, method: Callable[..., Any], *operands: Spec | None) -> Spec | list[Spec]:
    found = method(op, *operands)
    specs = found if isinstance(found, list) else [found]
    if not all(isinstance(spec, Spec) for spec in specs):
        raise ArrayError(f"{type(op).__name__}.infer must return a Spec(shape, dtype) or a list of them, got {found!r}")
    specs = [Spec(tuple(map(int, spec.shape)), np.dtype(spec.dtype)) for spec in specs]
    return specs if isinstance(found, list) else specs[0]


def _forward(op: Op, method: Callable[..., Any], *operands: Any) -> tuple[Any, Any]:
    found = method(op, *operands)
    if not isinstance(found, tuple) or len(found) != 2:
        duty = "must return a pair: the result, or a list of them, and what backward needs"
        raise ArrayError(f"{type(op).__name__}.forward {duty}; got {type(found).__name__}")
    return found


def _backward(op: Op, method: Callable[..., Any], saved: Any, dy: Any, *targets: Target | None) -> None:
    """A variable's gradient is blended as soon as it is put, so it goes through a target of its own first."""
    held = {n: x for n, x in enumerate(targets) if x is not None and x.array is not None and n not in op.blendsInto}
    given = [Target() if place in held else target for place, target in enumerate(targets)]
    method(op, saved, dy, *given)
    for place, target in held.items():
        gradient, shape = given[place].gradient, target.array.shape  # type: ignore[union-attr]
        if gradient is None or np.shape(gradient) != shape:
            duty = f"{type(op).__name__}.backward must put a gradient of shape {shape} for operand {place}"
            raise ArrayError(f"{duty}, got {None if gradient is None else np.shape(gradient)}")
        target.put(gradient)
