"""A model's inputs: their shapes as the user gave them, and the types and batch axes that the net implies."""

import itertools
from typing import Any

import numpy as np

from puzzle import modules as m
from puzzle.errors import ExportError
from puzzle.modules.arrange import Permutation
from puzzle.onnx.builder import Tensor
from puzzle.onnx.walk import Walk, leaves, mapLeaves

# Shapes are followed at each of these batch sizes. The last is a prime beyond the bounds of any likely slice.
PROBES = (2, 1, 3, 1_000_003)

GivenShape = tuple[int | None, ...]


def numbered(stem: str, count: int) -> list[str]:
    return [stem] if count == 1 else [f"{stem}{index}" for index in range(count)]


def wantedTypes(module: m.Module, count: int) -> list[type]:
    """Of each of a layer's inputs."""
    if isinstance(module, m.Embedder):
        return [np.int64]
    hasMask = isinstance(module, m.MultiHeadAttention) and bool(module.masked)
    return [*[np.float32] * (count - hasMask), *[np.bool_] * hasMask]


def inputsOf(net: m.Module, inputShape: Any, fixedBatch: bool) -> tuple[Any, tuple[int, ...]]:
    """Tensors, nested as the shapes are, and the batch sizes that they have shapes for."""
    nest = _checked(inputShape)
    shapes = dict(zip(numbered("input", len(leaves(nest))), leaves(nest), strict=True))
    isMarked = any(None in shape for shape in shapes.values())
    if isMarked and fixedBatch:
        raise ExportError(f"a fixed batch needs a number for every size, got the shape {nest}")

    def tensors(batches: tuple[int, ...], types: dict[str, type]) -> Any:
        made = (
            Tensor(name, tuple(tuple(size or n for size in shape) for n in batches), types.get(name, np.float32))
            for name, shape in shapes.items()
        )
        return mapLeaves(lambda _: next(made), nest)

    batches: tuple[int, ...] = PROBES if isMarked else (1,)
    survey = Survey(list(shapes))
    Walk(batches, survey.visit).through(net, tensors(batches, {}))
    if not isMarked and not fixedBatch:
        shapes, given = _withBatchMarked(shapes, survey.timeMajor)
        batches = tuple(dict.fromkeys([given, *PROBES]))
    return tensors(batches, survey.types()), batches


class Survey:
    """Finds out what the layers take each input for."""

    def __init__(self, names: list[str]) -> None:
        self.timeMajor: set[str] = set()
        self._wanted: dict[str, set[type]] = {name: set() for name in names}
        self._leading = {name: {name} for name in names}  # The inputs whose first two axes a tensor still has.
        self._names = map(str, itertools.count())

    def visit(self, module: m.Module, path: str, data: Any) -> Any:
        given = leaves(data)
        for tensor, dtype in zip(given, wantedTypes(module, len(given)), strict=True):
            if tensor.name in self._wanted:
                self._wanted[tensor.name].add(dtype)
            elif dtype is np.int64:
                raise ExportError("its indices must be an input of the net, as layers give floats")

        leading = set().union(*(self._leading[tensor.name] for tensor in given))
        if isinstance(module, m.RNN) or (isinstance(module, m.GroupLinear) and module.batchDim):
            self.timeMajor |= leading
        shapes = mapLeaves(lambda tensor: tensor.shapes[0], data)
        output = shapes if isinstance(module, m.MaxUnpool2D) else module.dataShapeFrom(shapes)

        def named(shape: tuple[int, ...]) -> str:
            name = next(self._names)
            self._leading[name] = leading if _keepsLeadingAxes(module, given[0].shapes[0], shape) else set()
            return name

        return mapLeaves(named, output)

    def types(self) -> dict[str, type]:
        """Where layers differ, the type that the others can be made from."""
        order = (np.int64, np.float32, np.bool_)
        return {name: min(wanted, key=order.index) for name, wanted in self._wanted.items() if wanted}


def _keepsLeadingAxes(module: m.Module, before: tuple[int, ...], after: tuple[int, ...]) -> bool:
    if isinstance(module, Permutation):  # Sizes cannot tell, as the two may be equal.
        return list(module._order(len(before)))[:2] == [0, 1]
    return len(before) > 1 and before[:2] == after[:2]


def _withBatchMarked(shapes: dict[str, GivenShape], timeMajor: set[str]) -> tuple[dict[str, GivenShape], Any]:
    """The shapes with None for the batch, and the size that it had."""
    axes = {name: int(name in timeMajor and len(shape) > 1) for name, shape in shapes.items()}
    sizes = {shapes[name][axis] for name, axis in axes.items()}
    if len(sizes) > 1:
        sizes.discard(1)  # Beside a larger batch it is for all the samples to share, as a mask may be.
    if len(sizes) > 1:
        raise ExportError(
            f"the shapes {list(shapes.values())} differ in their batch size; "
            "write None (N on the command line) for the batch in those that have one"
        )
    marked = {
        name: tuple(None if axis == axes[name] and size in sizes else size for axis, size in enumerate(shape))
        for name, shape in shapes.items()
    }
    return marked, sizes.pop()


def _checked(shape: Any) -> Any:
    """A tuple for one array, and lists above that."""
    if isinstance(shape, list | tuple) and shape:
        if all(isinstance(item, list | tuple) for item in shape):
            return [_checked(item) for item in shape]
        sizes = [size for size in shape if size is not None]
        areWhole = all(isinstance(size, int | np.integer) and not isinstance(size, bool) for size in sizes)
        if areWhole and all(0 < size < 2**31 for size in sizes) and len(shape) - len(sizes) <= 1:
            return tuple(None if size is None else int(size) for size in shape)
    got = f"an array of shape {shape.shape}" if hasattr(shape, "shape") else repr(shape)
    raise ExportError(
        "an input shape is positive whole numbers, of which the batch may be None, as in (None, 3, 224, 224), "
        f"or a list of such shapes; got {got}"
    )
