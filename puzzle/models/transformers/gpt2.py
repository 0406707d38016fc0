"""GPT-2 (Radford et al., 2019)."""

from typing import Any, ClassVar

from puzzle.models.config import Config
from puzzle.models.transformers import blocks
from puzzle.models.transformers.base import Head, Task, TextTransformer
from puzzle.models.transformers.batch import TextBatch
from puzzle.models.transformers.blocks import ACTIVATIONS, Attention, FeedForward, PreNormBlock, dropping, named
from puzzle.modules import Embedder, LayerNorm, Linear, Module


class GPT2(TextTransformer):
    PREFIX = "transformer"
    NAMES: ClassVar = {
        "words": "wte",
        "positions": "wpe",
        "blocks.{}.attentionNorm": "h.{}.ln_1",
        "blocks.{}.attention.query": "h.{}.attn.c_attn",
        "blocks.{}.attention.key": "h.{}.attn.c_attn",
        "blocks.{}.attention.value": "h.{}.attn.c_attn",
        "blocks.{}.attention.output": "h.{}.attn.c_proj",
        "blocks.{}.feedForwardNorm": "h.{}.ln_2",
        "blocks.{}.feedForward.up": "h.{}.mlp.c_fc",
        "blocks.{}.feedForward.down": "h.{}.mlp.c_proj",
        "norm": "ln_f",
    }
    HEADS: ClassVar = {
        Task.states: Head("GPT2Model"),
        Task.sequence: Head("GPT2ForSequenceClassification", {"head.output": "score"}),
        Task.tokens: Head("GPT2ForTokenClassification", {"head.output": "classifier"}),
        Task.language: Head("GPT2LMHeadModel", {"head.output": "lm_head"}),
    }
    STORED_AS_OURS = ("blocks.",)
    IS_CAUSAL = True

    def build(self, config: Config) -> None:
        self.width = width = config.size("n_embd", 768)
        self.longest, heads = (
            config.size("n_positions", 1024),
            config.size("num_attention_heads", config.size("n_head", 12)),
        )
        inner = config.size("n_inner") if config.has("n_inner") else 4 * width
        epsilon, dropout = config.number("layer_norm_epsilon", 1e-5), config.share("resid_pdrop", 0.1)
        gain = 1.0 if config.flag("scale_attn_weights", True) else (width // heads) ** 0.5
        fades = config.flag("scale_attn_by_inverse_layer_idx", False)

        self.words = Embedder(config.size("vocab_size", 50257), None, width)
        self.positions = Embedder(self.longest, None, width)
        self.dropout = dropping(config.share("embd_pdrop", 0.1))
        self.blocks = [
            PreNormBlock(
                Attention(
                    width,
                    heads,
                    causal=True,
                    gain=gain / (n + 1 if fades else 1),
                    dropout=config.share("attn_pdrop", 0.1),
                ),
                FeedForward(width, inner, config.choice("activation_function", "gelu_new", ACTIVATIONS)),
                norms=[LayerNorm(width, epsilon), LayerNorm(width, epsilon)],
                dropouts=(dropout, dropout),
            )
            for n in config.layers("n_layer", 12)
        ]
        self.norm = LayerNorm(width, epsilon)

    def states(self, batch: TextBatch) -> Any:
        x = self.dropout(self.words(batch.ids) + self.positions(batch.positions))
        for block in self.blocks:
            x = block.forward(x, batch)
        return self.norm(x)

    def newHead(self, config: Config, classes: int) -> Module:
        if self.task == Task.language:
            return named(output=blocks.wordScores(self.words, config.flag("tie_word_embeddings", True)))
        if self.task == Task.sequence:
            return named(output=Linear(self.width, classes, useBias=False))
        dropout = blocks.classifierDropout(config, config.share("hidden_dropout", 0.1))
        return named(dropout=dropout, output=Linear(self.width, classes))
