"""If, whose branches join the one list of nodes.

What a branch reads from outside passes through a Switch, which gives `UNTAKEN` if the other branch is taken. A node
with such an input is skipped, and a Merge picks each result.
"""

import functools
from collections.abc import Iterator
from typing import Any

from puzzle.errors import CheckpointError
from puzzle.onnx.importing.values import Rules, number

DOMAIN = "puzzle"
UNTAKEN = object()


def inlineBranches(graph: Any, onnx: Any, stored: frozenset[str] = frozenset()) -> None:
    """Rewrite a `GraphProto`. Initializers pass no Switch, so that they are still seen to be weights."""
    stored |= {x.name for x in graph.initializer}
    if any(map(_isIf, graph.node)):
        nodes = [new for node in graph.node for new in (_inlined(node, graph, onnx, stored) if _isIf(node) else [node])]
        graph.ClearField("node")
        graph.node.extend(nodes)


def _isIf(node: Any) -> bool:
    return node.op_type == "If" and node.domain in ("", "ai.onnx")


def _inlined(node: Any, graph: Any, onnx: Any, stored: frozenset[str]) -> Iterator[Any]:
    branches, (condition,), results = {x.name: x.g for x in node.attribute}, node.input, []
    for side, kind in enumerate(("else_branch", "then_branch")):
        inlineBranches(branch := branches[kind], onnx, stored)
        own = {x.name for x in branch.initializer} | {name for inner in branch.node for name in inner.output}
        read = {name for inner in branch.node for name in inner.input} | {x.name for x in branch.output}
        names = {name: f"{node.output[0]}/{kind}/{name}" for name in (own | (read - stored)) - {""}}
        switch = functools.partial(onnx.helper.make_node, "Switch", domain=DOMAIN, side=side)
        yield from (switch([name, condition], [names[name]]) for name in sorted(names.keys() - own))
        guarded = {names[name] for name in names.keys() - own}
        for tensor in branch.initializer:
            tensor.name = names[tensor.name]
            graph.initializer.append(tensor)
        for inner in branch.node:
            inner.input[:], inner.output[:] = ([names.get(x, x) for x in part] for part in (inner.input, inner.output))
            if inner.input and guarded.isdisjoint(inner.input):  # It reads only constants, but may fail all the same.
                last = max(place for place, name in enumerate(inner.input) if name)
                yield switch([inner.input[last], condition], [name := f"{inner.output[0]}/input"])
                inner.input[last] = name
            guarded.update(filter(None, inner.output) if inner.input else ())
            yield inner
        if len(branch.output) != len(node.output):
            raise CheckpointError(f"the If that gives {node.output[0]!r:.200} has a branch with other outputs")
        results.append([names.get(x.name, x.name) for x in branch.output])
    for name, *choices in zip(node.output, *results, strict=True):
        yield onnx.helper.make_node("Merge", [*choices, condition], [name], domain=DOMAIN)


RULES: Rules = {
    "Switch": lambda x, condition, *, side: x if number(condition) == side else UNTAKEN,
    "Merge": lambda otherwise, then, condition: then if number(condition) else otherwise,
}
