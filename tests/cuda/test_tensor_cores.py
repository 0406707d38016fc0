"""Attention by cuDNN's fused kernels, and products in bfloat16, against float64 on the CPU."""

import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import puzzle
from puzzle.backends.cuda import bfloat16, sdpa
from puzzle.backends.cuda.bfloat16 import BFLOAT16, bfloat16Obstacle, converted
from puzzle.gpuarray import to_gpu
from puzzle.kernels.dispatch import SINGLE, bfloat16Products
from puzzle.kernels.matrix import batchedMatmul, matmul
from puzzle.modules import MultiHeadAttention
from puzzle.ops.attention import Attend
from puzzle.ops.op import Target
from tests.helpers import assertClose, generators, normal

pytestmark = pytest.mark.skipif(bool(bfloat16Obstacle()), reason="needs the tensor cores of Ampere or later")

TOLERANCES = {"float16": 4e-3, "float32": 3e-2}  # float32 is rounded to bfloat16.
eitherType = pytest.mark.parametrize("dtype", TOLERANCES)


def rounded(x):
    """To 8 significant bits, with ties to even."""
    fractions, exponents = np.frexp(x)
    return np.ldexp(np.round(fractions * 256) / 256, exponents)


def operands(rng, queries, keys, heads, keyHeads, size):
    """q, k, v and dy, which both narrow types hold exactly."""
    shapes = (*queries, heads * size), (*keys, keyHeads * size)
    return [np.round(16 * normal(rng, *shapes[n])) / 16 for n in (0, 1, 1, 0)]


def bothPasses(op, arrays, dtype, mask=None, draw=None, spans=None):
    """Whether cuDNN did them; and y, dq, dk and dv."""
    q, k, v, dy = (to_gpu(x.astype(dtype)) for x in arrays)
    mask, spans = (None if x is None else to_gpu(x) for x in (mask, spans))
    with bfloat16Products():
        y, saved = op.forward(q, k, v, mask, draw, spans)
    op.backward(saved, dy, *(targets := [Target() for _ in range(3)]))
    assert_array_equal(dy.get(), arrays[3].astype(dtype))
    return saved.isFused, [x.get() for x in (y, *(target.gradient for target in targets))]


def assertAgreesWithTheCpu(op, arrays, dtype, **options):
    isFused, results = bothPasses(op, arrays, dtype, **options)
    with puzzle.cpu():
        _, expected = bothPasses(op, arrays, np.float64, **options)
    for ours, theirs in zip(results, expected, strict=True):
        assert ours.dtype == dtype
        assert abs(ours - theirs).max() <= TOLERANCES[dtype] * max(1, abs(theirs).max())
    return isFused


@eitherType
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "keys", "keyHeads", "size"), [(128, 128, 4, 64), (37, 70, 2, 8), (70, 9, 1, 128)])
def test_cudnn_attends(queries, keys, keyHeads, size, causal, dtype, rng):
    assert assertAgreesWithTheCpu(Attend(4, causal), operands(rng, (2, queries), (2, keys), 4, keyHeads, size), dtype)


@eitherType
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("shape", [(3, 24), (3, 16, 24), (3, 2, 16, 24), (1, 2, 1, 24), (3, 23), (3, 15, 23)])
def test_cudnn_heeds_a_mask_and_a_query_that_sees_nothing_gives_zeros(shape, causal, dtype, rng):
    """With an odd number of keys, the rows of the bias are not aligned."""
    mask, keys = rng.random(shape) < 0.6, shape[-1]
    mask[..., :2] = mask.reshape(-1, keys)[0] = False
    arrays = operands(rng, (3, keys - 8), (3, keys), 2, 2, 16)

    assert assertAgreesWithTheCpu(Attend(2, causal), arrays, dtype, mask=mask)


@eitherType
@given(st.lists(st.sampled_from([0, 1, 5, 64]), max_size=2), st.booleans(), generators)
def test_cudnn_attends_within_spans(dtype, lengths, causal, rng):
    counts = rng.permutation([*lengths, 9])
    spans = np.stack([counts.cumsum() - counts, counts] * 2, axis=1).astype(np.int32)
    arrays = operands(rng, [counts.sum()], [counts.sum()], 4, 2, 8)

    assert assertAgreesWithTheCpu(Attend(4, causal, longest=64), arrays, dtype, spans=spans)


@eitherType
def test_cudnns_dropout_follows_the_draw_and_backward_has_the_same_mask(dtype, rng):
    """With no scores and the identity as values, the result shows the mask."""
    op, dy = Attend(1, dropout=0.25, key=2**63 + 5), operands(rng, (2, 64), (2, 64), 1, 1, 64)[3]
    arrays = 0 * dy, 0 * dy, np.stack([np.eye(64)] * 2), dy
    (isFused, (y, _, _, dv)), (_, again), (_, other) = (bothPasses(op, arrays, dtype, draw=n) for n in (7, 7, 8))

    assert isFused
    assert_array_equal(y, again[0])
    assert [(y == 0).mean(), ((y == 0) & (other[0] == 0)).mean()] == pytest.approx([1 / 4, 1 / 16], abs=0.02)
    assertClose(48 * y[y != 0], np.ones(np.count_nonzero(y)), 1e-2)
    assertClose(dv, y.mT.astype(float) @ dy, TOLERANCES[dtype])


@eitherType
@pytest.mark.parametrize(
    ("count", "queries", "keys", "size"), [(2, 1, 7, 16), (2, 5, 1, 16), (2, 5, 7, 12), (3, 5, 7, 8)]
)
def test_what_cudnn_cannot_do_is_done_without_it(count, queries, keys, size, dtype, monkeypatch, rng):
    monkeypatch.setattr(sdpa, "MOST_SEQUENCES", 2)

    assert not assertAgreesWithTheCpu(Attend(2), operands(rng, (count, queries), (count, keys), 2, 1, size), dtype)


@eitherType
def test_heads_too_wide_for_cudnns_backward_pass(dtype, rng):
    assertAgreesWithTheCpu(Attend(2), operands(rng, (2, 5), (2, 7), 2, 1, 264), dtype)


def test_when_cudnn_fails_to_plan_its_reason_is_given_and_our_kernels_attend(monkeypatch, rng):
    monkeypatch.setattr(sdpa, "_planOf", sdpa._planOf.__wrapped__)
    monkeypatch.setattr(sdpa.AttentionPlan, "_describe", mock.Mock(side_effect=RuntimeError("BAD_PARAM")))
    with pytest.warns(RuntimeWarning, match="slower kernel.*BAD_PARAM"):
        assert not assertAgreesWithTheCpu(Attend(2), operands(rng, (2, 9), (2, 9), 2, 2, 8), "float16")


def test_the_frontend_finds_the_cuda_runtime_without_a_toolkit():
    """It opens the library by its bare name, which finds a wheel's only if that is loaded already."""
    script = "import ctypes, os; from puzzle.backends.cuda.cudnn_plan import cudnn; assert cudnn()\n"
    script += "ctypes.CDLL('libcudart.so.13', os.RTLD_NOLOAD)"

    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True)


@pytest.mark.parametrize("draw", [None, 3])
def test_a_backward_pass_that_needs_too_much_workspace_is_ours(draw, events, monkeypatch, rng):
    monkeypatch.setattr(sdpa, "USUAL_WORKSPACE", 100)
    monkeypatch.setattr(sdpa, "_planOf", sdpa._planOf.__wrapped__)
    assertAgreesWithTheCpu(Attend(2, dropout=0.5), operands(rng, (2, 9), (2, 9), 2, 2, 8), "float16", draw=draw)

    assert (events["sdpa"], events["keyGradients"]) == (draw is None, 1)


def test_a_layer_in_float16_attends_on_tensor_cores_and_still_shows_its_weights(events, rng):
    layer, x = MultiHeadAttention(16, 2), normal(rng, 1, 4, 16)
    layer(x)
    expected = layer.weights.get()
    layer.calcMode(np.float16)
    events.clear()
    layer.backward(layer(x))

    assert (events["sdpa"], events["attend"]) == (2, 0)
    assertClose(layer.weights, expected, 1e-2)


def test_rounding_to_bfloat16_is_to_the_nearest_and_keeps_nan(rng):
    special = np.uint32([0x7FFFFFFF, 0xFFFFFFFF, 0x7F800001, 0x7F800000, 0x3F808000, 0x3F818000, 0]).view(np.float32)
    x = np.concatenate([special, normal(rng, 100)])
    with np.errstate(invalid="ignore"):
        assert_array_equal(converted(converted(to_gpu(x), BFLOAT16), SINGLE).get(), rounded(x))


@given(st.tuples(*[st.integers(1, 40)] * 3), st.booleans(), st.booleans(), generators)
def test_a_product_rounds_its_operands_and_sums_in_float32(sizes, flipA, flipB, rng):
    a, b, old = normal(rng, *sizes[:2]), normal(rng, *sizes[1:]), normal(rng, *sizes[::2])
    left, right = to_gpu(a.T if flipA else a), to_gpu(b.T if flipB else b)
    with bfloat16Products():
        out = matmul(left, right, to_gpu(old), transposeA=flipA, transposeB=flipB, beta=1.0)
        stacked = batchedMatmul(left[None], right[None], transposeA=flipA, transposeB=flipB)

    assertClose(out, old + rounded(a).astype(float) @ rounded(b), 1e-5)
    assertClose(stacked[0], rounded(a).astype(float) @ rounded(b), 1e-5)


def test_an_older_gpu_says_why_and_stays_in_float32(monkeypatch, rng):
    monkeypatch.setattr(bfloat16, "_capabilityOf", lambda device: 75)
    a = normal(rng, 9, 9)
    with bfloat16Products():
        assertClose(matmul(to_gpu(a), to_gpu(a)), a.astype(float) @ a, 1e-5)

    assert "capability is 7.5" in bfloat16Obstacle()
    assert not assertAgreesWithTheCpu(Attend(2), operands(rng, (2, 9), (2, 9), 2, 2, 8), "float16")
