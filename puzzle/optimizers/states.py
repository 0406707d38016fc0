"""Pairing a net's variables with an optimizer's states, however the net is edited."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from puzzle.device.array import GPUArray, addressOf, moveInto
from puzzle.gpuarray import empty
from puzzle.modules.module import Module
from puzzle.variable import Variable

State = dict[str, Any]
Setup = Callable[[Variable], State]


class LocalStates:
    """A state for each variable, by its first path. What is new in the net starts afresh."""

    def __init__(self) -> None:
        self.variables: dict[str, Variable] = {}
        self.byPath: dict[str, State] = {}
        self._forms: dict[str, Any] = {}

    @property
    def public(self) -> dict[Any, State]:
        return self.byPath

    def match(self, net: Module, setup: Setup) -> list[tuple[Variable, State]]:
        """What to step, in order."""
        self.variables = {paths[0]: var for var, paths in net.getVarTable().items()}
        forms = {path: None if var.grad is None else var.data.shape for path, var in self.variables.items()}
        if forms != self._forms:
            kept = {path: self.byPath[path] for path, _ in forms.items() & self._forms.items()}
            self.byPath = {
                path: kept[path] if path in kept else {} if var.grad is None else setup(var)
                for path, var in self.variables.items()
            }
            self._forms = forms
        return [(var, self.byPath[path]) for path, var in self.variables.items()]


class Pack(NamedTuple):
    """The variables of one dtype, end to end in the order of their paths."""

    whole: Variable
    state: State
    members: list[tuple[Variable, slice]]

    def part(self, span: slice) -> State:
        """The state of some elements. What is not kept for each element is shared."""
        return {
            name: x[span] if getattr(x, "shape", None) == self.whole.data.shape else x for name, x in self.state.items()
        }


class GlobalStates(LocalStates):
    """A state for each dtype. `byPath` has views of it."""

    def __init__(self) -> None:
        super().__init__()
        self.packs: dict[np.dtype, Pack] = {}
        self._places: Any = None
        self._runs: tuple[Any, list[tuple[Variable, State]]] = None, []

    @property
    def public(self) -> dict[Any, State]:
        return {dtype: pack.state for dtype, pack in self.packs.items()}

    def match(self, net: Module, setup: Setup) -> list[tuple[Variable, State]]:
        self.variables = {paths[0]: var for var, paths in net.getVarTable().items()}
        if self._placesNow() != self._places:
            self._repack(net, setup)
        rates = [_ratesOf(var) for var in self.variables.values()]
        if rates != self._runs[0]:
            loose: list[tuple[Variable, State]] = [(var, {}) for var in self.variables.values() if var.grad is None]
            self._runs = rates, [run for pack in self.packs.values() for run in _runsOf(pack)] + loose
        return self._runs[1]

    def _placesNow(self) -> list[Any]:
        return [
            (path, var, var.grad is None or (addressOf(var.data), addressOf(var.grad)))
            for path, var in self.variables.items()
        ]

    def _repack(self, net: Module, setup: Setup) -> None:
        groups: dict[np.dtype, dict[str, Variable]] = {}
        for path, var in sorted(self.variables.items()):
            if var.grad is not None:
                groups.setdefault(var.data.dtype, {})[path] = var

        earlier, self.byPath, self.packs = self.byPath, {}, {}
        for dtype, variables in groups.items():
            pack = self.packs[dtype] = _packed(list(variables.values()), dtype, setup)
            for path, (var, span) in zip(variables, pack.members, strict=True):
                own = {name: x for name, x in pack.part(span).items() if x is not pack.state[name]}
                self.byPath[path] = {name: array.reshape(var.data.shape) for name, array in own.items()}
                for name, old in earlier.get(path, {}).items():
                    if old.shape == var.data.shape:
                        self.byPath[path][name][...] = old

        for _, module in net._walk():
            for name, var in module.vars.items():
                module.setVar(name, var)  # A module may keep views of its variables.
        self._places, self._runs = self._placesNow(), (None, [])


def _packed(variables: list[Variable], dtype: np.dtype, setup: Setup) -> Pack:
    ends = list(itertools.accumulate((var.data.size for var in variables), initial=0))
    members = list(zip(variables, map(slice, ends, ends[1:]), strict=True))
    data, grad = empty(ends[-1], dtype), empty(ends[-1], dtype)
    for var, span in members:
        assert var.grad is not None
        moveInto(var.data, data[span].reshape(var.data.shape))
        moveInto(var.grad, grad[span].reshape(var.data.shape))
    whole = Variable(data, grad=grad)
    return Pack(whole, setup(whole), members)


def _ratesOf(var: Variable) -> tuple[Any, ...]:
    return var.learnRate, var.momRate, var._wc, var.frozen


def _runsOf(pack: Pack) -> list[tuple[Variable, State]]:
    """One variable for each run of neighbours with equal rates."""
    runs = []
    for rates, members in itertools.groupby(pack.members, key=lambda member: _ratesOf(member[0])):
        spans = [span for _, span in members]
        span, grad = slice(spans[0].start, spans[-1].stop), pack.whole.grad
        assert isinstance(grad, GPUArray)
        var = Variable(pack.whole.data[span], grad=grad[span])
        var.learnRate, var.momRate, var._wc, var.frozen = rates
        runs.append((var, pack.state if len(spans) == len(pack.members) else pack.part(span)))
    return runs
