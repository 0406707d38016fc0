"""`puzzle show`."""

from typing import Any


def addShow(commands: Any) -> None:
    pass
