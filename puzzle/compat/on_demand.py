"""The import paths of MinPy, Aurora and neon. Other projects use these names too, so each is made only on demand.

Each system has a file here, whose `PARTS` gives for each path a module of ours, or the members of a new one.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from puzzle.compat.part import Part, notProvided

Parts = dict[str, ModuleType | dict[str, Any]]

# For each system, a file that tells its own package from a namesake.
LANDMARKS = {
    "minpy": "array_variants/__init__.py",
    "aurora": "autodiff/autodiff.py",
    "neon": "backends/autodiff.py",
}


class OnDemand:
    """A finder and loader for `sys.meta_path`."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        system, _, part = name.partition(".")
        if system not in LANDMARKS:
            return None
        isOurs = isinstance(sys.modules.get(system), Part) if part else not self._hasNamesake(system)
        if not isOurs:
            return None
        if part and name not in _partsOf(system):
            raise ImportError(notProvided(name), name=name)
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return Part(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        parts = _partsOf(name.partition(".")[0])
        if isinstance(members := parts[name], ModuleType):
            sys.modules[name] = members
            return
        children = [path.rpartition(".")[2] for path in parts if path.rpartition(".")[0] == name]
        vars(module).update({child: importlib.import_module(f"{name}.{child}") for child in children})
        vars(module).update(members, __all__=[*members, *children])

    def _hasNamesake(self, system: str) -> bool:
        """Whether Python would find something else of that name. A folder with no code in it does not count."""
        finders = [x for x in sys.meta_path if not isinstance(x, OnDemand) and hasattr(x, "find_spec")]
        if (spec := next(filter(None, (finder.find_spec(system, None) for finder in finders)), None)) is None:
            return False
        folders = list(map(Path, spec.submodule_search_locations or ()))
        if any((folder / LANDMARKS[system]).exists() for folder in folders):
            return False
        return spec.loader is not None or any(any(folder.rglob("*.py")) for folder in folders)


def _partsOf(system: str) -> Parts:
    parts: Parts = importlib.import_module(f"puzzle.compat.{system}").PARTS
    return parts
