"""Well-known nets, and published ones with their weights. They end in logits, as `CrossEntropy` expects."""

from puzzle.models.generation import generate
from puzzle.models.lenet import loadLeNet
from puzzle.models.loading import pretrained
from puzzle.models.lora import addLora, mergeLora
from puzzle.models.resnet import loadResNet
from puzzle.models.saving import savePretrained
from puzzle.models.tokenizing import Tokenizer, tokenizer
from puzzle.models.vgg import loadVGG

__all__ = [
    "Tokenizer",
    "addLora",
    "generate",
    "loadLeNet",
    "loadResNet",
    "loadVGG",
    "mergeLora",
    "pretrained",
    "savePretrained",
    "tokenizer",
]
