"""PuzzleLib's import paths, on puzzle: call `install()`, or run `python -m puzzle.compat script.py`."""

from puzzle.compat.importer import install

__all__ = ["install"]
