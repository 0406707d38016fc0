"""Lists the public surface of the package as it is: `python -m tests.released.surface.write FOLDER`."""

import enum
import importlib
import inspect
import pkgutil
import sys
from pathlib import Path

import puzzle
import puzzle.compat
from tests.released.surface.listing import Item
from tests.released.surface.members import MISSING, callOf, declared, resolve
from tests.released.surface.samples import RETURNED, sampleOf
from tests.released.surface.shell import ROOT, shellItems
from tests.released.surface.signatures import signatureText, valueText

BORROWERS = {"puzzle.autodiff.numpy": "numpy", "puzzle.autodiff.numpy.random": "numpy.random"}
OWN_NAMES = {"puzzle.autodiff.numpy": {"ndarray", "random"}}  # NumPy has these too.
INTERNAL_MEMBERS = {"serial", "apply"}  # Of symbolic nodes and of update rules. No page mentions them.

# These are how a class does its work, and not something that a program calls.
MACHINERY = {"__init__", "__new__", "__post_init__", "__init_subclass__", "__del__", "__getnewargs__", "__replace__"}
MACHINERY |= {"__getattr__", "__setattr__", "__delattr__", "__getstate__", "__setstate__", "__reduce__", "__missing__"}
MACHINERY |= {"__copy__", "__deepcopy__", "__reduce_ex__"}


def publicModules():
    """Those with names in `__all__`, and all under PuzzleLib. A thing is described under the first that has it."""
    found = [info.name for info in pkgutil.walk_packages(puzzle.__path__, "puzzle.")]
    # Back ends are private, and one of them cannot be imported without a GPU's libraries.
    found = ["puzzle", *(name for name in found if not name.endswith("__main__") and ".cuda" not in name)]
    ours = [name for name in found if getattr(importlib.import_module(name), "__all__", None)]
    ours.sort(key=lambda name: (name != "puzzle.errors", name.count("."), name))
    puzzle.compat.install()
    return ours + sorted(name for name in sys.modules if name.partition(".")[0] == "PuzzleLib")


def exportsOf(name):
    """Which names NumPy lends depends on its version, so they are left to a `borrows` line."""
    module = sys.modules[name]
    names = set(getattr(module, "__all__", ()))
    if name in BORROWERS:
        names -= set(resolve(BORROWERS[name]).__all__) - OWN_NAMES.get(name, set())
        names |= set(getattr(module, "DIFFERENTIABLE", ()))
    return {key: getattr(module, key) for key in sorted(names)}


def isOurs(cls):
    return cls.__module__.partition(".")[0] == "puzzle"


def isConstant(value):
    return value is None or isinstance(value, bool | int | float | str | tuple | enum.Enum)


def memberNames(cls, sample):
    names = {name for base in cls.__mro__ if isOurs(base) for name in vars(base)}
    dunders = {name for name in names - MACHINERY if name.endswith("__") and inspect.isfunction(declared(cls, name))}
    names |= set(getattr(sample, "__dict__", ()))
    return sorted({name for name in names - INTERNAL_MEMBERS if not name.startswith("_")} | dunders)


def membersOf(path, owner):
    cls, sample = (owner, sampleOf(owner)) if inspect.isclass(owner) else (type(owner), owner)
    for name in memberNames(cls, sample):
        member, memberPath = declared(cls, name), f"{path}.{name}"
        if isinstance(member, staticmethod | classmethod) or inspect.isfunction(member):
            kind, signature = callOf(owner, name)
            yield Item(kind, memberPath, signature)
        elif isinstance(member, property) and member.fset:
            yield Item("settable", memberPath)
        else:
            hasValue = member is not MISSING and isConstant(member) and getattr(sample, name, MISSING) is member
            yield Item("attribute", memberPath, f"= {valueText(member)}" if hasValue else "")


def describe(path, thing, homes):
    if inspect.isclass(thing):
        isEnum = issubclass(thing, enum.Enum)
        yield Item("class", path, "" if isEnum or issubclass(thing, Exception) else signatureText(thing))
        for base in thing.__mro__[1:-1]:
            if id(base) in homes:
                yield Item("base", path, homes[id(base)])
            elif base.__module__ == "builtins" or base is enum.Enum:
                yield Item("base", path, f"{base.__module__}:{base.__name__}")
        if isEnum:
            yield from (Item("member", f"{path}.{key}", f"= {x.value!r}") for key, x in thing.__members__.items())
        else:
            yield from membersOf(path, thing)
    elif inspect.ismodule(thing):
        yield Item("alias", path, thing.__name__)
    elif isinstance(thing, enum.Enum) and isinstance(thing, str):
        yield Item("alias", path, f"{homes[id(type(thing))]}.{thing.name}")
    elif callable(thing) and (inspect.isroutine(thing) or not isOurs(type(thing))):
        yield Item("function", path, signatureText(thing))
    else:
        yield Item("object", path)
        yield from membersOf(path, thing) if isOurs(type(thing)) and not isConstant(thing) else ()


def pythonItems():
    exports, homes = {name: exportsOf(name) for name in publicModules()}, {}
    for module, things in exports.items():
        for name, thing in things.items():
            if not isConstant(thing):
                homes.setdefault(id(thing), f"{module}:{name}")

    for module, things in exports.items():
        yield Item("module", module)
        package = module.rpartition(".")[0]
        shared = exports.get(package, {}) if module.startswith("PuzzleLib") else {}
        if shared and all(things.get(name) is thing for name, thing in shared.items()):
            yield Item("includes", module, package)
            things = {name: thing for name, thing in things.items() if name not in shared}
        if module in BORROWERS:
            yield Item("borrows", module, BORROWERS[module])
        for name, thing in things.items():
            path = f"{module}:{name}"
            isHome = homes.get(id(thing), path) == path or inspect.ismodule(thing)
            yield from describe(path, thing, homes) if isHome else [Item("alias", path, homes[id(thing)])]
        yield from (Item("differentiable", f"{module}:{name}") for name in things.get("DIFFERENTIABLE", ()))

    yield Item("attribute", "puzzle:__version__")
    for name, make in RETURNED.items():
        yield from membersOf(f"returned:{name}", make())


def withoutInherited(items):
    """Leave out each member that a base's line implies, so that the listing can be read."""
    byPath, bases = {item.path: item for item in items}, {}
    for item in items:
        if item.kind == "base":
            bases.setdefault(item.path, []).append(item.detail)

    def isImplied(item):
        owner, _, name = item.path.rpartition(".")
        nearest = next((byPath[f"{base}.{name}"] for base in bases.get(owner, ()) if f"{base}.{name}" in byPath), None)
        return (
            nearest is not None
            and nearest.kind == item.kind
            and (item.kind == "attribute" or nearest.detail == item.detail)
        )

    return [item for item in items if not isImplied(item)]


def writeListing(folder):
    guide = (ROOT / "docs/guide.md").read_text(encoding="utf-8")
    shell = [item for item in shellItems() if item.kind != "environment" or f"`{item.path}`" in guide]
    lines = [f"# The public surface of puzzle {puzzle.__version__}. ../README.md explains the lines. Never edit them."]
    for item in [*withoutInherited(list(pythonItems())), *shell]:
        lines += [""] * (item.kind in ("module", "command")) + [str(item)]
    with (folder / "surface.txt").open("x", encoding="utf-8") as file:  # It fails rather than replace a frozen one.
        file.write("\n".join(lines) + "\n")


if __name__ == "__main__":
    writeListing(Path(sys.argv[1]))
