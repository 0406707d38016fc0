"""A file's contents as plain Python, on their way to becoming a net."""

import functools
from dataclasses import dataclass, field

import numpy as np

from puzzle.checkpoint.limits import Allowance
from puzzle.onnx.importing.net import Input
from puzzle.onnx.importing.operators import Node
from puzzle.onnx.pruning import pruned


@dataclass
class Graph:
    """`isWeight` has the arrays of which the file itself tells. Any new array draws on the `allowance`."""

    nodes: list[Node]
    inputs: list[Input]
    outputs: list[str]
    arrays: dict[str, np.ndarray]
    isWeight: dict[str, bool]
    allowance: Allowance
    norms: list[tuple[list[np.ndarray], float, float]] = field(default_factory=list)  # With epsilon and momentum.

    @functools.cached_property
    def _names(self) -> set[str]:
        return {*self.producers(), *(name for name, *_ in self.inputs)}

    def producers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs if name}

    def prune(self) -> None:
        self.nodes, needed = pruned(self.nodes, self.outputs)
        self.arrays = {name: x for name, x in self.arrays.items() if name in needed}

    def store(self, stem: str, array: np.ndarray) -> str:
        """Return its name, which is a new one."""
        self.allowance.spend(array.nbytes, f"a copy of {stem!r:.200}")
        name = f"{stem}#{len(self.arrays)}"
        while name in self._names or name in self.arrays:
            name += "#"
        self.arrays[name] = array
        return name
