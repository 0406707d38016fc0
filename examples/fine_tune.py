"""Tunes a pretrained ResNet on a folder of photos, with a subfolder for each class, and exports it to ONNX.

It needs the extras images, pretrained and onnx. The model takes RGB pictures (N, 3, size, size), normalised as
(pixel / 255 - mean) / std, and gives a score for each class; its metadata has the classes, the mean and the std.
"""

import argparse
import json

import puzzle
from puzzle.cost import CrossEntropy
from puzzle.datasets import ImageFolder
from puzzle.handlers import Calculator, Trainer
from puzzle.optimizers import Adam

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder")
parser.add_argument("--model", default="timm/resnet18.a1_in1k", help="a name on Hugging Face, or a folder")
parser.add_argument("--size", type=int, default=224)
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--output", default="classifier.onnx")
args = parser.parse_args()

puzzle.seed(0)
net = puzzle.models.pretrained(args.model, classes=len(ImageFolder(args.folder).classes))
scaling = {name: net.getAttr(name) for name in ("mean", "std") if net.hasAttr(name)}
train, held = ImageFolder(args.folder, args.size, flip=True, **scaling).split(0.2)

optimizer = Adam(1e-3)
optimizer.setupOn(net)
trainer = Trainer(net, CrossEntropy(), optimizer, batchsize=32)
print(trainer.fit(train, epochs=args.epochs, validation=held, schedule="cosine", keepBest=True))
print(puzzle.statistics.confusion(held.labels, Calculator(net).calc(held), held.classes))

metadata = {name: json.dumps(getattr(train, name)) for name in ("classes", "mean", "std")}
puzzle.onnx.export(net, (None, 3, args.size, args.size), args.output, metadata=metadata)
