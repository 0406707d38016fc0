"""The layers of a symbolic graph."""

from typing import Any

import numpy as np

from puzzle.autodiff.array import call
from puzzle.autodiff.namespace import asarray
from puzzle.autodiff.symbolic.nodes import Node, derived
from puzzle.core.arguments import perAxis
from puzzle.core.array import valuesOf
from puzzle.errors import AutodiffError
from puzzle.kernels.conv import convolutionOf
from puzzle.kernels.window import Window
from puzzle.ops.algebra import elementwise, functions, graph, images

__all__ = ["conv2d", "maxPool", "relu", "sigmoid", "softmax", "softmax_cross_entropy_with_logits", "softmax_func"]


def relu(node: Node) -> Node:
    """Its slope at zero is zero."""
    return derived("relu", functions.relu, node)


def sigmoid(node: Node) -> Node:
    """Of each element."""
    return derived("sigmoid", elementwise.sigmoid, node)


def softmax(node: Node) -> Node:
    """Of each row."""
    return derived("softmax", functions.softmax, node)


def softmax_cross_entropy_with_logits(logits: Node, targets: Node) -> Node:
    """The mean over the rows of -sum(targets * log softmax(logits)), with shape (1,)."""
    return derived("cross entropy", functions.softmaxCrossEntropy, logits, targets)


def conv2d(input: Node, filter: Node, bias: Node, strides: Any = (1, 1), padding: Any = (0, 0)) -> Node:
    """Of images (N, C, H, W) with filters (K, C, rows, columns), plus a bias of K values."""
    stride, pad = perAxis("conv2d", "strides", strides, 2), perAxis("conv2d", "padding", padding, 2, least=0)

    def build(x: graph.Node, w: graph.Node, b: graph.Node) -> Any:
        if w.ndim != 4 or b.size != w.shape[0]:
            raise AutodiffError(
                f"conv2d: expected filters (K, C, rows, columns) and K biases, got {w.shape}, {b.shape}"
            )
        conv = convolutionOf(2, w.shape[2:], stride, pad, (1, 1), 1)
        return images.convolve(x, w, conv=conv) + functions.reshape(b, (-1, 1, 1))

    return derived("conv2d", build, input, filter, bias)


def maxPool(input: Node, filter: Any = (2, 2), strides: Any = (2, 2)) -> Node:
    """Of images (N, C, H, W). The first maximum of a window gets the gradient."""
    size, stride = (perAxis("maxPool", name, value, 2) for name, value in (("filter", filter), ("strides", strides)))
    window = Window(size, stride)
    return derived("maxPool", lambda x: images.atWinners(x, images.poolWinners(x, window=window), window=window), input)


def softmax_func(x: Any) -> np.ndarray:
    """The softmax of each row of an array, rather than of a node."""
    values = valuesOf(x)
    return call(functions.softmax, asarray(values, np.result_type(values.dtype, np.float32))).asnumpy()
