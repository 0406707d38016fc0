"""DistilBERT (Sanh et al., 2019)."""

from typing import Any, ClassVar

from puzzle.models.config import Config
from puzzle.models.transformers.base import Head, Task, TextTransformer
from puzzle.models.transformers.batch import TextBatch
from puzzle.models.transformers.blocks import (
    ACTIVATIONS,
    Attention,
    Block,
    FeedForward,
    dropping,
    maskedWordsHead,
    named,
)
from puzzle.modules import Activation, Embedder, LayerNorm, Linear, Module

EPSILON = 1e-12


class DistilBert(TextTransformer):
    PREFIX = "distilbert"
    NAMES: ClassVar = {
        "words": "embeddings.word_embeddings",
        "positions": "embeddings.position_embeddings",  # Sinusoidal ones are stored there too.
        "norm": "embeddings.LayerNorm",
        "blocks.{}.attention.query": "transformer.layer.{}.attention.q_lin",
        "blocks.{}.attention.key": "transformer.layer.{}.attention.k_lin",
        "blocks.{}.attention.value": "transformer.layer.{}.attention.v_lin",
        "blocks.{}.attention.output": "transformer.layer.{}.attention.out_lin",
        "blocks.{}.attentionNorm": "transformer.layer.{}.sa_layer_norm",
        "blocks.{}.feedForward.up": "transformer.layer.{}.ffn.lin1",
        "blocks.{}.feedForward.down": "transformer.layer.{}.ffn.lin2",
        "blocks.{}.feedForwardNorm": "transformer.layer.{}.output_layer_norm",
    }
    HEADS: ClassVar = {
        Task.states: Head("DistilBertModel"),
        Task.sequence: Head(
            "DistilBertForSequenceClassification", {"head.dense": "pre_classifier", "head.output": "classifier"}
        ),
        Task.tokens: Head("DistilBertForTokenClassification", {"head.output": "classifier"}),
        Task.language: Head(
            "DistilBertForMaskedLM",
            {"head.dense": "vocab_transform", "head.norm": "vocab_layer_norm", "head.output": "vocab_projector"},
        ),
    }

    def build(self, config: Config) -> None:
        self.width = width = config.size("dim", 768)
        self.dropoutShare, self.longest = config.share("dropout", 0.1), config.size("max_position_embeddings", 512)
        self.activation = config.choice("activation", "gelu", ACTIVATIONS)
        heads = config.size("num_attention_heads", config.size("n_heads", 12))

        self.words = Embedder(config.size("vocab_size", 30522), None, width)
        self.positions = Embedder(self.longest, None, width)
        self.norm, self.dropout = LayerNorm(width, EPSILON), dropping(self.dropoutShare)
        self.blocks = [
            Block(
                Attention(width, heads, dropout=config.share("attention_dropout", 0.1)),
                FeedForward(width, config.size("hidden_dim", 3072), self.activation),
                norms=[LayerNorm(width, EPSILON), LayerNorm(width, EPSILON)],
                dropouts=(0.0, self.dropoutShare),
            )
            for _ in config.layers("n_layers", 6)
        ]

    def states(self, batch: TextBatch) -> Any:
        x = self.dropout(self.norm(self.words(batch.ids) + self.positions(batch.positions)))
        for block in self.blocks:
            x = block.forward(x, batch)
        return x

    def newHead(self, config: Config, classes: int) -> Module:
        width = self.width
        if self.task == Task.tokens:
            return named(dropout=dropping(self.dropoutShare), output=Linear(width, classes))
        if self.task == Task.sequence:
            return named(
                dense=Linear(width, width),
                relu=Activation("relu"),
                dropout=dropping(config.share("seq_classif_dropout", 0.2)),
                output=Linear(width, classes),
            )
        return maskedWordsHead(config, self.words, self.activation, EPSILON)
