"""What `Module.predict` does. It is written here, as it needs a handler, and modules may not import those."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from puzzle.modules import Module
from puzzle.training.calculator import Calculator
from puzzle.training.indexed import Samples, asDataset
from puzzle.training.precision import precisionFor
from puzzle.training.streams import isStream

_creating = threading.Lock()


class Predictor(Calculator):
    """A net keeps its own from call to call, so that what has been recorded is replayed."""

    def __init__(self, net: Module) -> None:
        super().__init__(net)
        vars(self)["module"] = None  # Between calls. A cycle would keep the net's memory until the next collection.
        self._lock = threading.RLock()  # Or one thread would restore train mode under another.

    def __str__(self) -> str:
        return "predict"

    def __reduce__(self) -> tuple[Any, ...]:
        """It is only a cache, so copies and pickles of the net go without."""
        return type(None), ()

    def run(self, net: Module, data: Any, batchsize: int, mixedPrecision: bool | str) -> Any:
        with self._lock, modesKept(net):
            earlier = {"module": self.module, "_precision": self._precision}
            self._precision = precisionFor(self, mixedPrecision, trains=False)
            # A stream is not read ahead: it may call `predict` itself, and would wait for the lock for ever.
            vars(self).update(module=net, batchsize=batchsize, prefetch=not isStream(data))
            try:
                return self._outputsFor(asDataset(data, Samples), np.empty)
            finally:
                vars(self).update(earlier)


def predict(net: Module, data: Any, batchsize: int, mixedPrecision: bool | str) -> Any:
    if hasattr(data, "collate_fn"):  # PyTorch's DataLoader, whose batches have the parts of its data set's items.
        data = (_unlabelled(batch, net._inputsNeeded()) for batch in data)
    with _creating:
        if net._cachedPredictor is None:
            net._cachedPredictor = Predictor(net)
    return net._cachedPredictor.run(net, data, batchsize, mixedPrecision)


Module._runPredictor = predict


def _unlabelled(batch: Any, needed: int) -> Any:
    """The last part is the labels, as it is for `fit`, unless the net cannot do without it."""
    if not isinstance(batch, list | tuple):
        return batch
    inputs = batch[: max(needed, len(batch) - 1, 1)]
    return inputs[0] if len(inputs) == 1 else list(inputs)


@contextlib.contextmanager
def modesKept(net: Module) -> Iterator[None]:
    modes = [(module, module.train) for _, module in net._walk()]
    try:
        yield
    finally:
        for module, train in modes:  # Parents come first, so each layer has the last word on its own mode.
            if module.train != train:
                switch = module.trainMode if train else module.evalMode
                # A user's method may switch more than the flag. Ours would drop filters that the next call can use.
                if not getattr(switch, "__module__", "").startswith("puzzle."):
                    switch()
                vars(module)["train"] = train
