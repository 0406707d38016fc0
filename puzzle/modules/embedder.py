from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from puzzle.core.arguments import wholeNumber
from puzzle.core.array import Shape
from puzzle.errors import ModuleError
from puzzle.modules.init_schemes import Scheme, createTensorWithScheme
from puzzle.modules.layer import LearningSwitch, valuesToCheck
from puzzle.modules.routing import asIndices
from puzzle.modules.weighted import WeightedModule
from puzzle.ops.arrange import LookUp
from puzzle.plan.trace import Array
from puzzle.variable import aboutToBeLoaded


class Embedder(WeightedModule):
    """Looks up a learned vector for each index. The index -1 gives zeros, and is for padding.

    Shapes: integers (N, sentlength) -> (N, sentlength, embsize); with `sentlength=None`, any shape of indices.
    `vocabulary` is the number of rows in W (words, embsize), or a dict from each word to its row, which is
    saved with the net. `onVocabulary` may edit the initial W, as a NumPy array. `grad` stays None.
    """

    vocab: np.ndarray
    learnable: Any = LearningSwitch()

    _checksByForm = False  # It must look at each input's indices.

    def __init__(
        self,
        vocabulary: int | Mapping[str, int],
        sentlength: int | None,
        embsize: int,
        onVocabulary: Callable[[np.ndarray], object] | None = None,
        initscheme: Scheme = "uniform",
        wscale: float = 1.0,
        learnable: bool = True,
        name: str | None = None,
    ) -> None:
        super().__init__(name, useBias=False)
        words = self._wordsByIndex(vocabulary) if isinstance(vocabulary, Mapping) else []
        vocabulary = wholeNumber(self, "vocabulary", len(words) if isinstance(vocabulary, Mapping) else vocabulary)
        self.registerBlueprint(locals(), exclude=["onVocabulary"])
        self.sentlength = None if sentlength is None else wholeNumber(self, "sentlength", sentlength)
        self.embsize = wholeNumber(self, "embsize", embsize)

        self.setAttr("vocab", np.array(words, object))
        weights = createTensorWithScheme(initscheme, (vocabulary, self.embsize), wscale, factorTranspose=True)
        if onVocabulary is not None and not aboutToBeLoaded.get():  # Or a file could have any registered one called.
            onVocabulary(weights)
        self._createVariables(weights, ())
        self.learnable = learnable

    def getVocabulary(self) -> dict[str, int]:
        """Each word's row; empty if only a size was given."""
        return {word: index for index, word in enumerate(self.vocab)}

    def forward(self, x: Array) -> Array:
        indices = valuesToCheck(x)
        for extreme in (int(indices.min(initial=0)), int(indices.max(initial=0))):
            if not -1 <= extreme < len(self.W):
                raise ModuleError(f"{self}: expected indices from 0 to {len(self.W) - 1}, or -1, got {extreme}")
        return LookUp(bool(self.learnable))(x, self.W)

    def checkDataType(self, dtype: Any) -> None:
        if not isinstance(dtype, list) and dtype.kind not in "iu":
            raise ModuleError(f"{self}: expected indices of an integer type, got {dtype}; use astype(np.int32)")

    def dataShapeFrom(self, shape: Shape) -> Shape:
        fits = len(shape) > 0 if self.sentlength is None else tuple(shape[1:]) == (self.sentlength,)
        self._expect(fits, f"(N, {self.sentlength or '...'})", shape)
        self._expectVariable("W", self.W.ndim == 2, "(words, embsize)")
        return (*shape, self.W.shape[1])

    def gradShapeFrom(self, shape: Shape) -> Shape:
        return tuple(shape[:-1])

    def _checkInput(self, data: Any) -> Any:
        return super()._checkInput(asIndices(self, data))

    def _wordsByIndex(self, vocabulary: Mapping[str, int]) -> list[str]:
        words = {wholeNumber(self, f"the index of {word!r}", index, 0): word for word, index in vocabulary.items()}
        if unused := [index for index in range(len(vocabulary)) if index not in words]:
            raise ModuleError(f"{self}: {len(vocabulary)} words need each index from 0 once, but none has {unused[0]}")
        return [words[index] for index in range(len(words))]
