"""BERT (Devlin et al., 2019)."""

from typing import Any, ClassVar

from puzzle.models.config import Config
from puzzle.models.transformers import blocks
from puzzle.models.transformers.base import Head, Task, TextTransformer
from puzzle.models.transformers.batch import TextBatch
from puzzle.models.transformers.blocks import ACTIVATIONS, Attention, Block, FeedForward, dropping, named
from puzzle.modules import Activation, Embedder, LayerNorm, Linear, Module


class Bert(TextTransformer):
    PREFIX = "bert"
    NAMES: ClassVar = {
        "words": "embeddings.word_embeddings",
        "positions": "embeddings.position_embeddings",
        "segments": "embeddings.token_type_embeddings",
        "norm": "embeddings.LayerNorm",
        "blocks.{}.attention.query": "encoder.layer.{}.attention.self.query",
        "blocks.{}.attention.key": "encoder.layer.{}.attention.self.key",
        "blocks.{}.attention.value": "encoder.layer.{}.attention.self.value",
        "blocks.{}.attention.output": "encoder.layer.{}.attention.output.dense",
        "blocks.{}.attentionNorm": "encoder.layer.{}.attention.output.LayerNorm",
        "blocks.{}.feedForward.up": "encoder.layer.{}.intermediate.dense",
        "blocks.{}.feedForward.down": "encoder.layer.{}.output.dense",
        "blocks.{}.feedForwardNorm": "encoder.layer.{}.output.LayerNorm",
        "pooler": "pooler.dense",
    }
    HEADS: ClassVar = {
        Task.states: Head("BertModel"),
        Task.sequence: Head(
            "BertForSequenceClassification", {"head.dense": "bert.pooler.dense", "head.output": "classifier"}
        ),
        Task.tokens: Head("BertForTokenClassification", {"head.output": "classifier"}),
        Task.language: Head(
            "BertForMaskedLM",
            {
                "head.dense": "cls.predictions.transform.dense",
                "head.norm": "cls.predictions.transform.LayerNorm",
                "head.output": "cls.predictions.decoder",
                "head.output.b": "cls.predictions.bias",
            },
        ),
    }

    firstPosition = 0

    def build(self, config: Config) -> None:
        config.require(position_embedding_type="absolute", is_decoder=False)
        self.width = width = config.size("hidden_size", 768)
        self.epsilon, self.dropoutShare = (
            config.number("layer_norm_eps", 1e-12),
            config.share("hidden_dropout_prob", 0.1),
        )
        self.activation = config.choice("hidden_act", "gelu", ACTIVATIONS)
        heads, attentionDropout = (
            config.size("num_attention_heads", 12),
            config.share("attention_probs_dropout_prob", 0.1),
        )

        self.words = Embedder(config.size("vocab_size", 30522), None, width)
        self.positions = Embedder(config.size("max_position_embeddings", 512), None, width)
        self.segments = Embedder(config.size("type_vocab_size", 2), None, width)
        self.longest = len(self.positions.W) - self.firstPosition
        self.norm, self.dropout = LayerNorm(width, self.epsilon), dropping(self.dropoutShare)
        self.blocks = [
            Block(
                Attention(width, heads, dropout=attentionDropout),
                FeedForward(width, config.size("intermediate_size", 3072), self.activation),
                norms=[LayerNorm(width, self.epsilon), LayerNorm(width, self.epsilon)],
                dropouts=(self.dropoutShare, self.dropoutShare),
            )
            for _ in config.layers("num_hidden_layers", 12)
        ]
        if not self.hasHead:
            self.pooler = Linear(width, width).freeze()  # It is only kept, for `savePretrained`.

    def states(self, batch: TextBatch) -> Any:
        x = self.words(batch.ids) + self.segments(batch.segments)
        x = self.dropout(self.norm(x + self.positions(batch.positionsFrom(self.firstPosition))))
        for block in self.blocks:
            x = block.forward(x, batch)
        return x

    def newHead(self, config: Config, classes: int) -> Module:
        width = self.width
        if self.task == Task.language:
            return blocks.maskedWordsHead(config, self.words, self.activation, self.epsilon)
        dropout, output = blocks.classifierDropout(config, self.dropoutShare), Linear(width, classes)
        if self.task == Task.tokens:
            return named(dropout=dropout, output=output)
        return named(dense=Linear(width, width), tanh=Activation("tanh"), dropout=dropout, output=output)
