"""A net's shapes, parameters and arithmetic, layer by layer."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from puzzle.core.array import Shape
from puzzle.core.nesting import Nest, shapesOf
from puzzle.core.tables import plain, table
from puzzle.modules.outline import shapeText
from puzzle.modules.tracing import Call, checkedShapes, partsIn, shapeTraceOf
from puzzle.ops.op import Op
from puzzle.variable import Variable

if TYPE_CHECKING:
    from puzzle.modules.module import Module


@dataclass(frozen=True)
class LayerSummary:
    """One row of a `Summary`. `shape` is its output's, or None if the data never reaches it.

    Of its `parameters`, so many are `frozen`, and so many `tied` to an earlier row. `operations` are those of a
    forward pass's matrix products, done the direct way, with a multiply-add as two; None for a user's own passes.
    """

    name: str
    kind: str
    shape: Nest[Shape] | None
    parameters: int
    frozen: int
    tied: int
    operations: int | None


@dataclass(frozen=True)
class Summary:
    """What `Module.summary` found. Print it for the table; `layers` has the rows. Totals count a variable once."""

    layers: tuple[LayerSummary, ...]
    inputShape: Nest[Shape]
    outputShape: Nest[Shape]
    parameters: int
    frozen: int
    weightBytes: int

    @property
    def trainable(self) -> int:
        return self.parameters - self.frozen

    @property
    def operations(self) -> int:
        return sum(layer.operations or 0 for layer in self.layers)

    def __repr__(self) -> str:
        rows = [("(input)", "", shapeText(self.inputShape), "", ""), *map(_cells, self.layers)]
        total = "Total", "", shapeText(self.outputShape), f"{self.parameters:,}", _rounded(self.operations)
        body = table(("Layer", "Kind", "Output", "Parameters", "Operations"), rows, [total], textColumns=3)
        notes = f"{self.trainable:,} trainable, {self.frozen:,} frozen; the weights take {_rounded(self.weightBytes)}B"
        if any(layer.operations is None for layer in self.layers):
            notes += "\nThe total leaves out the operations marked ?"
        return f"{body}\n{notes}"


def summaryOf(net: Module, shape: Any) -> Summary:
    net.getVarTable()  # Refuses a faulty net.
    shape = checkedShapes(f"{net}, summary", shape)
    trace, seen, layers = shapeTraceOf(net, shape), set[Variable](), []
    shapes, calls = trace.shapes, collections.defaultdict(list)
    for call in trace.calls():
        calls[id(call.callee)].append(call)
    for path, module in partsIn(net):
        own, (given, result) = set(module.vars.values()), shapes.get(id(module), (None, None))
        operations = 0 if given is None else _operationsOf(module, calls[id(module)], given)
        if module._parts() and not own and (operations == 0 if module._isModel else not module._hasUsersPass()):
            continue
        layers.append(
            LayerSummary(
                *(path or str(module.name or ""), module._kind(), result),
                *(_size(own), _size(filter(isHeld, own)), _size(own & seen)),
                operations,
            )
        )
        seen |= own
    weightBytes = sum(var.data.nbytes for var in seen)
    return Summary(tuple(layers), shape, shapes[id(net)][1], _size(seen), _size(filter(isHeld, seen)), weightBytes)


def _operationsOf(module: Module, calls: list[Call], lastShape: Nest[Shape]) -> int | None:
    """Over all its calls. Those of a user's `forward` are those of its ops."""
    if not module._hasUsersPass():
        return 2 * sum(sum(module._multiplyAdds(x)) for x in [shapesOf(call.given) for call in calls] or [lastShape])
    if not calls or any(call.steps is None for call in calls):
        return None
    steps = [(op, given, result) for call in calls for op, given, result, _ in call.steps or () if isinstance(op, Op)]
    if not all(op._builtIn for op, _, _ in steps):
        return None
    return 2 * sum(op._multiplyAdds(result, *given) for op, given, result in steps)


def isHeld(var: Variable) -> bool:
    """Whether it was frozen, in puzzle's way or by PuzzleLib's rate of zero."""
    return var.frozen or var.learnRate == 0


def _size(variables: Iterable[Variable]) -> int:
    return sum(var.data.size for var in variables)


def _cells(layer: LayerSummary) -> tuple[str, ...]:
    shares = ("frozen", layer.frozen), ("tied", layer.tied)
    marks = ", ".join(word if count == layer.parameters else f"partly {word}" for word, count in shares if count)
    return (
        *(plain(layer.name, 48), layer.kind, plain(shapeText(layer.shape), 60)),
        f"({marks}) " * bool(marks) + (f"{layer.parameters:,}" if layer.parameters else ""),
        "?" if layer.operations is None else _rounded(layer.operations) if layer.operations else "",
    )


def _rounded(count: int) -> str:
    power = sum(count >= 999.995 * 1000**step for step in range(5))
    return f"{count / 1000**power:,.2f} {' kMGTP'[power]}" if power else f"{count} "
