"""Where a derivative is a matter of convention, ours is PyTorch's."""

import numpy as np
import pytest

from puzzle.autodiff import grad
from puzzle.autodiff import numpy as xp
from tests.pytorch.oracle import torch

SYMMETRIC = [[4.0, 1.0, 0.5], [1.0, 3.0, -1.0], [0.5, -1.0, 2.0]]
SINGULAR = [[1.0, 2.0, 0.0], [2.0, 4.0, 0.0], [0.0, -4.0, 3.0]]


@pytest.mark.parametrize(
    ("function", "matrix"),
    [
        (lambda m, a: m.linalg.cholesky(a), SYMMETRIC),
        (lambda m, a: m.linalg.eigh(a)[0] * m.linalg.eigh(a)[1] ** 2, SYMMETRIC),
        (lambda m, a: m.linalg.slogdet(a)[1], SYMMETRIC),
        (lambda m, a: m.linalg.det(a), SYMMETRIC),
        (lambda m, a: m.linalg.pinv(a, rtol=1e-9), SINGULAR),
        (lambda m, a: m.prod(a, 1), SINGULAR),
        (lambda m, a: m.cumprod(a, 0), SINGULAR),
        (lambda m, a: m.sinc(a), SINGULAR),
        *[(lambda m, a, n=n: m.linalg.vector_norm(a, ord=n), SINGULAR) for n in (0.5, 1, 3, np.inf, -np.inf)],
    ],
)
def test_gradients_are_pytorchs(function, matrix, rng):
    theirs = torch.tensor(matrix, dtype=torch.float64, requires_grad=True)
    result = function(torch, theirs)
    weights = rng.normal(size=result.shape)
    result.backward(torch.tensor(weights))

    ours = grad(lambda a: function(xp, a) * weights)(xp.array(matrix, np.float64))

    np.testing.assert_allclose(ours.asnumpy(), theirs.grad.numpy(), atol=1e-10)
