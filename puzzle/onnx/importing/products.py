"""Rules for matrix products."""

import numpy as np

from puzzle.onnx.importing.values import Rules, Value, require, traced
from puzzle.ops.dense import Dense


def linear(x: Value, w: Value, b: Value = None, *, transB: int = 0) -> Value:
    """MatMul, with the Transpose before it and the Add after it, if there are any."""
    if w.ndim == 2 and x.ndim and x.dtype == w.dtype and x.dtype.kind == "f" and w.size:
        depth, width = w.shape[:: -1 if transB else 1]
        require(x.shape[-1] == depth, f"expected data with {depth} columns, got shape {x.shape}")
        if b is None or (b.shape, b.dtype) == ((width,), w.dtype):
            return Dense(bool(transB))(traced(x), traced(w), traced(b))
        return linear(x, w, transB=transB) + b
    product = np.matmul(x, w.T if transB else w)
    return product if b is None else product + b


def gemm(
    a: Value, b: Value, c: Value = None, *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Value:
    require(b.ndim == 2, f"expected a matrix as B, got shape {b.shape}")
    a = a.mT if transA and a.ndim > 1 else a
    return linear(a if alpha == 1 else alpha * a, b, c if c is None or beta == 1 else beta * c, transB=transB)


RULES: Rules = {
    "MatMul": linear,
    "Gemm": gemm,
    "Einsum": lambda *terms, equation: np.einsum(equation, *terms),
    "Det": lambda x: np.linalg.det(x),
}
