"""Where each variable of a transformer lies in a published file, by its family's tables."""

import re
from typing import NamedTuple

import numpy as np

from puzzle.errors import CheckpointError
from puzzle.models.lora import LoRA
from puzzle.models.transformers.base import Task, Transformer
from puzzle.modules import Linear, Module
from puzzle.variable import Variable

ENDINGS = {"W": "weight", "scale": "weight", "b": "bias", "bias": "bias"}
BLOCK_NUMBER = re.compile(r"(?<=^blocks\.)\d+")


class Part(NamedTuple):
    """A variable, as a tensor of a file or some of its columns."""

    path: str  # Of its layer.
    layer: Module
    name: str
    isTransposed: bool

    @property
    def variable(self) -> Variable:
        return self.layer.vars[self.name]

    @property
    def shape(self) -> tuple[int, ...]:
        """As it is stored."""
        shape = self.variable.data.shape
        return (self.variable.data.size,) if self.name == "b" else shape[::-1] if self.isTransposed else shape

    def put(self, rows: slice, values: np.ndarray) -> None:
        data = self.variable.data
        if self.isTransposed:
            data[:, rows] = values.T
        else:
            data.reshape(self.shape)[rows] = values

    def stored(self, values: np.ndarray) -> np.ndarray:
        return values.T if self.isTransposed else values.reshape(self.shape)


def partsByKeys(net: Transformer) -> dict[tuple[str, ...], list[Part]]:
    """Each tensor's parts, by the names that it may have. A tied variable comes once for each of its layers."""
    prefix = f"{net.PREFIX}." if net.hasHead else ""
    names = {ours: prefix + theirs for ours, theirs in net.NAMES.items()}
    names |= net.HEADS[net.task if net.hasHead else Task.states].names
    adapters = tuple(f"{path}." for path, layer in net._walk() if isinstance(layer, LoRA))

    found: dict[tuple[str, ...], list[Part]] = {}
    for path, layer in net._walk():
        if path.startswith(adapters) and not path.endswith(".base"):
            continue
        path = path.removesuffix(".base")
        number, pattern = BLOCK_NUMBER.findall(path), BLOCK_NUMBER.sub("{}", path)
        for name in layer.vars:
            keys = [f"{names[pattern]}.{ENDINGS[name]}"] if pattern in names and name in ENDINGS else []
            keys += [names[own]] if (own := f"{pattern}.{name}".lstrip(".")) in names else []
            if not keys:
                raise CheckpointError(f"a published {type(net).__name__} has no place for {own.format(*number)!r}")
            isMatrix = isinstance(layer, Linear) and name == "W" and not layer.transpose
            part = Part(path, layer, name, isMatrix and not path.startswith(net.STORED_AS_OURS))
            found.setdefault(tuple(key.format(*number) for key in keys), []).append(part)
    return found


def joinedShape(parts: list[Part]) -> tuple[int, ...]:
    return (*parts[0].shape[:-1], sum(part.shape[-1] for part in parts))
