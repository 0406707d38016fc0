"""A module's `repr`: the call that built it, and its children beneath."""

from __future__ import annotations

import inspect
import reprlib
from collections.abc import Callable, Collection, Iterator, Sequence
from enum import Enum
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from puzzle.core.array import Shape
from puzzle.core.nesting import Nest
from puzzle.core.tables import plain

if TYPE_CHECKING:
    from puzzle.modules.module import Module

T = TypeVar("T")

MOST_CHILDREN = 200  # Of one container.
MOST_DEPTH = 16
MOST_LINES = 2000


class Brief(reprlib.Repr):
    """An argument in a few characters, whatever it holds."""

    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxstring, self.maxother, self.maxlist, self.maxtuple = 3, 60, 60, 8, 8

    def repr1(self, x: Any, level: int) -> str:
        if isinstance(x, Enum | np.generic):
            return super().repr1(x.value if isinstance(x, Enum) else x.item(), level)
        if inspect.isroutine(x) or isinstance(x, type):
            return str(getattr(x, "__name__", "<function>"))
        if hasattr(x, "updateData"):  # Its own repr may lead back here.
            return f"<{type(x).__name__} {x.name}>" if getattr(x, "name", None) else f"<{type(x).__name__}>"
        if hasattr(x, "shape") and hasattr(x, "dtype"):
            return f"<{x.dtype} {tuple(x.shape)}>"
        return super().repr1(x, level)


brief = Brief().repr


def outlineOf(net: Module) -> str:
    if "vars" not in vars(net):  # A debugger or a traceback may ask before the constructor has run.
        return f"{type(net).__name__}(...)"

    def below(module: Module) -> list[tuple[str, Module]]:
        links = module._links()
        return [
            (f"{name}: {callOf(child)}{mark(child)}{links.get(name, '')}", child) for name, child in module._parts()
        ]

    def mark(module: Module) -> str:
        return " [frozen]" if module.frozen and module.vars else ""

    return tree(callOf(net, named=True) + mark(net), net, below)


def tree(heading: str, root: T, below: Callable[[T], Sequence[tuple[str, T]]]) -> str:
    """Indented lines, given each item's children with their lines. What is too long or deep is left out."""

    def lines(item: T, depth: int) -> Iterator[str]:
        children, indent, half = below(item), "  " * depth, MOST_CHILDREN // 2
        if children and depth > MOST_DEPTH:
            yield f"{indent}... {len(children):,} more, nested deeper"
            return
        for index, (line, child) in enumerate(children):
            if index < half or index >= len(children) - half:
                yield indent + plain(line)
                yield from lines(child, depth + 1)
            elif index == half:
                yield f"{indent}... {len(children) - 2 * half:,} more"

    shown = [plain(heading)]
    for line in lines(root, 1):
        if len(shown) == MOST_LINES:
            return "\n".join([*shown, "... and more"])
        shown.append(line)
    return "\n".join(shown)


def callOf(module: Module, named: bool = False, without: Collection[str] = ()) -> str:
    """As in "Conv2D(3, 64, 3, pad=1)": the arguments that have no default, and those that differ from theirs."""
    parameters, words = inspect.signature(type(module).__init__).parameters, []
    try:
        arguments = module._arguments() or {}
    except AttributeError:  # The constructor has not finished.
        return f"{type(module).__name__}(...)"
    for name, value in arguments.items():
        parameter = parameters.get(name)
        if name in ("name", *without, *module._unshownArguments) or parameter is None:
            continue
        if parameter.kind is parameter.VAR_POSITIONAL:
            words += [brief(item) for item in value or ()]
        elif parameter.kind is parameter.VAR_KEYWORD:
            words += [f"{key}={brief(item)}" for key, item in (value or {}).items() if key != "name"]
        elif parameter.default is parameter.empty:
            words.append(f"{name}={brief(value)}" if parameter.kind is parameter.KEYWORD_ONLY else brief(value))
        elif not _same(value, parameter.default):
            words.append(f"{name}={brief(value)}")
    if named and module.name is not None:
        words.append(f"name={brief(module.name)}")
    return f"{type(module).__name__}({', '.join(words)})"


def shapeText(shape: Nest[Shape] | None) -> str:
    if not isinstance(shape, list):
        return "?" if shape is None else str(shape)
    if len(shape) > 1 and all(item == shape[0] for item in shape):
        return f"{len(shape)} x {shapeText(shape[0])}"
    return f"[{', '.join(map(shapeText, shape))}]"


def _same(value: Any, default: Any) -> bool:
    """A checkpoint gives tuples back as lists. Arrays and users' objects may answer `==` with anything."""
    if isinstance(value, list | tuple) and isinstance(default, list | tuple):
        return len(value) == len(default) and all(map(_same, value, default))
    simple = int | float | str | np.generic
    return value is default or (isinstance(value, simple) and isinstance(default, simple) and bool(value == default))
