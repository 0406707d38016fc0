"""`PuzzleLib.Grid`."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from puzzle import compat
from puzzle.compat.config import SHARED, isCPUBased
from puzzle.distributed.grid import launch


def runGrid(
    target: Callable[..., object], size: int, *args: Any, devices: Sequence[int] | None = None, **kwargs: Any
) -> None:
    """Each node is a new interpreter, so it is first given PuzzleLib's names and the program's `Config`."""
    config = sys.modules["PuzzleLib.Config"]
    choices = {name: getattr(config, name) for name in SHARED}
    if "backend" in vars(config) and isCPUBased(config.backend):  # On GPUs, each node takes its own.
        choices["backend"] = config.backend
    launch(functools.partial(_prepare, choices), target, size, args, kwargs, devices)


def _prepare(choices: dict[str, Any]) -> None:
    compat.install()
    for name, value in choices.items():
        setattr(sys.modules["PuzzleLib.Config"], name, value)
