"""Rules for Attention and RotaryEmbedding, which PyTorch writes from opset 23 on."""

import functools
import math

import numpy as np

from puzzle.onnx.importing.indexing import gather
from puzzle.onnx.importing.reductions import softmax
from puzzle.onnx.importing.values import Rules, Value, asType, require, traced
from puzzle.ops.attention import Attend


def _apart(x: Value, heads: int) -> Value:
    """As (N, heads, T, size), from that or from (N, T, heads * size)."""
    return x if x.ndim == 4 else x.reshape(*x.shape[:2], heads, -1).transpose(0, 2, 1, 3)


def _together(x: Value) -> Value:
    return x.transpose(0, 2, 1, 3).reshape(x.shape[0], x.shape[2], -1)


def attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value = None,
    pastKeys: Value = None,
    pastValues: Value = None,
    lengths: Value = None,
    *,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    outputs: int,
) -> Value:
    isFlat, q, k, v = q.ndim == 3, _apart(traced(q), q_num_heads), _apart(k, kv_num_heads), _apart(v, kv_num_heads)
    if pastKeys is not None:
        k, v = np.concatenate([pastKeys, k], 2), np.concatenate([pastValues, v], 2)
    (_, heads, queries, size), keys = q.shape, k.shape[2]
    require(heads % k.shape[1] == 0, f"{heads} heads of queries cannot share {k.shape[1]} of keys")
    if mask is not None and mask.shape[-1] < keys:
        widths = [*[(0, 0)] * (mask.ndim - 1), (0, keys - mask.shape[-1])]
        mask = np.pad(mask, widths, constant_values=-math.inf if mask.dtype.kind == "f" else 0)

    limits = [mask] if mask is not None and mask.dtype.kind == "b" else []
    ahead, behind = 0 if is_causal else right_window_size, left_window_size
    offset = 0 if pastKeys is None else pastKeys.shape[2]
    if lengths is not None:
        limits.append(np.arange(keys) < (lengths := lengths.reshape(-1, 1, 1, 1)))
        offset = lengths - queries
    if max(ahead, behind) >= 0:
        gaps = traced(np.arange(keys)) - traced(np.arange(queries))[:, None] - offset
        limits += [side * gaps <= most for side, most in ((1, ahead), (-1, behind)) if most >= 0]
    allowed = functools.reduce(np.logical_and, limits) if limits else None

    bias, usual = mask if mask is not None and mask.dtype.kind != "b" else None, size**-0.5
    if bias is None and not softcap and outputs < 4 and v.shape == k.shape and not q.trace.servesAnySize:
        q = q if scale is None or math.isclose(scale, usual, rel_tol=1e-6) else q * (scale / usual)
        if allowed is not None:
            allowed = asType(traced(allowed.reshape(*[1] * (4 - allowed.ndim), *allowed.shape)), q.dtype)
        y = Attend(heads)(*(_together(traced(x)) for x in (q, k, v)), allowed, None)
        return y if isFlat else _apart(y, heads), k, v

    wideKeys, wideValues = (x if x.shape[1] == heads else np.repeat(x, heads // x.shape[1], 1) for x in (k, v))
    products = q @ wideKeys.mT * (usual if scale is None else scale)
    capped = np.tanh(products / softcap) * softcap if softcap else products
    scores = capped if bias is None else capped + bias
    scores = scores if allowed is None else np.where(allowed, scores, -math.inf)
    isBlind = np.max(scores, -1, keepdims=True) == -math.inf  # A query that sees no key gives zeros.
    weights = np.where(isBlind, 0, softmax(np.where(isBlind, 0, scores), 3))
    y = weights @ wideValues
    return _together(y) if isFlat else y, k, v, (products, capped, scores, weights)[qk_matmul_output_mode]


def rotate(
    x: Value,
    cos: Value,
    sin: Value,
    positions: Value = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    heads = _apart(x, num_heads)
    width = rotary_embedding_dim or heads.shape[-1]
    cos, sin = ((y if positions is None else gather(y, positions))[:, None] for y in (cos, sin))
    halves = (slice(0, width, 2), slice(1, width, 2)) if interleaved else (slice(width // 2), slice(width // 2, width))
    a, b = (heads[..., half] for half in halves)
    turned = np.stack([a * cos - b * sin, a * sin + b * cos], -1 if interleaved else -2).reshape(*a.shape[:-1], width)
    y = np.concatenate([turned, heads[..., width:]], -1) if width < heads.shape[-1] else turned
    return _together(y) if x.ndim == 3 else y


RULES: Rules = {"Attention": attention, "RotaryEmbedding": rotate}
