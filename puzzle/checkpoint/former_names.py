"""A container whose children had other names in an earlier release, and the files that were saved then."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from puzzle.checkpoint.protocol import Saved


class FormerlyNamed:
    """Stands for a net while a file is read, with its modules under the paths that they had."""

    def __init__(self, net: Saved) -> None:
        self.name, self._net = net.name, net

    def __str__(self) -> str:
        return str(self._net)

    def _walk(self) -> Iterator[tuple[str, Saved]]:
        return ((formerPath(self._net, path), module) for path, module in self._net._walk())


def namedToFit(net: Saved, fits: Callable[[Any], bool]) -> Any:
    """The net; or, if only its former paths fit a file, a stand-in that has those."""
    if not isRenamed(net) or fits(net):
        return net
    return former if fits(former := FormerlyNamed(net)) else net


def isRenamed(net: Saved) -> bool:
    return any(module._formerName is not None for _, module in net._walk())


def formerPath(net: Saved, path: str) -> str:
    """Of a module or a variable in the net."""
    children, dot = net._children() or {}, len(path)
    while dot > 0 and path[:dot] not in children:  # A name may hold dots.
        dot = path.rfind(".", 0, dot)
    if dot <= 0:
        return path
    name = path[:dot] if net._formerName is None else net._formerName(path[:dot])
    return name if dot == len(path) else f"{name}.{formerPath(children[path[:dot]], path[dot + 1 :])}"
