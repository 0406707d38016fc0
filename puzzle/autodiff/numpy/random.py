"""NumPy's `random`, giving arrays on the current device. It draws from NumPy's global generator."""

from typing import Any

import numpy

from puzzle.autodiff.host import borrowed

__all__: list[str] = []


def __getattr__(name: str) -> Any:
    return borrowed(numpy.random, name)
