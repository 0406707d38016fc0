"""Writes reference.md from the docstrings, so that each fact is stated once."""

import enum
import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from puzzle.autodiff.numpy import DIFFERENTIABLE
from puzzle.gpuarray import globalRng

PAGE = Path(__file__).with_name("reference.md")
PACKAGES = "modules ops containers cost optimizers handlers gpuarray kernels models datasets checkpoint gradient_check"
PACKAGES += " metrics distributed profiling statistics visual onnx sklearn autodiff autodiff.optree autodiff.symbolic"
PACKAGES += "".join(f" autodiff.symbolic.{name}" for name in ("nn", "ndarray", "gpu_op"))
INTRODUCTION = """# Reference

The public interface is what each package lists in its `__all__`, and this page has all of it. Everything else may
change. `make reference` writes the page from the docstrings.
"""


def render() -> str:
    names = ["puzzle", *(f"puzzle.{name}" for name in PACKAGES.split()), "puzzle.errors", "puzzle.compat"]
    contents = " · ".join(f"[{name}](#{name.replace('.', '')})" for name in names)
    seen: set[int] = set()
    return "\n".join([INTRODUCTION, contents, "", *(part for name in names for part in package(name, seen))])


def package(name: str, seen: set[int]) -> Iterator[str]:
    module = importlib.import_module(name)
    members = {key: getattr(module, key) for key in sorted(module.__all__, key=str.lower)}
    yield f"## {name}\n"
    if name == "puzzle.autodiff":
        yield f"`puzzle.autodiff.numpy` has its own {', '.join(f'`{key}`' for key in DIFFERENTIABLE)}.\n"
    if formulaParts := [key for key, member in members.items() if isFormulaPart(member)]:
        yield f"An `elementwise` formula may call {', '.join(f'`{key}`' for key in formulaParts)}.\n"
    for key, member in members.items():
        if isFormulaPart(member) or isinstance(member, enum.Enum) or inspect.ismodule(member) or id(member) in seen:
            continue
        if inspect.isclass(member) and issubclass(member, Exception) and name != "puzzle.errors":
            continue
        seen.add(id(member))
        yield from entry(key, member)

    # Families are described once, on a base that is not itself public.
    mentioned = {word for member in members.values() for word in re.findall(r"`(\w+)`", member.__doc__ or "")}
    bases = {base.__name__: base for member in members.values() for base in getattr(member, "__mro__", ())}
    for key in sorted((mentioned & bases.keys()) - members.keys()):
        if id(bases[key]) not in seen:
            yield f"### The {key} family\n\n{prose(bases[key])}\n"


def entry(name: str, member: Any) -> Iterator[str]:
    yield f"### {name}\n"
    if isinstance(member, enum.EnumType):
        yield f"{prose(member)} Values: {', '.join(f'`{key}`' for key in member.__members__)}.\n"
        return
    if callable(member) and not (inspect.isclass(member) and issubclass(member, Exception)):
        yield f"`{name}{signature(member)}`\n"
    yield prose(member) + "\n"
    if inspect.isclass(member) and (lines := list(methods(member))):
        yield "\n".join(lines) + "\n"


def methods(cls: type) -> Iterator[str]:
    """Those that the class adds, itself or through a private base."""
    for base in cls.__mro__[:-1]:
        if base is not cls and isPublic(base):
            return
        for name, method in vars(base).items():
            isNew = not any(hasattr(parent, name) for parent in base.__mro__[1:])
            if isNew and not name.startswith("_") and (inspect.isfunction(method) or isinstance(method, property)):
                call = "" if isinstance(method, property) else re.sub(r"self(, )?", "", signature(method), count=1)
                yield f"- `{name}{call}`" + (": " + " ".join(prose(method).split()) if method.__doc__ else "")


def isFormulaPart(member: Any) -> bool:
    return getattr(member, "__module__", None) == "puzzle.kernels.formula"


def isPublic(cls: type) -> bool:
    home = importlib.import_module(".".join(cls.__module__.replace(".training.", ".handlers.").split(".")[:2]))
    exported = [*getattr(home, "__all__", ()), *getattr(inspect.getmodule(cls), "__all__", ())]
    return not cls.__module__.startswith("puzzle.") or cls.__name__ in exported


def signature(function: Any) -> str:
    plain = [item.replace(annotation=item.empty) for item in inspect.signature(function).parameters.values()]
    text = re.sub(r"<\w+\.\w+: ('\w+')>", r"\1", str(inspect.Signature(plain)))
    text = text.replace(repr(globalRng), "globalRng")
    return re.sub(r"<class 'numpy\.(\w+)'>", r"np.\1", text)


def prose(item: Any) -> str:
    """A docstring as Markdown, where a formula's signs must not read as markup. Indented lines are code."""

    def escaped(line: str) -> str:
        return re.sub(r"`[^`]*`|([*<])", lambda found: "\\" * bool(found[1]) + found[0], line)

    lines = inspect.cleandoc(item.__doc__).splitlines()
    return "\n".join(line if line.startswith("    ") else escaped(line) for line in lines)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
