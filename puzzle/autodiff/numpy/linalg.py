"""NumPy's `linalg`. Given NumPy's arrays it is NumPy's own; `DIFFERENTIABLE` names what has a derivative for ours."""

import typing as _typing

from numpy import linalg as _linalg

from puzzle.autodiff import namespace as _namespace

__all__ = _namespace.functionsAndConstantsOf(_linalg)


def __getattr__(name: str) -> _typing.Any:
    if name.startswith("_"):
        raise AttributeError(name)
    member = getattr(_linalg, name)
    globals()[name] = member = _namespace.seeingIntoLists(member) if f"linalg.{name}" in _namespace.OURS else member
    return member


def __dir__() -> list[str]:
    return __all__
