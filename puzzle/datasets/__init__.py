"""Readers of image data. Nothing is downloaded."""

from puzzle.datasets.digits import loadDigits
from puzzle.datasets.mnist import MnistLoader
from puzzle.errors import DatasetError

__all__ = ["DatasetError", "MnistLoader", "loadDigits"]
