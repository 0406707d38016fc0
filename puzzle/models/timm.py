"""The ResNets of timm (Wightman, 2019), built from the shapes of their weights."""

import itertools
import json
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from puzzle.checkpoint.tensors import fill, listed, readTensors
from puzzle.containers import Sequential
from puzzle.core.arguments import wholeNumber
from puzzle.core.extras import importExtra
from puzzle.core.notices import warn
from puzzle.errors import CheckpointError, ModuleError
from puzzle.models.resnet import chain, residual
from puzzle.modules import Activation, BatchNorm2D, Conv2D, GlobalAvgPool, Linear, MaxPool2D, Module, relu
from puzzle.variable import weightsAboutToBeLoaded

OWNER = "pretrained"
CONFIG, WEIGHTS = "config.json", "model.safetensors"
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
# Other members of the family differ in ways that their weights do not all show.
ARCHITECTURES = re.compile(r"resnet\d+|wide_resnet\d+_2|resnext\d+_\d+x\d+d")
NORM_KEYS = {"scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}
INPUT_FACTS = {"mean": ("mean", float), "std": ("std", float), "inputShape": ("input_size", int)}
INPUT_FACTS |= {"cropShare": ("crop_pct", float)}
DROP_RATES = ("drop_rate", "drop_path_rate")


def pretrained(
    nameOrFolder: str | os.PathLike[str], classes: int | None = None, *, revision: str | None = None
) -> Sequential:
    """One of timm's ResNets, Wide ResNets or ResNeXts, with its trained weights, in eval mode.

    Give its name on Hugging Face, such as "timm/resnet18.a1_in1k", perhaps with a `revision`; or a folder that holds
    its config.json and model.safetensors. The net takes images of any size, and ends in a Linear named "fc". With
    `classes`, that head is a new one with so many outputs; with 0, the net has none, and gives the pooled features.
    `net.getAttr` gives the "mean", "std" and "inputShape" that it was trained with, and the "cropShare" of a picture's
    side that it was tested on.
    """
    classes = None if classes is None else wholeNumber(OWNER, "classes", classes, 0)
    config = _readConfig(_fileOf(nameOrFolder, CONFIG, revision))
    if not ARCHITECTURES.fullmatch(architecture := config["architecture"]) or _changedArguments(config):
        known = "resnet18 to resnet152, wide_resnet and resnext, as timm builds them by default"
        raise CheckpointError(f"{OWNER}: {os.fspath(nameOrFolder)!r} is a {architecture}, but only {known} can be had")

    path = _fileOf(nameOrFolder, WEIGHTS, revision)
    builder = Builder(readTensors(OWNER, path), f"{OWNER}: cannot load {os.fspath(path)!r}")
    with weightsAboutToBeLoaded():
        net = builder.resNet(architecture)
    if classes is not None:
        if "fc" in net:
            net.pop()
        if classes:
            net.append(Linear(builder.maps, classes, name="fc"))
    if rates := [name for name, rate in (config.get("model_args") or {}).items() if name in DROP_RATES and rate]:
        warn(OWNER, f"the net is built without the {' and '.join(rates)} of its {CONFIG}, so training drops nothing")
    facts = config.get("pretrained_cfg", config)  # Older configs have them at the top.
    for name, (key, kind) in INPUT_FACTS.items():
        if isinstance(facts, dict) and facts.get(key) is not None:
            try:
                net.setAttr(name, np.array(facts[key], float).astype(kind))
            except (TypeError, ValueError):
                raise CheckpointError(f"{OWNER}: {key} in {CONFIG} must be numbers, got {facts[key]!r:.80}") from None
    net.evalMode()
    return net


def _fileOf(source: str | os.PathLike[str], file: str, revision: str | None) -> Path:
    if not isinstance(source, str | os.PathLike):
        raise CheckpointError(f"{OWNER}: expected a model's name or a folder, got {source!r}")
    if (folder := Path(source).expanduser()).is_dir():
        return folder / file
    if folder.is_file():
        raise CheckpointError(f"{OWNER}: {os.fspath(source)!r} is a file; give the folder with {CONFIG} and {WEIGHTS}")
    if not isinstance(source, str) or not HUB_NAME.fullmatch(source):
        raise CheckpointError(
            f"{OWNER}: {os.fspath(source)!r} is neither a folder nor a name such as 'timm/resnet18.a1_in1k'"
        )

    hub = importExtra("huggingface_hub", OWNER)
    try:
        return Path(hub.hf_hub_download(source, file, revision=revision))
    except MemoryError:
        raise
    except Exception as error:  # Its own, and those of whichever HTTP client it has.
        cure = f"Check the name and the network; or copy {CONFIG} and {WEIGHTS} from the model's page into a folder"
        reason = f"{type(error).__name__}: {str(error).strip().partition(os.linesep)[0]}"
        raise CheckpointError(
            f"{OWNER}: cannot get {file} of {source!r} from Hugging Face or its cache ({reason}). {cure}, and give that"
        ) from error


def _readConfig(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"{OWNER}: cannot read {path}: {getattr(error, 'strerror', error)}") from error
    if not isinstance(config, dict) or not isinstance(config.get("architecture"), str):
        raise CheckpointError(f"{OWNER}: {path} names no 'architecture', so it is not of one of timm's models")
    return config


def _changedArguments(config: dict[str, Any]) -> bool:
    harmless = {"num_classes", "in_chans", "zero_init_last", *DROP_RATES}
    arguments = config.get("model_args") or {}
    return config.get("global_pool", "avg") != "avg" or not (isinstance(arguments, dict) and harmless >= set(arguments))


class Builder:
    """It uses up the tensors, and `maps` follows the width of what it has built so far."""

    def __init__(self, tensors: dict[str, np.ndarray], failure: str) -> None:
        self._tensors = {key: value for key, value in tensors.items() if not key.endswith("num_batches_tracked")}
        self._failure = failure
        self.maps = 0

    def resNet(self, name: str) -> Sequential:
        try:
            net = chain(*self._normed("conv1", "bn1", 2), Activation(relu), MaxPool2D(3, 2, 1), name=name)
            net.extend([*map(self._stage, range(1, 5)), GlobalAvgPool(name="pool")])
            if "fc.weight" in self._tensors:
                weights = self._take("fc.weight", 2)
                net.append(head := Linear(self.maps, len(weights), name="fc"))
                fill(head, {"W": weights.T, "b": self._take("fc.bias", 1)}, f"{self._failure}, in fc")
            net.dataShapeFrom((1, net["conv1"].W.shape[1], 224, 224))
        except CheckpointError:
            raise
        except ModuleError as error:
            raise CheckpointError(f"{self._failure}: its layers do not fit together: {error}") from error
        if self._tensors:
            raise CheckpointError(f"{self._failure}: a {name} has no place for {listed(sorted(self._tensors))}")
        return net

    def _stage(self, number: int) -> Sequential:
        stage = Sequential(f"layer{number}")
        for index in itertools.count():
            if index and f"layer{number}.{index}.conv1.weight" not in self._tensors:
                break
            stage.append(self._block(f"layer{number}.{index}", stride=2 if number > 1 and not index else 1))
        return stage

    def _block(self, path: str, stride: int) -> Sequential:
        inmaps, shortcut = self.maps, None
        if f"{path}.downsample.0.weight" in self._tensors:
            shortcut = chain(*self._normed(f"{path}.downsample.0", f"{path}.downsample.1", stride, ("conv", "bn")))
        self.maps, body = inmaps, []
        for number, step in enumerate((1, stride, 1) if f"{path}.conv3.weight" in self._tensors else (stride, 1), 1):
            names = f"conv{number}", f"bn{number}"
            body += [*self._normed(f"{path}.{names[0]}", f"{path}.{names[1]}", step, names), Activation(relu)]
        return residual(chain(*body[:-1]), shortcut)

    def _normed(self, conv: str, norm: str, stride: int, names: tuple[str, str] | None = None) -> list[Module]:
        weights, names = self._take(f"{conv}.weight", 4), names or (conv, norm)
        outmaps, groupMaps, size, _ = weights.shape
        inmaps, self.maps = self.maps or groupMaps, outmaps
        filters = Conv2D(
            inmaps, outmaps, size, stride, size // 2, useBias=False, name=names[0], groups=inmaps // groupMaps
        )
        fill(filters, {"W": weights}, f"{self._failure}, in {conv}")
        statistics = {ours: self._take(f"{norm}.{key}", 1).reshape(1, -1, 1, 1) for ours, key in NORM_KEYS.items()}
        normalizer: Module = BatchNorm2D(outmaps, name=names[1])
        fill(normalizer, statistics, f"{self._failure}, in {norm}")
        return [filters, normalizer]

    def _take(self, key: str, rank: int) -> np.ndarray:
        values = self._tensors.pop(key, None)
        if values is None or values.ndim != rank or not values.size:
            got = "it lacks that" if values is None else f"it has the shape {values.shape}"
            raise CheckpointError(f"{self._failure}: expected {key!r} with {rank} axes, but {got}")
        return values
