"""The listing's format: a line for each item, as `kind path detail`. ../README.md explains the kinds."""

from collections import defaultdict
from typing import NamedTuple

MEMBER_KINDS = ("method", "function", "attribute", "settable")


class Item(NamedTuple):
    kind: str
    path: str
    detail: str = ""

    def __str__(self):
        return f"{self.kind:14} {self.path} {self.detail}".rstrip()


def readListing(path):
    lines = path.read_text(encoding="utf-8").splitlines()
    return [Item(*line.split(maxsplit=2)) for line in lines if line and not line.startswith("#")]


def withInherited(items):
    """Each item, and again for each class or module that inherits it; with the path of the line that states it."""
    members, stated = defaultdict(list), {item.path for item in items}
    for item in items:
        yield item, item.path
        module, _, name = item.path.partition(":")
        if "." in name and item.kind in MEMBER_KINDS:
            members[item.path.rpartition(".")[0]].append(item)
        elif name and "." not in name and item.kind not in ("base", "differentiable"):
            members[module].append(item)

    for heir in (item for item in items if item.kind in ("base", "includes")):  # The nearest base comes first.
        fresh = [(heir.path + item.path.removeprefix(heir.detail), item) for item in members[heir.detail]]
        for path, item in [(path, item) for path, item in fresh if path not in stated]:
            stated.add(path)
            if heir.kind == "includes":
                yield Item("alias", path, item.detail if item.kind == "alias" else item.path), item.path
            else:  # A subclass may give an attribute another value.
                yield Item(item.kind, path, "" if item.kind == "attribute" else item.detail), item.path
