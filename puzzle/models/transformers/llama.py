"""Llama (Touvron et al., 2023), with grouped-query attention and rotary positions."""

from typing import Any, ClassVar

from puzzle.models.config import Config
from puzzle.models.transformers import blocks
from puzzle.models.transformers.base import Head, Task, TextTransformer
from puzzle.models.transformers.batch import TextBatch
from puzzle.models.transformers.blocks import ACTIVATIONS, Attention, FeedForward, PreNormBlock, named
from puzzle.models.transformers.rotary import frequenciesOf, rotationAt
from puzzle.modules import Embedder, Linear, Module, RMSNorm


class Llama(TextTransformer):
    PREFIX = "model"
    NAMES: ClassVar = {
        "words": "embed_tokens",
        "blocks.{}.attentionNorm": "layers.{}.input_layernorm",
        "blocks.{}.attention.query": "layers.{}.self_attn.q_proj",
        "blocks.{}.attention.key": "layers.{}.self_attn.k_proj",
        "blocks.{}.attention.value": "layers.{}.self_attn.v_proj",
        "blocks.{}.attention.output": "layers.{}.self_attn.o_proj",
        "blocks.{}.feedForwardNorm": "layers.{}.post_attention_layernorm",
        "blocks.{}.feedForward.gate": "layers.{}.mlp.gate_proj",
        "blocks.{}.feedForward.up": "layers.{}.mlp.up_proj",
        "blocks.{}.feedForward.down": "layers.{}.mlp.down_proj",
        "norm": "norm",
    }
    HEADS: ClassVar = {
        Task.states: Head("LlamaModel"),
        Task.sequence: Head("LlamaForSequenceClassification", {"head.output": "score"}),
        Task.tokens: Head("LlamaForTokenClassification", {"head.output": "score"}),
        Task.language: Head("LlamaForCausalLM", {"head.output": "lm_head"}),
    }
    IS_CAUSAL = True

    def build(self, config: Config) -> None:
        config.require(rope_interleaved=False, sliding_window=None)
        self.width = width = config.size("hidden_size", 4096)
        self.longest, heads = config.size("max_position_embeddings", 2048), config.size("num_attention_heads", 32)
        inner, activation = config.size("intermediate_size", 11008), config.choice("hidden_act", "silu", ACTIVATIONS)
        epsilon, useBias = config.number("rms_norm_eps", 1e-6), config.flag("attention_bias", False)

        self.words = Embedder(config.size("vocab_size", 32000), None, width)
        self.blocks = [
            PreNormBlock(
                Attention(
                    width,
                    heads,
                    keyHeads=config.size("num_key_value_heads") if config.has("num_key_value_heads") else None,
                    headSize=config.size("head_dim") if config.has("head_dim") else None,
                    causal=True,
                    dropout=config.share("attention_dropout", 0.0),
                    useBias=useBias,
                    useOutputBias=useBias,
                ),
                FeedForward(width, inner, activation, gated=True, useBias=config.flag("mlp_bias", False)),
                norms=[RMSNorm(width, epsilon), RMSNorm(width, epsilon)],
                dropouts=(0.0, 0.0),
            )
            for _ in config.layers("num_hidden_layers", 32)
        ]
        self.norm = RMSNorm(width, epsilon)
        self.frequencies = frequenciesOf(config, self.blocks[0].attention.headSize)

    def states(self, batch: TextBatch) -> Any:
        x = self.words(batch.ids)
        rotation = rotationAt(batch.positions, self.frequencies, x.dtype)
        for block in self.blocks:
            x = block.forward(x, batch, rotation)
        return self.norm(x)

    def newHead(self, config: Config, classes: int) -> Module:
        if self.task == Task.language:
            return named(output=blocks.wordScores(self.words, config.flag("tie_word_embeddings", False)))
        if self.task == Task.sequence:
            return named(output=Linear(self.width, classes, useBias=False))
        return named(
            dropout=blocks.classifierDropout(config, config.share("hidden_dropout", 0.1)),
            output=Linear(self.width, classes, useBias=config.flag("token_classification_bias", True)),
        )
