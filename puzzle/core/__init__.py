"""Devices, arrays and their memory, and the helpers that the whole package shares."""

from puzzle.core import old_paths  # noqa: F401
