"""Readers of data sets, ways to split them, and providers of batches. Nothing is downloaded."""

from puzzle.datasets.cifar import Cifar10Loader
from puzzle.datasets.digits import loadDigits
from puzzle.datasets.file_loaders import PathLoader, TarLoader, ZipLoader
from puzzle.datasets.image_folder import ImageFolder
from puzzle.datasets.imdb import IMDBLoader
from puzzle.datasets.mnist import MnistLoader
from puzzle.datasets.norb import SmallNorbLoader
from puzzle.datasets.providers import Generator, Merger, Provider, Serial, Transformer
from puzzle.datasets.segmentation import ImagesWithMasks
from puzzle.datasets.sequences import PaddedSequences
from puzzle.datasets.splits import permutateData, replicateData, splitData
from puzzle.datasets.validation import validate
from puzzle.errors import DatasetError
from puzzle.training.indexed import Samples

__all__ = [
    "Cifar10Loader",
    "DatasetError",
    "Generator",
    "IMDBLoader",
    "ImageFolder",
    "ImagesWithMasks",
    "Merger",
    "MnistLoader",
    "PaddedSequences",
    "PathLoader",
    "Provider",
    "Samples",
    "Serial",
    "SmallNorbLoader",
    "TarLoader",
    "Transformer",
    "ZipLoader",
    "loadDigits",
    "permutateData",
    "replicateData",
    "splitData",
    "validate",
]
