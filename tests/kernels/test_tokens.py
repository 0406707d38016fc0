"""Attention, rotary positions and the kernels on rows, against float64 and plain loops."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from puzzle.core.pool import memoryPool
from puzzle.errors import ArrayError
from puzzle.gpuarray import to_gpu
from puzzle.kernels.attention import Dropping, Scoring, attend, attendBackward, rotate
from puzzle.kernels.dispatch import tunedPathIsOn
from puzzle.kernels.indexing import lookUp, lookUpBackward, writeRows
from puzzle.modules import MultiHeadAttention
from puzzle.ops.attention import Attend
from puzzle.ops.op import Spec
from tests.helpers import assertClose, generators, normal, onThreads, threadCounts
from tests.kernels.test_blocks import assertAgreesWithFloat64, sizes

heads = st.tuples(st.integers(1, 3), st.integers(1, 2))  # Of keys, and of queries for each.
lengths = st.lists(st.tuples(sizes | st.just(0), sizes | st.just(0)), min_size=1, max_size=3)


def bothPasses(arrays, heads, causal, hidden=None, spans=None, firstWord=None):
    def run(dtype):
        q, k, v, dy = (to_gpu(array.astype(dtype)) for array in arrays)
        scoring = Scoring(q, k, heads, causal, *(None if x is None else to_gpu(x) for x in (hidden, spans)))
        dropping = None if firstWord is None else Dropping(0.3, 2**63 + 5, 7, firstWord)
        y, softmaxes = attend(scoring, v, dropping)
        return y, *attendBackward(scoring, v, dropping, y, softmaxes, dy)

    return run


def anyWord(rng):
    """Often just before the counter carries into its second word."""
    return int(rng.choice([0, 2**34]) - rng.integers(100)) % 2**40


def packed(heads, lengths, size, rng):
    counts = np.array([*lengths, (1, 1)])
    spans = np.stack([counts.cumsum(0) - counts, counts], axis=2).reshape(-1, 4).astype(np.int32)
    (q, dy), (k, v) = (normal(rng, 2, n, h * size) for n, h in zip(counts.sum(0), np.cumprod(heads)[::-1], strict=True))
    return (q, k, v, dy), spans


@given(heads, sizes | st.just(300), sizes, sizes, st.tuples(*[st.booleans()] * 6), threadCounts, generators)
def test_attention(heads, queries, keys, size, flags, threads, rng):
    (causal, masked, drops, *whole), allHeads = flags, heads[0] * heads[1]
    q, dy, k, v = *normal(rng, 2, 2, queries, allHeads * size), *normal(rng, 2, 2, keys, heads[0] * size)
    hidden = rng.random([*np.where(whole, (2, allHeads, queries), 1), keys]) < 0.4 if masked else None
    firstWord = anyWord(rng) if drops else None

    assertAgreesWithFloat64(bothPasses((q, k, v, dy), allHeads, causal, hidden, firstWord=firstWord), threads)


@given(heads, lengths, sizes, st.booleans(), st.booleans(), threadCounts, generators)
def test_attention_within_spans(heads, lengths, size, causal, drops, threads, rng):
    arrays, spans = packed(heads, lengths, size, rng)
    firstWord = anyWord(rng) if drops else None

    assertAgreesWithFloat64(bothPasses(arrays, heads[0] * heads[1], causal, spans=spans, firstWord=firstWord), threads)


def test_causal_spans_with_grouped_heads_match_plain_loops_and_finite_differences(rng):
    (q, k, v, dy), spans = packed((2, 2), [(3, 5), (4, 4)], 3, rng)

    def loops(q, k, v):
        y = np.zeros(q.shape)
        for query, queries, key, keys in spans:
            for i, head in np.ndindex(queries, 4):
                own, shared = slice(3 * head, 3 * head + 3), slice(head // 2 * 3, head // 2 * 3 + 3)
                seen = slice(key, key + keys - queries + i + 1)
                weights = np.exp(k[seen, shared] @ q[query + i, own] / 3**0.5)
                y[query + i, own] = weights / weights.sum() @ v[seen, shared]
        return y

    y, *gradients = (x.get() for x in bothPasses((q, k, v, dy), 4, True, spans=spans)(np.float32))
    assertClose(y, loops(q, k, v))
    steps = [1e-6 * rng.normal(size=x.shape) for x in (q, k, v)]
    change = np.sum(
        dy * (loops(*(x + step for x, step in zip((q, k, v), steps, strict=True))) - loops(*map(np.float64, (q, k, v))))
    )
    assert sum(map(np.vdot, gradients, steps)) == pytest.approx(change, rel=1e-3)


def test_the_gradients_do_not_depend_on_the_threads(rng):
    run, results = bothPasses(normal(rng, 4, 1, 200, 16), 1, True), []
    for threads in 1, 4:
        with onThreads(threads):
            results.append([x.get() for x in run(np.float32)])

    np.testing.assert_array_equal(*results)


@pytest.mark.cpuOnly
def test_memory_grows_with_the_length_and_not_with_its_square(rng):
    if not tunedPathIsOn():
        pytest.skip("the portable version holds all the scores")
    layer, x = MultiHeadAttention(32, 4, dropout=0.1), to_gpu(normal(rng, 1, 4096, 32))
    layer(x[:, :8])
    tracemalloc.start()
    before = memoryPool._leasedSoFar
    layer.backward(layer(x))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert peak + memoryPool._leasedSoFar - before < 32 << 20


@given(st.integers(1, 40), st.integers(1, 3), sizes, threadCounts, generators)
def test_rotation_multiplies_by_a_complex_number(rows, heads, half, threads, rng):
    x, angles = normal(rng, rows, heads, 2, half), normal(rng, rows, half)
    turned = (x[:, :, 0] + 1j * x[:, :, 1]) * np.exp(1j * angles[:, None])

    for dtype in np.float32, np.float64:
        flat, cos, sin = (to_gpu(a.astype(dtype)) for a in (x.reshape(rows, -1), np.cos(angles), np.sin(angles)))
        with onThreads(threads):
            y = rotate(flat, cos, sin, 1)
            assertClose(y, np.stack([turned.real, turned.imag], axis=2).reshape(rows, -1))
            assertClose(rotate(y, cos, sin, -1), flat)


@given(sizes, sizes, sizes, st.sampled_from("bil"), st.sampled_from([0, 0.5, 1]), threadCounts, generators)
def test_rows_are_looked_up_summed_and_written(words, count, width, kind, momentum, threads, rng):
    table, rows = normal(rng, words, width), normal(rng, count, width)
    indices = rng.integers(-1, min(words, 127), count).astype(kind)
    oneHot = np.equal.outer(indices, np.arange(words)).astype(float)
    places = rng.permutation(min(words, 127))[:count].astype(kind)

    with onThreads(threads):
        assertClose(lookUp(to_gpu(table), to_gpu(indices)), oneHot @ table, 0)
        lookUpBackward(
            to_gpu(rows), to_gpu(indices), dtable := to_gpu(table * (1 if momentum else np.nan)), 2.0, momentum
        )
        writeRows(written := to_gpu(table), to_gpu(places), to_gpu(rows[: len(places)]))

    assertClose(dtable, momentum * table + 2 * oneHot.T @ rows)
    table[places] = rows[: len(places)]
    assertClose(written, table, 0)


@pytest.mark.cpuOnly
def test_a_float16_table_is_not_widened_for_a_few_rows():
    table, places = to_gpu(np.zeros((4096, 64), np.float16)), to_gpu(np.int32([7, 3]))
    rows, before = to_gpu(np.ones((2, 64), np.float16)), memoryPool._leasedSoFar

    writeRows(table, places, rows)
    lookUpBackward(rows, places, table, 2.0, 1.0)

    assertClose(lookUp(table, places), np.full((2, 64), 3), 0)
    assert memoryPool._leasedSoFar == before


@pytest.mark.parametrize("shape", [(2, 1), (2, 6), (7,), (3, 7), (2, 4, 7), (1, 2, 5, 7), (1, 1, 1, 1, 7)])
def test_a_mask_that_does_not_fit_never_reaches_the_kernel(shape):
    q, k, mask = (Spec(x, np.dtype(np.float32)) for x in ((2, 5, 8), (2, 7, 8), shape))

    with pytest.raises(ArrayError, match=r"mask of shape \(2, 4, 5, 7\)"):
        Attend(4).infer(q, k, k, mask)
