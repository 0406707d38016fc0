"""One side of a comparison of automatic differentiation. Each gives a step, which returns an array to check."""

import sys
from collections.abc import Callable
from typing import Any

import numpy

from benchmarks.worker import Memory, serve

Step = Callable[[], Any]


def regression() -> list[numpy.ndarray]:
    """Weights, inputs and one-hot targets."""
    rng = numpy.random.default_rng(0)
    arrays = rng.random((500, 250)) - 0.5, rng.random((256, 500)) - 0.5, numpy.eye(250)[rng.integers(250, size=256)]
    return [array.astype(numpy.float32) for array in arrays]


def logisticLoss(w: Any, x: Any, t: Any, np: Any) -> Any:
    p = 0.5 * (np.tanh(x @ w / 2) + 1)
    return -np.sum(np.log(p * t + (1 - p) * (1 - t)))


def ourLogistic() -> Step:
    import puzzle.autodiff.numpy as np
    from puzzle.autodiff import grad

    arrays, slope = list(map(np.array, regression())), grad(logisticLoss)
    return lambda: slope(*arrays, np)


def torchLogistic() -> Step:
    import torch

    from puzzle.backends.cpu.threads import threadCount

    torch.set_num_threads(threadCount())
    w, x, t = map(torch.from_numpy, regression())
    w.requires_grad_()
    return lambda: torch.autograd.grad(logisticLoss(w, x, t, torch), w)[0]


def autogradLogistic() -> Step:
    import autograd

    arrays, slope = regression(), autograd.grad(logisticLoss)
    return lambda: slope(*arrays, autograd.numpy)


def productsAlone() -> Step:
    """The floor: the gradient's two matrix products, by NumPy's BLAS, and nothing else."""
    w, x, t = regression()
    byScores = 1 / (1 + numpy.exp(-x @ w)) - t
    return lambda: (x @ w, x.T @ byScores)[1]


def matrices() -> numpy.ndarray:
    return numpy.random.default_rng(0).random((3, 2048, 2048), numpy.float32)


def tenOperations(a: Any, b: Any, c: Any, np: Any) -> Any:
    return np.tanh(a * b + c) * 0.5 + np.exp(-a) / (b * b + 1)


def ourTree() -> Step:
    from puzzle.autodiff.optree import Backend

    be = Backend()
    (a, b, c), out = map(be.array, matrices()), be.empty((2048, 2048))
    return lambda: out.set(tenOperations(a, b, c, be))


def numpyTree() -> Step:
    a, b, c = matrices()
    return lambda: tenOperations(a, b, c, numpy)


SIDES = {
    "logistic gradient": {
        "puzzle": ourLogistic,
        "PyTorch": torchLogistic,
        "HIPS autograd": autogradLogistic,
        "its products alone": productsAlone,
    },
    "fused tree": {"puzzle": ourTree, "NumPy": numpyTree},
}


def main(case: str, side: str) -> None:
    step = SIDES[case][side]()
    result = step()
    check = float(numpy.abs(result.get() if hasattr(result, "get") else numpy.asarray(result)).mean(dtype=float))
    serve(step, lambda: check, Memory(), side)


if __name__ == "__main__":
    main(*sys.argv[1:])
