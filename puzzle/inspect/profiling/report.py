"""A profile, and its table."""

from dataclasses import dataclass
from typing import Any

from puzzle.core.tables import table

HEADINGS = (
    "Layer",
    "Kind",
    "Output",
    "Algorithm",
    "Forward ms",
    "GFLOPS",
    "Backward ms",
    "GFLOPS",
    "Output MB",
    "Weights MB",
)
TEXT_COLUMNS = 4


@dataclass(frozen=True)
class LayerProfile:
    """One layer, or several that run as one. Operations are those of its matrix products, done the direct way."""

    name: str
    kind: str
    shape: Any
    algorithm: str
    forwardSeconds: float
    backwardSeconds: float
    forwardOperations: int
    backwardOperations: int
    outputBytes: int
    weightBytes: int


@dataclass(frozen=True)
class Profile:
    """What `profile` found. Print it for the table; `layers` has the rows, in the order in which they run."""

    layers: tuple[LayerProfile, ...]

    @property
    def seconds(self) -> float:
        return sum(layer.forwardSeconds + layer.backwardSeconds for layer in self.layers)

    @property
    def operations(self) -> int:
        return sum(layer.forwardOperations + layer.backwardOperations for layer in self.layers)

    def __repr__(self) -> str:
        sums = (
            sum(values) for values in list(zip(*(vars(x).values() for x in self.layers), strict=True))[TEXT_COLUMNS:]
        )
        total = LayerProfile("Total", "", "", "", *sums)
        return table(HEADINGS, map(_cells, self.layers), [_cells(total)], TEXT_COLUMNS)


def _cells(layer: LayerProfile) -> tuple[str, ...]:
    def timing(seconds: float, operations: int) -> tuple[str, str]:
        return (
            f"{1e3 * seconds:,.2f}" if seconds else "",
            f"{operations / seconds / 1e9:,.0f}" if operations and seconds else "",
        )

    return (
        *(" ".join(layer.name.split()), layer.kind, str(layer.shape), layer.algorithm),
        *timing(layer.forwardSeconds, layer.forwardOperations),
        *timing(layer.backwardSeconds, layer.backwardOperations),
        *(f"{count / 1e6:,.2f}" if count else "" for count in (layer.outputBytes, layer.weightBytes)),
    )
