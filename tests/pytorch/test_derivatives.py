"""Each derivative beside PyTorch's, whose conventions ours follow at ties and singular points."""

import types

import numpy as np
import pytest

from puzzle.autodiff import grad
from puzzle.autodiff import numpy as xp
from tests.autodiff.everyday import EVERYDAY
from tests.autodiff.test_table import draw, wide
from tests.pytorch.oracle import torch

torchNumpy = pytest.importorskip("torch._numpy")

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
        (lambda m, a: (abs(a) + 9) ** (1 / 3) + 0.3**a, SYMMETRIC),
        *[(lambda m, a, n=n: m.linalg.vector_norm(a, ord=n), SINGULAR) for n in (0.5, 1, 3, np.inf, -np.inf)],
    ],
)
def test_gradients_are_pytorchs(function, matrix, rng):
    theirs = torch.tensor(matrix, dtype=torch.float64, requires_grad=True)
    result = function(torch, theirs)
    weights = rng.normal(size=result.shape)
    result.backward(torch.tensor(weights))

    ours = grad(lambda a: function(xp, a) * weights)(xp.array(matrix, np.float64))

    np.testing.assert_allclose(ours.asnumpy(), theirs.grad.numpy(), rtol=1e-10, atol=1e-10)


def onTensors(function):
    def run(*args, **kwargs):
        result = function(*(getattr(x, "tensor", x) for x in args), **kwargs)
        return tuple(map(torchNumpy.asarray, result)) if isinstance(result, tuple) else torchNumpy.asarray(result)

    return run


def spelt(source, natives):
    """PyTorch's own layer of NumPy's signatures, and its plain functions where that lacks one."""
    return types.SimpleNamespace(**vars(source) | {name: onTensors(function) for name, function in natives.items()})


def padded(x, widths, mode="constant", constant_values=0):
    margins = np.broadcast_to(widths, (x.ndim, 2))[::-1].ravel().tolist()
    theirs = {"edge": "replicate", "wrap": "circular"}.get(mode, mode)
    return torch.nn.functional.pad(x[None], margins, theirs)[0]


SAME_NAMES = "atan asinh atan2 asin acos atanh acosh nansum nanmean"
THEIRS = spelt(
    torchNumpy,
    {name: getattr(torch, name) for name in SAME_NAMES.split()}
    | {"cbrt": lambda x: x.sign() * x.abs() ** (1 / 3), "matrix_transpose": lambda x: x.mT, "unstack": torch.unbind}
    | {"vecdot": torch.linalg.vecdot, "cross": lambda *xs: torch.linalg.cross(*torch.broadcast_tensors(*xs))}
    | {"pad": padded, "permute_dims": torch.permute, "full": lambda shape, x: x.expand(shape)},
)
LINALG_NAMES = "svdvals vector_norm matrix_norm vecdot matmul cholesky"
THEIRS.linalg = spelt(torchNumpy.linalg, {name: getattr(torch.linalg, name) for name in LINALG_NAMES.split()})
THEIRS.concat = THEIRS.concatenate
THEIRS.linalg.cross, THEIRS.linalg.tensordot = THEIRS.cross, THEIRS.tensordot

# PyTorch lacks these functions or these options. Like all the others, they are held to NumPy and to differences.
LACKED = (
    "partition",
    "argpartition",
    "select",
    "block",
    "rows by r_",
    "columns by c_",
    "astype",
    "rollaxis",
    "split at",
)
LACKED += ("pad symmetric", "pad far", "pad values", "triu of a vector", "full_like", "linspace", "convolve same")
LACKED += ("prod kept", "median kept", "any kept", "quantile")


@pytest.mark.parametrize("name", [name for name in EVERYDAY if not name.startswith(LACKED)])
def test_values_and_gradients_are_pytorchs(name, rng, monkeypatch):
    monkeypatch.setattr(torchNumpy.ndarray, "mT", property(THEIRS.matrix_transpose), raising=False)
    function, *shapes = EVERYDAY[name]
    points = draw(shapes, rng)
    leaves = [torch.tensor(x, requires_grad=True) for x in points]
    expected = function(THEIRS, *map(torchNumpy.asarray, leaves)).tensor
    weights = rng.normal(size=expected.shape)

    np.testing.assert_allclose(function(xp, *map(wide, points)), expected.detach().numpy(), rtol=1e-9, atol=1e-10)
    if expected.requires_grad:
        slopes = torch.autograd.grad(expected, leaves, torch.tensor(weights), materialize_grads=True)
        for ours, theirs in zip(
            grad(lambda xs: function(xp, *xs) * weights)(list(map(wide, points))), slopes, strict=True
        ):
            np.testing.assert_allclose(ours, theirs.numpy(), rtol=1e-8, atol=1e-9)
