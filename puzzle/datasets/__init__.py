"""Readers of data sets, ways to split them, and providers of batches. Nothing is downloaded."""

from puzzle.datasets.cifar import Cifar10Loader
from puzzle.datasets.digits import loadDigits
from puzzle.datasets.file_loaders import PathLoader, TarLoader, ZipLoader
from puzzle.datasets.image_folder import ImageFolder
from puzzle.datasets.imdb import IMDBLoader
from puzzle.datasets.mnist import MnistLoader
from puzzle.datasets.providers import Generator, Merger, Provider, Serial, Transformer
from puzzle.datasets.splits import permutateData, replicateData, splitData
from puzzle.datasets.validation import validate
from puzzle.errors import DatasetError

__all__ = [
    "Cifar10Loader",
    "DatasetError",
    "Generator",
    "IMDBLoader",
    "ImageFolder",
    "Merger",
    "MnistLoader",
    "PathLoader",
    "Provider",
    "Serial",
    "TarLoader",
    "Transformer",
    "ZipLoader",
    "loadDigits",
    "permutateData",
    "replicateData",
    "splitData",
    "validate",
]
