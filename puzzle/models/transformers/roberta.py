"""RoBERTa (Liu et al., 2019) and XLM-RoBERTa (Conneau et al., 2020): BERT with other positions and heads."""

from typing import ClassVar

from puzzle.models.config import Config
from puzzle.models.transformers.base import Head, Task
from puzzle.models.transformers.bert import Bert
from puzzle.models.transformers.blocks import classifierDropout, maskedWordsHead, named
from puzzle.modules import Activation, Linear, Module


class Roberta(Bert):
    PREFIX = "roberta"
    HEADS: ClassVar = {
        Task.states: Head("RobertaModel"),
        Task.sequence: Head(
            "RobertaForSequenceClassification", {"head.dense": "classifier.dense", "head.output": "classifier.out_proj"}
        ),
        Task.tokens: Head("RobertaForTokenClassification", {"head.output": "classifier"}),
        Task.language: Head(
            "RobertaForMaskedLM",
            {
                "head.dense": "lm_head.dense",
                "head.norm": "lm_head.layer_norm",
                "head.output": "lm_head.decoder",
                "head.output.b": "lm_head.bias",
            },
        ),
    }

    def build(self, config: Config) -> None:
        self.firstPosition = config.size("pad_token_id", 1, least=0) + 1
        super().build(config)

    def newHead(self, config: Config, classes: int) -> Module:
        if self.task == Task.language:
            return maskedWordsHead(config, self.words, "gelu", self.epsilon)
        if self.task == Task.tokens:
            return super().newHead(config, classes)
        return named(
            firstDropout=classifierDropout(config, self.dropoutShare),
            dense=Linear(self.width, self.width),
            tanh=Activation("tanh"),
            dropout=classifierDropout(config, self.dropoutShare),
            output=Linear(self.width, classes),
        )


class XLMRoberta(Roberta):
    HEADS: ClassVar = {task: Head(f"XLM{head.architecture}", head.names) for task, head in Roberta.HEADS.items()}
