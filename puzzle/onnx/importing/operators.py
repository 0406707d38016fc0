"""Every operator's rule, and the nodes that apply them.

A rule takes a node's inputs by position, with None for one that is left out, and its attributes by name. It gives a
value, or a tuple of them. If it names one of these, it also gets it: `opset`; `outputs`, their number; `net`; and
`cache`, the node's own `WeightCache` in eval mode.
"""

import inspect
from typing import Any, NamedTuple

from puzzle.onnx.importing import (
    arranging,
    attention,
    branches,
    elementwise,
    indexing,
    norms,
    products,
    recurrent,
    reductions,
    resizing,
    windows,
)
from puzzle.onnx.importing.values import Rules

FAMILIES = (arranging, attention, elementwise, indexing, norms, products, recurrent, reductions, resizing, windows)
STANDARD: Rules = {name: rule for family in FAMILIES for name, rule in family.RULES.items()}
RULES: Rules = STANDARD | branches.RULES | {"TrackedNorm": norms.trackedNorm}
PARAMETERS = {name: inspect.signature(rule).parameters for name, rule in RULES.items()}


class Node(NamedTuple):
    """Values go by their names, and "" is one that is left out."""

    operator: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]

    def __str__(self) -> str:
        return f"the {self.operator} that gives {next(filter(None, self.outputs), '')!r:.200}"
