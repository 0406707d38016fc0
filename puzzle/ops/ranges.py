"""Marking an output as probabilities, so that a cost that takes logits can tell. Views share the mark."""

from puzzle.core.array import GPUArray


def asProbabilities(array: GPUArray, source: str) -> GPUArray:
    array._storage.probabilities = array._storage.version, source
    return array


def sourceOfProbabilities(array: GPUArray) -> str | None:
    """The kind of layer that gave them, unless they were written to since."""
    mark = array._storage.probabilities
    return mark[1] if mark is not None and mark[0] == array._storage.version else None


def keepingRange(result: GPUArray, original: GPUArray) -> GPUArray:
    """For a result that has the same values in another order or type."""
    source = sourceOfProbabilities(original)
    return result if source is None else asProbabilities(result, source)
