"""Operations on the arrays of `ndarray`, on either device. Each writes to its last argument, which may be an input."""

from collections.abc import Callable
from typing import Any

from puzzle.autodiff.array import Array
from puzzle.errors import AutodiffError
from puzzle.ops.algebra import elementwise as each
from puzzle.ops.algebra import functions
from puzzle.ops.algebra.graph import Node, leaf, number
from puzzle.ops.algebra.program import assign

__all__ = [
    "array_set",
    "broadcast_to",
    "matrix_elementwise_add",
    "matrix_elementwise_add_by_const",
    "matrix_elementwise_div_by_const",
    "matrix_elementwise_division",
    "matrix_elementwise_multiply",
    "matrix_elementwise_multiply_by_const",
    "matrix_elementwise_sqrt",
    "matrix_elementwise_subtract",
    "matrix_elementwise_subtract_by_const",
    "matrix_multiply",
    "reduce_sum_axis_zero",
    "relu",
    "relu_gradient",
    "softmax",
    "softmax_cross_entropy",
]

ARGUMENT = "an argument of gpu_op"


def _into(function: Callable[..., Node], doc: str) -> Callable[..., None]:
    def operation(*arguments: Any) -> None:
        *operands, out = arguments
        if not isinstance(out, Array):
            raise AutodiffError(f"expected an array of `ndarray` to write to, got {type(out).__name__}")
        nodes = [leaf(x._untraced(ARGUMENT), lazy=True) if isinstance(x, Array) else number(x) for x in operands]
        result = function(*nodes)
        if result.shape != out.shape:
            raise AutodiffError(f"the result has shape {result.shape}, but the array to write to has {out.shape}")
        assign(out._untraced(ARGUMENT), result)

    operation.__doc__ = doc
    return operation


def array_set(arr: Array, value: float) -> None:
    """Fill it."""
    arr[...] = value


def broadcast_to(x: Array, out: Array) -> None:
    """Repeat x to the shape of `out`."""
    _into(lambda node: functions.broadcast_to(node, out.shape), "")(x, out)


def matrix_multiply(A: Array, transA: bool, B: Array, transB: bool, C: Array) -> None:
    """The matrix product, of the transposes where asked."""
    _into(lambda a, b: a @ b, "")(A.T if transA else A, B.T if transB else B, C)


matrix_elementwise_add = _into(each.add, "(a, b, out)")
matrix_elementwise_subtract = _into(each.subtract, "(a, b, out): a - b.")
matrix_elementwise_multiply = _into(each.multiply, "(a, b, out)")
matrix_elementwise_division = _into(each.divide, "(a, b, out): a / b.")
matrix_elementwise_add_by_const = _into(each.add, "(a, number, out)")
matrix_elementwise_subtract_by_const = _into(each.subtract, "(a, number, out): a - number.")
matrix_elementwise_multiply_by_const = _into(each.multiply, "(a, number, out)")
matrix_elementwise_div_by_const = _into(each.divide, "(a, number, out): a / number.")
matrix_elementwise_sqrt = _into(each.sqrt, "(x, out)")
relu = _into(functions.relu, "(x, out)")
relu_gradient = _into(lambda x, g: each.where(x > 0, g, 0), "(x, g, out): g where x is positive, else 0.")
reduce_sum_axis_zero = _into(lambda x: functions.total(x, 0), "(x, out)")
softmax = _into(functions.softmax, "(x, out): of each row.")
softmax_cross_entropy = _into(functions.softmaxCrossEntropy, "(logits, targets, out): the mean, as (1,).")
