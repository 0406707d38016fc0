"""What the families share: their config, their choice of a head, and the way from ids to that head."""

import copy
from collections.abc import Mapping
from enum import StrEnum
from typing import Any, ClassVar, NamedTuple

from puzzle.containers import Model
from puzzle.core.notices import warnOnce
from puzzle.errors import ModuleError
from puzzle.models.config import Config
from puzzle.models.transformers.batch import Packed, TextBatch, batchOf
from puzzle.models.transformers.pooling import Pooling
from puzzle.modules import Module
from puzzle.plan.trace import Array

MOST_CLASSES = 1 << 20


class Task(StrEnum):
    states = "states"  # (N, T, width), from the last block.
    embedding = "embedding"  # (N, width), pooled from those.
    sequence = "sequence"  # (N, classes)
    tokens = "tokens"  # (N, T, classes)
    language = "language"  # (N, T, words)


class Head(NamedTuple):
    architecture: str  # Its class in `transformers`.
    names: Mapping[str, str] = {}  # As in NAMES, but in full.


class Transformer(Model):
    """`config` is that of config.json, and `files` has what the model's other JSON files hold, by their names.

    NAMES has the name in a published file of each of its layers or variables, with {} for the number of a block. In a
    file with a head they follow the PREFIX. Layers with the same name lie side by side there.
    """

    PREFIX: ClassVar[str]
    NAMES: ClassVar[Mapping[str, str]]
    HEADS: ClassVar[Mapping[Task, Head]]
    STORED_AS_OURS: ClassVar[tuple[str, ...]] = ()  # The paths of the Linears that a file does not hold transposed.

    head: Module
    newLayers: tuple[str, ...] = ()  # The paths of those that `pretrained` found no weights for.

    def __init__(self, config: dict[str, Any], task: str = "states", files: dict[str, Any] | None = None) -> None:
        super().__init__()
        self.config, self.files = Config(copy.deepcopy(config)), Config(copy.deepcopy(files or {}), "its folder")
        self.checkConfig(self.config)
        self.task = Task(task)
        self.hasHead = self.task not in (Task.states, Task.embedding)
        if self.hasHead and self.task not in self.HEADS:
            raise ModuleError(f"a {type(self).__name__} has no head for the task {task!r}")
        self.build(self.config)
        if self.hasHead:
            self.head = self.newHead(self.config, len(self.labels))

    @staticmethod
    def checkConfig(config: Config) -> None:
        config.require(quantization_config=None, auto_map=None, pruned_heads=None, per_layer_config=None)
        config.require(add_cross_attention=False, is_encoder_decoder=False)

    @property
    def labels(self) -> list[str]:
        """The names of its classes, if it has any."""
        if self.task not in (Task.sequence, Task.tokens):
            return []
        if not (names := self.config.section("id2label").values):
            return [f"LABEL_{n}" for n in range(self.config.size("num_labels", 2, most=MOST_CLASSES))]
        if names.keys() != set(map(str, range(len(names)))):
            self.config.refuse("id2label", "an object with a name for each number from 0")
        return [str(names[str(n)]) for n in range(len(names))]

    def build(self, config: Config) -> None:
        """Make all the layers but the head."""
        raise NotImplementedError

    def newHead(self, config: Config, classes: int) -> Module:
        raise NotImplementedError


class TextTransformer(Transformer):
    IS_CAUSAL: ClassVar[bool] = False

    width: int
    longest: int  # The most tokens in a text.

    def __init__(self, config: dict[str, Any], task: str = "states", files: dict[str, Any] | None = None) -> None:
        super().__init__(config, task, files)
        self.config.require(is_causal=self.IS_CAUSAL)
        self.pooling = Pooling(self.files) if self.task == Task.embedding else None

    def forward(self, ids: Array, segments: Array | None = None) -> Any:
        batch = batchOf(ids, segments, self.longest)
        self._warnOfOtherPadding(batch)
        x = self.states(batch)
        if self.pooling is not None:
            return self.pooling.of(x, batch)
        if self.task == Task.sequence:  # In a causal net only the last token has seen the whole text.
            return self.head(batch.last(x) if self.IS_CAUSAL else batch.first(x))
        return batch.unpacked(self.head(x) if self.hasHead else x)

    def states(self, batch: TextBatch) -> Any:
        raise NotImplementedError

    def _warnOfOtherPadding(self, batch: TextBatch) -> None:
        """The tokenizers of `transformers` pad with an id of the vocabulary, which would be read as a word."""
        filler = self.config.values.get("pad_token_id")
        if type(filler) is int and isinstance(batch, Packed) and batch.looksPaddedWith(filler):
            cure = "pad with -1, as np.where(attention_mask, input_ids, -1) does"
            warnOnce(self, "padding", f"its texts look padded with the id {filler}, which it reads as a token; {cure}")
