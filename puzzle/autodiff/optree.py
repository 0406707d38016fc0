"""Lazy trees over matrices, as in neon. `out[:] = tree` computes one, with each elementwise stretch as one kernel."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from puzzle.autodiff.advice import warnCaller
from puzzle.core.access import isContiguous, overlap
from puzzle.core.array import GPUArray, Shape, permuted, upload, valuesOf
from puzzle.core.devices import Device, currentDevice
from puzzle.core.foreign import numericType
from puzzle.errors import AutodiffError
from puzzle.gpuarray import zeros
from puzzle.ops.algebra import elementwise as each
from puzzle.ops.algebra import functions
from puzzle.ops.algebra.graph import ElementwiseEquality, Node, constant, inOrder, leaf, number, widestFloat
from puzzle.ops.algebra.program import Program, assign
from puzzle.ops.algebra.reverse import gradients
from puzzle.ops.algebra.structure import astype, indexedShape, pick, transpose

__all__ = ["Autodiff", "Backend", "OpTreeNode", "Tensor"]

LOG2 = math.log(2)
APART = (
    "a gradient is zero, as it is asked by an expression that is no part of the tree; "
    "each `a * b` is a new one, so keep the one that the tree was made of, or ask by its tensors"
)


class OpTreeNode(ElementwiseEquality):
    """An expression over tensors, which is computed from their values at the time that it is assigned or read."""

    __array_ufunc__ = None  # A NumPy number on the left then defers to our operators.

    def __init__(self, node: Node, backend: Backend) -> None:
        self._node, self.backend = node, backend

    @property
    def shape(self) -> Shape:
        return self._node.shape

    @property
    def dtype(self) -> np.dtype:
        return self._node.dtype

    @property
    def T(self) -> OpTreeNode:
        return self._apply(functions.transpose, self)

    def asnumpyarray(self) -> np.ndarray:
        """Compute it, as a NumPy array."""
        with self.backend.device:
            return Program([self._node]).run()[0].get()

    def __getitem__(self, index: Any) -> Tensor:
        raise AutodiffError("only a tensor can be sliced; assign the tree to one first, or slice its tensors")

    def __bool__(self) -> bool:
        raise AutodiffError("a tree has no truth value; compare what asnumpyarray() gives")

    def _apply(self, function: Callable[..., Node], *operands: Any) -> OpTreeNode:
        return self.backend._tree(function, *operands)


class Tensor(OpTreeNode):
    """A matrix on a device. `tensor[index] = value` takes a tree, a tensor, a NumPy array or a number.

    `tensor[index]`, `T` and `reshape` give views of the same memory. An integer index keeps its axis.
    """

    def __init__(self, array: GPUArray, backend: Backend, name: str | None = None) -> None:
        super().__init__(leaf(array, lazy=True), backend)
        self.name = name

    @property
    def T(self) -> Tensor:
        return self._view(functions.transpose(self._node))

    @property
    def is_contiguous(self) -> bool:
        """Whether its rows lie one after another in memory."""
        return isContiguous(self._node.value) and not self._node.value._storage.readOnly

    def reshape(self, *shape: Any) -> Tensor:
        """One size may be -1. Where strides cannot express the new shape, it can be read but not assigned to."""
        sizes = functions.asShape(shape[0] if len(shape) == 1 else shape)
        return self._view(functions.reshape(self._node, _asMatrix(sizes)))

    def get(self) -> np.ndarray:
        """A NumPy copy."""
        return self.asnumpyarray() if self._node.op else self._node.value.get()

    def set(self, value: Any) -> Tensor:
        """As `tensor[:] = value`."""
        if isinstance(value, np.ndarray | list):
            fillsRow = np.ndim(value) == 1 and self.shape == (1, len(value))
            value = self.backend.array([value] if fillsRow else value, self.dtype)
        assign(self._node.value, self.backend._nodeOf(value))
        return self

    def __getitem__(self, index: Any) -> Tensor:
        slices = _slicesOf(index, self.shape)
        if all(part == slice(None) for part in slices):
            return self
        return self._view(pick(self._node, index=slices))

    def __setitem__(self, index: Any, value: Any) -> None:
        self[index].set(value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A deep copy or a pickle gives each array its own memory, so a view is taken of its base again."""
        vars(self).update(state)
        for node in inOrder([self._node]):
            _holdView(node)

    def _view(self, node: Node) -> Tensor:
        """Trees read it through the node, which leads a gradient back to its base. Writes go to the array."""
        _holdView(node)
        view = object.__new__(type(self))
        vars(view).update(vars(self), _node=node)
        return view

    def __repr__(self) -> str:
        return f"Tensor({self.name!r}, shape={self.shape}, dtype={self.dtype})"


def _operation(what: str | Callable[..., Node], arity: int = 1) -> Callable[..., Any]:
    function = functions.NUMPY[what] if isinstance(what, str) else what

    def method(self: Backend, *args: Any, out: Tensor | None = None) -> OpTreeNode:
        if len(args) - arity not in (0, 1):
            raise AutodiffError(f"expected {arity} operands, and perhaps `out`, got {len(args)} arguments")
        return self._tree(function, *args[:arity], out=args[arity] if args[arity:] else out)

    return method


_binary = functools.partial(_operation, arity=2)


def _reduction(name: str) -> Callable[..., Any]:
    def method(
        self: Backend, a: Any, axis: int | None = None, out: Tensor | None = None, keepdims: bool = True
    ) -> OpTreeNode:
        if not keepdims:
            raise AutodiffError("a tensor has two axes, so a reduction keeps them")
        return self._tree(lambda x: functions.NUMPY[name](x, axis, keepdims=True), a, out=out)

    return method


class Backend:
    """Makes tensors on the device that was current when it was made, and trees of them.

    Each operation returns a tree, or with `out=` computes it there. Axes of size one broadcast, and reductions
    (`axis=None`) keep their axis. Comparisons give 0 and 1. `sig2` and `tanh2` have 2 in place of e.

    - Of one operand: `negative absolute fabs sqrt square reciprocal exp exp2 log log2 sig sig2 tanh tanh2 sgn finite`
    - Of two: `add subtract multiply divide true_divide power dot maximum minimum equal not_equal less less_equal
      greater greater_equal`; of three: `clip`
    - Reductions: `sum max min mean var std argmax argmin`
    """

    def __init__(self, default_dtype: Any = np.float32) -> None:
        self.default_dtype = np.dtype(default_dtype)
        self.device: Device = currentDevice()

    def array(self, values: Any, dtype: Any = None, name: str | None = None) -> Tensor:
        """A copy. A vector becomes a column."""
        host = valuesOf(values)
        array = upload(host.reshape(_asMatrix(host.shape)), self._type(dtype), device=self.device)
        return Tensor(array, self, name)

    def zeros(self, shape: int | Shape, dtype: Any = None, name: str | None = None) -> Tensor:
        with self.device:
            return Tensor(zeros(_asMatrix(functions.asShape(shape)), self._type(dtype)), self, name)

    def ones(self, shape: int | Shape, dtype: Any = None, name: str | None = None) -> Tensor:
        return self.zeros(shape, dtype, name).set(1)

    def zeros_like(self, other: OpTreeNode, name: str | None = None) -> Tensor:
        return self.zeros(other.shape, other.dtype, name)

    empty, empty_like = zeros, zeros_like

    negative, absolute, sqrt, square, reciprocal = map(_operation, ["negative", "abs", "sqrt", "square", "reciprocal"])
    exp, exp2, log, log2, sig, tanh = map(_operation, ["exp", "exp2", "log", "log2", "sigmoid", "tanh"])
    sig2, tanh2 = _operation(lambda x: each.sigmoid(x * LOG2)), _operation(lambda x: each.tanh(x * LOG2))
    sgn, finite, clip = _operation("sign"), _operation("isfinite"), _operation(functions.clip, 3)
    add, subtract, multiply, divide, power = map(_binary, ["add", "subtract", "multiply", "divide", "power"])
    dot, maximum, minimum, equal, not_equal = map(_binary, ["matmul", "maximum", "minimum", "equal", "not_equal"])
    less, less_equal, greater, greater_equal = map(_binary, ["less", "less_equal", "greater", "greater_equal"])
    sum, max, min, argmax, argmin = map(_reduction, ["sum", "max", "min", "argmax", "argmin"])
    mean, var, std = map(_reduction, ["mean", "var", "std"])
    fabs, true_divide = absolute, divide

    def _type(self, dtype: Any) -> np.dtype:
        return numericType(self.default_dtype if dtype is None else np.dtype(dtype))

    def _nodeOf(self, operand: Any) -> Node:
        if np.ndim(0 if isinstance(operand, OpTreeNode) else operand):
            raise AutodiffError("a tree is made of tensors and numbers; make a tensor of the array with be.array")
        return operand._node if isinstance(operand, OpTreeNode) else number(operand)

    def _tree(self, function: Callable[..., Node], *operands: Any, out: Tensor | None = None) -> OpTreeNode:
        nodes = list(map(self._nodeOf, operands))
        with self.device:
            node = function(*nodes)
            if node.dtype.kind != "f":
                node = astype(node, dtype=widestFloat(x for x in nodes if not x.weak))
            tree = OpTreeNode(functions.reshape(node, _asMatrix(node.shape)), self)
        return tree if out is None else out.set(tree)


class Autodiff:
    """The gradients of a tree, given that of its result as `next_error`; by default, those of its sum.

    They are trees too, so they follow later changes to the tensors. One that the tree does not use gets zeros.
    A tensor's gradient counts each use of its elements, through any view.
    """

    def __init__(self, op_tree: OpTreeNode, be: Backend, next_error: OpTreeNode | None = None) -> None:
        if not isinstance(op_tree, OpTreeNode) or not isinstance(next_error, OpTreeNode | None):
            raise AutodiffError(f"Autodiff: expected trees or tensors, got {op_tree!r} and {next_error!r}")
        if next_error is not None and next_error.shape != op_tree.shape:
            raise AutodiffError(f"Autodiff: expected next_error of shape {op_tree.shape}, got {next_error.shape}")
        self.op_tree, self.be, self.next_error = op_tree, be, next_error

    def get_grad_op_tree(self, tensors: Sequence[Tensor]) -> list[OpTreeNode]:
        """A tree for each tensor."""
        inside = set(inOrder([self.op_tree._node]))
        paths = [self._pathTo(tensor, inside) for tensor in tensors]
        sources = [path[0] for path in paths]
        if integers := [node for node in sources if node.dtype.kind != "f"]:
            raise AutodiffError(f"Autodiff: a tensor of {integers[0].dtype} has no gradient")
        if any(node not in inside and not inside.isdisjoint(inOrder([node])) for node in sources):
            warnCaller(APART)
        result = self.op_tree._node
        seed = constant(1.0, result) if self.next_error is None else astype(self.next_error._node, dtype=result.dtype)
        with self.be.device:
            pairs = zip(paths, gradients([result], [seed], sources), strict=True)
            return [OpTreeNode(functools.reduce(_viewedLike, path[1:], whole), self.be) for path, whole in pairs]

    def get_grad_tensor(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """A new tensor for each."""
        with self.be.device:
            arrays = Program([tree._node for tree in self.get_grad_op_tree(tensors)]).run()
        return [Tensor(array, self.be) for array in arrays]

    def get_grad_asnumpyarray(self, tensors: Sequence[Tensor]) -> list[np.ndarray]:
        """A NumPy array for each."""
        return [tensor.get() for tensor in self.get_grad_tensor(tensors)]

    def back_prop_grad(self, tensors: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        """Fill `gradients`. One may be `next_error` itself, but none a tensor of the tree."""
        if [x.shape for x in tensors] != [x.shape for x in gradients]:
            shapes = ([x.shape for x in group] for group in (tensors, gradients))
            raise AutodiffError("Autodiff: expected gradients of shapes {}, got {}".format(*shapes))
        operations = inOrder([self.op_tree._node], lambda node: node.value is None)
        operands = [self.op_tree._node, *(x for node in operations for x in node.inputs)]
        used = [node.value for node in operands if isinstance(node.value, GPUArray)]
        if any(overlap(buffer._node.value, array) for buffer in gradients for array in used):
            raise AutodiffError("Autodiff: a gradient cannot be written over a tensor of the tree")
        for buffer, result in zip(gradients, self.get_grad_tensor(tensors), strict=True):
            buffer.set(result)

    def cleanup(self) -> None:
        """neon needs this to empty its cache. Here nothing is cached, so there is nothing to do."""

    def _pathTo(self, tensor: OpTreeNode, inside: set[Node]) -> list[Node]:
        """The node to differentiate by, and then the views that lead from it to the tensor."""
        node = self.be._nodeOf(tensor)
        path = inOrder([node]) if isinstance(tensor, Tensor) else [node]
        isExpression = node in inside and all(view.op is transpose for view in path[1:])  # As `x.T` always has been.
        return [node] if isExpression else path


def _holdView(node: Node) -> None:
    """Give it the part of its base's memory that it stands for."""
    if node.op is pick:
        node.hold(node.inputs[0].value[node.attrs["index"]])
    elif node.op is transpose:
        node.hold(permuted(node.inputs[0].value, node.attrs["axes"]))
    elif node.op is not None:
        node.hold(node.inputs[0].value.reshape(node.shape))


def _viewedLike(whole: Node, view: Node) -> Node:
    assert view.op is not None
    return view.op(whole, **view.attrs)


def _slicesOf(index: Any, shape: Shape) -> tuple[slice, ...]:
    parts = list(index) if isinstance(index, tuple) else [index]
    for part in parts:
        if isinstance(part, bool) or not (part is ... or isinstance(part, slice | int | np.integer)):
            raise AutodiffError(f"a tensor is indexed by integers and slices, got {type(part).__name__}")
    indexedShape(shape, tuple(parts))  # It raises NumPy's errors for what does not fit.
    if ... in parts:
        parts[parts.index(...) : parts.index(...) + 1] = [slice(None)] * (len(shape) - len(parts) + 1)
    return tuple(x if isinstance(x, slice) else slice(int(x), int(x) + 1 or None) for x in parts)


def _asMatrix(shape: Shape) -> Shape:
    return (*shape, 1, 1)[: max(2, len(shape))]
