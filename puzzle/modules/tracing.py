"""Finding the shapes inside a net without changing it: by the modules' own rules, and else by running them on zeros."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import random
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from puzzle.core.arguments import wholeNumber
from puzzle.core.nesting import shapesOf
from puzzle.core.tolerance import tolerating
from puzzle.errors import ModuleError
from puzzle.kernels.random import globalRng
from puzzle.modules.passes import Everything, capture
from puzzle.plan.dry import DryTrace

if TYPE_CHECKING:
    from puzzle.modules.module import Module

Shapes = dict[int, tuple[Any, Any]]  # Each module's input and output, by its id.

MOST_ZEROS = 1 << 22  # An input with more values is tried on a few samples instead.
FEW_SAMPLES = (2, 3, 4)


class UnknownShapeError(ModuleError):
    """A module has no rule for its output's shape, and does not run on its own."""


def checkedShapes(user: object, shape: Any) -> Any:
    """A tuple of sizes, or a list of such for several inputs."""
    if not isinstance(shape, list | tuple) or not shape:
        got = f"an array; pass its shape, {shape.shape}" if hasattr(shape, "shape") else f"{shape!r:.80}"
        raise ModuleError(f"{user}: expected a shape with its batch, like (1, 3, 32, 32), or a list of them; got {got}")
    if isinstance(shape[0], list | tuple):
        return [checkedShapes(user, item) for item in shape]
    return tuple(wholeNumber(user, "each size in a shape", size) for size in shape)


def dryRun(net: Module, shape: Any, opens: bool = True) -> tuple[Any, DryTrace]:
    """The output's shapes, and the trace that gives them. Unless it `opens` the parts, it asks them for theirs."""
    trace = DryTrace()
    trace.watched = set() if opens else Everything(opened=net)
    return shapesOf(captureDry(net, trace.inputsOf(shape, net.calctype), trace)), trace


def captureDry(net: Module, data: Any, trace: DryTrace) -> Any:
    """As `capture`, in eval mode. Nothing is computed or changed."""
    with _untouched([module for _, module in partsIn(net)]):
        return capture(net, data, trace)


def partsIn(net: Module, path: str = "") -> Iterator[tuple[str, Module]]:
    """The net and all that it runs, with their paths: parents first, and children in running order."""
    pending = [(path, net)]
    while pending:
        path, module = pending.pop()
        yield path, module
        pending += [(f"{path}.{name}" if path else name, child) for name, child in reversed(module._parts())]


def traced(net: Module, shape: Any) -> Shapes:
    """A module that the data never reaches has no entry."""
    paths = {id(module): path for path, module in partsIn(net)}
    modules, found = [module for _, module in partsIn(net)], Shapes()
    begun: set[int] = set()

    def follow(module: Module, given: Any) -> Any:
        if id(module) in begun:  # Its own check is asking, or a module that refers to it.
            return type(module).dataShapeFrom(module, given)
        begun.add(id(module))
        module._inShapes = given = _tidy(given)
        try:
            found.update(_shapesOf(module, given, found))
        except ModuleError as error:
            if module._parts() or not paths[id(module)]:
                raise
            kind = UnknownShapeError if isinstance(error, UnknownShapeError) else ModuleError
            raise kind(f"at {paths[id(module)]}, {error}") from error
        return found[id(module)][1]

    with _untouched(modules):
        for module in modules:
            vars(module)["dataShapeFrom"] = functools.partial(follow, module)
        try:
            follow(net, shape)
        except UnknownShapeError:  # It may read the modules before it, and they have not run.
            with contextlib.suppress(UnknownShapeError):
                return _tried(net, shape)
            raise
    return found


def _shapesOf(module: Module, shape: Any, found: Shapes) -> Shapes:
    if isinstance(shape, list) and module._builtIn and not module._takesLists:
        raise ModuleError(f"{module}: expected one array, got a list of {len(shape)}")
    if not module._modulesRead():
        module.checkDataShape(shape)
    if not module._hasUsersPass():
        return {id(module): (shape, _tidy(type(module).dataShapeFrom(module, shape)))}

    # A rule from a base class knows nothing of a subclass's forward pass.
    passes = {"dataShapeFrom", "updateData", "__call__", "_ownForward"}
    if "dataShapeFrom" in next(vars(cls) for cls in type(module).__mro__ if vars(cls).keys() & passes):
        with tolerating():
            result = _tidy(type(module).dataShapeFrom(module, shape))
            if all(id(child) in found for _, child in module._parts()):
                return {id(module): (shape, result)}
    return _tried(module, shape)


def _tried(module: Module, shape: Any) -> Shapes:
    """For a large batch, sizes that grow in step over a few small ones are taken to go on so."""
    sizes = list(_leaves(shape))
    batches = {size[0] if size else 0 for size in sizes}
    if sum(map(math.prod, sizes)) > MOST_ZEROS and len(batches) == 1 and (batch := batches.pop()) > sum(FEW_SAMPLES):
        with contextlib.suppress(ValueError, KeyError, TypeError):  # The first axis is more than a batch.
            runs = [_run(module, _withBatch(shape, count)) for count in FEW_SAMPLES]
            return {key: _continued([run[key] for run in runs], batch - FEW_SAMPLES[0]) for key in runs[0]}
    return _run(module, shape)


def _run(module: Module, shape: Any) -> Shapes:
    modules, errors = [part for _, part in partsIn(module)], []
    for dtype in (module.calctype, np.int32):  # The input may be indices.
        with _untouched(modules), np.errstate(all="ignore"):
            for part in modules:
                vars(part).pop("dataShapeFrom", None)
            try:
                module(_zeros(shape, dtype))
            except MemoryError:
                raise
            except Exception as error:
                errors.append(error)
                continue
            return {id(part): (part._inShapes, part._outShapes) for part in modules if part._outShapes is not None}
    raise UnknownShapeError(
        f"{module}: the shape of its output is unknown, since no dataShapeFrom gives it, and running it on zeros of "
        f"shape {shape} raised {type(errors[0]).__name__}: {errors[0]}"
    ) from errors[0]


@contextlib.contextmanager
def _untouched(modules: list[Module]) -> Iterator[None]:
    """In the block they are in eval mode, on copies of their attributes. Then ours write to none of their arrays."""
    originals = [vars(module) for module in modules]
    generators = np.random.get_state(), random.getstate(), dict(vars(globalRng))
    kept: dict[int, Any] = {id(module): module for module in modules}
    try:
        for module, original in zip(modules, originals, strict=True):
            state = original | dict.fromkeys((*module._transients, "_inShapes", "_outShapes")) | {"train": False}
            if module._hasUsersPass() and not module._builtIn:
                for name in state.keys() - {"dataShapeFrom"}:
                    with tolerating():  # A lock, an open file or the like is shared instead.
                        memo = dict(kept)
                        state[name], kept = copy.deepcopy(state[name], memo), memo
            module.__dict__ = state
        yield
    finally:
        for module, original in zip(modules, originals, strict=True):
            module.__dict__ = original
        np.random.set_state(generators[0])
        random.setstate(generators[1])
        vars(globalRng).update(generators[2])


def _tidy(shape: Any) -> Any:
    return list(map(_tidy, shape)) if shape and isinstance(shape[0], list | tuple) else tuple(map(int, shape))


def _leaves(shape: Any) -> Iterator[tuple[int, ...]]:
    yield from (leaf for item in shape for leaf in _leaves(item)) if isinstance(shape, list) else [shape]


def _zeros(shape: Any, dtype: Any) -> Any:
    return [_zeros(item, dtype) for item in shape] if isinstance(shape, list) else np.zeros(shape, dtype)


def _withBatch(shape: Any, count: int) -> Any:
    return [_withBatch(item, count) for item in shape] if isinstance(shape, list) else (count, *shape[1:])


def _continued(series: list[Any], steps: int) -> Any:
    """The term so many steps after the first of three, of sizes or of shapes."""
    if isinstance(series[0], list | tuple):
        return type(series[0])(_continued(list(items), steps) for items in zip(*series, strict=True))
    first, second, third = series
    if not 0 <= second - first == third - second:
        raise ValueError("the sizes do not grow evenly")
    return first + steps * (second - first)
