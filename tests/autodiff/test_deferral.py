"""Under a tape, elementwise work on large arrays waits until it is read."""

import ctypes

import numpy
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import puzzle.autodiff.numpy as np
from puzzle.autodiff import grad, grad_and_loss
from puzzle.gpuarray import asarray, to_gpu
from puzzle.kernels import elementwise
from puzzle.ops.algebra.elementwise import FEWEST_FOR_A_KERNEL
from puzzle.ops.algebra.statistics import Statistics

ONES = numpy.ones(FEWEST_FOR_A_KERNEL, "f")


def test_waiting_work_sees_the_values_of_its_own_time():
    shift, leaked = np.array(ONES), []

    def loss(x):
        early = x + shift
        shift[:] = 10
        leaked.append(x * 3)
        return np.sum(early + shift)

    slope, value = grad_and_loss(loss)(ONES)

    assert value.item() == 12 * len(ONES)
    assert_array_equal(slope[0].asnumpy(), ONES)
    assert_array_equal(leaked[0].asnumpy(), 3 * ONES)


def test_reading_at_every_step_does_not_repeat_the_steps_before(monkeypatch):
    monkeypatch.setattr(Statistics, "counts", None)

    def loss(x):
        for _ in range(300):
            x = x + 1 if x[0] > 0 else x
        return np.sum(x)

    np.record_op_stat()
    _, value = grad_and_loss(loss)(ONES)

    assert value.item() == 301 * len(ONES)
    assert Statistics.counts.total() < 10 * 300


def test_grad_spares_a_loss_that_nobody_reads(monkeypatch):
    monkeypatch.setattr(Statistics, "counts", None)
    np.record_op_stat()

    slope = grad(lambda x: -np.mean(np.tanh(x)))(ONES)

    assert_allclose(slope.asnumpy(), -1 / numpy.cosh(ONES) ** 2 / len(ONES), rtol=1e-5)
    assert "sum" not in {name for name, _ in Statistics.counts}


@pytest.mark.parametrize("returnsIt", [False, True])
def test_what_a_function_keeps_outlasts_a_write_to_its_argument(returnsIt):
    weights, kept = np.array(2 * ONES), []

    def loss(x):
        kept.extend([x * 3, np.sum(x * x)])
        return kept[1] if returnsIt else kept[1] / 2

    grad(loss)(weights)
    weights[:] = 0

    assert_array_equal(kept[0].asnumpy(), 6 * ONES)
    assert kept[1].item() == 4 * len(ONES)


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, np: np.sqrt(np.sum(x * x)),
        lambda x, np: np.log(np.sum(np.exp(x))) * np.mean(x + 1),
        lambda x, np: np.sum(np.tanh(x / np.mean(x * x))),
        lambda x, np: np.var(x * x) + np.dot(x * 2, x) / len(x),
        lambda x, np: sum(np.mean(np.tanh(x * n)) for n in range(20)),
        lambda x, np: np.sum(x * x) if np.sum(x * x) > 0 else x[0],
        lambda x, np: (x * x)[3] ** 2,
    ],
)
@pytest.mark.parametrize("keepsLoss", [False, True])
def test_sums_that_wait_still_give_the_gradient(loss, keepsLoss):
    x, direction = numpy.random.default_rng(0).uniform(0.1, 1, (2, len(ONES)))
    difference = (loss(x + 1e-6 * direction, numpy) - loss(x - 1e-6 * direction, numpy)) / 2e-6

    if keepsLoss:
        slope, value = grad_and_loss(loss)(x, np)
        assert value.item() == pytest.approx(loss(x, numpy), rel=1e-4)
    else:
        slope = grad(loss)(x, np)

    assert slope.asnumpy() @ direction == pytest.approx(difference, rel=2e-3)


def test_a_waiting_sum_has_a_second_derivative():
    x, direction = numpy.random.default_rng(0).uniform(0.1, 1, (2, len(ONES)))
    slope = grad(lambda x: np.sqrt(np.sum(x * x * x)))

    curvature = grad(lambda x: np.sum(slope(x) * direction))(x)

    above, below = (slope(np.array(x + step * direction, np.float64)).asnumpy() for step in (1e-6, -1e-6))
    assert_allclose(curvature.asnumpy(), (above - below) / 2e-6, rtol=1e-3, atol=1e-6)


def test_a_loss_that_is_wanted_does_not_wait_for_a_buffer_that_is_used_again():
    buffer = to_gpu(ONES)

    def loss(x):
        mean = np.mean(x + buffer)
        buffer.fill(0)
        return mean

    assert grad_and_loss(loss)(ONES)[1].item() == 2


def test_what_a_function_kept_before_it_raised_outlasts_a_write():
    weights, kept = np.array(2 * ONES), []

    with pytest.raises(KeyError):
        grad(lambda x: kept.append(np.mean(x * x)) or {}["key"])(weights)
    weights[:] = 0

    assert kept[0].item() == 4


SIZES = pytest.mark.parametrize("size", [FEWEST_FOR_A_KERNEL - 1, FEWEST_FOR_A_KERNEL, 1 << 18])


@SIZES
@pytest.mark.parametrize(
    ("function", "point", "slope"),
    [
        (lambda x: np.log1p(np.exp(x)), 88, 1),
        (lambda x: np.log(np.exp(x)) * x / 100, -88, -1.76),
        (lambda x: x * 1e30 * 1e-20 * 1e-20, 1, 1e-10),
    ],
)
def test_a_gradient_passes_through_denormals_at_any_size(function, point, slope, size, useGpu):
    if useGpu:
        pytest.skip("CuPy flushes denormals at every size")
    assert_allclose(grad(function)(numpy.full(size, point, "f")).asnumpy(), slope, rtol=1e-4)


@SIZES
@pytest.mark.parametrize("way", ["fill", "view", "kernel", "source", "export"])
def test_a_buffer_may_be_refilled_after_use_at_any_size(way, size, useGpu):
    if useGpu and way in ("source", "export"):
        pytest.skip("NumPy shares only the CPU's memory")
    host = numpy.ones(size, "f")
    buffer = asarray(host) if way == "source" else to_gpu(host)
    refill = {
        "fill": lambda: buffer.fill(5),
        "view": lambda: buffer[1:].set(5 * host[1:]),
        "kernel": lambda: elementwise(lambda x: 5 * x)(buffer, out=buffer),
        "source": lambda: host.fill(5),
        "export": lambda: numpy.asarray(memoryOf(buffer)).fill(5),
    }[way]

    def loss(x):
        y = x + buffer
        refill()
        return np.sum(y * y)

    assert_array_equal(grad(loss)(numpy.ones(size, "f")).asnumpy(), 4)
    assert buffer.get()[-1] == 5


def memoryOf(array):
    return (ctypes.c_float * array.size).from_address(array.ptr)


@SIZES
@pytest.mark.parametrize("name", ["round", "floor", "ceil"])
def test_rounding_is_numpys_at_any_size(name, size):
    edges = [0.5, 1.5, 2.5, 0.3, 0.7, 0.49999997, 1e-40, 0, 3, 2**23 - 0.5, 2**24 + 2, 1e30, numpy.inf, numpy.nan]
    x = numpy.resize(numpy.float32([*edges, *(-edge for edge in edges)]), size)

    found, expected = numpy.asarray(getattr(np, name)(np.array(x))), getattr(numpy, name)(x)

    numpy.testing.assert_array_equal(found, expected)
    assert (numpy.signbit(found) == numpy.signbit(expected))[x == x].all()
