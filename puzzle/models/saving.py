"""Writing a transformer as `transformers` publishes one."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from puzzle.checkpoint.hdf import explaining
from puzzle.core.extras import importExtra
from puzzle.core.files import writeAtomically
from puzzle.errors import CheckpointError
from puzzle.models.hub import CONFIG, WEIGHTS
from puzzle.models.loading import GENERATION, PREPROCESSING, SENTENCES
from puzzle.models.lora import LoRA
from puzzle.models.naming import Part, joinedShape, partsByKeys
from puzzle.models.transformers.base import Task, TextTransformer, Transformer
from puzzle.models.transformers.pooling import STEPS, filesOfMean, poolingFile
from puzzle.modules import Module
from puzzle.variable import Variable, weightsAboutToBeLoaded

OWNER = "savePretrained"


def savePretrained(net: Module, folder: str | os.PathLike[str]) -> None:
    """Write a transformer that `pretrained` gave into a folder that both it and `transformers` load.

    The weights are float32, with any LoRA merged into them; the net itself is not changed. Each file is replaced
    atomically. For the tokenizer's files, call its `save`.
    """
    if not isinstance(net, Transformer):
        raise CheckpointError(f"{OWNER}: expected a transformer from pretrained, got {net}; others have their save()")
    if not isinstance(folder, str | os.PathLike):
        raise CheckpointError(f"{OWNER}: expected the path of a folder, got {folder!r}")
    library = importExtra("safetensors.numpy", OWNER)
    with explaining(OWNER, "write", folder):
        _checkUnedited(net)
        contents = {WEIGHTS: library.save(_tensorsOf(net), metadata={"format": "pt"})}
        contents |= {name: json.dumps(value, indent=2).encode() for name, value in _jsonFilesOf(net).items()}
        for name, content in contents.items():
            writeAtomically(Path(folder, name), content)
        if STEPS not in contents:  # One of an earlier model would have this one's states pooled.
            Path(folder, STEPS).expanduser().unlink(missing_ok=True)


def _checkUnedited(net: Transformer) -> None:
    """Its config must still describe it."""
    with weightsAboutToBeLoaded():
        usual = _formOf(type(net)(dict(net.config.values), net.task.value, dict(net.files.values)))
    form = _formOf(net)
    if changed := sorted(key for key in usual.keys() | form.keys() if usual.get(key) != form.get(key)):
        raise CheckpointError(f"{changed[0]!r} is no longer as the net's config describes it; use the net's save()")


def _formOf(net: Transformer) -> dict[str, Any]:
    form: dict[str, Any] = {keys[0]: joinedShape(parts) for keys, parts in partsByKeys(net).items()}
    return form | {path: layer._kind() for path, layer in net._walk() if _computesWithoutWeights(layer)}


def _computesWithoutWeights(layer: Module) -> bool:
    return not (layer.vars or layer._isContainer or layer._dependsOnMode)


def _tensorsOf(net: Transformer) -> dict[str, np.ndarray]:
    adapters = {id(layer.base): layer for _, layer in net._walk() if isinstance(layer, LoRA)}

    def valuesOf(part: Part) -> np.ndarray:
        adapter = adapters.get(id(part.layer)) if part.name == "W" else None
        return part.stored(part.variable.data.get() if adapter is None else adapter.mergedWeights())

    tensors, written = dict[str, np.ndarray](), set[Variable]()
    for keys, parts in partsByKeys(net).items():
        if parts[0].variable not in written:
            written.add(parts[0].variable)
            values = np.concatenate(list(map(valuesOf, parts)), axis=-1)
            tensors |= dict.fromkeys(keys, np.ascontiguousarray(values, np.float32))
    return tensors


def _jsonFilesOf(net: Transformer) -> dict[str, Any]:
    """Only these names are written, since the net may have come from a stranger's checkpoint."""
    files, names = dict(net.files.values), [GENERATION, PREPROCESSING, SENTENCES]
    if isinstance(net, TextTransformer) and net.pooling is not None and STEPS not in files:
        files |= filesOfMean(net.width)  # Or it would load again as a net that gives its states.
    names += [STEPS, poolingFile(files[STEPS])] if STEPS in files else []
    config = {key: value for key, value in net.config.values.items() if key != "torch_dtype"}
    config |= {"architectures": [net.HEADS[net.task if net.hasHead else Task.states].architecture], "dtype": "float32"}
    return {name: files[name] for name in names if name in files} | {CONFIG: config}
