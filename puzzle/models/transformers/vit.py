"""The vision transformer (Dosovitskiy et al., 2021)."""

from typing import Any, ClassVar

import numpy as np

from puzzle.errors import ModuleError
from puzzle.models.config import Config
from puzzle.models.transformers.base import Head, Task, Transformer
from puzzle.models.transformers.batch import Batch
from puzzle.models.transformers.blocks import ACTIVATIONS, Attention, FeedForward, PreNormBlock, dropping, named
from puzzle.modules import Conv2D, LayerNorm, Linear, Module
from puzzle.modules.init_schemes import createTensorWithScheme
from puzzle.plan.trace import Array
from puzzle.variable import Variable


class ViT(Transformer):
    PREFIX = "vit"
    NAMES: ClassVar = {
        "classToken": "embeddings.cls_token",
        "positions": "embeddings.position_embeddings",
        "patches": "embeddings.patch_embeddings.projection",
        "blocks.{}.attentionNorm": "encoder.layer.{}.layernorm_before",
        "blocks.{}.attention.query": "encoder.layer.{}.attention.attention.query",
        "blocks.{}.attention.key": "encoder.layer.{}.attention.attention.key",
        "blocks.{}.attention.value": "encoder.layer.{}.attention.attention.value",
        "blocks.{}.attention.output": "encoder.layer.{}.attention.output.dense",
        "blocks.{}.feedForwardNorm": "encoder.layer.{}.layernorm_after",
        "blocks.{}.feedForward.up": "encoder.layer.{}.intermediate.dense",
        "blocks.{}.feedForward.down": "encoder.layer.{}.output.dense",
        "norm": "layernorm",
        "pooler": "pooler.dense",
    }
    HEADS: ClassVar = {
        Task.states: Head("ViTModel"),
        Task.sequence: Head("ViTForImageClassification", {"head.output": "classifier"}),
    }

    def build(self, config: Config) -> None:
        self.width = width = config.size("hidden_size", 768)
        epsilon, dropout = config.number("layer_norm_eps", 1e-12), config.share("hidden_dropout_prob", 0.0)
        image, patch = config.sides("image_size", 224), config.sides("patch_size", 16)
        self.imageShape = (config.size("num_channels", 3), *image)
        tokens = 1 + (image[0] // patch[0]) * (image[1] // patch[1])

        self.patches = Conv2D(self.imageShape[0], width, patch, stride=patch)
        self.classToken: Any = Variable(createTensorWithScheme("gaussian", (1, 1, width), 0.02))
        self.positions: Any = Variable(createTensorWithScheme("gaussian", (1, tokens, width), 0.02))
        self.dropout = dropping(dropout)
        self.blocks = [
            PreNormBlock(
                Attention(
                    width,
                    config.size("num_attention_heads", 12),
                    headSize=config.size("head_dim") if config.has("head_dim") else None,
                    dropout=config.share("attention_probs_dropout_prob", 0.0),
                    useBias=config.flag("qkv_bias", True),
                ),
                FeedForward(
                    width, config.size("intermediate_size", 3072), config.choice("hidden_act", "gelu", ACTIVATIONS)
                ),
                norms=[LayerNorm(width, epsilon), LayerNorm(width, epsilon)],
                dropouts=(dropout, dropout),
            )
            for _ in config.layers("num_hidden_layers", 12)
        ]
        self.norm = LayerNorm(width, epsilon)
        if not self.hasHead:
            pooled = config.size("pooler_output_size") if config.has("pooler_output_size") else width
            self.pooler = Linear(width, pooled).freeze()  # It is only kept, for `savePretrained`.

    def forward(self, images: Array) -> Any:
        if images.shape[1:] != self.imageShape:
            raise ModuleError(f"expected images of shape (N, {str(self.imageShape)[1:]}, got {images.shape}")
        count, batch = len(images), Batch()
        x = self.patches(images).transpose(0, 2, 3, 1).reshape(count, -1, self.width)
        x = np.concatenate([np.broadcast_to(self.classToken, (count, 1, self.width)), x], axis=1)
        x = self.dropout(x + self.positions)
        for block in self.blocks:
            x = block.forward(x, batch)
        x = self.norm(x if self.task == Task.states else batch.first(x))
        return self.head(x) if self.hasHead else x

    def newHead(self, config: Config, classes: int) -> Module:
        return named(output=Linear(self.width, classes))
