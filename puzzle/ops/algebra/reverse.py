"""The reverse pass. It alone undoes broadcasting, adds up contributions and fills in zeros."""

import functools
import operator
from collections.abc import Sequence

from puzzle.errors import AutodiffError
from puzzle.ops.algebra.graph import Node, constant, inOrder
from puzzle.ops.algebra.structure import astype, reshape, sumOver


def gradients(
    outputs: Sequence[Node], seeds: Sequence[Node], sources: Sequence[Node], order: list[Node] | None = None
) -> list[Node]:
    """For each source, the gradient of the sum of output * seed over all outputs.

    A caller that knows the nodes between the sources and the outputs gives their `order`, and spares the walk.
    """
    order = inOrder(outputs) if order is None else order
    ends, relevant = set(sources), set(sources)
    for node in order:
        if node.dtype.kind == "f" and not relevant.isdisjoint(node.inputs):
            relevant.add(node)

    # Partial sums with their numbers of terms. Only equals are added, so that a value with many uses does not drift.
    sums: dict[Node, list[tuple[Node, int]]] = {}

    def contribute(node: Node, share: Node) -> None:
        parts, terms = sums.setdefault(node, []), 1
        while parts and parts[-1][1] == terms:
            share, terms = parts.pop()[0] + share, 2 * terms
        parts.append((share, terms))

    def total(node: Node) -> Node:
        parts = sums[node] if node in ends else sums.pop(node)
        return functools.reduce(operator.add, [share for share, _ in parts]) if parts[1:] else parts[0][0]

    for output, seed in zip(outputs, seeds, strict=True):
        contribute(output, seed)
    for node in reversed(order):
        wanted = [position for position, x in enumerate(node.inputs) if x in relevant]
        if node.op is not None and node in sums and node in relevant and wanted:
            shares = node.op.vjp(node, total(node), wanted)
            for position, share in zip(wanted, shares, strict=True):
                if share is not None:
                    contribute(node.inputs[position], _fitted(share, node.inputs[position], node.op.name))
    return [total(source) if source in sums else constant(0.0, source) for source in sources]


def _fitted(share: Node, x: Node, operation: str) -> Node:
    if share.shape != x.shape:
        extra = share.ndim - x.ndim
        if extra < 0 or any(size not in (1, given) for size, given in zip(x.shape, share.shape[extra:], strict=True)):
            raise AutodiffError(f"{operation} gave a gradient of shape {share.shape} for an input of shape {x.shape}")
        axes = tuple(axis for axis, size in enumerate((1,) * extra + x.shape) if size != share.shape[axis])
        share = reshape(sumOver(share, axes=axes) if axes else share, shape=x.shape)
    return share if share.dtype == x.dtype else astype(share, dtype=x.dtype)
