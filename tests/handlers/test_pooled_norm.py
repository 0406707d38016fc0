"""A batch norm that takes in the max pooling after it normalises only the winners."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import puzzle
from puzzle import modules as m
from puzzle.cost import MSE
from puzzle.handlers import Calculator
from puzzle.optimizers import SGD
from tests.handlers.test_handlers import trainerOf
from tests.helpers import assertClose, chain, generators, normal, onThreads, threadCounts

ACTIVATIONS = {
    "none": m.Identity,
    "relu": lambda: m.Activation("relu"),
    "leaky": lambda: m.Activation("leakyRelu", args=(0.2,)),
    "clip": lambda: m.Activation("clip", args=(-0.5, 1.0)),
    "silu": m.SiLU,
}


def blockOf(rank, maps, window, activation, poolsFirst):
    norm, pooling = getattr(m, f"BatchNorm{rank}D")(maps), getattr(m, f"MaxPool{rank}D")(*window)
    after = [ACTIVATIONS[activation](), pooling]
    return [norm, *after[:: -1 if poolsFirst else 1]]


@given(
    st.integers(1, 3),
    st.sampled_from([1, 3, 8, 21, 130]),
    st.sampled_from([(2, 2, 0), (3, 2, 1), (2, 3, 0), (3, 1, 1)]),
    st.sampled_from(list(ACTIVATIONS)),
    st.booleans(),
    st.booleans(),
    threadCounts,
    generators,
)
def test_it_gives_the_gradients_of_the_plain_layers_in_float64(
    rank, maps, window, activation, poolsFirst, isFrozen, threads, rng
):
    """Inputs lie a step apart and gains are few, so that rounding picks no other winner and crosses no kink."""
    shape = (3, maps, *[(47,), (7, 10), (4, 5, 6)][rank - 1])
    x, scales = rng.integers(-9, 10, shape).astype(np.float32), rng.choice([-1.5, -0.3, 0, 0.7, 1], maps)
    biases = rng.choice([-0.2137, 0.3271], maps)
    target = normal(rng, *chain(*blockOf(rank, maps, window, activation, poolsFirst)).dataShapeFrom(shape))

    def run(dtype, fuse):
        first, (norm, *rest) = m.PRelu(maps), blockOf(rank, maps, window, activation, poolsFirst)
        for array, values in (norm.scale, scales), (norm.bias, biases):
            array.set(values.reshape(array.shape))
        net = chain(first, norm.freeze(isFrozen), *rest)
        net.calcMode(dtype)
        (trainer := trainerOf(net, MSE(), SGD(0.0), fuse=fuse)).train(x, target, random=False)
        arrays = [var.grad for var in net.getVarTable()] + [norm.mean, norm.var]
        return [trainer.cost.getError(), *(array.get().ravel() for array in arrays)]

    with onThreads(threads):
        for fused, plain in zip(run(np.float32, True), run(np.float64, False), strict=True):
            np.testing.assert_allclose(fused, plain, 1e-4, 2e-6)


@pytest.mark.cpuOnly
@pytest.mark.parametrize(
    ("activation", "poolsFirst", "groups"),
    [
        ("relu", False, [3]),
        ("clip", False, [3]),
        ("silu", True, [3]),
        ("silu", False, [2, 1]),
    ],
)
def test_pooling_goes_first_only_past_a_function_that_keeps_the_order(activation, poolsFirst, groups, rng):
    net = chain(m.PRelu(3), *blockOf(2, 3, (2, 2, 0), activation, poolsFirst))
    net[1].scale.set(np.float32([1, -1, 0.5]).reshape(1, 3, 1, 1))

    assert [row.kind.count("+") + 1 for row in puzzle.profile(net, (2, 3, 6, 6), rounds=1).layers[1:]] == groups
    assert puzzle.gradientCheck(net, normal(rng, 2, 3, 6, 6), normal(rng, 2, 3, 3, 3), MSE())


@pytest.mark.parametrize(("scale", "size"), [(1e30, 1e10), (-1e-36, 1e-2 / 4)])
def test_the_winner_is_found_where_its_product_with_the_scale_is_out_of_range(scale, size):
    net, x = chain(m.BatchNorm1D(1), m.MaxPool1D(4, 4)), size * np.float32([[[1, 4, -3, 2]]])
    net[0].scale.fill(scale)
    net[0].var.fill(size**2)

    assertClose(Calculator(net).calc(x), Calculator(net, fuse=False).calc(x))
