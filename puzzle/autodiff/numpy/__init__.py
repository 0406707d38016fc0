"""NumPy on `Array`s. What `DIFFERENTIABLE` names runs on the device; any other name is NumPy's own, forward only."""

import typing as _typing

import numpy as _numpy

from puzzle.autodiff import namespace as _namespace
from puzzle.autodiff.array import Array as ndarray
from puzzle.autodiff.namespace import onehot_encode
from puzzle.autodiff.numpy import linalg, random
from puzzle.ops.algebra.statistics import record_op_stat, show_op_stat

DIFFERENTIABLE = tuple(sorted(_namespace.OURS))

__all__ = ["DIFFERENTIABLE", "linalg", "ndarray", "onehot_encode", "random", "record_op_stat", "show_op_stat"]
__all__ += sorted({*filter(str.isidentifier, DIFFERENTIABLE), *_namespace.functionsAndConstantsOf(_numpy)} - {*__all__})


def __getattr__(name: str) -> _typing.Any:
    member: _typing.Any = (_namespace.OURS | _namespace.JOINERS).get(name) or _namespace.borrowed(_numpy, name)
    if getattr(member, "__closure__", None):  # So that it is pickled by this name.
        member.__module__, member.__qualname__ = __name__, name
    globals()[name] = member
    return member


def __dir__() -> list[str]:
    return __all__
