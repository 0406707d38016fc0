"""What the importers of other toolkits' weights share: the checkpoint that they write."""

import os
from typing import Any, NamedTuple

import numpy as np

from puzzle.checkpoint import hdf as files
from puzzle.errors import CheckpointError

MOST_AXES = 32
STATISTICS = ("mean", "var")


class Weight(NamedTuple):
    layer: str
    name: str
    values: np.ndarray


def perMap(values: np.ndarray) -> np.ndarray:
    return values.reshape(1, values.size, 1, 1)


def writeWeights(user: str, target: Any, net: str, weights: list[Weight], compress: str | None) -> None:
    """With unique names and no blueprint: all of it, or nothing. An open file stays open."""
    with files.explaining(user, "write", target):
        if not (isinstance(target, str | os.PathLike) or files.isOpenFile(target)):
            raise CheckpointError(f"expected a path or an open h5py file, got {type(target).__name__}")
        if not isinstance(net, str):
            raise CheckpointError(f"the net's name must be text, got {net!r:.80}")
        number = len(target.get("params", ())) if files.isOpenFile(target) else 0
        items: list[tuple[str, Any]] = []
        root = net.partition(".")[0]  # All that a unique key keeps of a name such as "squeezenet_v1.1".
        for layer, name, values in weights:
            if name in STATISTICS:
                items.append((f"attrs/{root}.{layer}.{name}", values))
            else:
                items += [(f"links/{root}.{layer}.{name}", np.int64(number)), (f"params/{number}", values)]
                number += 1

        keys = {files.normalized(key) for key, _ in items}
        for key in keys:  # HDF5 would find this out only when a part is written.
            if any(key[:end] in keys for end, char in enumerate(key) if char == "/"):
                raise CheckpointError(f"the slashes in {key!r} would put it inside another array")
        files.write(target, items, ["params", "links", "attrs", f"attrs.{net}"], compress)
