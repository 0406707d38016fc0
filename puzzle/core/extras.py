"""Importing the libraries that only some features need."""

import importlib
from typing import Any

from puzzle.errors import MissingExtraError

EXTRAS = {
    "PIL": "images",
    "cloudpickle": "mpi",
    "graphviz": "plots",
    "huggingface_hub": "pretrained",
    "matplotlib": "plots",
    "mpi4py": "mpi",
    "onnx": "onnx",
    "safetensors": "pretrained",
    "sklearn": "sklearn",
    "tensorboardX": "tensorboard",
    "tokenizers": "text",
}


def importExtra(module: str, user: object) -> Any:
    """The module, or an error that tells what `user`, a function or a class, needs to have installed."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        cure = f'run `pip install ".[{EXTRAS[package]}]"` in puzzle\'s folder'
        raise MissingExtraError(f"{user} needs {package}, which cannot be imported ({error}); {cure}") from error
