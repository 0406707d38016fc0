"""Running modules without changing them, and with their random numbers held fixed."""

import copy
import inspect
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from puzzle.core.array import GPUArray, moveInto
from puzzle.core.introspection import namedBy
from puzzle.core.tolerance import tolerating
from puzzle.kernels.random import RandomGenerator, globalRng


class Sandbox:
    """Within `with`, some objects work on copies of their attributes; `shared` ones are referred to, not copied.

    The objects and their device arrays keep their identity, since closures, views and other modules may
    refer to them. On leaving, the objects, the arrays' values and all random generators are as before.
    """

    def __init__(self, objects: Iterable[Any], shared: Iterable[Any] = ()) -> None:
        self._objects = list(objects)
        self._kept = {id(item): item for item in (*self._objects, *shared)}

    def __enter__(self) -> "Sandbox":
        self._originals = [vars(item) for item in self._objects]

        # A first copy finds the device arrays and backs them up. The second is the one to work on.
        _, memo = self._copyStates(self._kept)
        arrays = [item for item in memo.get(id(memo), ()) if isinstance(item, GPUArray)]
        self._backups = [(array, array[...], array.version, memo[id(array)]) for array in arrays]
        copies, memo = self._copyStates(self._kept | {id(array): array for array in arrays})

        reachable = [globalRng, *memo.values(), *_namedByMethods(self._objects)]
        kinds = RandomGenerator, np.random.Generator, np.random.RandomState, random.Random
        generators = [np.random, random, *(x for x in reachable if isinstance(x, kinds))]
        self._rewinders = [_rewinder(x) for x in generators if not isinstance(x, random.SystemRandom)]
        self._install(copies)
        self.mark()
        return self

    def __exit__(self, *_: object) -> None:
        self.rewind()
        self._install(self._originals)
        for array, place, version, backup in self._backups:
            if array._storage is not place._storage:  # calcMode has moved it. The backup gives its values.
                moveInto(array.fill(0), place)
            if (version is None or array.version != version) and not array._storage.readOnly:
                array.set(backup)

    def mark(self) -> None:
        """Take the attributes as they are now as those that `rewind` returns to."""
        self._marked = [dict(vars(item)) for item in self._objects]

    def rewind(self) -> None:
        self._install(map(dict, self._marked))
        for rewinder in self._rewinders:
            rewinder()

    def _copyStates(self, kept: dict[int, Any]) -> tuple[list[dict[str, Any]], dict[int, Any]]:
        """Also returns deepcopy's memo, which maps ids to copies and lists the originals under its own id."""
        memo = dict(kept)
        return [{name: _copy(value, memo) for name, value in state.items()} for state in self._originals], memo

    def _install(self, states: Iterable[dict[str, Any]]) -> None:
        for item, state in zip(self._objects, states, strict=True):
            item.__dict__ = state


def _copy(value: Any, memo: dict[int, Any]) -> Any:
    known = len(memo)
    with tolerating():
        return copy.deepcopy(value, memo)
    for key in list(memo)[known:]:  # It holds a lock, an open file or the like, so it is shared instead.
        if key != id(memo) and not isinstance(memo[key], GPUArray):
            del memo[key]  # It may be half built.
    return value


def _namedByMethods(items: list[Any]) -> Iterator[Any]:
    """Class attributes, and the globals and enclosed variables of methods: a script's generator may be any."""
    classes = dict.fromkeys(cls for item in items for cls in type(item).__mro__ if not vars(cls).get("_builtIn"))
    members = [member for cls in classes for member in vars(cls).values()]
    methods = list(filter(inspect.isfunction, members))
    yield from members
    for names in {id(method.__globals__): method.__globals__ for method in methods}.values():
        yield from names.values()
    for method in methods:
        yield from namedBy(method)


def _rewinder(generator: Any) -> Callable[[], object]:
    if isinstance(generator, RandomGenerator):
        fields = dict(vars(generator))
        return lambda: vars(generator).update(fields)
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator.state
        return lambda: setattr(generator.bit_generator, "state", bits)
    if hasattr(generator, "get_state"):
        legacy = generator.get_state(legacy=False)
        return lambda: generator.set_state(legacy)
    state = generator.getstate()
    return lambda: generator.setstate(state)
