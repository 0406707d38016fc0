"""What programs count on around the passes of a layer whose mathematics is an op."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from puzzle import modules as m
from puzzle.gpuarray import to_gpu
from puzzle.ops import Target
from puzzle.ops.attention import Project
from tests.helpers import assertClose, chain, normal, numericGradient


@pytest.mark.parametrize(
    ("base", "options"),
    [(m.Gelu, ()), (m.SoftMax, ()), (m.KMaxPool, (2, 2)), (m.RNN, (4, 3)), (m.MultiHeadAttention, (4, 2))],
)
def test_backward_goes_by_what_a_subclass_gave_to_its_base(base, options, rng):
    class Reversing(base):
        def updateData(self, data):
            super().updateData(-2 * data)

        def updateGrad(self, grad):
            super().updateGrad(grad)
            self.grad = -2 * self.grad

    layer, x = Reversing(*options), rng.normal(size=(2, 3, 4))
    layer.calcMode(np.float64)
    g = rng.normal(size=layer(x).shape)
    layer.backward(g)

    assertClose(layer.grad.get(), numericGradient(lambda moved: np.sum(layer(moved).get() * g), x))


@pytest.mark.parametrize(
    ("layer", "name", "attribute"),
    [(m.LayerNorm(4), "scale", "scalegrad"), (m.GroupNorm(1, 3), "bias", "biasgrad"), (m.RNN(4, 3), "W", "dw")],
)
def test_a_variables_own_gradient_is_shown_even_if_it_is_not_learned(layer, name, attribute, rng):
    g = normal(rng, *layer(normal(rng, 2, 3, 4)).shape)
    layer.backward(g, updParamGrads=False)
    shown = getattr(layer, attribute).get()
    assert not layer.vars[name].grad.get().any()

    layer.backward(g)
    assert_array_equal(shown, layer.vars[name].grad.get())


def test_an_input_that_several_projections_share_gets_its_gradient_once(rng):
    x, weights, dy = normal(rng, 2, 3, 4), normal(rng, 3, 4, 4), normal(rng, 3, 2, 3, 4)
    op, dx = Project((0, 0, 0)), Target(to_gpu(np.ones_like(x)), 2.0, 0.5)
    _, saved = op.forward(*(item for w in weights for item in (to_gpu(w), None)), to_gpu(x))
    op.backward(saved, list(map(to_gpu, dy)), *[None] * 6, dx)

    assertClose(dx.array, 0.5 + 2 * np.einsum("pnto,pio->nti", dy, weights))


def test_a_lone_number_keeps_its_type():
    layer = m.MulAddConst(2, 1)
    y = layer(np.float32(3))
    layer.backward(np.float32(1))

    assert_array_equal(y.get(), np.float32(7), strict=True)
    assert_array_equal(layer.grad.get(), np.float32(2), strict=True)


def test_layers_that_check_values_can_be_optimized_for_a_shape_alone(rng):
    net = chain(m.Embedder(5, 3, 4), m.Replicate(2), m.Add(), m.SwapAxes(1, 2), m.Conv1D(4, 2, 2))
    net.optimizeForShape((2, 3))
    chain(m.MultiHeadAttention(4, 2, masked=True), m.Conv1D(3, 2, 2)).optimizeForShape([(2, 3, 4), (2, 3)])

    assert net(rng.integers(5, size=(2, 3))).shape == (2, 2, 2)


@pytest.mark.parametrize("path", [b"puzzle.modules.dropout\nRandomDrop", b"puzzle.kernels.attention\nAttention"])
def test_what_older_layers_kept_from_a_pass_can_be_unpickled(path):
    assert vars(pickle.loads(b"\x80\x02c" + path + b"\n)\x81}Vp\nK\x01sb.")) == {"p": 1}
