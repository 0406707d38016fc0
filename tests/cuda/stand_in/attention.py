"""What cuDNN's `sdpa` and `sdpa_backward` compute. Rows beyond a sequence's length are left unwritten."""

import numpy as np

from tests.cuda.stand_in import library

KNOWN = {"attn_scale", "use_padding_mask", "diagonal_band_right_bound", "generate_stats", "use_deterministic_algorithm"}
BY_HEAD = {"q", "k", "v", "o", "dO", "stats"}


def compute(options, inputs, outputs):
    assert options.keys() <= KNOWN | {"_dropout_n", "dropout_0"}, "an option is not imitated"
    shape, share = (*inputs["q"].shape[:3], inputs["k"].shape[2]), options.get("dropout_0", 0)
    draw = [inputs[name].view(np.uint64).item() for name in ("dropout_1", "dropout_2") if name in inputs]
    gains = (np.random.default_rng(draw).random(shape) >= share) / (1 - share)
    bias = np.broadcast_to(library.numbersOf(inputs["bias"]) if "bias" in inputs else 0, shape)

    for n in range(shape[0]):
        queries, keys = shape[2:]
        if options["use_padding_mask"]:
            queries, keys = (inputs[name][n].item() for name in ("seq_len_q", "seq_len_kv"))
            assert 0 < queries <= shape[2]
            assert 0 < keys <= shape[3]
        parts = {name: inputs[name][n, :, : keys if name in ("k", "v") else queries] for name in BY_HEAD & set(inputs)}
        found = _ofSequence(options, parts, *(x[n, :, :queries, :keys] for x in (bias, gains)))
        for name, values in zip(outputs, found, strict=True):
            library.store(outputs[name][n, :, : values.shape[1]], values)


def _ofSequence(options, parts, bias, gains):
    parts = {name: library.numbersOf(x).astype(float) for name, x in parts.items()}
    q, group, scale = parts["q"], len(parts["q"]) // len(parts["k"]), options["attn_scale"]
    k, v = (parts[name].repeat(group, axis=0) for name in "kv")
    scores = scale * q @ k.mT + bias
    if "diagonal_band_right_bound" in options:
        scores = np.where(np.tri(*scores.shape[1:], options["diagonal_band_right_bound"]), scores, -np.inf)
    if "stats" not in parts:
        stats = np.logaddexp.reduce(scores, axis=2, keepdims=True)
        return (np.exp(scores - stats) * gains) @ v, stats

    weights, dy = np.exp(scores - parts["stats"]), parts["dO"]
    dScores = scale * weights * (dy @ v.mT * gains - (dy * parts["o"]).sum(axis=2, keepdims=True))
    dk, dv = (x.reshape(-1, group, *x.shape[1:]).sum(axis=1) for x in (dScores.mT @ q, (weights * gains).mT @ dy))
    return dScores @ k, dk, dv
