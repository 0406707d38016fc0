"""Rotary positions (Su et al., 2021): each pair of a head's features turns at a frequency of its own."""

from typing import Any

import numpy as np

from puzzle.core.array import to_gpu
from puzzle.errors import ModuleError
from puzzle.models.config import Config
from puzzle.models.transformers.blocks import Rotation
from puzzle.ops.algebra.stand_in import numpyMethod
from puzzle.ops.op import currentTrace


def frequenciesOf(config: Config, headSize: int) -> np.ndarray:
    if headSize % 2:
        raise ModuleError(f"rotary positions need heads of an even size, got {headSize}")
    rope = config.section("rope_scaling" if config.has("rope_scaling") else "rope_parameters")
    for place in (config, rope):
        place.require(partial_rotary_factor=1)
    base = (rope if rope.has("rope_theta") else config).number("rope_theta", 10000)
    frequencies = base ** (-np.arange(0, headSize, 2) / headSize)

    kind = rope.choice("rope_type" if rope.has("rope_type") else "type", "default", ("default", "linear", "llama3"))
    if kind == "linear":
        frequencies /= rope.number("factor")
    elif kind == "llama3":  # Only the pairs that turn seldom within the first context are slowed.
        context = rope.size("original_max_position_embeddings", config.size("max_position_embeddings", 2048))
        bounds = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        if bounds[0] > bounds[1]:
            rope.refuse("high_freq_factor", "at least its low_freq_factor")
        frequencies *= np.interp(context * frequencies / (2 * np.pi), bounds, (1 / rope.number("factor"), 1))
    return frequencies.astype(np.float32)


def rotationAt(positions: Any, frequencies: np.ndarray, dtype: np.dtype) -> Rotation:
    angles = positions.astype(np.float32)[..., None] * frequencies
    if isinstance(angles, np.ndarray):
        cos, sin = (currentTrace.get().input(to_gpu(f(angles).astype(dtype))) for f in (np.cos, np.sin))
    else:
        cos, sin = (numpyMethod(name)(angles).astype(dtype) for name in ("cos", "sin"))
    return cos, sin
