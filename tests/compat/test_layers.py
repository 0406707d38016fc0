"""What PuzzleLib's programs observe of single layers."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.compat.support import drawn, installed, wide
from tests.helpers import assertClose, numericGradient, tensor

with installed():
    from PuzzleLib import Modules
    from PuzzleLib.Backend.Dnn import acquireRnnParams
    from PuzzleLib.Cost.MSE import MSE


def passThrough(module, x, rng):
    """Forward and backward in the type of x. Returns the output, the gradient given, and the input gradient."""
    module.calcMode(x.dtype)
    g = drawn(rng, *module(x).shape, dtype=x.dtype)
    module.backward(g)
    assert (module.dataShapeFrom(x.shape), module.gradShapeFrom(g.shape)) == (g.shape, x.shape)
    assert module.data.dtype == module.grad.dtype == x.dtype
    return module.data.get(), g.get(), module.grad.get()


def assertRearranges(module, rearrange, x, rng):
    """Rearranging the elements' numbers tells where each output came from, and so where its gradient belongs."""
    y, g, dx = passThrough(module, x, rng)
    sources = rearrange(np.arange(x.size).reshape(x.shape))

    assert_array_equal(y, x.get().ravel()[sources], strict=True)
    assertClose(dx, np.bincount(sources.ravel(), g.ravel(), x.size).reshape(x.shape))


@pytest.mark.parametrize(("kind", "draws"), [("Dropout", (6, 7, 3, 5)), ("Dropout2D", (6, 7, 1, 1))])
def test_dropout_keeps_what_drew_less_than_the_partition(kind, draws, dtype, rng):
    layer, x = getattr(Modules, kind)(), drawn(rng, 6, 7, 3, 5, dtype=dtype)
    y, g, dx = passThrough(layer, x, rng)
    kept = (layer.rands.get() < layer.partition)[: np.prod(draws)].reshape(draws)

    assert layer.p == 0.5
    assert 0.2 < kept.mean() < 0.8
    assert_array_equal(y, np.where(kept, 2 * x.get(), 0))
    assert_array_equal(dx, np.where(kept, 2 * g, 0))
    layer.evalMode()
    assert_array_equal(layer(x).get(), x.get())


def test_uniform_noise_multiplies_data_and_gradient(dtype, rng):
    layer = Modules.NoiseInjector(mode="mul", noisetype="uniform", params=(2.0, 7.0))
    x = drawn(rng, 5, 2, 9, 7, dtype=dtype)
    y, g, dx = passThrough(layer, x, rng)
    noise = layer.rands.get()

    assert_allclose([noise.min(), noise.max()], [2, 7], atol=0.1)
    assert_array_equal([y, dx], [x.get() * noise, g * noise])


def test_gaussian_noise_is_added_to_the_data_alone(dtype, rng):
    layer = Modules.NoiseInjector(mode="add", noisetype="gaussian", params=(1.0, 0.5))
    x = drawn(rng, 5, 2, 9, 7, dtype=dtype)
    y, g, dx = passThrough(layer, x, rng)

    assert_allclose([wide(layer.rands).mean(), wide(layer.rands).std()], [1, 0.5], atol=0.1)
    assert_array_equal([y, dx], [x.get() + layer.rands.get(), g])


def test_replicate_rounds_its_sum_after_each_term(dtype, rng):
    layer = Modules.Replicate(4)
    x, a, b, c, d = (drawn(rng, 7, 3, 2, 5, dtype=dtype) for _ in range(5))
    layer.calcMode(dtype)
    layer(x)
    layer.backward([a, b, c, d])

    assert_array_equal([copy.get() for copy in layer.data], [x.get()] * 4)
    assert_array_equal(layer.grad.get(), a.get() + b.get() + c.get() + d.get(), strict=True)


def test_split_cuts_by_sizes_and_joins_the_gradients(dtype, rng):
    layer, x = Modules.Split(axis=2, sections=(2, 5)), drawn(rng, 3, 4, 7, dtype=dtype)
    layer.calcMode(dtype)
    left, right = layer(x)
    layer.backward([left * 2, right * -1])

    assert (layer.axis, layer.sections[0]) == (2, 2)
    assert_array_equal(left.get(), x.get()[..., :2], strict=True)
    assert_array_equal(right.get(), x.get()[..., 2:], strict=True)
    assert_array_equal(layer.grad.get(), x.get() * [2, 2, -1, -1, -1, -1, -1])


def test_concat_stacks_batches_of_unequal_sizes(rng):
    whole, g = drawn(rng, 2, 12, 3, 4, 2).get()
    runs, layer = [slice(0, 3), slice(3, 10), slice(10, 12)], Modules.Concat(axis=0)
    layer([tensor(whole[run]) for run in runs])
    layer.backward(tensor(g))

    assert_array_equal(layer.data.get(), whole)
    assert [part.get().tolist() for part in layer.grad] == [g[run].tolist() for run in runs]


def test_any_two_axes_can_be_swapped(dtype, rng):
    x = drawn(rng, 2, 6, 3, 5, 4, dtype=dtype)
    for pair in itertools.combinations(range(5), 2):
        assertRearranges(Modules.SwapAxes(*pair), lambda numbers, pair=pair: numbers.swapaxes(*pair), x, rng)


def test_any_axis_can_be_moved_to_any_other_place(dtype, rng):
    x = drawn(rng, 2, 6, 3, 5, 4, dtype=dtype)
    for move in itertools.permutations(range(5), 2):
        assertRearranges(Modules.MoveAxis(*move), lambda numbers, move=move: np.moveaxis(numbers, *move), x, rng)


def test_reflection_skips_the_edge_and_folds_the_gradient_back(rng):
    layer, columns = Modules.Pad1D(pad=(3, 2), mode=Modules.PadMode.reflect), [3, 2, 1, *range(9), 7, 6]

    assertRearranges(layer, lambda numbers: numbers[..., columns], drawn(rng, 2, 3, 9), rng)


def test_constant_padding_may_be_on_one_side(rng):
    layer, x = Modules.Pad1D(pad=(0, 2), mode=Modules.PadMode.constant, fillValue=-1.5), drawn(rng, 2, 3, 4)
    y, g, dx = passThrough(layer, x, rng)

    assert_array_equal(y, np.dstack([x.get(), np.full((2, 3, 2), -1.5)]))
    assert_array_equal(dx, g[..., :4])


def test_kmax_pooling_gives_the_largest_in_ascending_order(rng):
    x = drawn(rng, 4, 3, 11)

    def largest(numbers):
        return np.take_along_axis(numbers, x.get().argsort()[..., -4:], 2)

    assertRearranges(Modules.KMaxPool(topk=4, axis=2), largest, x, rng)


def test_max_pooling_halves_each_side_by_default(rng):
    x = drawn(rng, 1, 1, 4, 6)
    y, g, dx = passThrough(Modules.MaxPool2D(), x, rng)
    block = np.ones((2, 2))

    assert_array_equal(y[0, 0], x.get().reshape(2, 2, 3, 2).max(axis=(1, 3)))
    assert_array_equal(dx, np.kron(g, block) * (x.get() == np.kron(y, block)))


def test_linear_has_the_gradients_of_an_affine_map(dtype, atol, rng):
    layer, x = Modules.Linear(6, 1, initscheme=("xavier", "avg")), drawn(rng, 4, 6, dtype=dtype)
    layer.b.fill(0.5)
    y, g, dx = passThrough(layer, x, rng)
    w = wide(layer.W)

    assertClose(y, wide(x) @ w + 0.5, atol)
    assertClose(dx, numericGradient(lambda data: np.sum(g * (data @ w)), x), atol)
    assertClose(layer.vars["W"].grad, numericGradient(lambda weights: np.sum(g * (wide(x) @ weights)), w), atol)
    assertClose(layer.vars["b"].grad, [g.sum(dtype=np.float64)], atol)


def test_an_rnn_gives_its_last_state_and_the_gradients_of_its_named_parts(rng):
    layer, x = Modules.RNN(4, 6, mode="relu", getSequences=False), drawn(rng, 7, 2, 4)
    layer.W.set(drawn(rng, layer.W.size) * 0.4)  # Biases of zero would hide a missing one.
    g = drawn(rng, *layer(x).shape)
    layer.backward(g)
    values = {name: wide(part) for name, part in layer.params[0].items()} | {"x": wide(x)}
    _, (gradients,) = acquireRnnParams(layer.descRnn, w=layer.dw)

    def lastState(x, wi, ri, bwi, bri):
        state = np.zeros((2, 6))
        for step in x:
            state = np.maximum(0, step @ wi.T + bwi + state @ ri.T + bri)
        return state

    assertClose(layer.data, lastState(**values))
    assert set(gradients) == {"wi", "ri", "bwi", "bri"}
    for name, gradient in (gradients | {"x": layer.grad}).items():
        expected = numericGradient(lambda v, name=name: np.sum(lastState(**values | {name: v}) * wide(g)), values[name])
        assertClose(gradient, expected)


def errorsOfDescent(layer, x, target, learnRate):
    cost, errors = MSE(), []
    for _ in range(40):
        error, g = cost(layer(x).astype(np.float32), target)
        layer.backward(g.astype(x.dtype))
        layer.updateParams(learnRate)
        errors.append(error)
    return errors


def test_linear_learns_from_a_float32_cost_in_any_type(dtype, rng):
    layer = Modules.Linear(60, 9)
    layer.calcMode(dtype)
    errors = errorsOfDescent(layer, drawn(rng, 7, 60, dtype=dtype), drawn(rng, 7, 9), 0.2)

    assert errors[-1] < 0.01 * errors[0]


@pytest.mark.parametrize(
    ("make", "inshape", "outshape", "learnRate"),
    [
        (lambda: Modules.RNN(12, 5, mode="relu", getSequences=True), (4, 3, 12), (4, 3, 5), 0.1),
        (lambda: Modules.Conv3D(1, 1, 3), (4, 1, 3, 3, 3), (4, 1, 1, 1, 1), 0.02),
        (lambda: Modules.GroupLinear(3, 20, 4), (5, 3, 20), (5, 3, 4), 0.3),
    ],
    ids=["RNN", "Conv3D", "GroupLinear"],
)
def test_a_layer_learns_without_an_optimizer(make, inshape, outshape, learnRate, rng):
    errors = errorsOfDescent(make(), drawn(rng, *inshape), drawn(rng, *outshape), learnRate)

    assert errors == sorted(errors, reverse=True)
    assert errors[-1] < 0.6 * errors[0]
