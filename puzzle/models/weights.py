"""Where a model's weights come from."""

import contextlib
import os
from collections.abc import Callable
from typing import Any

from puzzle.checkpoint import hdf as files
from puzzle.checkpoint import loadSafetensors
from puzzle.checkpoint.former_names import FormerlyNamed
from puzzle.checkpoint.hdf import Place
from puzzle.checkpoint.state import entriesOf, missingKeys
from puzzle.containers import Sequential
from puzzle.modules import InitScheme
from puzzle.modules.init_schemes import Scheme
from puzzle.variable import weightsAboutToBeLoaded


def withWeights(
    build: Callable[[Scheme], Sequential],
    modelpath: Place,
    requested: Scheme,
    default: InitScheme,
    unique: bool = False,
) -> Sequential:
    """Load a checkpoint if there is one; else draw by the model's `default`, unless the caller has a preference."""
    with contextlib.nullcontext() if modelpath is None else weightsAboutToBeLoaded():
        net = build(default if requested == InitScheme.none else requested)
    if isinstance(modelpath, str | os.PathLike) and os.fspath(modelpath).endswith(".safetensors"):
        loadSafetensors(net, modelpath)
    elif modelpath is not None:
        net.load(modelpath, assumeUniqueNames=_hasUniqueNames(net, modelpath, usually=unique))
    return net


def _hasUniqueNames(net: Sequential, source: Place, usually: bool) -> bool:
    """A loader has no argument to say so, and both the converters' files and those of a plain `save` must load."""
    with files.explaining(net, "load", source), files.reading(source) as file:

        def lacking(unique: bool) -> int:
            forms: list[Any] = [net, FormerlyNamed(net)]
            return min(len(missingKeys(entriesOf(form, None, unique), file)) for form in forms)

        return min(usually, not usually, key=lacking)
