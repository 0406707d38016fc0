import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from puzzle.core.access import isContiguous
from puzzle.errors import ArrayError
from puzzle.gpuarray import to_gpu, zeros
from puzzle.kernels import matmul, sumColumns
from puzzle.kernels.dispatch import tunedPathIsOn
from puzzle.kernels.layout import channelsLast, contiguous, isChannelsLast
from puzzle.kernels.matrix import batchedMatmul, reluAndBiasBackward
from puzzle.kernels.weight_cache import WeightCache
from tests.helpers import assertClose, generators, laidOut, layouts, normal, onThreads, threadCounts

sizes = st.integers(1, 40) | st.sampled_from([64, 97, 130, 257, 600, 1100])
flags = st.booleans()
factors = st.sampled_from([0.0, 1.0, -0.5])


manyThreads = threadCounts | st.sampled_from([7, 12, 32])  # Each of their prime factors may cut another side.


@given(sizes, sizes, sizes, flags, flags, factors, factors, flags, flags, layouts, manyThreads, generators)
def test_products_match_numpy(rows, depth, columns, flipA, flipB, alpha, beta, biased, relu, layout, threads, rng):
    a, b, bias = normal(rng, rows, depth), normal(rng, depth, columns), normal(rng, columns)
    start = normal(rng, rows, columns)
    out = to_gpu(start if beta else start * np.nan)

    with onThreads(threads):
        left, right = laidOut(a.T if flipA else a, layout), laidOut(b.T if flipB else b, layout)
        options = {"alpha": alpha, "beta": beta, "bias": laidOut(bias, layout) if biased else None, "relu": relu}
        matmul(left, right, out, transposeA=flipA, transposeB=flipB, **options)

    expected = alpha * a.astype(float) @ b + beta * start + biased * bias
    np.testing.assert_allclose(out.get(), np.maximum(expected, 0) if relu else expected, atol=1e-5 * (depth + 1))


@given(
    st.integers(1, 7), st.integers(1, 130), sizes, st.integers(1, 130), flags, flags, layouts, threadCounts, generators
)
def test_batched_products_match_numpy(count, rows, depth, columns, flipA, flipB, layout, threads, rng):
    a, b = normal(rng, count, rows, depth), normal(rng, count, depth, columns)
    with onThreads(threads):
        left, right = laidOut(a.mT if flipA else a, layout), laidOut(b.mT if flipB else b, layout)
        product = batchedMatmul(left, right, transposeA=flipA, transposeB=flipB, alpha=-0.5)

    np.testing.assert_allclose(product.get(), -0.5 * a.astype(float) @ b, atol=1e-5 * (depth + 1))


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 2e-3), (np.float64, 1e-14)])
def test_other_types_keep_their_precision(dtype, tolerance, rng):
    a, b = rng.normal(size=(5, 300)).astype(dtype), rng.normal(size=(300, 7)).astype(dtype)
    product = matmul(to_gpu(a), to_gpu(b))

    assert product.dtype == dtype
    assertClose(product, a.astype(float) @ b.astype(float), tolerance)


def test_an_empty_sum_is_zero():
    assertClose(matmul(zeros((2, 0)), zeros((0, 3))), np.zeros((2, 3)))


@given(st.integers(1, 5000), st.integers(1, 70), layouts, threadCounts, generators)
def test_column_sums_match_numpy(rows, columns, layout, threads, rng):
    matrix, start = normal(rng, rows, columns) + 1, normal(rng, columns)
    with onThreads(threads):
        out = sumColumns(laidOut(matrix, layout), to_gpu(start), alpha=2, beta=0.5)

    assertClose(out, 2 * matrix.sum(axis=0, dtype=float) + 0.5 * start)


@given(st.lists(st.integers(1, 9) | st.just(70), min_size=2, max_size=4), threadCounts, generators)
def test_changing_the_layout_keeps_the_values(shape, threads, rng):
    values = normal(rng, *shape)
    with onThreads(threads):
        permuted = channelsLast(to_gpu(values))
        back = contiguous(permuted)

    assert isChannelsLast(permuted)
    assert isContiguous(back)
    assert np.array_equal(permuted.get(), values)
    assert np.array_equal(back.get(), values)


def test_bad_operands_never_reach_native_code():
    square = zeros((3, 3))
    for arguments, message in [
        ((square, zeros((4, 3))), r"shape \(3, 3\), got float32 of \(4, 3\)"),
        ((square, zeros((3, 3), np.float64)), "must be float32"),
        ((square, np.zeros((3, 3), np.float32)), "expected a GPUArray"),
        ((square, zeros((3, 3)), square), "shares memory"),
        ((square, square, zeros((3, 6))[:, ::2]), "C-contiguous"),
    ]:
        with pytest.raises(ArrayError, match=message):
            matmul(*arguments)


@pytest.mark.parametrize("inPlace", [False, True])
def test_one_pass_takes_a_gradient_through_a_relu_and_sums_it(inPlace, eitherPath, rng):
    dy, y, start = normal(rng, 70, 19), normal(rng, 70, 19), normal(rng, 19)
    gradient, db = to_gpu(dy), to_gpu(start)
    passed = gradient if inPlace else to_gpu(y)
    reluAndBiasBackward(gradient, to_gpu(y), passed, db, 2.0, 0.5)

    assertClose(passed, dy * (y > 0), 0)
    assertClose(db, 0.5 * start + 2 * (dy * (y > 0)).sum(axis=0), 1e-5)


@given(st.integers(1, 8), st.integers(257, 300), st.tuples(*[st.booleans()] * 3), threadCounts, generators)
def test_a_few_rows_meet_weights_of_either_width(rows, depth, flags, threads, rng):
    (transpose, isNarrow, relu), cache = flags, WeightCache()
    x, bias, w = (
        normal(rng, rows, depth),
        normal(rng, 259),
        to_gpu(normal(rng, *(depth, 259)[:: -1 if transpose else 1])),
    )

    for _ in range(2):  # The copy must follow the weights.
        values = normal(rng, *w.shape)
        values.view(np.uint32)[:] &= 0xFFFF0000
        values[-1, -1] += 0 if isNarrow else 0.003
        w.set(values)
        with onThreads(threads):
            y = matmul(to_gpu(x), w, transposeB=transpose, bias=to_gpu(bias), relu=relu, cache=cache)

        expected = x.astype(float) @ (values.T if transpose else values) + bias
        np.testing.assert_allclose(y.get(), expected.clip(0) if relu else expected, atol=5e-5)


@pytest.mark.cpuOnly
def test_an_interrupted_narrow_copy_is_not_kept(monkeypatch):
    if not tunedPathIsOn():
        pytest.skip("only the tuned product keeps one")
    x, w, cache = zeros((1, 256)).fill(1), zeros((256, 256)).fill(3), WeightCache()

    def interrupt(array):
        array.fill(0)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("puzzle.backends.cpu.products.target", interrupt)
        with pytest.raises(KeyboardInterrupt):
            matmul(x, w, cache=cache)

    assertClose(matmul(x, w, cache=cache), np.full((1, 256), 768), 0)


@given(st.integers(1, 40), st.integers(1, 40), st.tuples(st.booleans(), st.booleans()), threadCounts, generators)
def test_a_deep_product_is_shared_out_along_its_depth(rows, columns, transposes, threads, rng):
    a, b, old, bias = (
        normal(rng, rows, 3001),
        normal(rng, 3001, columns),
        normal(rng, rows, columns),
        normal(rng, columns),
    )
    operands = (to_gpu(x.T if flag else x) for x, flag in zip((a, b), transposes, strict=True))
    options = dict(zip(("transposeA", "transposeB"), transposes, strict=True))

    with onThreads(threads):
        result = matmul(*operands, to_gpu(old), alpha=2, beta=0.5, bias=to_gpu(bias), **options)

    np.testing.assert_allclose(result.get(), 2 * a.astype(float) @ b + 0.5 * old + bias, atol=2e-3)
