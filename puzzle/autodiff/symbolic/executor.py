"""Computing a graph from its feeds."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from puzzle.autodiff.advice import Settings, checkLabels
from puzzle.autodiff.array import Array
from puzzle.autodiff.context import Context
from puzzle.autodiff.symbolic.ndarray import NDArray
from puzzle.autodiff.symbolic.nodes import Instance, Node, Parameter, upstream
from puzzle.core.array import GPUArray, Shape, numbersIn, upload
from puzzle.core.devices import cpu, gpu
from puzzle.core.exchange import asarray
from puzzle.errors import AutodiffError
from puzzle.kernels.dispatch import DOUBLE, SINGLE
from puzzle.kernels.portable import asType
from puzzle.ops.algebra import graph
from puzzle.ops.algebra.program import Program

MOST_PROGRAMS = 16


class Executor(Settings):
    """Computes the nodes of `eval_list`, on the CPU or on the first GPU.

    Shapes are inferred, and elementwise stretches fused, once for each set of the feeds' shapes. Buffers return to
    the memory pool as soon as they are spent, so each run reuses the last one's, but never a result's. On the
    CPU it works in float64 if any feed or parameter is; otherwise in float32.
    """

    _fixedNames = ("use_gpu",)

    def __init__(self, eval_list: Sequence[Node], use_gpu: bool = False) -> None:
        self.eval_node_list = list(eval_list)
        self.use_gpu, self.ctx = use_gpu, Context(gpu() if use_gpu else cpu())
        self._prepare()

    def run(self, feed_shapes: Mapping[Node, Any] = {}, convert_to_numpy_ret_vals: bool = False) -> list[Any]:
        """`feed_shapes` has each Variable's value. The results are NumPy arrays, but on a GPU only if asked."""
        onHost = convert_to_numpy_ret_vals or not self.use_gpu
        return [array.get() if onHost else NDArray(array) for array in self._compute(feed_shapes)]

    def _prepare(self) -> None:
        if not all(isinstance(node, Node) for node in self.eval_node_list):
            raise AutodiffError(f"Executor: expected a list of nodes, got {self.eval_node_list}")
        self._prepared = list(self.eval_node_list)
        self._parameters = [node for node in upstream(self.eval_node_list) if isinstance(node, Parameter)]
        self._program = functools.lru_cache(MOST_PROGRAMS)(self._plan)

    def _compute(self, feeds: Mapping[Node, Any]) -> list[GPUArray]:
        if list(self.eval_node_list) != self._prepared:
            self._prepare()
        labels: list[Any] = []
        for value in feeds.values():
            checkLabels(value, labels)
        if strangers := [key for key in feeds if not isinstance(key, Node)]:
            raise AutodiffError(f"Executor: a feed's keys are nodes, got {strangers[0]!r}")
        given: dict[Any, Any] = {**{node: node.const for node in self._parameters}, **feeds}
        values = {node: self._values(node, value) for node, value in given.items()}
        dtype = DOUBLE if not self.use_gpu and any(x.dtype == DOUBLE for x in values.values()) else SINGLE
        with self.ctx:
            program, leaves = self._program(tuple((node, x.shape) for node, x in values.items()), dtype)
            return program.run({leaves[node]: self._placed(x, dtype) for node, x in values.items()})

    def _plan(self, shapes: tuple[tuple[Node, Shape], ...], dtype: np.dtype) -> tuple[Program, dict[Node, graph.Node]]:
        leaves = {node: graph.Node(shape, dtype, lazy=True) for node, shape in shapes}
        return Program(Instance(leaves).of(self.eval_node_list)), leaves

    def _values(self, node: Node, value: Any) -> Any:
        value = value._untraced("a feed") if isinstance(value, Array) else value
        return value if isinstance(value, GPUArray) else numbersIn(f"Executor: {node}", value, AutodiffError)

    def _placed(self, values: Any, dtype: np.dtype) -> GPUArray:
        if isinstance(values, GPUArray):
            return asType(values, dtype) if values.device is self.ctx.device else upload(values.get(), dtype)
        isUsable = not self.use_gpu and values.dtype == dtype and values.flags.aligned
        return asarray(values) if isUsable else upload(values, dtype)


def eval_numerical_grad(f: Node, feed_dict: Mapping[Node, Any], wrt: Node, h: float = 1e-5) -> np.ndarray:
    """The gradient of the sum of `f` with respect to a Variable or a Parameter, by central differences in float64."""
    if (given := feed_dict.get(wrt, getattr(wrt, "const", None))) is None:
        raise AutodiffError(f"{wrt} has no value in the feed")
    executor, point = Executor([f]), numbersIn(wrt, given, AutodiffError).astype(np.float64)
    gradient = np.empty_like(point)
    for index in np.ndindex(point.shape):
        start, ends = point[index], []
        for step in (h, -h):
            point[index] = start + step
            ends.append(executor.run({**feed_dict, wrt: point})[0].sum())
        point[index], gradient[index] = start, (ends[0] - ends[1]) / (2 * h)
    return gradient
