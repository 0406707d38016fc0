"""Modules made of modules."""

from puzzle.containers.container import Container
from puzzle.containers.sequential import Sequential
from puzzle.errors import ContainerError

__all__ = ["Container", "ContainerError", "Sequential"]
