"""NumPy's `random`, giving arrays on the current device. It draws from NumPy's global generator."""

import typing as _typing

from numpy import random as _random

from puzzle.autodiff import namespace as _namespace

__all__ = _namespace.functionsAndConstantsOf(_random)


def __getattr__(name: str) -> _typing.Any:
    return _namespace.borrowed(_random, name)


def __dir__() -> list[str]:
    return __all__
