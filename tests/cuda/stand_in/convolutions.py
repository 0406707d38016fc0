"""What cuDNN's three operations of convolution compute."""

import itertools

import numpy as np

from tests.cuda.stand_in import library

ROLES = {
    "CONV_FPROP": ("image", "weight", None),
    "CONV_DGRAD": (None, "filter", "loss"),
    "CONV_WGRAD": ("image", None, "loss"),
}


def compute(node, inputs, outputs, mayRound):
    """The last says whether float32 may be rounded to TF32."""
    (result,), roles = outputs.values(), ROLES[node.node_type.name]
    read = library.asTF32 if mayRound and result.dtype == np.float32 else library.numbersOf
    operands = [read(inputs[role]) if role else np.zeros(result.shape) for role in roles]
    library.store(result, convolve(*operands, roles.index(None), node.params))


def convolve(x, w, y, wanted, window):
    """Of x, w and y, number `wanted` from the other two: one product for each place in the window."""
    groups, pads = x.shape[1] // w.shape[1], window["padding"]
    padded = np.pad(x.astype(float), [(0, 0), (0, 0), *zip(pads, pads, strict=True)])
    images = padded.reshape(len(x), groups, -1, *padded.shape[2:])
    filters = w.astype(float, order="C").reshape(groups, -1, *w.shape[1:])
    outputs = y.astype(float, order="C").reshape(len(y), groups, len(w) // groups, -1)

    for place in itertools.product(*map(range, w.shape[2:])):
        axes = zip(place, window["dilation"], window["stride"], y.shape[2:], strict=True)
        tap = images[..., *(slice(k * gap, k * gap + count * step, step) for k, gap, step, count in axes)]
        columns, weights = tap.reshape(*tap.shape[:3], -1), filters[..., *place]
        if wanted == 0:
            tap += (weights.mT @ outputs).reshape(tap.shape)
        elif wanted == 1:
            weights += (outputs @ columns.mT).sum(axis=0)
        else:
            outputs += weights @ columns
    inner = images.reshape(padded.shape)[
        ..., *(slice(pad, pad + size) for pad, size in zip(pads, x.shape[2:], strict=True))
    ]
    return [inner, filters.reshape(w.shape), outputs.reshape(y.shape)][wanted]
