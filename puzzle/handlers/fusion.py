"""Which neighbours run as one."""

import collections
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from puzzle.containers import Parallel, Sequential
from puzzle.device.devices import CPU, currentDevice
from puzzle.handlers.dataflow import BATCH_NORMS, Dataflow, Place, isStock, slotsIn
from puzzle.handlers.stages import ConvStage, ForkStage, LinearStage, NormStage, Stage, SumStage
from puzzle.kernels.conv import POOL_WINDOW
from puzzle.modules import Activation, Add, Conv2D, Linear, MaxPool2D, Module, Replicate, clip, leakyRelu, relu

Test = Callable[[Any], bool]

# What stages read from a module when they are made, rather than in each pass.
SETTINGS: dict[type, Callable[[Any], Any]] = {
    Activation: lambda module: (module.activation, module.slc, *module.actArgs),
    Conv2D: operator.methodcaller("_convolution"),
    MaxPool2D: operator.attrgetter("withMask", "size", "stride", "pad"),
    Replicate: operator.attrgetter("times"),
}


def traitsOf(net: Module) -> list[Any]:
    """All that a schedule depends on. While these stay equal, it can be used again."""
    traits: list[Any] = [currentDevice()]
    pending: list[Any] = [net]
    for module in pending:
        kind, children = type(module), module._children()
        # Modules go by id, as a user's may define ==. Holding each keeps its id from being given to another.
        traits += id(module), module, kind, isStock(module), module.train, module.frozen, module.calctype
        traits += map(id, module._watches())
        for var in module.vars.values():
            traits += var, var.frozen
        if children:
            pending += children.values()
            traits += len(pending), *map(id, module.graph if kind in (Sequential, Parallel) else ())
        elif kind in SETTINGS:
            traits.append(SETTINGS[kind](module))
    return traits


def stagesOf(flow: Dataflow, fuses: bool, forBackward: bool) -> list[Stage]:
    """In order. A stage stands where the last of its modules did, since by then all its inputs are there."""
    uses = collections.Counter(slot for place in flow.places for slot in slotsIn(place.source))
    uses.update(slotsIn(flow.result))
    soleReaders = {slot: place for place in flow.places for slot in slotsIn(place.source) if uses[slot] == 1}
    stages: list[Stage] = []
    taken: set[int] = set()
    for first in flow.places:
        if first.slot not in taken:
            run = Run(first, soleReaders, taken)
            kind = _fuse(run, forBackward) if fuses and first.isOurs else Stage
            stages.append((ForkStage if first.isOurs and type(first.module) is Replicate else kind)(run.places))
    return sorted(stages, key=lambda stage: stage.slot)


class Run:
    """Places of which each alone reads the one before it."""

    def __init__(self, first: Place, soleReaders: dict[int, Place], taken: set[int]) -> None:
        self.places, self._soleReaders, self._taken = [first], soleReaders, taken

    def take(self, fits: Test) -> bool:
        last = self.places[-1]
        reader = self._soleReaders.get(last.slot)
        if reader is None or not reader.isOurs or reader.slot in self._taken or not fits(reader.module):
            return False
        isWired = _joinsTwo(reader) if type(reader.module) is Add else reader.source == last.slot
        if isWired and reader.module.calctype == last.module.calctype:
            self.places.append(reader)
            self._taken.add(reader.slot)
        return self.places[-1] is reader


def _fuse(run: Run, forBackward: bool) -> type[Stage]:
    module: Any = run.places[0].module
    kind, isHalf = type(module), module.calctype == np.float16
    if kind is Conv2D:
        if not (forBackward or isHalf):
            run.take(lambda norm: type(norm) in BATCH_NORMS and not norm._tracks())
            if currentDevice() is CPU and run.take(lambda add: type(add) is Add):
                run.take(_isRelu)
                return ConvStage
        rectifies = run.take(_isRelu)
        isDepthwise = module.groups > 1 and module._filters()[1] == 1
        pools = not isDepthwise and module.dilation == (1, 1)  # The best kernels for the others do not.
        if pools and run.take(_isHalvingPool) and not rectifies:
            run.take(_isRelu)
        return ConvStage
    if kind in BATCH_NORMS and currentDevice() is CPU and not isHalf:  # Elsewhere no kernel does it all.
        run.take(lambda add: type(add) is Add)
        run.take(_isClamp)
        return NormStage
    if kind is Linear:
        run.take(_isRelu)
        return LinearStage
    return SumStage if kind is Add and _joinsTwo(run.places[0]) and run.take(_isRelu) else Stage


def _joinsTwo(place: Place) -> bool:
    return isinstance(place.source, list) and [type(item) for item in place.source] == [int, int]


def _isClamp(module: Module) -> bool:
    if type(module) is not Activation or module.slc is not None:
        return False
    # A `Clamp` takes a slope of zero for none, and so would hide an infinity that the layer turns into NaN.
    return module.activation in (relu, clip) or (module.activation == leakyRelu and module.actArgs[0] != 0)


def _isRelu(module: Any) -> bool:
    return _isClamp(module) and module.activation == relu


def _isHalvingPool(module: Module) -> bool:
    return type(module) is MaxPool2D and not module.withMask and module._window().plane == POOL_WINDOW
