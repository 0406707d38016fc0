"""What checkpoints need of a module."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Protocol

import numpy as np

from puzzle.core.columns import Columns
from puzzle.variable import Variable


class Saved(Protocol):
    name: str | None
    vars: dict[str, Variable]
    attrs: dict[str, Any]
    calctype: type[np.floating]
    varLoader: Any
    attrLoader: Any
    _trainedColumns: Columns
    _changedOptions: tuple[str, ...]
    _formerName: Callable[[str], str] | None
    _builtIn: ClassVar[bool]
    _isModel: ClassVar[bool]
    _counters: ClassVar[tuple[str, ...]]

    def setVar(self, name: str, var: Variable) -> None: ...

    def setAttr(self, name: str, attr: Any) -> None: ...

    def _walk(self, path: str = "") -> Iterator[tuple[str, Saved]]: ...

    def _children(self) -> Mapping[str, Saved] | None:
        """None, unless it is a container."""

    def _arguments(self) -> dict[str, Any] | None:
        """Those that would build it again, by name; None if they are unknown."""

    def _wiring(self) -> dict[str, Any]:
        """The entries of a container's blueprint that say how its children are connected."""

    def _savedCounters(self) -> dict[str, int]: ...

    def _restoreCounters(self, counts: Mapping[str, int]) -> None:
        """Those that the file lacks are left out."""

    def _stateType(self) -> np.dtype: ...
