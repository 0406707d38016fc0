"""Warnings about what a program may do on purpose, but seldom does. They go to the logger "puzzle"."""

import contextlib
import logging

from puzzle.core import settings
from puzzle.core.console import STREAM_FAILURES


def warn(owner: object, message: str) -> None:
    if settings.showWarnings:
        with contextlib.suppress(*STREAM_FAILURES):
            logging.getLogger("puzzle").warning("%s: %s", owner, message)


def warnOnce(owner: object, topic: str, message: str) -> None:
    if isFirstTime(owner, topic):
        warn(owner, message)


def isFirstTime(owner: object, topic: str) -> bool:
    """True once for each topic in the life of the owner, which keeps the topics among its attributes."""
    told = vars(owner).get("_toldOf", frozenset())
    vars(owner)["_toldOf"] = told | {topic}
    return topic not in told
