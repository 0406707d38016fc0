"""The `forward` of each net in `written`, which both sides run. `xp` has NumPy's functions for their arrays."""

import functools
import math
from typing import Any

import numpy as np

HEAD_SIZE = 32
NEIGHBOURS = 8


def attention(xp: Any, x: Any, norm: Any, packed: Any, output: Any) -> Any:
    """Causal, and spelt out as in a first course."""
    count, tokens, width = x.shape
    q, k, v = (part.reshape(count, tokens, -1, HEAD_SIZE).swapaxes(1, 2) for part in xp.split(packed(norm(x)), 3, -1))
    scores = xp.where(xp.asarray(np.tri(tokens, dtype=bool)), q @ k.swapaxes(2, 3) / math.sqrt(HEAD_SIZE), -1e9)
    return x + output((xp.softmax(scores, -1) @ v).swapaxes(1, 2).reshape(count, tokens, width))


def gatedBlock(xp: Any, x: Any, wider: Any, narrower: Any) -> Any:
    """An RMS norm, and a SwiGLU (Shazeer, 2020)."""
    values, gates = xp.split(wider(x / xp.sqrt((x * x).mean(axis=-1, keepdims=True) + 1e-6)), 2, -1)
    return x + narrower(values * gates * xp.sigmoid(gates))


def recurrence(xp: Any, x: Any, gates: Any, first: Any) -> Any:
    """An LSTM's cell in a loop."""
    h = c = first(x[:, 0])
    states = []
    for step in range(x.shape[1]):
        i, f, g, o = xp.split(gates(xp.concatenate([x[:, step], h], 1)), 4, 1)
        c = xp.sigmoid(f) * c + xp.sigmoid(i) * xp.tanh(g)
        states.append(h := xp.sigmoid(o) * xp.tanh(c))
    return xp.stack(states, 1).mean(axis=1)


def waveBlock(xp: Any, x: Any, dilated: Any, mixing: Any) -> Any:
    """WaveNet's (van den Oord et al., 2016). The convolution pads both ends, and what looks ahead is cut off."""
    values, gates = xp.split(dilated(x)[:, :, : x.shape[2]], 2, 1)
    return x + mixing(xp.tanh(values) * xp.sigmoid(gates))


def largestOfPoints(xp: Any, x: Any, features: Any) -> Any:
    """As in PointNet (Qi et al., 2017)."""
    return xp.max(features(x), 2)


def sine(xp: Any, x: Any, layer: Any) -> Any:
    """As in SIREN (Sitzmann et al., 2020)."""
    return xp.sin(layer(x))


def messages(xp: Any, x: Any, layer: Any) -> Any:
    """Each node of a graph adds the mean of its neighbours."""
    h = layer(x)
    return h + h[xp.asarray(_neighbours(len(x)))].mean(axis=1)


@functools.cache
def _neighbours(nodes: int) -> np.ndarray:
    return np.random.default_rng(0).integers(nodes, size=(nodes, NEIGHBOURS))


def shuffleBlock(xp: Any, x: Any, branch: Any) -> Any:
    """ShuffleNet V2's (Ma et al., 2018)."""
    kept, changed = xp.split(x, 2, 1)
    halves = xp.concatenate([kept, branch(changed)], 1).reshape(len(x), 2, -1, *x.shape[2:])
    return halves.swapaxes(1, 2).reshape(x.shape)


def weighedMaps(xp: Any, x: Any, ofMaps: Any, ofPlaces: Any) -> Any:
    """CBAM (Woo et al., 2018): gains for the maps and then for the places, each from a mean and a maximum."""
    rows = x.reshape(*x.shape[:2], -1)
    x = x * xp.sigmoid(ofMaps(rows.mean(axis=2)) + ofMaps(xp.max(rows, 2)))[:, :, None, None]
    return x * xp.sigmoid(ofPlaces(xp.stack([x.mean(axis=1), xp.max(x, 1)], 1)))
