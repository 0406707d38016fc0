"""How handlers run a net: stage by stage, with arrays freed as soon as nothing needs them."""

import collections
from typing import Any

from puzzle.containers import Container
from puzzle.device.array import GPUArray
from puzzle.errors import ModuleError
from puzzle.handlers.dataflow import INPUT, Dataflow, Source, isStock, slotsIn
from puzzle.handlers.fusion import stagesOf
from puzzle.handlers.stages import Stage, drop
from puzzle.kernels.vector import add
from puzzle.modules import Glue, Module
from puzzle.modules.routing import sumGradients
from puzzle.nesting import isNest, pin, unpinned

Terms = list[tuple[Any, bool]]  # The parts of a slot's gradient, and whether each may be written over.


class Schedule:
    """It stands for the net as it is now. Without `opens` that is one stage; without `fuses`, one for each module."""

    def __init__(self, net: Module, opens: bool, forBackward: bool = True, fuses: bool = True) -> None:
        flow = Dataflow(net, opens)
        self.stages = stagesOf(flow, fuses, forBackward)
        self._net, self._forBackward, self._containers, self._result = net, forBackward, flow.containers, flow.result

        reads = [(slot, stage) for stage in self.stages for slot in slotsIn(stage.source)]
        reads += [(slot, None) for slot in slotsIn(flow.result)]  # type: ignore[misc]
        uses, lastReaders = collections.Counter(slot for slot, _ in reads), dict(reads)
        self._shared = {slot for slot, count in uses.items() if count > 1}
        self._spent = {stage: [x for x in slotsIn(stage.source) if lastReaders[x] is stage] for stage in self.stages}
        self._delayed = [stage for stage in self.stages if stage.slot - stage.places[0].slot >= len(stage.places)]
        if forBackward:
            # A Glue may run any module.
            self._planBackward(bool(flow.watched) or any(isinstance(module, Glue) for _, module in net._walk()))

    def forward(self, data: Any) -> Any:
        for container in self._containers:
            drop(container, container._transients)
        for stage in self._delayed:  # Another branch runs first, and must not take their arrays for this pass's.
            stage.free()
        values = {INPUT: data}
        for stage in self.stages:
            data = _gathered(values, stage.source)
            for slot in self._spent[stage]:
                values.pop(slot, None)
            try:
                values[stage.slot] = data = stage.forward(unpinned(data) if stage.module.inplace else data)
            except Exception as error:
                if stage.module is self._net:
                    raise
                raise stage.failure(error) from error
            if not self._forBackward:
                stage.free()
            if stage.slot in self._shared or (self._forBackward and stage.places[-1].module.gradUsesOutData):
                pin(data)
        return _gathered(values, self._result)

    def backward(self, grad: Any, momentum: float) -> None:
        """Blend into the variables' gradients. The input's own is not computed."""
        pin(grad)
        gradients: dict[int, Terms] = collections.defaultdict(list)
        _scatter(gradients, self._result, grad, False, self._net)
        for stage in reversed(self.stages):
            terms = gradients.pop(stage.slot, None)
            if terms and stage in self._updGrad:
                try:
                    grad, isSpare = terms.pop() if len(terms) == 1 else _summed(terms, stage.places[-1].module)
                    grad, updGrad = unpinned(grad) if stage.module.inplace else grad, self._updGrad[stage]
                    grad = stage.backward(grad, updGrad, momentum, isSpare)
                    if updGrad:
                        _scatter(gradients, stage.source, grad, stage.freshGradient, stage.module)
                except Exception as error:
                    if stage.module is self._net:
                        raise
                    raise stage.failure(error) from error
            stage.free()

    def _planBackward(self, runsAll: bool) -> None:
        """Gradients need not go further back than the first stages with something to learn."""
        self._updGrad: dict[Stage, bool] = {}
        wanted: set[int] = set()
        for stage in self.stages:
            updGrad = not wanted.isdisjoint(slotsIn(stage.source))
            if updGrad or runsAll or stage is self.stages[-1] or not _isIdle(stage):
                self._updGrad[stage] = updGrad
                wanted.add(stage.slot)

        # If backward writes each variable's gradient exactly once, none needs zeroing first.
        places = [place for stage in self.stages for place in stage.places]
        variables = [var for place in places for var in place.module.vars.values()]
        known = all(x.isOurs and x.module.train and not isinstance(x.module, Container | Glue) for x in places)
        self.canOverwriteGradients = known and len(set(variables)) == len(variables)


def _isIdle(stage: Stage) -> bool:
    inside = (module for place in stage.places for _, module in place.module._walk())
    return stage.frees and all(isStock(x) and all(var.frozen for var in x.vars.values()) for x in inside)


def _gathered(values: dict[int, Any], source: Source) -> Any:
    return [_gathered(values, item) for item in source] if isinstance(source, list) else values[source]


def _scatter(gradients: dict[int, Terms], source: Source, grad: Any, isFresh: bool, giver: Module) -> None:
    if not isinstance(source, list):
        gradients[source].append((grad, isFresh))
        return
    if not isinstance(grad, list | tuple) or len(grad) != len(source):
        got = f"a list of {len(grad)}" if isinstance(grad, list | tuple) else "one array"
        raise ModuleError(f"{giver}: expected a list of {len(source)} gradients, got {got}")
    if not isFresh:
        pin(grad)  # Its items may be one array.
    for item, part in zip(source, grad, strict=True):
        _scatter(gradients, item, part, isFresh, giver)


def _summed(terms: Terms, taker: Module) -> tuple[Any, bool]:
    if isNest(terms[0][0]):
        items = zip(*(term for term, _ in terms), strict=True)
        return [_summed([(part, False) for part in item], taker)[0] for item in items], False
    arrays: list[GPUArray] = [taker._onDevice(term) for term, _ in terms]
    spare = next((term for term, isSpare in terms if isSpare), None)
    if spare is not None and len(arrays) == 2 and arrays[0].dtype == arrays[1].dtype:
        return add(*arrays, out=spare), True
    return sumGradients(arrays), True
