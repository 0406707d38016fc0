"""`puzzle export`."""

from typing import Any


def addExport(commands: Any) -> None:
    pass
