"""Pairing a net's variables with an optimizer's states, however the net is edited."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from puzzle.core.access import addressOf
from puzzle.core.array import GPUArray, Shape, moveInto
from puzzle.modules.module import Module
from puzzle.optimizers.ranks import flatRoomFor
from puzzle.variable import Variable

State = dict[str, Any]
Setup = Callable[[Variable], State]
Step = tuple[Variable, State, str]  # What to update, and the path of the first of the net's variables in it.


class LocalStates:
    """A state for each variable, by its first path. What is new in the net starts afresh.

    `missed` has the number of the optimizer's steps that a path's variable took no part in, if there are any.
    """

    def __init__(self) -> None:
        self.variables: dict[str, Variable] = {}
        self.byPath: dict[str, State] = {}
        self.missed: dict[str, int] = {}
        self._forms: dict[str, Any] = {}

    @property
    def public(self) -> dict[Any, State]:
        return self.byPath

    def match(self, net: Module, setup: Setup, missed: int = 0) -> None:
        """Follow the net's edits. New variables have `missed` that many steps."""
        variables = {paths[0]: var for var, paths in net.getVarTable().items()}
        if self._formsOf(variables) == self._forms:
            return
        before = {form[:2]: path for path, form in self._forms.items()}
        kept = {path: before[form[:2]] for path, form in self._formsOf(variables).items() if form[:2] in before}
        self._renew(net, setup, variables, kept)
        counts = {path: self.missed.get(kept[path], 0) if path in kept else missed for path in variables}
        self.missed = {path: count for path, count in counts.items() if count and variables[path].grad is not None}
        self.variables, self._forms = variables, self._formsOf(variables)

    def steps(self, merge: bool) -> list[Step]:
        """In order. With `merge`, several variables may take theirs as one."""
        return [(var, self.byPath[path], path) for path, var in self.variables.items()]

    def gather(self) -> None:
        """Keep what was assigned to the states of the last `steps`."""

    def countMissed(self) -> None:
        for path, var in self.variables.items():
            if (var.frozen or not var.learnRate > 0) and var.grad is not None:
                self.missed[path] = self.missed.get(path, 0) + 1

    def _formsOf(self, variables: dict[str, Variable]) -> dict[str, Any]:
        """A variable keeps its state while the first two items of its form stay the same."""
        return {path: (var, var.grad is None or var.data.shape, var.data.dtype) for path, var in variables.items()}

    def _renew(self, net: Module, setup: Setup, variables: dict[str, Variable], kept: dict[str, str]) -> None:
        """`kept` has the earlier path of each variable that is not new."""
        states = {}
        for path, var in variables.items():
            earlier = self.byPath[kept[path]] if path in kept else {}
            if path in kept and self._forms[kept[path]][2] == var.data.dtype:
                states[path] = earlier
            else:
                states[path] = {} if var.grad is None else _carried(earlier, setup(var))
        self.byPath = states


class Pack(NamedTuple):
    """The variables of one dtype, end to end in the order of their paths."""

    whole: Variable
    state: State
    spans: dict[str, slice]

    def views(self, span: slice, shape: Shape) -> State:
        """The state of some elements."""
        return {name: x[span].reshape(shape) for name, x in self.state.items() if self._isPerElement(x)}

    def shared(self) -> State:
        return {name: x for name, x in self.state.items() if not self._isPerElement(x)}

    def _isPerElement(self, value: Any) -> bool:
        return getattr(value, "shape", None) == self.whole.data.shape


class GlobalStates(LocalStates):
    """A state for each dtype. `byPath` has views of it."""

    def __init__(self) -> None:
        super().__init__()
        self.packs: dict[np.dtype, Pack] = {}
        self._grouping: Any = None
        self._steps: list[Step] = []
        self._parts: list[tuple[Pack, State, State]] = []  # Each step's pack, its state, and what that began with.

    @property
    def public(self) -> dict[Any, State]:
        return ByType({dtype: pack.state for dtype, pack in self.packs.items()})

    def steps(self, merge: bool) -> list[Step]:
        grouping: dict[str, Any] = {path: _ratesOf(var) if merge else path for path, var in self.variables.items()}
        for path, count in self.missed.items():
            if self.variables[path]._learns:
                grouping[path] = grouping[path], count
        if grouping != self._grouping:
            self._grouping, self._parts = grouping, []
            self._steps = [
                self._run(pack, list(paths), merge)
                for pack in self.packs.values()
                for _, paths in itertools.groupby(pack.spans, grouping.get)
            ] + [(var, {}, path) for path, var in self.variables.items() if var.grad is None]
        for pack, state, given in self._parts:
            given.update(state if state is pack.state else pack.shared())
            state.update(given)
        return self._steps

    def gather(self) -> None:
        """All parts began with the same shared values, so a count, say, goes up once for a step."""
        for pack, state, given in self._parts:
            for name, old in given.items():
                if (new := state.get(name, old)) is old:
                    continue
                if name in self.byPath[next(iter(pack.spans))]:  # There are views of it, so it must stay in place.
                    old[...], state[name] = new, old
                else:
                    pack.state[name] = new

    def _run(self, pack: Pack, paths: list[str], merge: bool) -> Step:
        """One step for some neighbours with equal rates and as many steps behind them."""
        var, span = self.variables[paths[0]], slice(pack.spans[paths[0]].start, pack.spans[paths[-1]].stop)
        if merge:
            var = _viewOf(pack.whole, span, like=var)
        state = pack.state if merge and len(paths) == len(pack.spans) else {}
        self._parts.append((pack, state, pack.views(span, var.data.shape)))
        return var, state, paths[0]

    def _formsOf(self, variables: dict[str, Variable]) -> dict[str, Any]:
        return {
            path: (var, True) if var.grad is None else (var, var.data.shape, addressOf(var.data), addressOf(var.grad))
            for path, var in variables.items()
        }

    def _renew(self, net: Module, setup: Setup, variables: dict[str, Variable], kept: dict[str, str]) -> None:
        shared = {path: pack.shared() for pack in self.packs.values() for path in pack.spans}
        packs = {dtype: _packed(members, dtype, setup) for dtype, members in trainableByType(variables).items()}
        states = {}
        for pack in packs.values():
            for path, span in pack.spans.items():
                states[path] = pack.views(span, variables[path].data.shape)
                if path in kept:
                    _carried(self.byPath[kept[path]], states[path])
                    _carried(shared[kept[path]], pack.state)
        self.packs, self.byPath, self._grouping = packs, states, None
        renewViews(net)


def _viewOf(whole: Variable, span: slice, like: Variable) -> Variable:
    """Some of its elements, with the rates of `like`."""
    assert whole.grad is not None
    view = Variable(whole.data.ravel()[span], grad=whole.grad.ravel()[span])
    view.learnRate, view.momRate, view._wc, view.frozen = _ratesOf(like)
    return view


def renewViews(net: Module) -> None:
    """After variables have moved, since a module may keep views of its own."""
    for _, module in net._walk():
        for name, var in module.vars.items():
            module.setVar(name, var)


class ByType(dict[np.dtype, Any]):
    """Takes np.float32 for its dtype, which it equals but does not hash as."""

    def __missing__(self, key: Any) -> Any:
        for dtype, value in self.items():
            if dtype.type is key:
                return value
        raise KeyError(key)


def moveTogether(arrays: list[GPUArray], dtype: np.dtype) -> GPUArray:
    """Make the arrays views of a new flat one, end to end."""
    flat, places = flatRoomFor(arrays, dtype)
    for array, place in zip(arrays, places, strict=True):
        moveInto(array, place)
    return flat


def _packed(variables: dict[str, Variable], dtype: np.dtype, setup: Setup) -> Pack:
    data = [var.data for var in variables.values()]
    gradients = [var.grad for var in variables.values() if var.grad is not None]
    whole = Variable(moveTogether(data, dtype), grad=moveTogether(gradients, dtype))
    ends = list(itertools.accumulate((array.size for array in data), initial=0))
    return Pack(whole, setup(whole), dict(zip(variables, map(slice, ends, ends[1:]), strict=True)))


def trainableByType(variables: dict[str, Variable]) -> dict[np.dtype, dict[str, Variable]]:
    """In the order of their paths as text, which is that of a flat state."""
    groups: dict[np.dtype, dict[str, Variable]] = {}
    for path, var in sorted(variables.items()):
        if var.grad is not None:
            groups.setdefault(var.data.dtype, {})[path] = var
    return groups


def _ratesOf(var: Variable) -> tuple[Any, ...]:
    return var.learnRate, var.momRate, var._wc, var.frozen


def _carried(earlier: State, fresh: State) -> State:
    """Give a fresh state the values of an earlier one. Its arrays keep their types and places."""
    for name, old in earlier.items():
        if not isinstance(fresh.get(name), GPUArray | np.ndarray):
            fresh[name] = old
        elif fresh[name].shape == np.shape(old):
            fresh[name][...] = old
    return fresh
