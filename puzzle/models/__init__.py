"""Well-known nets. They end in logits, as `CrossEntropy` expects."""

from puzzle.models.lenet import loadLeNet
from puzzle.models.vgg import loadVGG

__all__ = ["loadLeNet", "loadVGG"]
