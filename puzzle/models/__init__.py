"""Well-known nets. They end in logits, as `CrossEntropy` expects."""

from puzzle.models.lenet import loadLeNet
from puzzle.models.resnet import loadResNet
from puzzle.models.timm import pretrained
from puzzle.models.vgg import loadVGG

__all__ = ["loadLeNet", "loadResNet", "loadVGG", "pretrained"]
