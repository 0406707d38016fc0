import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from puzzle.containers import Sequential
from puzzle.core.arguments import integers, wholeNumber
from puzzle.errors import ModuleError
from puzzle.models.blocks import chain, fork
from puzzle.modules import Activation, Concat, Conv2D, Dropout, Embedder, Linear, MaxPool2D, Reshape

# Some published vectors have a part of speech after each word.
TAGS = "S A V UNKN ADJ ADV INTJ NOUN PROPN VERB ADP AUX CCONJ DET NUM PART PRON SCONJ SUM X"
SUFFIXES = ("", *(f"_{tag}" for tag in TAGS.split()))


def buildSentiNet(
    vocabulary: int | Mapping[str, int],
    branches: Sequence[int],
    w2v: Any,
    sentlength: int,
    embsize: int,
    wscale: float,
    dim: int = 2,
    branchMaps: int = 100,
    name: str | None = "sentinet",
) -> Sequential:
    """A convolutional classifier of sentences (Kim, 2014), from word numbers (N, sentlength) to `dim` logits.

    `vocabulary` is a size, or a dict from each word to its number. Each of `branches` is the number of words under a
    filter. The embedding starts uniform within `wscale`, with row 0 zero. `w2v` is None, or maps words to vectors that
    replace their rows, as a dict or gensim's `KeyedVectors` does; a word may have a tag there, as in "cat_NOUN".
    """
    heights = integers("buildSentiNet", "branches", branches)
    if not heights or not 0 < min(heights) <= max(heights) <= wholeNumber("buildSentiNet", "sentlength", sentlength):
        raise ModuleError(f"buildSentiNet: branches must be heights from 1 to sentlength, {sentlength}; got {branches}")

    def start(rows: np.ndarray) -> None:
        rows[0] = 0
        if w2v and isinstance(vocabulary, Mapping):
            _takeVectors(rows, vocabulary, w2v)

    def branch(height: int) -> Sequential:
        filters = Conv2D(1, branchMaps, (height, embsize))
        return chain(filters, MaxPool2D((sentlength - height + 1, 1)), Reshape((-1, branchMaps)))

    net = chain(Embedder(vocabulary, sentlength, embsize, start, wscale=wscale, name="embedder"), name=name)
    net.extend([Reshape((-1, 1, sentlength, embsize)), *fork(*map(branch, heights)), Concat(1)])
    net.extend([Activation("relu"), Dropout(), Linear(len(heights) * branchMaps, dim)])
    net.setAttr("timestamp", int(time.time()))
    return net


def _takeVectors(rows: np.ndarray, vocabulary: Mapping[str, int], w2v: Any) -> None:
    known = getattr(w2v, "vocab", w2v)  # Before version 4, gensim listed the words there.
    for word, row in vocabulary.items():
        if (key := next((word + suffix for suffix in SUFFIXES if word + suffix in known), None)) is not None:
            if (shape := np.shape(w2v[key])) != rows.shape[1:]:
                raise ModuleError(f"buildSentiNet: embsize is {rows.shape[1]}, but w2v[{key!r}] has shape {shape}")
            rows[row] = w2v[key]
