"""One vector for each text, as sentence-transformers makes it from the states of the tokens."""

from collections.abc import Callable
from typing import Any

import numpy as np

from puzzle.errors import CheckpointError
from puzzle.models.config import Config
from puzzle.models.transformers.batch import TextBatch, integerInput
from puzzle.plan.trace import Array

STEPS = "modules.json"
TINY_NORM = 1e-12


def _weighted(x: Any, batch: TextBatch, weightsOf: Callable[[Any], Any], power: float = 1.0) -> Any:
    weights = weightsOf(_ranks(batch)).astype(x.dtype)
    return (batch.unpacked(x) * weights).sum(axis=1) / weights.sum(axis=1).clip(1, None) ** power


def _largest(x: Any, batch: TextBatch) -> Any:
    return np.where(_ranks(batch) > 0, batch.unpacked(x), float(np.finfo(x.dtype).min)).max(axis=1)


def _ranks(batch: TextBatch) -> Any:
    return integerInput(batch.ranks[:, :, None]) if isinstance(batch.ranks, np.ndarray) else batch.ranks[:, :, None]


# By each mode's name, the switch for it in older files and its function. Several are joined in this order.
MODES: dict[str, tuple[str, Callable[[Any, TextBatch], Any]]] = {
    "cls": ("cls_token", lambda x, batch: batch.first(x)),
    "max": ("max_tokens", _largest),
    "mean": ("mean_tokens", lambda x, batch: _weighted(x, batch, lambda ranks: ranks > 0)),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda x, batch: _weighted(x, batch, lambda r: r > 0, 0.5)),
    "weightedmean": ("weightedmean_tokens", lambda x, batch: _weighted(x, batch, lambda ranks: ranks)),
    "lasttoken": ("lasttoken", lambda x, batch: batch.last(x)),
}


class Pooling:
    """As a model's files describe it. Without them it is the mean."""

    def __init__(self, files: Config) -> None:
        self.modes, self.normalizes = ["mean"], False
        if files.has(STEPS):
            self.modes = _modesIn(files.section(poolingFile(files.values[STEPS])))
            self.normalizes = len(files.values[STEPS]) == 3

    def of(self, x: Array, batch: TextBatch) -> Any:
        parts = [MODES[mode][1](x, batch) for mode in self.modes]
        y = np.concatenate(parts, axis=1) if len(parts) > 1 else parts[0]
        return y / (y * y).sum(axis=1, keepdims=True).clip(TINY_NORM**2, None) ** 0.5 if self.normalizes else y


def filesOfMean(width: int) -> dict[str, Any]:
    """Those with which sentence-transformers pools as `Pooling` does without any."""
    steps = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (path, kind) in enumerate([("", "Transformer"), ("1_Pooling", "Pooling")])
    ]
    return {STEPS: steps, poolingFile(steps): {"word_embedding_dimension": width, "pooling_mode_mean_tokens": True}}


def poolingFile(steps: Any) -> str:
    """The name of the file with the modes, given what modules.json lists."""
    if not isinstance(steps, list) or not all(isinstance(step, dict) for step in steps):
        raise CheckpointError(f"{STEPS} must be a list of objects, got {steps!r:.80}")
    kinds = [str(step.get("type")).rpartition(".")[2] for step in steps]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise CheckpointError(
            f"{STEPS} lists {', '.join(kinds):.200}, but only Transformer, Pooling and perhaps Normalize are supported"
        )
    Config(steps[0], f"the Transformer of {STEPS}").require(path="")
    if not str(folder := steps[1].get("path")).replace("_", "").isalnum():
        raise CheckpointError(f"the path of the Pooling in {STEPS} must be a folder's plain name, got {folder!r:.80}")
    return f"{folder}/config.json"


def _modesIn(config: Config) -> list[str]:
    if config.has("pooling_mode"):
        given = config.values["pooling_mode"]
        modes = given if isinstance(given, list) else [given]
    else:
        modes = [mode for mode, (key, _) in MODES.items() if config.flag(f"pooling_mode_{key}", mode == "mean")]
    if not modes or not all(isinstance(mode, str) and mode in MODES for mode in modes):
        config.refuse("pooling_mode", f"one or more of {', '.join(MODES)}")
    return modes
