"""The confusion matrix, with precision and recall."""

from puzzle.inspect.confusion import Confusion, confusion

__all__ = ["Confusion", "confusion"]
