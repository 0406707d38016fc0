"""The defaults that may differ from a release's. One may change only where no result does."""

from typing import NamedTuple


class ChangedDefault(NamedTuple):
    path: str  # Of the listing's line. It also holds for the classes that inherit that line.
    argument: str
    default: str  # As the listing would spell it.
    whyNoResultChanges: str


CHANGED_DEFAULTS = [
    ChangedDefault(
        "puzzle.modules:Module.save",
        "compress",
        "None",
        "A file holds the same values whether or not they are deflated, and every release reads both kinds.",
    ),
]


def allowedDefaults(path):
    return {change.argument: change.default for change in CHANGED_DEFAULTS if change.path == path}
