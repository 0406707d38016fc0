"""`PuzzleLib.Config`."""

import enum
import logging
import sys
from types import ModuleType
from typing import Any

from puzzle import settings
from puzzle.errors import PuzzleError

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


class Config(ModuleType):
    """A module whose switches are puzzle's own, where it has them. Its checks cannot be turned off."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        vars(self).update(Backend=Backend, ConfigError=ConfigError, isCPUBased=isCPUBased)
        vars(self).update(backend=Backend.cpu, deviceIdx=0, libname="PuzzleLib", systemLog=False)
        vars(self).update(verifyData=False, disableDtypeShapeChecks=False, allowMultiContext=False)
        vars(self)["__all__"] = [*(name for name in vars(self) if not name.startswith("_")), *SHARED, "getLogger"]

    def __getattr__(self, name: str) -> Any:
        if name not in SHARED:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(settings, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "backend" and not isCPUBased(value):
            raise ConfigError(f"Config.backend: this release has only Backend.cpu, got {value!r}; leave it unset")
        if name in SHARED:
            setattr(settings, name, value)
        else:
            super().__setattr__(name, value)

    def getLogger(self) -> logging.Logger:
        logger = logging.getLogger(self.libname)
        if not logger.handlers:
            logger.addHandler(logging.StreamHandler(sys.stdout))
            logger.setLevel(logging.DEBUG if self.systemLog else logging.INFO)
            logger.propagate = False
        return logger
