"""Everyday NumPy in a `forward` is exported, or refused by the name of the operation."""

import numpy as np
import pytest

from puzzle.autodiff import numpy as xp
from puzzle.containers import Model
from puzzle.errors import ExportError
from tests.autodiff.everyday import EVERYDAY
from tests.autodiff.test_table import draw
from tests.helpers import normal
from tests.onnx.runtime import answers, assertAgrees, exported, exportedFor, started

FACTORISED = ("inv", "slogdet", "solve", "cholesky", "eigh", "svd", "qr", "pinv")
REFUSED = {
    **{f"linalg.{name}": name for name in FACTORISED},
    "cumprod": "cumprod",
    "arctan2": "arctan2",
    "atan2": "arctan2",
    "linalg.eigvalsh": "eigh",
    **dict.fromkeys(["linalg.svdvals", *(f"linalg.norm matrix {order}" for order in (2, -2, "nuc"))], "svd"),
    "linalg.matrix_power -2": "inv",
}


class Formula(Model):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, (_, *shapes) in EVERYDAY.items() if all(shapes)])
def test_each_function_agrees_with_the_runtime_or_is_refused(name, rng):
    function, *shapes = EVERYDAY[name]
    net, data = Formula(lambda *xs: function(xp, *xs)), [x.astype(np.float32) for x in draw(shapes, rng)]
    row = REFUSED.get(name) or REFUSED.get(name.split()[0])
    if row or name.startswith("a mask"):
        with pytest.raises(ExportError, match=f"it applies {row}," if row else "reads values"):
            exportedFor(net, data, fixedBatch=True)
    else:
        assertAgrees(net, exportedFor(net, data, fixedBatch=True), data)


def test_picking_masking_and_padding_follow_free_axes(rng):
    def function(x, ids):
        scores = xp.tril(xp.einsum("nqd,nkd->nqk", x, x)).cumsum(-1)
        best = xp.take_along_axis(x, xp.argsort(-x)[..., :2], -1)
        shifted = xp.pad(xp.roll(x, 1, 1), ((0, 0), (1, 2), (0, 0)), "edge") + xp.pad(x, ((0, 0), (3, 0), (0, 0)))
        return [
            scores,
            best,
            shifted,
            xp.tile(x[:, :1], (1, x.shape[1], 1)),
            x[xp.arange(len(x)), ids],
            xp.ones_like(x) * xp.linalg.norm(x),
            *xp.split(x, 2, 2),
        ]

    net = Formula(function)
    batches = [[normal(rng, n, length, 4), rng.integers(-length, length, n)] for n, length in [(1, 1), (3, 5), (4, 2)]]

    assertAgrees(net, exported(net, [("n", "length", 4), ("n",)]), *batches)


@pytest.mark.parametrize("function", [np.expm1, np.log1p])
def test_small_arguments_keep_their_digits(function):
    x = np.float32([[0, 1e-20, -1e-7, 3e-5, -0.01, 0.49, -0.51, -0.999, 30, np.inf]])

    (got,) = answers(started(exportedFor(Formula(function), x)), x)

    np.testing.assert_allclose(got, function(x), rtol=1e-5)


def test_an_operation_that_onnx_lacks_is_named():
    with pytest.raises(ExportError, match="it applies inv, for which there is no ONNX rule"):
        exported(Formula(xp.linalg.inv), (None, 2, 2))
