"""`PuzzleLib.Config`, and `runGrid`, which takes it along to other processes."""

import enum
import functools
import logging
import sys
from collections.abc import Callable, Sequence
from typing import Any

from puzzle import compat
from puzzle.compat.part import Part
from puzzle.core import settings
from puzzle.core.devices import CPU, chooseDefault, currentDevice, gpu
from puzzle.distributed.grid import launch
from puzzle.errors import DeviceError, PuzzleError

SHARED = ("globalEvalMode", "disableModuleCompatChecks", "showWarnings")


class ConfigError(PuzzleError):
    """A setting cannot be honoured."""


class Backend(enum.Enum):
    cuda = 0
    hip = 1
    cpu = 2
    intel = 3


def isCPUBased(backend: Backend) -> bool:
    return backend in (Backend.cpu, Backend.intel)


MEMBERS = {"Backend": Backend, "ConfigError": ConfigError, "isCPUBased": isCPUBased}
MEMBERS |= {"deviceIdx": 0, "libname": "PuzzleLib", "systemLog": False}
MEMBERS |= dict.fromkeys(["verifyData", "disableDtypeShapeChecks", "allowMultiContext"], False)


class Config(Part):
    """A module whose switches are puzzle's own, where it has them. Its checks cannot be turned off."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        vars(self).update(MEMBERS, __all__=[*MEMBERS, *SHARED, "backend", "getLogger", "shouldInit"])

    def __getattr__(self, name: str) -> Any:
        if name == "backend":  # Unset, it is the best at hand.
            return Backend.cpu if currentDevice() is CPU else Backend.cuda
        return getattr(settings, name) if name in SHARED else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "backend":
            _choose(value, self.deviceIdx)
        elif name == "deviceIdx" and not isCPUBased(self.backend):
            _choose(Backend.cuda, value)
        if name in SHARED:
            setattr(settings, name, value)
        else:
            super().__setattr__(name, value)

    def shouldInit(self) -> bool:
        import multiprocessing

        return multiprocessing.parent_process() is None or bool(self.allowMultiContext)

    def getLogger(self) -> logging.Logger:
        logger = logging.getLogger(self.libname)
        if not logger.handlers:
            logger.addHandler(logging.StreamHandler(sys.stdout))
            logger.setLevel(logging.DEBUG if self.systemLog else logging.INFO)
            logger.propagate = False
        return logger


def _choose(backend: Backend, index: int) -> None:
    if backend is not Backend.cuda and not isCPUBased(backend):
        raise ConfigError(f"Config.backend: expected Backend.cuda, cpu or intel, got {backend!r}")
    try:
        chooseDefault(CPU if isCPUBased(backend) else gpu(index))
    except DeviceError as error:
        raise ConfigError(f"Config: {error}. Leave Config.backend unset for the best device at hand") from None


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
