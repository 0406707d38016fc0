"""Warnings about what a program may do on purpose, but seldom does. They go to the logger "puzzle"."""

import logging

from puzzle import settings

__all__: list[str] = []


def warn(owner: object, message: str) -> None:
    if settings.showWarnings:
        logging.getLogger("puzzle").warning("%s: %s", owner, message)


def warnOnce(owner: object, topic: str, message: str) -> None:
    """Once for each `topic` in the life of the owner, which keeps the topics among its attributes."""
    told = vars(owner).get("_toldOf", frozenset())
    if topic not in told:
        vars(owner)["_toldOf"] = told | {topic}
        warn(owner, message)
