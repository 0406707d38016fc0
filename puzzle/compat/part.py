"""A module under an old system's name."""

import importlib
from types import ModuleType
from typing import Any


class Part(ModuleType):
    def __getattr__(self, name: str) -> Any:
        raise AttributeError(notProvided(f"{self.__name__}.{name}"))

    def __reduce__(self) -> tuple[Any, ...]:
        """A function that is sent to another process takes along the modules that it uses."""
        return importlib.import_module, (self.__name__,)


def notProvided(name: str) -> str:
    page = "puzzlelib" if name.startswith("PuzzleLib") else "autodiff"
    return f"{name} is not provided by puzzle.compat; docs/{page}.md lists what is"


def membersOf(module: ModuleType, names: str | None = None) -> dict[str, Any]:
    return {name: getattr(module, name) for name in (module.__all__ if names is None else names.split())}
