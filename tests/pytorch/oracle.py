"""PyTorch as an independent implementation. Without it, the tests that import this are skipped."""

import numpy as np
import pytest

from puzzle.core.nesting import arraysIn, mapArrays
from tests.helpers import flat, normal

torch = pytest.importorskip("torch")
functional = torch.nn.functional


def leaf(array):
    """Floats become float64 tensors that want a gradient."""
    array = np.array(array)
    return (
        torch.tensor(array, dtype=torch.float64, requires_grad=True) if array.dtype.kind == "f" else torch.tensor(array)
    )


def assertNear(actual, expected, tolerance=2e-5, leastScale=1):
    expected = expected.detach().numpy()
    assert np.shape(actual) == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * max(leastScale, abs(expected).max(initial=0)))


def assertAgrees(module, x, function, rng, tolerance=2e-5):
    """Our float32 module against function(x, **variables): outputs, their inferred shapes, and every gradient."""
    for var in module.vars.values():
        var.data += normal(rng, *var.data.shape) / 4
    inputs, variables = mapArrays(leaf, x), {name: leaf(var.data) for name, var in module.vars.items()}
    y, expected = module(x), list(arraysIn(function(inputs, **variables)))
    g = mapArrays(lambda array: normal(rng, *array.shape), y)
    module.backward(g)
    sum((theirs * torch.tensor(weights)).sum() for theirs, weights in zip(expected, flat(g), strict=True)).backward()

    assert module.dataShapeFrom(mapArrays(np.shape, x)) == mapArrays(np.shape, y)
    for ours, theirs in zip(flat(y), expected, strict=True):
        assertNear(ours, theirs, tolerance)
    for ours, theirs in zip(flat(module.grad), arraysIn(inputs), strict=False):
        if theirs.requires_grad:
            assertNear(ours, theirs.grad, tolerance)
    # A lone bias's gradient may cancel to nothing, but its sum was rounded at about the root of its length.
    leastScale = max(1, sum(array.size for array in flat(g)) ** 0.5 / 10)
    for name, theirs in variables.items():
        if theirs.requires_grad:
            assertNear(module.vars[name].grad, theirs.grad, tolerance, leastScale)
