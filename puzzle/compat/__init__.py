"""The import paths of PuzzleLib, MinPy, Aurora and neon: call `install()`, or run `python -m puzzle.compat`."""

import sys
from importlib.machinery import ModuleSpec

from puzzle.compat.config import Config
from puzzle.compat.names import NAMES
from puzzle.compat.on_demand import OnDemand
from puzzle.compat.part import Part, notProvided
from puzzle.core import settings

__all__ = ["install"]

ROOT = "PuzzleLib"


class Missing:
    """Finds nothing, but says why. Every name that exists is in `sys.modules` already."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name.startswith(f"{ROOT}."):
            raise ImportError(notProvided(name), name=name)


def install() -> None:
    """From now on `PuzzleLib`, `minpy`, `aurora`, `neon` and their parts are puzzle's. Calling it again does nothing.

    An unrelated module or package that has one of the last three names is left as it is.
    """
    if any(isinstance(finder, Missing) for finder in sys.meta_path):
        return
    if ROOT in sys.modules:
        raise ImportError("puzzle.compat: PuzzleLib itself has been imported already; call install() before that")

    made = {ROOT: Part(ROOT), f"{ROOT}.Config": Config(f"{ROOT}.Config")}
    for path, members in NAMES.items():
        made[f"{ROOT}.{path}"] = part = Part(f"{ROOT}.{path}")
        vars(part).update(members, __all__=list(members))
    for name, module in made.items():
        module.__path__, module.__spec__ = [], ModuleSpec(name, None, is_package=True)
        parent, _, child = name.rpartition(".")
        if parent:
            vars(made[parent]).setdefault(child, module)  # On its package, a class shadows its own submodule.

    sys.modules.update(made)
    sys.meta_path[:0] = [Missing(), OnDemand()]
    settings.defaultWc = 0.0
