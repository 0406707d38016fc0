"""The state of every random generator that training draws from, as plain arrays."""

import math
import random
from typing import Any

import numpy as np

from puzzle.core.nesting import arraysIn
from puzzle.errors import CheckpointError
from puzzle.kernels.random import RandomGenerator, globalRng
from puzzle.modules import Module

States = dict[str, np.ndarray]

TWISTER_WORDS = 624  # They are followed by a position among them, and a spare normal value or NaN.


class Generators:
    """NumPy's and Python's global ones, `globalRng`, and any `RandomGenerator` that a module or the data holds."""

    def __init__(self, net: Module, data: Any) -> None:
        holders = [module for _, module in net._walk()] + [x for x in arraysIn(data) if hasattr(x, "_reader")]
        held = [value for holder in holders for value in vars(holder).values() if isinstance(value, RandomGenerator)]
        self._ours = list(dict.fromkeys([globalRng, *held]))

    def states(self) -> States:
        numpy: Any = np.random.get_state()
        _, words, spare = random.getstate()
        return {
            "numpy": np.array([*numpy[1], numpy[2], numpy[4] if numpy[3] else math.nan], np.float64),
            "python": np.array([*words, math.nan if spare is None else spare], np.float64),
            "device": np.array([(generator._key, generator._draws) for generator in self._ours], np.uint64),
        }

    def restore(self, states: States) -> None:
        *words, position = map(int, states["numpy"][:-1])
        spare = float(states["numpy"][-1])
        np.random.set_state(("MT19937", np.array(words, np.uint32), position, int(not math.isnan(spare)), spare))
        spare = float(states["python"][-1])
        random.setstate((3, tuple(map(int, states["python"][:-1])), None if math.isnan(spare) else spare))
        for generator, (key, draws) in zip(self._ours, states["device"].tolist(), strict=True):
            generator._key, generator._draws = key, draws


def checked(states: States) -> States:
    """Of a file. NumPy would read past its words from a wrong position, and never leave a state of zeros."""
    for name in ("numpy", "python"):
        words, position = states[name][:TWISTER_WORDS], states[name][TWISTER_WORDS]
        if not (((words >= 0) & (words < 1 << 32)).all() and (words[1:] >= 1).any() and 0 <= position <= TWISTER_WORDS):
            raise CheckpointError(f"the state of the generator {name!r} is damaged")
    if (states["device"][:, 1] >= 1 << 63).any():
        raise CheckpointError("the count of a generator's draws is damaged")
    return states
