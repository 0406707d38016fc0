"""Well-known nets, and published ones with their weights. They end in logits, as `CrossEntropy` expects."""

from puzzle.models.generation import generate
from puzzle.models.inception import loadInceptionBN, loadInceptionV3
from puzzle.models.lenet import loadLeNet
from puzzle.models.loading import pretrained
from puzzle.models.lora import addLora, mergeLora
from puzzle.models.mini_yolo import loadMiniYolo
from puzzle.models.nin import loadNiNImageNet
from puzzle.models.open_pose import loadCOCO, loadMPI
from puzzle.models.rbm import RBM
from puzzle.models.resnet import loadResNet
from puzzle.models.saving import savePretrained
from puzzle.models.senti_net import buildSentiNet
from puzzle.models.tokenizing import Tokenizer, tokenizer
from puzzle.models.unet import loadUNet
from puzzle.models.vgg import loadVGG
from puzzle.models.wave_to_letter import loadW2L

__all__ = [
    "RBM",
    "Tokenizer",
    "addLora",
    "buildSentiNet",
    "generate",
    "loadCOCO",
    "loadInceptionBN",
    "loadInceptionV3",
    "loadLeNet",
    "loadMPI",
    "loadMiniYolo",
    "loadNiNImageNet",
    "loadResNet",
    "loadUNet",
    "loadVGG",
    "loadW2L",
    "mergeLora",
    "pretrained",
    "savePretrained",
    "tokenizer",
]
