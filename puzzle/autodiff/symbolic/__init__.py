"""Symbolic graphs, as in Aurora: build nodes, ask for their `gradients`, and have an `Executor` compute them."""

from puzzle.autodiff.symbolic import gpu_op, ndarray, nn
from puzzle.autodiff.symbolic.executor import Executor, eval_numerical_grad
from puzzle.autodiff.symbolic.nodes import (
    Node,
    Op,
    Parameter,
    Variable,
    broadcast_to,
    gradients,
    matmul,
    reduce_sum,
    reshape,
    tanh,
)
from puzzle.autodiff.symbolic.optimizers import SGD, Adam

__all__ = [
    "SGD",
    "Adam",
    "Executor",
    "Node",
    "Op",
    "Parameter",
    "Variable",
    "broadcast_to",
    "eval_numerical_grad",
    "gpu_op",
    "gradients",
    "matmul",
    "ndarray",
    "nn",
    "reduce_sum",
    "reshape",
    "tanh",
]
