"""The ResNets of timm (Wightman, 2019), built from the shapes of their weights."""

import itertools
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from puzzle.checkpoint.tensors import fill, listed, readTensors
from puzzle.containers import Sequential
from puzzle.core.notices import warn
from puzzle.errors import CheckpointError, ModuleError
from puzzle.models.config import Config
from puzzle.models.hub import CONFIG, WEIGHTS, Source
from puzzle.models.resnet import chain, residual
from puzzle.modules import Activation, BatchNorm2D, Conv2D, GlobalAvgPool, Linear, MaxPool2D, Module, relu
from puzzle.variable import weightsAboutToBeLoaded

OWNER = "pretrained"
# Other members of the family differ in ways that their weights do not all show.
ARCHITECTURES = re.compile(r"resnet\d+|wide_resnet\d+_2|resnext\d+_\d+x\d+d")
NORM_KEYS = {"scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}
INPUT_FACTS = {"mean": ("mean", float), "std": ("std", float), "inputShape": ("input_size", int)}
INPUT_FACTS |= {"cropShare": ("crop_pct", float)}
DROP_RATES = ("drop_rate", "drop_path_rate")


def timmNet(source: Source, config: Config, classes: int | None) -> Sequential:
    if not ARCHITECTURES.fullmatch(architecture := config.values["architecture"]) or _changedArguments(config.values):
        known = "resnet18 to resnet152, wide_resnet and resnext, as timm builds them by default"
        raise CheckpointError(f"{OWNER}: {source.name!r} is a {architecture}, but only {known} can be had")

    path = source.path(WEIGHTS)
    builder = Builder(readTensors(OWNER, path), f"{OWNER}: cannot load {os.fspath(path)!r}")
    with weightsAboutToBeLoaded():
        net = builder.resNet(architecture)
    if classes is not None:
        if "fc" in net:
            net.pop()
        if classes:
            net.append(Linear(builder.maps, classes, name="fc"))
    if rates := [name for name, rate in config.section("model_args").values.items() if name in DROP_RATES and rate]:
        warn(OWNER, f"the net is built without the {' and '.join(rates)} of its {CONFIG}, so training drops nothing")
    with source.explaining():
        facts = config.section("pretrained_cfg") if config.has("pretrained_cfg") else config  # As older ones have it.
        for name, (key, kind) in INPUT_FACTS.items():
            if facts.has(key):
                net.setAttr(name, facts.numbers(key).astype(kind))
        if facts.has("crop_pct") and facts.has("input_size"):  # As `ImageFolder` takes it.
            net.setAttr("resize", int(facts.numbers("input_size").flat[-1] / facts.number("crop_pct")))
    net.evalMode()
    return net


def _changedArguments(config: Mapping[str, Any]) -> bool:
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
